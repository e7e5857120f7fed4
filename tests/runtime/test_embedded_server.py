"""Starting, finding and stopping the embedded Temporal server."""

import asyncio
import json
import mmap
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

from perdure_flow.errors import SetupError
from perdure_worker.embedded import conda_installer, temporal_server
from support.temporal_launcher import ensure_temporal_executable


def kill_and_wait(process, home):
    process.kill()
    while temporal_server.find_running(home):
        time.sleep(0.01)


def start_workflow(server):
    async def start():
        client = await Client.connect(server.address)
        await client.start_workflow("Anything", id="persisted", task_queue="nobody")

    asyncio.run(start())


def get_workflow_type(server):
    async def describe():
        client = await Client.connect(server.address)
        return (await client.get_workflow_handle("persisted").describe()).workflow_type

    return asyncio.run(describe())


def install_fake_temporal(tmp_path, monkeypatch, script):
    program = tmp_path / "bin" / "temporal"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.usefixtures("no_temporal_launcher")
def test_server_is_isolated_and_retains_histories(isolated_home, get_daemon_process, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-must-not-leak")
    assert temporal_server.find_running(isolated_home) is None
    server = temporal_server.ensure_running(isolated_home)
    process = get_daemon_process("temporal")

    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}
    assert "OPENAI_API_KEY" not in process.environ()
    assert os.getsid(process.pid) == process.pid
    assert isolated_home.stat().st_mode & 0o077 == 0

    async def describe():
        client = await Client.connect(server.address)
        return await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=server.namespace))

    config = asyncio.run(describe()).config
    assert config.workflow_execution_retention_ttl.ToTimedelta().days == 365
    assert "PerdureFlow" in config.custom_search_attribute_aliases.values()
    assert temporal_server.stop_server(isolated_home)
    assert temporal_server.find_running(isolated_home) is None
    assert not temporal_server.stop_server(isolated_home)


def test_daemon_identity_matches_earlier_releases(shared_home):
    """A later release finds and stops a running daemon by these fields and this command line."""
    temporal_server.ensure_running(shared_home)
    record = json.loads((shared_home / "temporal/daemon.json").read_text())
    assert record.keys() == {"pid", "ports", "guard_pid", "token"}
    assert "perdure_worker.guard" in psutil.Process(record["guard_pid"]).cmdline()


def test_server_defines_every_dynamic_config_key():
    """The server silently ignores an unknown key, so a renamed one is detected by its absence from the executable."""
    executable = ensure_temporal_executable()
    with open(executable, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        assert [key for key in temporal_server.DYNAMIC_CONFIG if content.find(key.encode()) < 0] == []


def test_new_database_keeps_only_used_visibility_indexes(shared_home):
    """The indexes are internal to the server, so this fails if a new version renames or adds one."""
    temporal_server.ensure_running(shared_home)
    query = "SELECT name FROM sqlite_master WHERE type = 'index' AND tbl_name = 'executions_visibility' AND sql NOTNULL"
    with closing(sqlite3.connect(shared_home / "temporal/temporal.db")) as connection:
        index_names = {name for (name,) in connection.execute(query)}
    assert index_names == {
        "default_idx",
        "by_workflow_id",
        "by_workflow_type",
        "by_status",
        "by_task_queue",
        "by_parent_workflow_id",
        "by_parent_run_id",
        "by_root_workflow_id",
        "by_root_run_id",
    }


def test_concurrent_commands_share_one_server(isolated_home):
    code = (
        "import sys, pathlib; from perdure_worker.embedded.temporal_server import ensure_running; "
        "print(ensure_running(pathlib.Path(sys.argv[1])).address)"
    )
    commands = [subprocess.Popen([sys.executable, "-c", code, isolated_home], stdout=subprocess.PIPE) for _ in range(4)]
    addresses = {command.communicate()[0].decode().strip() for command in commands}
    assert addresses == {temporal_server.find_running(isolated_home).address}


def test_restarted_server_keeps_data_and_prefers_same_ports(isolated_home, get_daemon_process):
    original_server = temporal_server.ensure_running(isolated_home)
    start_workflow(original_server)
    kill_and_wait(get_daemon_process("temporal"), isolated_home)
    assert temporal_server.ensure_running(isolated_home) == original_server
    assert get_workflow_type(original_server) == "Anything"

    temporal_server.stop_server(isolated_home)
    host, port = original_server.address.split(":")
    with socket.create_server((host, int(port))):
        moved_server = temporal_server.ensure_running(isolated_home)
        assert moved_server.address != original_server.address
        assert get_workflow_type(moved_server) == "Anything"


def test_reused_pid_is_neither_trusted_nor_killed(isolated_home):
    (isolated_home / "temporal").mkdir(parents=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=isolated_home / "temporal") as unrelated_process:
        (isolated_home / "temporal/daemon.json").write_text(
            json.dumps({"pid": unrelated_process.pid, "ports": [0, 0, 0]})
        )
        assert temporal_server.find_running(isolated_home) is None
        assert not temporal_server.stop_server(isolated_home)
        assert unrelated_process.poll() is None


def test_unrecorded_server_is_replaced(isolated_home, get_daemon_process):
    start_workflow(temporal_server.ensure_running(isolated_home))
    orphan = get_daemon_process("temporal")
    (isolated_home / "temporal/daemon.json").unlink()
    assert get_workflow_type(temporal_server.ensure_running(isolated_home)) == "Anything"
    assert not psutil.wait_procs([orphan], timeout=30)[1]


def test_partially_created_database_is_recreated(isolated_home):
    (isolated_home / "temporal").mkdir(parents=True)
    (isolated_home / "temporal/creating").touch()
    (isolated_home / "temporal/temporal.db").touch()
    start_workflow(temporal_server.ensure_running(isolated_home))
    assert not (isolated_home / "temporal/creating").exists()


def test_newer_executable_on_path_does_not_open_older_database(isolated_home, tmp_path, monkeypatch):
    start_workflow(temporal_server.ensure_running(isolated_home))
    temporal_server.stop_server(isolated_home)
    install_fake_temporal(tmp_path, monkeypatch, "echo 'temporal version 9.0.0 (Server 9.0.0, UI 9.0.0)'")
    assert get_workflow_type(temporal_server.ensure_running(isolated_home)) == "Anything"


def test_start_failure_reports_log(isolated_home, tmp_path, monkeypatch):
    script = """[ "$1" = --version ] && echo 'temporal version 1.7.0 (Server 1.31.0, UI 2)' || echo 'disk is full'"""
    install_fake_temporal(tmp_path, monkeypatch, script)
    with pytest.raises(SetupError, match=r"(?s)did not start.*disk is full"):
        temporal_server.ensure_running(isolated_home)


def test_failed_install_names_package_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(conda_installer.data_directories, "get_cache_directory", lambda: tmp_path)
    with pytest.raises(SetupError, match=r"could not install temporalio-cli 0\.0\.999 from conda-forge"):
        conda_installer.ensure_program("temporal", package="temporalio-cli", version="0.0.999")
    assert not (tmp_path / "programs/temporalio-cli-0.0.999").exists()


@pytest.mark.parametrize(("ephemeral", "sync_mode"), [(False, "FULL"), (True, "OFF")])
def test_only_ephemeral_server_skips_disk_sync(isolated_home, get_daemon_process, ephemeral, sync_mode):
    server = temporal_server.ensure_running(isolated_home, ephemeral=ephemeral)
    start_workflow(server)
    assert f"--sqlite-pragma=synchronous={sync_mode}" in get_daemon_process("temporal").cmdline()
    assert get_workflow_type(server) == "Anything"
    assert temporal_server.stop_server(isolated_home, force=True)
    assert temporal_server.find_running(isolated_home) is None
