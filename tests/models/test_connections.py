"""Closing, timeouts, keep-alive and reuse of connections, tested on loopback sockets."""

import asyncio
import socket
from contextlib import suppress

import psutil
import pytest
import uvloop

from perdure_activities.http import aiohttp_transport
from perdure_activities.http.client import create_http_client
from perdure_activities.models import ModelError, send_model_request
from perdure_activities.models.http_client import before_send_hook
from perdure_activities.models.response_reader import fetch_json
from support.model_calls import build_request
from support.tcp_server import run_tcp_server

pytestmark = pytest.mark.usefixtures("clean_network_settings")
OK_RESPONSE = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}"


def test_connection_is_closed_when_before_send_hook_raises():
    async def reject_request():
        raise LookupError

    async def send_request():
        received_data = asyncio.Future()

        async def read_request(reader, writer):
            received_data.set_result(await reader.read())

        async with run_tcp_server(read_request) as address:
            before_send_hook.set(reject_request)
            with pytest.raises(LookupError):
                await fetch_json(f"http://{address}/", {}, b"{}")
            return await asyncio.wait_for(received_data, 10)

    assert asyncio.run(send_request()) == b""


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_cancelled_upload_is_not_completed(run_loop):
    body = bytes(30_000_000)

    async def cancel_upload():
        received_byte_count = asyncio.Future()

        async def read_request(reader, writer):
            await reader.readuntil(b"\r\n\r\n")
            upload.cancel()
            await asyncio.wait([upload])
            byte_count = 0
            with suppress(ConnectionError):
                while data := await reader.read(2**20):
                    byte_count += len(data)
            received_byte_count.set_result(byte_count)

        async with run_tcp_server(read_request) as address:
            upload = asyncio.create_task(fetch_json(f"http://{address}/", {}, body))
            return await asyncio.wait_for(received_byte_count, 60)

    assert run_loop(cancel_upload()) < len(body)


def test_stalled_tls_handshake_times_out(monkeypatch):
    async def send_request():
        async with run_tcp_server(lambda reader, writer: reader.read()) as address:
            await fetch_json(f"https://{address}/", {})

    monkeypatch.setattr(aiohttp_transport, "CONNECT_TIMEOUT_SECONDS", 0.1)
    with pytest.raises(ModelError, match="the connection timed out") as caught:
        asyncio.run(send_request())
    assert (caught.value.type, caught.value.retryable) == ("unavailable", True)


def test_sockets_have_tcp_keepalive(server):
    async def read_socket_options():
        async with await create_http_client() as client:
            await client.get(f"{server.url}/models")
            await send_model_request(build_request(server))
            options = []
            for connection in psutil.Process().net_connections("tcp4"):
                if connection.raddr and connection.raddr.port == server.port:
                    with socket.fromfd(connection.fd, socket.AF_INET, socket.SOCK_STREAM) as client_socket:
                        is_enabled = bool(client_socket.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
                        options.append((is_enabled, client_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL)))
            return options

    assert asyncio.run(read_socket_options()) == [(True, 60)] * 2


def send_on_stale_connection(*, final_bytes=b"", delay_seconds=0, rejects_new_connections=False):
    """Fill the pool, then send a POST that the server closes the connection on. Return its result and send count."""
    send_count = 0

    async def handle_connection(reader, writer):
        nonlocal send_count
        is_reused = False
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"POST"):
                send_count += 1
                if is_reused or rejects_new_connections:
                    await asyncio.sleep(delay_seconds)
                    writer.write(final_bytes)
                    return
            writer.write(OK_RESPONSE)
            is_reused = True

    async def send_requests():
        async with run_tcp_server(handle_connection) as address:
            await asyncio.gather(*(fetch_json(f"http://{address}/", {}) for _ in range(3)))
            try:
                return await fetch_json(f"http://{address}/", {}, b"{}")
            except ModelError as error:
                return error.type

    return asyncio.run(send_requests()), send_count


def test_request_on_stale_connection_is_resent():
    assert send_on_stale_connection() == ({}, 2)


def test_request_is_resent_only_once():
    assert send_on_stale_connection(rejects_new_connections=True) == ("unavailable", 2)


def test_request_with_partial_response_is_not_resent():
    assert send_on_stale_connection(final_bytes=b"HTTP/1.1 200 OK\r\nx: y") == ("unavailable", 1)


def test_request_is_not_resent_after_late_disconnect(monkeypatch):
    monkeypatch.setattr(aiohttp_transport, "_MAX_RESEND_DELAY_SECONDS", 0.05)
    assert send_on_stale_connection(delay_seconds=0.1) == ("unavailable", 1)
