"""Helpers that the benchmark scripts share."""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from perdure_worker.embedded import temporal_server

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

PERDURE_COMMAND = [sys.executable, "-m", "perdure"]
LLM_NODE = {"type": "llm", "model": "lab/small", "prompt": "hello"}
SOURCE_DIRECTORIES = ("flow", "store", "workflows", "activities", "worker", "app")


class CommandUsage(NamedTuple):
    elapsed_seconds: float
    peak_megabytes: float


def compile_source() -> None:
    """Compile the packages to bytecode, as an install does.

    Under PYTHONDONTWRITEBYTECODE, every process would otherwise compile a clone's source again.
    """
    for directory in SOURCE_DIRECTORIES:
        compileall.compile_dir(ROOT / directory, quiet=1)


@contextmanager
def use_temporary_home() -> Iterator[Path]:
    """Point this process and its children at a new data directory, so that no benchmark touches a real cluster."""
    compile_source()
    for name in list(os.environ):
        if name.startswith(("PERDURE_", "TEMPORAL_")):
            del os.environ[name]
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(PERDURE_HOME=directory, TEMPORAL_CONFIG_FILE=f"{directory}/no-profiles.toml")
        try:
            yield Path(directory)
        finally:
            temporal_server.stop_server(Path(directory))


@contextmanager
def start_model_process(*options: object) -> Iterator[str]:
    """Run the tests' scripted model server in a separate process, and yield its URL."""
    command = [sys.executable, ROOT / "tests/support/model_server.py", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def write_flow(directory: Path, model_url: str, nodes: dict[str, Any], **fields: Any) -> Path:
    flow = {"name": "benchmark", "providers": {"lab": {"base_url": model_url}}, "nodes": nodes, **fields}
    flow_count = len(list(directory.glob("flow-*")))
    path = directory / f"flow-{flow_count}.json"
    path.write_text(json.dumps(flow, indent=1))
    return path


def build_chain(node: dict[str, Any], length: int) -> dict[str, Any]:
    """Return `length` copies of `node`, each of which runs after the previous one."""
    return {f"n{index}": {**node, "after": [f"n{index - 1}"] if index else []} for index in range(length)}


def measure_command(*arguments: object) -> CommandUsage:
    """Run one `perdure` command, which must succeed."""
    with tempfile.TemporaryFile() as stderr:
        start_time = time.perf_counter()
        process = subprocess.Popen([*PERDURE_COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=stderr)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed_seconds = time.perf_counter() - start_time
        process.returncode = status
        stderr.seek(0)
        assert status == 0, stderr.read()[-2000:].decode()
    return CommandUsage(elapsed_seconds, usage.ru_maxrss / 1024)


def time_command(*arguments: object) -> float:
    return measure_command(*arguments).elapsed_seconds


def print_durations(title: str, durations: list[float], goal_seconds: float | None = None) -> None:
    line = f"{title:<52}median {statistics.median(durations):.2f} s, worst {max(durations):.2f} s"
    if goal_seconds:
        line += f" (goal: under {goal_seconds:g} s)"
    print(line)


def parse_round_count(description: str | None) -> int:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rounds", type=int, default=10)
    return parser.parse_args().rounds
