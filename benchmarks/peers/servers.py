"""The servers that a measurement needs. Each is started for one sample, and is ready before timing begins."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server
from perdure_worker.embedded.conda_installer import ensure_program

ServerFactory = Callable[[Path], AbstractContextManager[str | None]]


@contextmanager
def start_model_server(delay_seconds: float, token_count: int) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.peers.model_server", str(delay_seconds), str(token_count)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        yield f"http://127.0.0.1:{int(process.stdout.readline())}"


def skip_server(directory: Path) -> AbstractContextManager[None]:
    return nullcontext()


@contextmanager
def start_tuned_server(directory: Path) -> Iterator[str]:
    try:
        yield temporal_server.ensure_running(directory).address
    finally:
        temporal_server.stop_server(directory)


@contextmanager
def start_stock_server(directory: Path) -> Iterator[str]:
    """Run `temporal server start-dev` with its defaults, but with a database file, which makes it durable."""
    temporal = ensure_program(
        "temporal", package="temporalio-cli", version=temporal_server.CLI_RELEASES[max(temporal_server.CLI_RELEASES)]
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"127.0.0.1:{port}"
    options = ["--headless", "--ip=127.0.0.1", f"--port={port}", "--db-filename=temporal.db", "--log-level=never"]
    no_telemetry = "--dynamic-config-value=frontend.enableServerVersionCheck=false"
    command = [str(temporal), "server", "start-dev", *options, no_telemetry]
    readiness_command = [
        str(temporal),
        "operator",
        "namespace",
        "describe",
        "--namespace=default",
        f"--address={address}",
    ]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 60
            while subprocess.run(readiness_command, capture_output=True).returncode:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SetupError("the stock Temporal server did not start")
                time.sleep(0.2)
            yield address
        finally:
            process.kill()


@contextmanager
def start_postgres_server(directory: Path) -> Iterator[str]:
    """Run PostgreSQL with its default settings, on a socket in a private directory."""
    # Debian keeps it off PATH.
    pg_ctl_path = max(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None) or shutil.which("pg_ctl")
    if not pg_ctl_path:
        raise SetupError("PostgreSQL is not installed: there is no pg_ctl on PATH")
    # PostgreSQL does not run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="peers-") as home:
        if user:
            shutil.chown(home, user)

        def run_pg_ctl(*arguments: str) -> None:
            command = [str(pg_ctl_path), "--pgdata=data", *arguments]
            process = subprocess.run(command, cwd=home, user=user, capture_output=True, text=True)
            if process.returncode:
                raise SetupError(f"pg_ctl {arguments[0]} failed: {process.stderr}")

        run_pg_ctl("init", "--options=--auth=trust --username=postgres")
        run_pg_ctl("start", "--log=log", f"--options=-c listen_addresses= -k {home}")
        try:
            yield f"postgresql://postgres@/peers?host={home}"
        finally:
            run_pg_ctl("stop", "--mode=immediate")
