"""Only the owner of the data directory can use its daemons."""

import asyncio
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest
from temporalio.client import Client

import perdure
from perdure_worker.embedded import temporal_server
from perdure_worker.embedded.daemon import Daemon
from perdure_worker.local_model import ollama_server
from support.flows import wait_until
from support.temporal_launcher import ensure_temporal_executable

OTHER_UID = 65534
HTTP_REQUEST = b"GET /api/v1/namespaces HTTP/1.1\r\nHost: 127.0.0.1:1\r\nConnection: close\r\n\r\n"
# An HTTP server responds to this with an error, and a gRPC server with its settings.
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
APPROVAL_FLOW = """
nodes:
  ask: {type: approval, message: "Refund?"}
outputs: {comment: "{{ ask.comment }}"}
"""
APPROVE_AS_UID = """
import asyncio, os, sys
from temporalio.client import Client

async def approve(address, workflow_id, uid):
    client = await Client.connect(address, lazy=True)
    os.setuid(int(uid))
    await client.get_workflow_handle(workflow_id).signal("approve", {"comment": f"uid {uid}"})

asyncio.run(approve(*sys.argv[1:]))
"""

requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another account")


@pytest.fixture
def server(shared_home):
    return temporal_server.ensure_running(shared_home)


def get_port(address):
    return int(address.rpartition(":")[2])


def get_listening_ports(home, name):
    daemon = psutil.Process(Daemon(home, name).find_running().pid)
    processes = [daemon, *daemon.children()]
    connections = [connection for process in processes for connection in process.net_connections()]
    return {connection.laddr.port for connection in connections if connection.status == psutil.CONN_LISTEN}


def open_connection(port, *, uid=None, host="127.0.0.1"):
    connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    if uid is not None:
        os.fchown(connection.fileno(), uid, -1)  # The kernel then lists the socket as that account's.
    connection.settimeout(60)
    connection.connect((host, port))
    return connection


def send_request(port, request, **options):
    """Return the start of the response, or b"" if the connection is closed without one."""
    with open_connection(port, **options) as connection:
        try:
            connection.sendall(request)
            return connection.recv(4096)
        except ConnectionError:
            return b""


@requires_root
def test_other_account_cannot_approve_run(client, server, write_flow):
    run = client.run(write_flow(APPROVAL_FLOW))
    assert run.status == "waiting"

    def approve_as(uid):
        command = [sys.executable, "-c", APPROVE_AS_UID, server.address, run.id, str(uid)]
        return subprocess.run(command, capture_output=True, text=True)

    # The status message depends on when the client notices that the connection was closed, but its cause does not.
    assert "tonic::transport::Error" in approve_as(OTHER_UID).stderr
    assert approve_as(os.geteuid()).returncode == 0
    assert client.wait(run.id, through_requests=True).outputs == {"comment": "uid 0"}


@requires_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::ffff:127.0.0.1"])
def test_all_ports_reject_other_account(server, shared_home, host):
    proxy_port = get_port(server.ui_url)
    ports = get_listening_ports(shared_home, "temporal") - {proxy_port}
    assert len(ports) >= 6  # The frontend, the three internal services, the UI and the metrics.
    for port in ports:
        assert send_request(port, HTTP2_PREFACE, uid=OTHER_UID, host=host) == b""
    assert send_request(get_port(server.address), HTTP2_PREFACE, host=host) != b""

    request_with_token = HTTP_REQUEST.replace(b"Host:", f"X-Perdure-Token: {server.ui_token}\r\nHost:".encode())
    assert b" 403 " in send_request(proxy_port, request_with_token, uid=OTHER_UID, host=host)
    assert b" 200 " in send_request(proxy_port, request_with_token, host=host)


def test_owner_reaches_http_only_through_proxy(server, shared_home):
    public_ports = {get_port(server.ui_url), get_port(server.address)}
    for port in get_listening_ports(shared_home, "temporal") - public_ports:
        assert send_request(port, HTTP2_PREFACE) == b""
    assert not send_request(get_port(server.address), HTTP_REQUEST).startswith(b"HTTP/")


@requires_root
@pytest.mark.parametrize("sends_reset", [False, True])
def test_request_from_closed_socket_is_rejected(server, shared_home, sends_reset):
    """The kernel lists a closed socket as root's, and a reset one not at all."""
    workflow_id = f"closed-{sends_reset}"
    body = json.dumps({"workflowType": {"name": "Anything"}, "taskQueue": {"name": "unused"}})
    headers = {"Host": "127.0.0.1:1", "X-Perdure-Token": server.ui_token, "Content-Length": len(body)}
    headers |= {"Cookie": "_csrf=x", "X-CSRF-Token": "x"}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    request = f"POST /api/v1/namespaces/default/workflows/{workflow_id} HTTP/1.1\r\n{head}\r\n{body}".encode()
    ports = get_listening_ports(shared_home, "temporal")
    guard = psutil.Process(Daemon(shared_home, "temporal").find_running().guard_pid)
    guard.suspend()
    try:
        for port in ports:
            with open_connection(port, uid=OTHER_UID) as connection:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", sends_reset, 0))
                connection.sendall(request)
    finally:
        guard.resume()
    # Starting the workflow would be a conflict if any of those requests had been served.
    assert b" 200 " in send_request(get_port(server.ui_url), request)


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"X-Perdure-Token": ""}, 401),
        ({"X-Perdure-Token": "0" * 32}, 401),
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Origin": "https://example.com"}, 403),
        ({"Origin": "http://127.0.0.1:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "script"}, 403),
    ],
)
def test_ui_checks_token_host_and_origin(server, headers, expected_status):
    headers = {"X-Perdure-Token": server.ui_token, **headers}
    response = httpx.get(f"{server.ui_url}/api/v1/namespaces", headers=headers, timeout=60)
    assert response.status_code == expected_status


def test_ui_link_exchanges_token_for_cookie(server):
    with httpx.Client(follow_redirects=True, timeout=60) as browser:
        assert browser.get(f"{server.ui_url}/?token=wrong").status_code == 401
        response = browser.get(f"{server.ui_url}//example.com/page?a=1&token={server.ui_token}")
        assert response.url == f"{server.ui_url}/example.com/page?a=1"
        assert browser.get(f"{server.ui_url}/api/v1/namespaces").status_code == 200


def test_token_is_absent_from_process_arguments(server, shared_home):
    record = Daemon(shared_home, "temporal").find_running()
    for pid in (record.pid, record.guard_pid):
        assert server.ui_token not in " ".join(psutil.Process(pid).cmdline())


def test_server_with_dead_guard_is_closed_and_replaced(isolated_home):
    original_server = temporal_server.ensure_running(isolated_home, ephemeral=True)
    record = Daemon(isolated_home, "temporal").find_running()
    psutil.Process(record.guard_pid).kill()
    wait_until(lambda: temporal_server.find_running(isolated_home) is None)
    assert send_request(record.ports[-1], HTTP_REQUEST) == b""
    assert temporal_server.ensure_running(isolated_home, ephemeral=True) == original_server
    assert temporal_server.stop_server(isolated_home, force=True)


def test_unguarded_server_of_earlier_release_is_replaced(isolated_home):
    async def start_workflow(address):
        await (await Client.connect(address)).start_workflow("Anything", id="persisted", task_queue="unused")

    async def describe_workflow(address):
        return await (await Client.connect(address)).get_workflow_handle("persisted").describe()

    original_server = temporal_server.ensure_running(isolated_home)
    ports = Daemon(isolated_home, "temporal").find_running().ports
    temporal_server.stop_server(isolated_home, force=True)
    options = [f"--port={ports[0]}", f"--ui-port={ports[1]}", f"--http-port={ports[2]}", "--db-filename=temporal.db"]
    command = [shutil.which("temporal") or ensure_temporal_executable(), "server", "start-dev", *options]
    with subprocess.Popen(command, cwd=isolated_home / "temporal") as old_process:
        try:
            Path(isolated_home, "temporal/daemon.json").write_text(json.dumps({"pid": old_process.pid, "ports": ports}))
            wait_until(lambda: get_listening_ports(isolated_home, "temporal") >= set(ports))
            asyncio.run(start_workflow(original_server.address))
            with perdure.Client(home=isolated_home) as client:
                assert client.runs() == []
            assert old_process.poll() is not None
        finally:
            old_process.kill()
    assert temporal_server.find_running(isolated_home).address == original_server.address
    assert httpx.get(original_server.ui_url, timeout=60).status_code == 401
    assert asyncio.run(describe_workflow(original_server.address)).workflow_type == "Anything"
    assert temporal_server.stop_server(isolated_home, force=True)


@requires_root
def test_local_model_accepts_only_owner(isolated_home):
    url, name = ollama_server.ensure_model(isolated_home, "HuggingFaceTB/SmolLM2-135M-Instruct")
    assert httpx.post(f"{url}/api/generate", json={"model": name}, timeout=200).is_success  # Starts its runner.
    ports = get_listening_ports(isolated_home, "ollama") - {get_port(url)}
    assert len(ports) == 2
    for port in ports:
        assert send_request(port, HTTP_REQUEST, uid=OTHER_UID) == b""
        assert send_request(port, HTTP_REQUEST) == b""
    assert b" 403 " in send_request(get_port(url), HTTP_REQUEST, uid=OTHER_UID)
    assert httpx.get(f"{url}/api/ps", headers={"Origin": "http://localhost:9000"}, timeout=60).status_code == 403
