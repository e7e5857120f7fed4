"""Takes one sample of one contender on one workload."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

import httpx
from benchmarks.peers.contenders import Contender
from benchmarks.peers.job import API_KEY, Job
from benchmarks.peers.servers import start_model_server

TIMEOUT_SECONDS = 1800
# No runner may find a real key, cluster or tracing service, or reach loopback through a proxy.
_REMOVED_VARIABLE_PREFIXES = (
    "OPENAI_",
    "LANGSMITH_",
    "LANGCHAIN_",
    "LOGFIRE_",
    "OTEL_",
    "TEMPORAL_",
    "PERDURE_",
    "DBOS_",
)
_RUNNER_VARIABLES = {
    "OPENAI_API_KEY": API_KEY,
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "no_proxy": "127.0.0.1",
}


class MeasurementError(Exception):
    """The contender did not complete the workload correctly, so it has no result."""


@dataclass(frozen=True)
class Workload:
    flow_count: int
    concurrency: int
    step_count: int
    delay_seconds: float
    token_count: int
    stream: bool


@dataclass(frozen=True)
class Sample:
    overall_calls_per_second: float
    """From the start of the runner's process to its end."""
    steady_calls_per_second: float
    """Measured at the model server, excluding the calls of the first `concurrency` flows."""


def take_sample(contender: Contender, workload: Workload) -> Sample:
    with (
        tempfile.TemporaryDirectory(prefix="peers-") as directory,
        start_model_server(workload.delay_seconds, workload.token_count) as url,
        contender.start_server(Path(directory)) as address,
    ):
        job = Job(
            f"{url}/v1",
            workload.flow_count,
            workload.concurrency,
            workload.step_count,
            workload.stream,
            directory,
            address,
        )
        seconds = _time_runner(contender, job)
        calls = httpx.get(f"{url}/calls", trust_env=False).json()
    _verify_calls(calls, workload)
    steady_calls = calls[workload.concurrency * workload.step_count - 1 :]
    steady_seconds = steady_calls[-1]["time"] - steady_calls[0]["time"]
    return Sample(len(calls) / seconds, (len(steady_calls) - 1) / steady_seconds)


def _time_runner(contender: Contender, job: Job) -> float:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_REMOVED_VARIABLE_PREFIXES) and not name.endswith("_API_KEY")
    }
    environment |= _RUNNER_VARIABLES | {
        "OPENAI_BASE_URL": job.base_url,
        "PERDURE_HOME": job.directory,
        "TEMPORAL_CONFIG_FILE": f"{job.directory}/no-profiles.toml",
    }
    command = [sys.executable, "-m", f"benchmarks.peers.runners.{contender.runner}", json.dumps(asdict(job))]
    start_time = time.perf_counter()
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise MeasurementError(f"the runner timed out after {TIMEOUT_SECONDS} s") from error
    if process.returncode:
        raise MeasurementError(f"exit status {process.returncode}\n{process.stderr[-3000:]}")
    return time.perf_counter() - start_time


def _verify_calls(calls: list[dict[str, Any]], workload: Workload) -> None:
    actual = Counter((call["flow"], call["step"]) for call in calls)
    expected = Counter(product(range(workload.flow_count), range(workload.step_count)))
    error_counts = {
        "were missing": (expected - actual).total(),
        "were repeated or unexpected": (actual - expected).total(),
        "lacked the previous response": sum(not call["has_previous_text"] for call in calls),
        f"did not have stream={workload.stream}": sum(call["stream"] != workload.stream for call in calls),
    }
    if any(error_counts.values()):
        raise MeasurementError("; ".join(f"{count} calls {error}" for error, count in error_counts.items() if count))
