"""Automatic recovery of the embedded server."""

import asyncio
import itertools
import shutil
import subprocess
from contextlib import suppress

import psutil
import pytest

import perdure
from perdure_worker.embedded import temporal_server, watchdog
from perdure_worker.temporal import connection
from support.api_server import ApiServer
from support.flows import wait_until

APPROVAL_FLOW = """
nodes:
  ask: {type: approval, message: "Refund?"}
outputs: {approved: "{{ ask.approved }}"}
"""


@pytest.fixture
def small_disk(tmp_path):
    directory = tmp_path / "disk"
    directory.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", directory], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs is not permitted")
    yield directory
    temporal_server.stop_server(directory / "home", force=True)
    subprocess.run(["umount", "--lazy", directory], check=True)


def supervise_until(home, condition):
    async def supervise():
        task = asyncio.create_task(watchdog.supervise_server(home))
        await asyncio.to_thread(wait_until, condition, 200)
        assert not task.done()

    asyncio.run(supervise())


def test_serve_recovers_when_full_disk_is_freed(small_disk, tmp_path, write_flow):
    home = small_disk / "home"
    flow = write_flow(APPROVAL_FLOW, "flows/ask.yaml")
    with ApiServer(flow.parent, PERDURE_HOME=home) as api_server:
        run = api_server.run("ask")
        assert run["status"] == "waiting"
        filler = small_disk / "filler"
        with suppress(OSError):  # The server may use some of the free space meanwhile.
            filler.write_bytes(bytes(shutil.disk_usage(small_disk).free))
        # It exits by itself soon after a write fails.
        psutil.Process(temporal_server.find_running(home).pid).kill()
        wait_until(lambda: "cannot be restarted yet" in api_server.output, 200)
        assert f"The disk of {home / 'temporal'} is full" in api_server.output

        filler.unlink()
        wait_until(lambda: "Temporal is running again" in api_server.output, 200)
        with perdure.Client(home=home) as client:
            client.approve(run["id"])
        wait_until(lambda: api_server.http.get(f"/api/runs/{run['id']}").json()["status"] == "completed", 200)


def test_hung_server_is_replaced_after_unexpected_error(isolated_home, monkeypatch, caplog):
    hung_server = temporal_server.ensure_running(isolated_home, ephemeral=True)
    assert wait_until(lambda: temporal_server.is_healthy(isolated_home))
    psutil.Process(hung_server.pid).suspend()
    call_counter = itertools.count()
    ensure_running = temporal_server.ensure_running

    def fail_once(home):
        if next(call_counter) == 0:
            raise MemoryError("simulated")
        monkeypatch.setattr(temporal_server, "PROBE_TIMEOUT_SECONDS", 60)
        return ensure_running(home)

    monkeypatch.setattr(temporal_server, "ensure_running", fail_once)
    monkeypatch.setattr(temporal_server, "PROBE_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(watchdog, "PROBE_INTERVAL_SECONDS", 0.05)
    supervise_until(isolated_home, lambda: "Temporal is running again" in caplog.text)
    assert "failed 3 health checks" in caplog.text
    assert "simulated" in caplog.text

    replacement = temporal_server.find_running(isolated_home)
    assert replacement.pid != hung_server.pid
    assert replacement.address == hung_server.address
    temporal_server.kill_server(isolated_home, hung_server)  # As a second process's watchdog would.
    assert temporal_server.find_running(isolated_home).pid == replacement.pid
    assert temporal_server.stop_server(isolated_home, force=True)


def test_connecting_replaces_hung_server(isolated_home, monkeypatch):
    hung_server = temporal_server.ensure_running(isolated_home, ephemeral=True)
    psutil.Process(hung_server.pid).suspend()
    monkeypatch.setattr(connection, "_EMBEDDED_CONNECT_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(temporal_server, "PROBE_TIMEOUT_SECONDS", 0.1)

    async def connect():
        async with perdure.AsyncClient(home=isolated_home) as client:
            return await (await client.session.get_connection()).client.service_client.check_health()

    assert asyncio.run(connect())
    assert temporal_server.find_running(isolated_home).pid != hung_server.pid
    assert temporal_server.stop_server(isolated_home, force=True)


def test_truncated_files_do_not_prevent_start(isolated_home):
    temporal_server.ensure_running(isolated_home)
    temporal_server.stop_server(isolated_home, force=True)
    (isolated_home / "temporal/version.json").write_text("")
    (isolated_home / "temporal/daemon.json").write_text('{"pid": 12')
    temporal_server.ensure_running(isolated_home)
    assert wait_until(lambda: temporal_server.is_healthy(isolated_home))
    assert temporal_server.stop_server(isolated_home, force=True)
