"""`Daemon`: a background server that outlives the command that started it, shared within a data directory."""

import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
lazy from http import HTTPStatus
lazy from http.client import HTTPConnection, HTTPException

import psutil
lazy from filelock import FileLock

from perdure_flow import data_directories
from perdure_flow.errors import SetupError
from perdure_worker import guard
from perdure_worker.embedded.ports import Ports, allocate_ports
from perdure_worker.guard import LOOPBACK

_START_TIMEOUT_SECONDS = 120
_STOP_TIMEOUT_SECONDS = 10
_HTTP_TIMEOUT_SECONDS = 5
_POLL_SECONDS = 0.02
_MAX_START_ATTEMPTS = 3
_TOKEN_BYTES = 16
_MIN_FREE_DISK_BYTES = 2**20
_LOG_TAIL_BYTES = 8192
_LOG_TAIL_LINES = 5
_BANNER_LINE = re.compile(r"Temporal (CLI|Server|Persistence|UI|Metrics)\b")

_log = logging.getLogger("perdure")


@dataclass(frozen=True)
class LaunchSpec:
    command: Sequence[str | Path]
    ready_path: str
    """An HTTP path that returns 200 once the daemon is ready."""
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class DaemonRecord:
    """The contents of `daemon.json`."""

    pid: int = 0
    ports: Ports = ()
    guard_pid: int | None = None
    """None if an earlier release started the daemon, which is then open to every local account."""
    token: str | None = None
    """The token that the proxy requires, if any."""

    def request_status(self, path: str, *, timeout_seconds: float = _HTTP_TIMEOUT_SECONDS) -> int:
        """Send a GET request through the proxy and return the HTTP status."""
        headers = {"X-Perdure-Token": self.token or ""}
        with closing(HTTPConnection(LOOPBACK, self.ports[-2], timeout=timeout_seconds)) as connection:
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status


class Daemon:
    """Starts, finds and stops the program `name`, whose working directory is `home / name`.

    The name and the working directory together identify its processes, because a recorded pid can be reused.
    """

    def __init__(self, home: Path, name: str) -> None:
        self.name = name
        self.directory = home.resolve() / name
        self.log_path = self.directory / "daemon.log"
        self._record_path = self.directory / "daemon.json"

    def find_running(self) -> DaemonRecord | None:
        """Return the daemon's record, or None if it or its guard is not running."""
        record = self._read_record()
        pids = [record.pid] if record.guard_pid is None else [record.pid, record.guard_pid]
        with suppress(psutil.Error):
            if record.pid and all(self._is_daemon_process(psutil.Process(pid)) for pid in pids):
                return record
        return None

    def ensure_running(self, start: Callable[[], DaemonRecord]) -> DaemonRecord:
        """Call `start` under the daemon's lock, unless the daemon is already running behind a guard."""
        record = self.find_running()
        if record and record.guard_pid:
            return record
        try:
            with self._acquire_lock():
                record = self.find_running()
                return record if record and record.guard_pid else start()
        except OSError as error:
            raise SetupError(f"cannot start {self.name} in {self.directory}: {error}") from error

    def is_unguarded(self) -> bool:
        record = self.find_running()
        return record is not None and record.guard_pid is None

    def start(
        self,
        create_launch_spec: Callable[[Ports], LaunchSpec],
        preferred_ports: Ports,
        initialize: Callable[[Ports], None] | None = None,
        *,
        requires_token: bool = False,
    ) -> DaemonRecord:
        """Start the daemon and write its record. Call this only through `ensure_running`, which holds the lock.

        The daemon reuses its previous ports, or else takes `preferred_ports`, in which 0 means any port. `initialize`
        runs once the daemon is ready, before other processes can find it. Raise `SetupError` if it does not start.
        """
        previous_record = self._read_record()
        requested_ports = previous_record.ports + preferred_ports[len(previous_record.ports) :]
        token = (previous_record.token or os.urandom(_TOKEN_BYTES).hex()) if requires_token else None
        self._stop_processes()
        for _ in range(_MAX_START_ATTEMPTS):
            ports = allocate_ports(requested_ports)
            launch_spec = create_launch_spec(ports)
            process = self._spawn_process(launch_spec, ports, token)
            try:
                if record := _wait_until_ready(process, ports, token, launch_spec.ready_path):
                    if initialize:
                        initialize(ports)
                    data_directories.write_private_file(self._record_path, json.dumps(asdict(record)))
                    self._warn_if_unfiltered(ports[-1])
                    return record
            except BaseException:
                self._stop_processes(force=True)
                raise
            self._stop_processes(force=True)
            # Retry only if another program took a port between its allocation and the daemon's bind.
            if b"address already in use" not in self.log_path.read_bytes().lower():
                break
        raise SetupError(f"{self.name} did not start. {self.describe_failure()}")

    def describe_failure(self) -> str:
        """Return the likely cause of a failure: the end of the log, or a full disk, which the log cannot record."""
        try:
            free_bytes = psutil.disk_usage(str(self.directory)).free
            if free_bytes < _MIN_FREE_DISK_BYTES:
                return f"The disk of {self.directory} is full: {free_bytes:,} bytes are free."
            with self.log_path.open("rb") as log_file:
                log_file.seek(max(0, log_file.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
                lines = log_file.read().decode(errors="replace").splitlines()
        except OSError as error:
            return f"The log of {self.name} cannot be read: {error}"
        lines = [line for line in lines if line and not _BANNER_LINE.match(line)]
        if not lines:
            return f"{self.log_path} shows no error."
        return "\n".join([f"The last lines of {self.log_path}:", *lines[-_LOG_TAIL_LINES:]])

    def stop(self, *, force: bool = False) -> bool:
        """Stop the daemon, with SIGKILL if `force` is true. Return whether any of its processes was running."""
        if not self.directory.is_dir():
            return False
        with self._acquire_lock():
            return self._stop_processes(force=force)

    def kill(self, pid: int) -> None:
        """Kill the daemon if it is still the process `pid`."""
        with self._acquire_lock():
            if self._read_record().pid == pid:
                self._stop_processes(force=True)

    def run_command(self, *command: str | Path, environment: dict[str, str] | None = None) -> str:
        """Run `command` in the daemon's environment and return its stdout. Raise `SetupError` if it fails."""
        result = subprocess.run(
            command, env=self._build_environment(environment or {}), stdin=subprocess.DEVNULL, capture_output=True
        )
        if result.returncode:
            raise SetupError(result.stderr.decode(errors="replace").rpartition("Error: ")[2].strip())
        return result.stdout.decode(errors="replace")

    @contextmanager
    def _acquire_lock(self) -> Iterator[None]:
        data_directories.create_private_directory(self.directory.parent)
        with FileLock(data_directories.create_private_directory(self.directory) / "daemon.lock"):
            yield

    def _build_environment(self, variables: dict[str, str]) -> dict[str, str]:
        """Inherit only PATH, so that the user's API keys and profiles do not reach the daemon."""
        return {"PATH": os.environ.get("PATH", os.defpath), "HOME": str(self.directory), **variables}

    def _spawn_process(self, launch_spec: LaunchSpec, ports: Ports, token: str | None) -> subprocess.Popen[bytes]:
        guard_config = {
            "owner_ports": ports[:-2],
            "proxy_port": ports[-2],
            "upstream_port": ports[-1],
            "token": token,
            "environment": self._build_environment(launch_spec.environment),
        }
        guard_environment = {
            **{name: os.environ[name] for name in ("LD_LIBRARY_PATH", "PYTHONHOME") if name in os.environ},
            "PYTHONPATH": str(Path(guard.__file__).parents[2]),
            guard.CONFIG_VARIABLE: json.dumps(guard_config),
        }
        with self.log_path.open("wb") as log_file:
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", "-m", guard.__name__, *launch_spec.command],
                cwd=self.directory,
                env=guard_environment,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )
        threading.Thread(target=process.wait, daemon=True).start()  # Leaves no zombie in a long-lived parent.
        return process

    def _warn_if_unfiltered(self, http_port: int) -> None:
        """Log a warning if `http_port` accepts a direct connection, which the guard allows only from its proxy."""
        connection = HTTPConnection(LOOPBACK, http_port, timeout=_HTTP_TIMEOUT_SECONDS)
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("HEAD", "/")
            connection.getresponse()
            _log.warning(
                "%s is open to other accounts on this machine, because this system cannot filter its connections; "
                "see %s",
                self.name,
                self.log_path,
            )

    def _read_record(self) -> DaemonRecord:
        """Return an empty record if `daemon.json` is missing or invalid."""
        try:
            fields = json.loads(self._record_path.read_bytes())
            return DaemonRecord(fields["pid"], tuple(fields["ports"]), fields.get("guard_pid"), fields.get("token"))
        except FileNotFoundError, NotADirectoryError, ValueError, LookupError, TypeError:
            return DaemonRecord()

    def _is_daemon_process(self, process: psutil.Process) -> bool:
        try:
            if process.cwd() != str(self.directory):
                return False
            return self.name in process.name() or guard.__name__ in process.cmdline()
        except psutil.Error:
            return False

    def _stop_processes(self, *, force: bool = False) -> bool:
        """Stop the daemon and its children, and return whether there were any.

        This scans all processes, to find a daemon whose parent was killed before it could write the record.
        """
        processes = [process for process in psutil.process_iter() if self._is_daemon_process(process)]
        stop_methods = [psutil.Process.kill] if force else [psutil.Process.terminate, psutil.Process.kill]
        for stop_process in stop_methods:
            for process in filter(self._is_daemon_process, processes):
                with suppress(psutil.Error):
                    stop_process(process)
            _wait_for_exit(processes)
        return bool(processes)


def _wait_for_exit(processes: list[psutil.Process]) -> None:
    deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
    while not all(map(_has_exited, processes)) and time.monotonic() <= deadline:
        time.sleep(_POLL_SECONDS)


def _has_exited(process: psutil.Process) -> bool:
    """Return whether all threads have exited. A zombie whose other threads are alive still holds its ports."""
    try:
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    except psutil.Error:
        return True


def _wait_until_ready(
    process: subprocess.Popen[bytes], ports: Ports, token: str | None, ready_path: str
) -> DaemonRecord | None:
    """Return the record of the daemon `process` once it is ready, or None if it exits or times out."""
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while process.returncode is None and time.monotonic() < deadline:
        with suppress(OSError, HTTPException, psutil.Error):
            # A response proves nothing unless this process is the one that listens on the port.
            daemon = psutil.Process(process.pid)
            if _get_listening_ports(daemon) >= {*ports[:-2], ports[-1]}:
                for child in daemon.children():
                    record = DaemonRecord(process.pid, ports, child.pid, token)
                    if ports[-2] in _get_listening_ports(child) and record.request_status(ready_path) == HTTPStatus.OK:
                        return record
        time.sleep(_POLL_SECONDS)
    return None


def _get_listening_ports(process: psutil.Process) -> set[int]:
    connections = process.net_connections("tcp4")
    return {connection.laddr.port for connection in connections if connection.laddr and not connection.raddr}
