"""Measures what waiting runs cost `perdure serve`, in the process that started them and after a restart.

    python -m benchmarks.waiting_runs                  # 10,000 runs
    python -m benchmarks.waiting_runs --runs 300 --seconds 10

Each run waits for an approval with a deadline. CPU and memory are sampled while nothing else happens, apart from a
readiness probe every 10 s and a scrape of the metrics every 15 s.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil
from benchmarks.harness import PERDURE_COMMAND, use_temporary_home

FLOW = {
    "name": "review",
    "inputs": {"number": {"type": "integer"}},
    "nodes": {"review": {"type": "approval", "message": "Pay invoice {{ inputs.number }}?", "timeout": 21 * 86_400}},
    "outputs": {"approved": "{{ review.approved }}"},
}
TOKEN = "benchmark"
CALLER_COUNT = 16
REQUEST_REPEATS = 5
PROBE_INTERVALS = {"/readyz": 10, "/metrics": 15}
LISTINGS = ("/api/runs", "/api/runs?status=waiting", "/api/runs?status=running", "/api/requests", "/metrics")


@contextmanager
def start_server(directory: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    """Yield a client and the server's process, which is killed at the end."""
    command = [*PERDURE_COMMAND, "serve", str(directory), "--port", "0"]
    environment = {**os.environ, "PERDURE_TOKEN": TOKEN}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = re.search(r"http://[^/]+", process.stdout.readline())[0]
            with httpx.Client(base_url=url, headers={"authorization": f"Bearer {TOKEN}"}, timeout=120) as http:
                yield http, psutil.Process(process.pid)
        finally:
            process.kill()


def start_runs(http: httpx.Client, run_count: int) -> None:
    def start_run(number: int) -> None:
        body = {"flow": "review", "id": f"run-{number}", "inputs": {"number": number}}
        http.post("/api/runs", json=body).raise_for_status()

    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        list(executor.map(start_run, range(run_count)))
    while f'perdure_runs{{flow="review",status="waiting"}} {run_count}.0' not in http.get("/metrics").text:
        time.sleep(1)


def list_daemon_processes(home: Path) -> list[psutil.Process]:
    record = json.loads((home / "temporal/daemon.json").read_text())
    return [psutil.Process(record[key]) for key in ("pid", "guard_pid")]


def sum_cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in processes)


def print_idle_usage(http: httpx.Client, server: psutil.Process, home: Path, duration_seconds: int) -> None:
    daemon_processes = list_daemon_processes(home)
    children = [child for child in server.children(recursive=True) if child not in daemon_processes]
    groups = {"serve and its children": [server, *children], "Temporal and its guard": daemon_processes}
    initial_cpu_seconds = {name: sum_cpu_seconds(processes) for name, processes in groups.items()}
    peak_bytes = dict.fromkeys(groups, 0)
    start_time = time.monotonic()
    for second in range(1, duration_seconds + 1):
        time.sleep(1)
        for path, interval_seconds in PROBE_INTERVALS.items():
            if second % interval_seconds == 0:
                http.get(path).raise_for_status()
        for name, processes in groups.items():
            peak_bytes[name] = max(peak_bytes[name], sum(process.memory_info().rss for process in processes))
    elapsed_seconds = time.monotonic() - start_time
    for name, processes in groups.items():
        cpu_share = (sum_cpu_seconds(processes) - initial_cpu_seconds[name]) / elapsed_seconds
        print(f"  {name:<32}{cpu_share:.2%} of a core, {peak_bytes[name] / 1e6:.0f} MB")


def measure_milliseconds(operation: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    operation()
    return (time.perf_counter() - start_time) * 1000


def print_latencies(http: httpx.Client, run_numbers: Iterator[int]) -> None:
    def approve_run() -> None:
        record = http.post(f"/api/runs/run-{next(run_numbers)}/approve?wait=true").json()
        assert record["outputs"] == {"approved": True}, record

    operations = {f"GET {path}": lambda path=path: http.get(path).raise_for_status() for path in LISTINGS}
    for name, operation in {**operations, "approve, until the run ends": approve_run}.items():
        durations = [measure_milliseconds(operation) for _ in range(REQUEST_REPEATS)]
        print(f"  {name:<32}median {statistics.median(durations):.0f} ms, worst {max(durations):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--seconds", type=int, default=60, help="the duration of each sample")
    parser.add_argument("--settle", type=int, default=5, help="seconds between a start and its sample")
    options = parser.parse_args()
    run_numbers = iter(range(options.runs))
    with use_temporary_home() as home:
        directory = home / "flows"
        directory.mkdir()
        (directory / "review.json").write_text(json.dumps(FLOW))
        for is_restart in (False, True):
            with start_server(directory) as (http, server):
                if is_restart:
                    print("After a kill and a restart (goal: under 2% and 400 MB)")
                else:
                    seconds = measure_milliseconds(lambda: start_runs(http, options.runs)) / 1000
                    print(f"{options.runs:,} runs, started in {seconds:.0f} s (goal: under 2% and 400 MB)")
                time.sleep(options.settle)
                print_idle_usage(http, server, home, options.seconds)
                print_latencies(http, run_numbers)


if __name__ == "__main__":
    main()
