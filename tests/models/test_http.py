"""HTTP response parsing and request validation, tested with raw bytes on a socket."""

import asyncio
import base64
import itertools
import json
import re
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_activities.http import aiohttp_transport
from perdure_activities.models import ModelError
from perdure_activities.models.response_reader import fetch_json

BODY = json.dumps({"text": "héllo"}).encode()
FIXED_LENGTH = b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(BODY), BODY)
CHUNKS = b"5\r\n%s\r\n%x;note=1\r\n%s\r\n0\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + CHUNKS + b"\r\n"
INTERIM_RESPONSES = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n"
KEEP_ALIVE_RESPONSES = {
    "content length": FIXED_LENGTH,
    "chunked": CHUNKED,
    "trailer": CHUNKED[:-2] + b"x-cost: 1\r\n\r\n",
    "space after chunk size": CHUNKED.replace(b"\r\n5\r\n", b"\r\n5 \r\n"),
    "interim responses": INTERIM_RESPONSES + FIXED_LENGTH,
    "bare line feeds": FIXED_LENGTH.replace(b"\r\n", b"\n"),
    "folded header": FIXED_LENGTH.replace(b"OK\r\n", b"OK\r\nvia: one,\r\n two\r\n"),
    "500 headers": FIXED_LENGTH.replace(b"OK\r\n", b"OK\r\n" + b"set-cookie: a=b\r\n" * 500),
    "no reason phrase": FIXED_LENGTH.replace(b" OK", b""),
    "Latin-1 header": FIXED_LENGTH.replace(b"OK\r\n", b"OK\r\nserver: caf\xe9\r\n"),
}


@asynccontextmanager
async def run_raw_server(*segments, close=False):
    """Yield a server that responds to every request by writing each of `segments`."""
    server = SimpleNamespace(writers=[], request_heads=[])

    async def handle_connection(reader, writer):
        server.writers.append(writer)
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                server.request_heads.append(await reader.readuntil(b"\r\n\r\n"))
                for segment in segments:
                    writer.write(segment)
                    await writer.drain()
                    await asyncio.sleep(0)
                if close:
                    break
        writer.close()

    listener = await asyncio.start_server(handle_connection, "127.0.0.1", 0)
    server.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    server.url = f"http://{server.address}/"
    try:
        yield server
    finally:
        listener.close()


def fetch_twice(*segments, close=False):
    """Return both parsed response bodies, and the number of connections."""

    async def send_requests():
        async with run_raw_server(*segments, close=close) as server:
            bodies = [await fetch_json(server.url, {}) for _ in range(2)]
            return bodies, len(server.writers)

    return asyncio.run(send_requests())


@pytest.mark.parametrize("response", KEEP_ALIVE_RESPONSES.values(), ids=KEEP_ALIVE_RESPONSES)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(split_offsets=st.lists(st.integers(0, 150)))
def test_response_split_at_any_offset_is_parsed(response, split_offsets):
    offsets = sorted({0, *split_offsets, len(response)})
    segments = [response[start:end] for start, end in itertools.pairwise(offsets)]
    assert fetch_twice(*segments) == ([json.loads(BODY)] * 2, 1)


@pytest.mark.parametrize("head", [b"HTTP/1.0 200 OK\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n"])
def test_body_without_length_ends_at_close(head):
    assert fetch_twice(head, BODY, close=True) == ([json.loads(BODY)] * 2, 2)


@pytest.mark.parametrize(
    ("trailing_bytes", "connection_count"), [(FIXED_LENGTH.replace(b"llo", b"LLO"), 2), (b"HTTP/1.1 200 OK\r\n", 1)]
)
def test_trailing_bytes_are_not_read_as_next_response(trailing_bytes, connection_count):
    assert fetch_twice(FIXED_LENGTH + trailing_bytes) == ([json.loads(BODY)] * 2, connection_count)


def test_idle_connection_with_408_is_replaced():
    async def send_requests():
        async with run_raw_server(FIXED_LENGTH) as server:
            await fetch_json(server.url, {})
            server.writers[0].write(b"HTTP/1.1 408 Request Timeout\r\ncontent-length: 0\r\n\r\n")
            await asyncio.sleep(0.1)
            return await fetch_json(server.url, {}), len(server.writers)

    assert asyncio.run(send_requests()) == (json.loads(BODY), 2)


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (b"", "could not be reached at .*: the server closed the connection"),
        (b"SSH-2.0-OpenSSH\r\n", "invalid HTTP response"),
        (FIXED_LENGTH[:-1], "incomplete response: the server closed the connection"),
        (CHUNKED[:-5], "incomplete response: the server closed the connection"),
        (CHUNKED.replace(b"\r\n5\r\n", b"\r\nzz\r\n"), "invalid HTTP response"),
        (b"HTTP/1.1 101 Switching\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n", "invalid HTTP response"),
        (b"HTTP/1.1 200 OK\r\nx: " + b"a" * 2**20, "invalid HTTP response: Got more than"),
        (FIXED_LENGTH.replace(b"OK\r\n", b"OK\r\ncontent-encoding: gzip\r\n"), "incomplete response"),
        (CHUNKED.replace(b"OK\r\n", b"OK\r\ncontent-length: 3\r\n"), "invalid HTTP response"),
        (FIXED_LENGTH + b"junk", "invalid HTTP response"),
    ],
    ids=range(10),
)
def test_malformed_response_is_retryable(response, expected_message):
    with pytest.raises(ModelError, match=expected_message) as caught:
        fetch_twice(response, close=True)
    assert (caught.value.type, caught.value.retryable) == ("unavailable", True)


def test_malformed_chunk_fails_while_connection_stays_open(monkeypatch):
    monkeypatch.setattr(aiohttp_transport, "_WATCHDOG_INTERVAL_SECONDS", 0.01)
    head, _, _ = CHUNKED.partition(CHUNKS)
    with pytest.raises(ModelError, match="incomplete response: invalid HTTP response") as caught:
        fetch_twice(head, *[b"1\r\n \r\n"] * 10, b"zz\r\n")
    assert caught.value.retryable


@pytest.mark.parametrize("location", ["/v2", "https:v2", "http://xn--/"])
def test_redirect_is_reported_with_its_location(location):
    with pytest.raises(ModelError, match=f"HTTP 302: the endpoint has moved to {location}$"):
        fetch_twice(f"HTTP/1.1 302 Found\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n".encode())


def test_url_query_is_not_logged(caplog):
    async def send_request():
        async with run_raw_server(FIXED_LENGTH) as server:
            await fetch_json(f"{server.url}?key=secret-key", {})

    with caplog.at_level("DEBUG"):
        asyncio.run(send_request())
    assert "secret-key" not in caplog.text


def test_url_is_escaped_and_credentials_become_header():
    async def send_request():
        async with run_raw_server(FIXED_LENGTH) as server:
            await fetch_json(f"HTTP://ann:p%40ss@{server.address}/a b/../é x?v=1 2#part", {})
            return server.request_heads[0].decode().split("\r\n"), server.address

    lines, address = asyncio.run(send_request())
    credentials = base64.b64encode(b"ann:p@ss").decode()
    expected_lines = ["GET /%C3%A9%20x?v=1%202 HTTP/1.1", f"host: {address}", f"authorization: Basic {credentials}"]
    assert lines[:3] == expected_lines


@pytest.mark.parametrize("headers", [{"a\r\nb": "c"}, {"a b": "c"}, {"": "c"}, {"a": "hidden\r\nb: c"}, {"a": "é"}])
def test_invalid_header_is_not_sent(headers):
    async def send_request():
        async with run_raw_server(FIXED_LENGTH) as server:
            with pytest.raises(ModelError, match=re.escape(f"not valid in HTTP: {next(iter(headers))!r}") + "$"):
                await fetch_json(server.url, headers)
            return server.request_heads

    assert asyncio.run(send_request()) == []


@pytest.mark.parametrize(
    "url",
    ["ftp://127.0.0.1/", "http:///v1", "http://127.0.0.1:99999/", "http://127.0.0.1/a\r\nb", "http://a..invalid/"],
)
def test_invalid_url_is_rejected(url):
    with pytest.raises(ModelError, match="has an invalid URL"):
        asyncio.run(fetch_json(url, {}))
