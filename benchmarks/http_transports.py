"""Compares httpx transports for model calls, end to end on the streamed batch of `benchmarks.peers`.

    uv run --group peers python -m benchmarks.http_transports

The transports alternate in each round, and the table has the medians. CPU time is that of the batch's process, which
includes its worker, from start to exit.
"""

import argparse
import json
import os
import resource
import runpy
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import httpx
from benchmarks.harness import compile_source
from benchmarks.peers.job import Job
from benchmarks.peers.servers import start_model_server, start_tuned_server
lazy import httpx_aiohttp
lazy import pyqwest
lazy from pyqwest.httpx import AsyncPyqwestTransport

from perdure_activities.models import http_client
lazy from perdure_activities.http.aiohttp_transport import AiohttpTransport

CONCURRENCY = 100
STEP_COUNT = 3
DELAY_SECONDS = 0.2
TOKEN_COUNT = 400
# The model server does not use TLS, so no transport needs to load certificates.
POOL_OPTIONS = {
    "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    "limits": httpx.Limits(max_connections=None, max_keepalive_connections=None, keepalive_expiry=30),
}
TRANSPORTS: dict[str, Callable[[], httpx.AsyncBaseTransport]] = {
    "perdure": lambda: AiohttpTransport(),
    "httpx-aiohttp": lambda: httpx_aiohttp.AiohttpTransport(**POOL_OPTIONS),
    "pyqwest": lambda: AsyncPyqwestTransport(pyqwest.HTTPTransport(follow_redirects=False)),
    "httpx": lambda: httpx.AsyncHTTPTransport(**POOL_OPTIONS),
}


def run_batch(transport_name: str, job_json: str) -> None:
    """Run the batch in this process, with the named transport in place of Perdure's."""
    http_client.AiohttpTransport = lambda proxy: TRANSPORTS[transport_name]()
    sys.argv[1:] = [job_json]
    runpy.run_module("benchmarks.peers.runners.perdure_batch", run_name="__main__")


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_transport(transport_name: str, flow_count: int) -> tuple[float, float]:
    """Return the calls per second and the CPU milliseconds per call of one batch."""
    with (
        tempfile.TemporaryDirectory() as directory,
        start_model_server(DELAY_SECONDS, TOKEN_COUNT) as url,
        start_tuned_server(Path(directory)) as address,
    ):
        job = Job(f"{url}/v1", flow_count, CONCURRENCY, STEP_COUNT, True, directory, address)
        command = [sys.executable, "-m", __spec__.name, "--run-batch", transport_name, json.dumps(asdict(job))]
        # The batch must not find a real cluster.
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("PERDURE_", "TEMPORAL_"))
        }
        environment |= {"PERDURE_HOME": directory, "TEMPORAL_CONFIG_FILE": f"{directory}/no-profiles.toml"}
        start_cpu_seconds = get_child_cpu_seconds()
        start_time = time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        elapsed_seconds = time.perf_counter() - start_time
        cpu_seconds = get_child_cpu_seconds() - start_cpu_seconds
    if process.returncode:
        sys.exit(f"the batch failed with the transport {transport_name}:\n{process.stderr}")
    call_count = flow_count * STEP_COUNT
    return call_count / elapsed_seconds, cpu_seconds * 1000 / call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flows", type=int, default=1000)
    parser.add_argument("--transports", nargs="+", choices=TRANSPORTS, default=list(TRANSPORTS))
    parser.add_argument("--run-batch", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run_batch:
        run_batch(*options.run_batch)
        return
    compile_source()
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in options.transports}
    for _ in range(options.rounds):
        for name in options.transports:
            samples[name].append(measure_transport(name, options.flows))
    print("| transport | calls/s | CPU ms per call |\n|---|---|---|")
    for name, transport_samples in samples.items():
        calls_per_second, cpu_milliseconds = map(statistics.median, zip(*transport_samples, strict=True))
        print(f"| {name} | {calls_per_second:.0f} | {cpu_milliseconds:.1f} |")


if __name__ == "__main__":
    main()
