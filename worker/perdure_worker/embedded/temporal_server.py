"""The embedded Temporal server: Temporal's development server, with a SQLite database in the data directory."""

import json
import os
import re
import shutil
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
lazy import sqlite3
lazy from http import HTTPStatus
lazy from http.client import HTTPException

import platformdirs

from perdure_flow import data_directories
from perdure_flow.errors import SetupError
from perdure_worker.embedded.daemon import Daemon, DaemonRecord, LaunchSpec
from perdure_worker.embedded.ports import Ports
from perdure_worker.guard import LOOPBACK
lazy from perdure_worker.embedded.conda_installer import ensure_program

NAMESPACE = "default"
FLOW_ATTRIBUTE = "PerdureFlow"
RETENTION_DAYS = 365
PROBE_TIMEOUT_SECONDS = 10.0
CLI_RELEASES = {(1, 31): "1.7.0"}
"""The conda-forge release of `temporal` for each (major, minor) server version. New databases use the newest."""

_DAEMON_NAME = "temporal"
# The gRPC port, the proxy to Temporal UI, and Temporal UI itself. 0 means any port.
_STANDARD_PORTS = (7233, 8233, 0)
_RANDOM_PORTS = (0, 0, 0)
_BUSY_TIMEOUT_SECONDS = 10
_VERSION_PATTERN = re.compile(r"version (?P<cli>\S+) \(Server (?P<server>\d+\.\d+[^,)]*)")
_UNUSED_INDEX_PATTERN = re.compile("by_(bool|datetime|double|int|keyword|temporal|batcher|history|execution|state)_")

_UNLIMITED = 100_000
DYNAMIC_CONFIG: dict[str, object] = {
    # By default the server polls for new tasks 20 times a second, and lets timers fire a second late.
    "history.transferProcessorMaxPollRPS": 2000,
    "history.timerProcessorMaxPollRPS": 50,  # As often as the next setting allows; a higher rate only adds queries.
    "history.timerProcessorMaxTimeShift": "20ms",
    "system.enableActivityEagerExecution": True,
    # By default the development server reads search attributes from its database for every request.
    "system.forceSearchAttributesCacheRefreshOnRead": False,
    # By default the server fails a workflow task during which over 100 results arrive, which forces a replay.
    "history.maximumBufferedEventsBatch": _UNLIMITED,
    # Continue-as-new briefly stalls a run. At the default 4 MB, a batch with a page of text per row would need it.
    "limit.historySize.suggestContinueAsNew": 8 * 2**20,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    # Rate limits isolate tenants, and this server has only one.
    "frontend.rps": _UNLIMITED,
    "frontend.namespaceRPS": _UNLIMITED,
    "frontend.namespaceCount": _UNLIMITED,
    "history.rps": _UNLIMITED,
    "matching.rps": _UNLIMITED,
    "matching.persistenceMaxQPS": _UNLIMITED,
    "admin.matchingNamespaceToPartitionDispatchRate": _UNLIMITED,
    "admin.matchingNamespaceTaskqueueToPartitionDispatchRate": _UNLIMITED,
    "frontend.enableServerVersionCheck": False,
    "frontend.httpAllowedHosts": [f"{LOOPBACK}:*"],
}


@dataclass(frozen=True)
class ServerInfo:
    address: str
    ui_url: str
    ui_token: str | None = field(repr=False)
    pid: int = field(compare=False)
    namespace: str = NAMESPACE


def ensure_running(home: Path, *, ephemeral: bool = False) -> ServerInfo:
    """Return the server of the data directory `home`, starting it if necessary.

    A restarted server reuses its ports, so that existing clients reconnect. An `ephemeral` server is for a few runs
    that need not outlive it: it does not sync to disk, and skips the setup that only benefits a long-lived server.
    """
    daemon = Daemon(home, _DAEMON_NAME)
    return _to_server_info(daemon.ensure_running(lambda: _start_server(daemon, ephemeral)))


def find_running(home: Path) -> ServerInfo | None:
    record = Daemon(home, _DAEMON_NAME).find_running()
    return _to_server_info(record) if record else None


def restart_if_unguarded(home: Path) -> None:
    """Replace a server that an earlier release left open to other accounts."""
    if Daemon(home, _DAEMON_NAME).is_unguarded():
        ensure_running(home)


def stop_server(home: Path, *, force: bool = False) -> bool:
    """Stop the server and return whether it was running. Without `force`, its shutdown takes over a second."""
    return Daemon(home, _DAEMON_NAME).stop(force=force)


def is_healthy(home: Path) -> bool:
    """Probe the server with a lookup of a nonexistent workflow, which uses the frontend, history and the database."""
    record = Daemon(home, _DAEMON_NAME).find_running()
    if record is None:
        return False
    path = f"/api/v1/namespaces/{NAMESPACE}/workflows/perdure%20health%20check"
    try:
        return record.request_status(path, timeout_seconds=PROBE_TIMEOUT_SECONDS) < HTTPStatus.INTERNAL_SERVER_ERROR
    except OSError, HTTPException:
        return False


def kill_server(home: Path, unhealthy_server: ServerInfo) -> None:
    """Kill `unhealthy_server`, unless another process has already replaced it."""
    Daemon(home, _DAEMON_NAME).kill(unhealthy_server.pid)


def describe_failure(home: Path) -> str:
    return Daemon(home, _DAEMON_NAME).describe_failure()


def _to_server_info(record: DaemonRecord) -> ServerInfo:
    return ServerInfo(f"{LOOPBACK}:{record.ports[0]}", f"http://{LOOPBACK}:{record.ports[1]}", record.token, record.pid)


def _start_server(daemon: Daemon, ephemeral: bool) -> DaemonRecord:
    database_path = daemon.directory / "temporal.db"
    version_path = daemon.directory / "version.json"
    creation_marker = daemon.directory / "creating"
    is_new_database = creation_marker.exists() or not database_path.exists()
    database_version = None if is_new_database else _read_version_file(version_path)
    executable = _select_executable(daemon, database_version)
    if is_new_database:
        creation_marker.touch()
        data_directories.write_private_file(version_path, json.dumps(_query_version(daemon, executable)))

    def create_launch_spec(ports: Ports) -> LaunchSpec:
        # The server creates its tables only if the file is absent, so a partially created database must be deleted.
        if is_new_database:
            for path in daemon.directory.glob(f"{database_path.name}*"):
                path.unlink()
        return _build_launch_spec(executable, database_path, ports, ephemeral)

    def initialize_database(ports: Ports) -> None:
        _drop_unused_indexes(database_path)
        options = [
            f"--address={LOOPBACK}:{ports[0]}",
            f"--namespace={NAMESPACE}",
            f"--retention={RETENTION_DAYS * 24}h",
        ]
        daemon.run_command(executable, "operator", "namespace", "update", *options)
        creation_marker.unlink()

    is_default_home = daemon.directory.parent == platformdirs.user_data_path("perdure").resolve()
    preferred_ports = _STANDARD_PORTS if is_default_home else _RANDOM_PORTS
    initialize = initialize_database if is_new_database and not ephemeral else None
    return daemon.start(create_launch_spec, preferred_ports, initialize, requires_token=True)


def _drop_unused_indexes(database_path: Path) -> None:
    """Drop the visibility indexes of attributes that runs do not have. Each workflow would write to about sixty."""
    query = "SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name = 'executions_visibility'"
    with closing(sqlite3.connect(database_path, timeout=_BUSY_TIMEOUT_SECONDS)) as connection:
        index_names = [name for (name,) in connection.execute(query)]
        statements = [f"DROP INDEX {name};" for name in index_names if _UNUSED_INDEX_PATTERN.match(name)]
        connection.executescript(f"BEGIN IMMEDIATE; {''.join(statements)} COMMIT;")


def _build_launch_spec(executable: Path, database_path: Path, ports: Ports, ephemeral: bool) -> LaunchSpec:
    grpc_port, _, ui_port = ports
    options = [
        f"--ip={LOOPBACK}",
        f"--port={grpc_port}",
        f"--ui-port={ui_port}",
        # A relative path, because the server puts it in a URL without escaping it.
        f"--db-filename={database_path.name}",
        "--sqlite-pragma=journal_mode=WAL",
        f"--sqlite-pragma=synchronous={'OFF' if ephemeral else 'FULL'}",
        # The server must wait while `_drop_unused_indexes` writes.
        f"--sqlite-pragma=busy_timeout={_BUSY_TIMEOUT_SECONDS * 1000}",
        f"--search-attribute={FLOW_ATTRIBUTE}=Keyword",
        "--log-level=error",
        *(f"--dynamic-config-value={key}={json.dumps(value)}" for key, value in DYNAMIC_CONFIG.items()),
    ]
    # Less frequent garbage collection saves a seventh of the server's CPU time.
    environment = {"TEMPORAL_VERSION_CHECK_DISABLED": "1", "GOGC": "300"}
    # The worker saturates one core, and two server threads would contend for the other, except at startup.
    if (os.cpu_count() or 1) <= 2 and not ephemeral:
        environment["GOMAXPROCS"] = "1"
    return LaunchSpec([executable, "server", "start-dev", *options], f"/api/v1/namespaces/{NAMESPACE}", environment)


def _select_executable(daemon: Daemon, database_version: dict[str, str] | None) -> Path:
    """Return a `temporal` executable for a database of `database_version`, from PATH or else from conda-forge.

    The server has no migrations, so only the minor version that created a database may open it.
    """
    required_version = _parse_minor_version(database_version) if database_version else max(CLI_RELEASES)
    if system_executable := shutil.which("temporal"):
        system_version = _parse_minor_version(_query_version(daemon, Path(system_executable)))
        if system_version == required_version or (system_version > required_version and not database_version):
            return Path(system_executable).absolute()
    cli_release = CLI_RELEASES.get(required_version) or (database_version or {})["cli"]
    try:
        return ensure_program("temporal", package="temporalio-cli", version=cli_release)
    except SetupError as error:
        major, minor = required_version
        reason = f". That version created the database in {daemon.directory}" if database_version else ""
        raise SetupError(
            f"{error}\nCheck the network, or put a `temporal` with server {major}.{minor} on PATH{reason}."
        ) from error


def _read_version_file(path: Path) -> dict[str, str] | None:
    """Return None if the file is missing or truncated."""
    try:
        version: dict[str, str] = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None
    return version


def _query_version(daemon: Daemon, executable: Path) -> dict[str, str]:
    """Return the `cli` and `server` versions of `executable`, or an empty dict if it fails or is not Temporal."""
    try:
        match = _VERSION_PATTERN.search(daemon.run_command(executable, "--version"))
    except SetupError, OSError:
        return {}
    return match.groupdict() if match else {}


def _parse_minor_version(version: dict[str, str]) -> tuple[int, int]:
    major, minor, *_ = version.get("server", "0.0").split(".")
    return int(major), int(minor)
