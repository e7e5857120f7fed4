"""Compares the throughput of the HTTP API, with an event subscriber on every run, to that of the Python API.

    python -m benchmarks.http_api

Each contender gets a new data directory and Temporal server, and is warmed up before it is timed.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager
from multiprocessing import get_context
from pathlib import Path

from benchmarks.harness import use_temporary_home
from benchmarks.peers.servers import start_model_server

from perdure import AsyncClient

ExecuteRun = Callable[[], Awaitable[str]]
"""Executes one run, and returns the text of its last call."""
INPUTS = {"topic": "tides"}


def write_flow(directory: Path, url: str, step_count: int) -> Path:
    sources = ["inputs.topic", *(f"step{number}.text" for number in range(step_count))]
    nodes = {
        f"step{number}": {"type": "llm", "model": "lab/small", "prompt": "Go on from {{ " + sources[number] + " }}"}
        for number in range(step_count)
    }
    flow = {
        "name": "chain",
        "inputs": {"topic": {"type": "string"}},
        "providers": {"lab": {"protocol": "openai-chat", "base_url": f"{url}/v1"}},
        "nodes": nodes,
        "outputs": {"text": "{{ " + sources[-1] + " }}"},
    }
    path = directory / "chain.json"
    path.write_text(json.dumps(flow))
    return path


@asynccontextmanager
async def open_python_api(flow: Path, step_count: int) -> AsyncIterator[ExecuteRun]:
    async def execute_run() -> str:
        return str((await client.run(flow, INPUTS)).outputs["text"])

    async with AsyncClient() as client:
        yield execute_run


@asynccontextmanager
async def open_http_api(flow: Path, step_count: int) -> AsyncIterator[ExecuteRun]:
    """Use raw sockets: the callers share the cores with the server, so a client library would be timed too."""
    idle_connections: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def execute_run() -> str:
        reader, writer = (
            idle_connections.pop()
            if idle_connections
            else await asyncio.open_connection("127.0.0.1", port, limit=2**24)
        )
        body = json.dumps({"flow": "chain", "inputs": INPUTS})
        writer.write(f"POST /api/runs {request_head}content-length: {len(body)}\r\n\r\n{body}".encode())
        length = re.search(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
        assert length
        record = json.loads(await reader.readexactly(int(length[1])))
        writer.write(f"GET /api/runs/{record['id']}/events {request_head}\r\n".encode())
        events = [json.loads(data) for data in re.findall(rb"\ndata: (.*)", await reader.readuntil(b"\r\n0\r\n\r\n"))]
        assert events[-1]["data"]["status"] == "completed"
        idle_connections.append((reader, writer))
        return "".join(
            event["text"] for event in events if (event["type"], event["node"]) == ("text", f"step{step_count - 1}")
        )

    command = [sys.executable, "-m", "perdure", "serve", str(flow.parent), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            link = re.search(r":(\d+)/#token=(\S+)", process.stdout.readline() if process.stdout else "")
            assert link, "the server did not start"
            port = int(link[1])
            request_head = f"HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {link[2]}\r\n"
            yield execute_run
        finally:
            process.terminate()


CONTENDERS = {"Python API": open_python_api, "HTTP API": open_http_api}


async def measure_runs_per_second(name: str, flow: Path, options: argparse.Namespace) -> float:
    expected = " ".join(f"w{number}" for number in range(options.tokens))

    async def execute_runs(count: int) -> None:
        remaining_runs = iter(range(count))

        async def run_caller() -> None:
            for _ in remaining_runs:
                assert await execute_run() == expected

        await asyncio.gather(*(run_caller() for _ in range(options.callers)))

    async with CONTENDERS[name](flow, options.steps) as execute_run:
        await execute_runs(options.callers)
        start_time = time.perf_counter()
        await execute_runs(options.runs)
        return float(options.runs / (time.perf_counter() - start_time))


def measure_contender(name: str, options: argparse.Namespace) -> float:
    with use_temporary_home() as directory, start_model_server(options.delay, options.tokens) as url:
        return asyncio.run(measure_runs_per_second(name, write_flow(directory, url, options.steps), options))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--callers", type=int, default=100, help="concurrent runs, each with one subscriber")
    parser.add_argument("--steps", type=int, default=3, help="model calls in a run")
    parser.add_argument("--tokens", type=int, default=400, help="in each response")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds before the model responds")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    samples: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in [*CONTENDERS] * options.repeats:  # Alternating, so that load affects both.
            samples[name].append(pool.submit(measure_contender, name, options).result())
    for name, rates in samples.items():
        print(f"{name}: {statistics.median(rates):.1f} runs/s ({min(rates):.1f} to {max(rates):.1f})")
    python_rate, http_rate = map(statistics.median, samples.values())
    print(f"HTTP keeps {http_rate / python_rate:.0%} with {options.callers} subscribers, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
