"""Routing through proxies and TLS certificate verification, tested on loopback sockets."""

import asyncio
import base64
import datetime
import ipaddress
import socket
import ssl
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from perdure_activities.http.client import create_http_client
from perdure_activities.http.downloads import download_attachment
from perdure_activities.http.proxies import select_proxy
from perdure_activities.models import ModelError, send_model_request
from perdure_activities.models.http_client import before_send_hook
from perdure_flow.errors import StepError
from support.model_calls import build_request, capture_model_error, run_model_call
from support.model_server import ModelServer, ScriptedResponse
from support.tcp_server import run_tcp_server

pytestmark = pytest.mark.usefixtures("clean_network_settings")
# Only the proxies in these tests can resolve this host.
PROXIED_HOST = "models.invalid"


@pytest.fixture
def certificate_path(tmp_path):
    """A PEM file with a self-signed certificate for 127.0.0.1 and `PROXIED_HOST`, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string("CN=lab")
    now = datetime.datetime.now(datetime.UTC)
    hour = datetime.timedelta(hours=1)
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName(PROXIED_HOST)])
    builder = x509.CertificateBuilder(subject, subject, key.public_key(), 1, now - hour, now + hour)
    certificate = builder.add_extension(hosts, critical=False).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path = tmp_path / "lab.pem"
    path.write_bytes(certificate.public_bytes(pem) + key_bytes)
    return path


@pytest.fixture
def tls_server(certificate_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate_path)
    with ModelServer(tls=context) as server:
        yield server


async def accept_socks_handshake(reader, writer):
    """Return the requested host and the credentials."""
    _, method_count = await reader.readexactly(2)
    await reader.readexactly(method_count)
    writer.write(b"\x05\x02")
    _, username_length = await reader.readexactly(2)
    username = await reader.readexactly(username_length)
    (password_length,) = await reader.readexactly(1)
    password = await reader.readexactly(password_length)
    writer.write(b"\x01\x00")
    *_, host_length = await reader.readexactly(5)
    host_and_port = await reader.readexactly(host_length + 2)
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    return host_and_port[:-2].decode(), b"%b:%b" % (username, password)


async def accept_connect_handshake(reader, writer):
    """Return the requested host and the credentials."""
    head = await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    host = head.split()[1].partition(b":")[0]
    return host.decode(), base64.b64decode(head.partition(b"Basic ")[2].split()[0])


@asynccontextmanager
async def run_tunnel_proxy(scheme, server):
    """Yield the `url` and `handshakes` of a proxy that forwards every connection to `server`."""
    accept_handshake = accept_connect_handshake if scheme == "http" else accept_socks_handshake
    handshakes = []

    async def copy_stream(reader, writer):
        try:
            while data := await reader.read(65_536):
                writer.write(data)
        finally:
            writer.close()

    async def handle_connection(reader, writer):
        handshakes.append(await accept_handshake(reader, writer))
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", server.port)
        await asyncio.gather(copy_stream(reader, server_writer), copy_stream(server_reader, writer))

    async with run_tcp_server(handle_connection) as address:
        yield SimpleNamespace(url=f"{scheme}://ann:p%40ss@{address}", handshakes=handshakes)


def build_proxied_request(server):
    return build_request(server, provider={"base_url": f"https://{PROXIED_HOST}/v1"})


def test_untrusted_certificate_is_not_retryable(tls_server):
    error = capture_model_error(tls_server)
    assert ("CERTIFICATE_VERIFY_FAILED" in error.message, error.retryable) == (True, False)


def test_ssl_cert_file_is_trusted_for_long_streams(tls_server, certificate_path, monkeypatch):
    async def call_twice():
        responses = [await send_model_request(build_request(tls_server)) for _ in range(2)]
        return [response.text for response in responses]

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    tls_server.script(
        ScriptedResponse("word " * 300, event_interval_seconds=0.001), ScriptedResponse(["x" * 3_000_000])
    )
    assert asyncio.run(call_twice()) == ["word " * 300, "x" * 3_000_000]
    assert tls_server.accepted == 1


def test_missing_ssl_cert_file_is_invalid_input(tls_server, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    error = capture_model_error(tls_server)
    assert (error.type, "SSL_CERT_FILE" in error.message) == ("invalid_input", True)


def test_system_certificate_store_is_trusted(tls_server, certificate_path, monkeypatch):
    async def get_status():
        async with await create_http_client() as client:
            response = await client.get(f"{tls_server.url}/models")
            return response.status_code

    system_paths = ssl.get_default_verify_paths()._replace(openssl_cafile=str(certificate_path))
    monkeypatch.setattr(ssl, "get_default_verify_paths", lambda: system_paths)
    assert run_model_call(tls_server).text == "Hi"
    assert asyncio.run(get_status()) == 200


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_interrupted_tls_stream_keeps_received_text(tls_server, certificate_path, monkeypatch, scheme):
    async def call_through_proxy():
        async with run_tunnel_proxy(scheme, tls_server) as proxy:
            monkeypatch.setenv("ALL_PROXY", proxy.url)
            await send_model_request(build_proxied_request(tls_server))

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    tls_server.script(ScriptedResponse(["abcd"] * 500, drop_connection=True))
    with pytest.raises(ModelError) as caught:
        asyncio.run(call_through_proxy())
    assert (caught.value.retryable, caught.value.usage["completion_tokens"]) == (True, 500)


def test_http_proxy_receives_absolute_url(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.root)
    assert run_model_call(server, provider={"base_url": "http://models.invalid/v1"}).text == "Hi"
    assert server.requests[0].path == "http://models.invalid/v1/chat/completions"


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks5h"])
def test_all_proxy_tunnels_and_reuses_connection(tls_server, certificate_path, monkeypatch, scheme):
    async def send_requests():
        async with run_tunnel_proxy(scheme, tls_server) as proxy:
            monkeypatch.setenv("ALL_PROXY", proxy.url)
            for _ in range(2):
                await send_model_request(build_proxied_request(tls_server))
            async with await create_http_client() as client:
                await client.get(f"https://{PROXIED_HOST}/v1/models")
            return proxy.handshakes

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    assert asyncio.run(send_requests()) == [(PROXIED_HOST, b"ann:p@ss")] * 2
    assert (tls_server.prompts, len(tls_server.listings)) == (["Hi", "Hi"], 1)


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_unreachable_proxy_is_retryable(server, monkeypatch, scheme):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://ann:secret@127.0.0.1:{closed_socket.getsockname()[1]}")
        error = capture_model_error(server, provider={"base_url": f"https://{PROXIED_HOST}"})
    assert (error.type, error.retryable, "secret" in error.message) == ("unavailable", True, False)


@pytest.mark.parametrize("proxy_url", ["ftp://ann:secret@127.0.0.1", "http://ann:secret@127.0.0.1:99999", "http://"])
def test_invalid_proxy_fails_only_proxied_calls(server, monkeypatch, proxy_url):
    monkeypatch.setenv("ALL_PROXY", proxy_url)
    error = capture_model_error(server, provider={"base_url": f"http://{PROXIED_HOST}"})
    assert (error.type, "secret" in error.message) == ("invalid_input", False)
    assert run_model_call(server).text == "Hi"


@pytest.mark.parametrize(
    ("no_proxy", "url", "is_direct"),
    [
        ("a.invalid, 192.0.2.0/24", "https://192.0.2.7:8000", True),
        ("192.0.2.0/24", "https://198.51.100.7", False),
        ("192.0.2.0/24", "https://a.invalid", False),
        ("2001:db8::/32", "https://[2001:db8::1]", True),
        ("2001:db8::1", "https://[2001:db8::1]:8000", True),
        ("192.0.2.0/99", "https://192.0.2.7", False),
        ("a.invalid", "https://b.a.invalid", True),
        ("a.invalid", "https://ba.invalid", False),
        ("*.a.invalid", "https://b.a.invalid", True),
        ("a.invalid:8000", "https://a.invalid:9000", False),
        ("https://a.invalid", "https://a.invalid:9000", True),
        ("b.invalid,*", "https://a.invalid", True),
    ],
)
def test_no_proxy_matching(monkeypatch, no_proxy, url, is_direct):
    monkeypatch.setenv("HTTPS_PROXY", "proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert select_proxy(httpx.URL(url)) == (None if is_direct else "http://proxy.invalid:3128")


def test_no_proxy_range_bypasses_proxy(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.root)
    monkeypatch.setenv("no_proxy", "127.0.0.0/24")
    with ModelServer(host="127.0.0.2") as direct_server:
        assert run_model_call(direct_server).text == "Hi"
    assert (len(direct_server.requests), server.requests) == (1, [])


@pytest.mark.parametrize("route", ["direct", "http", "socks5"])
def test_before_send_hook_runs_between_connect_and_write(tls_server, certificate_path, monkeypatch, route):
    """This depends on when aiohttp calls `ClientRequest.send`."""
    observations = []

    async def observe_server():
        await asyncio.sleep(0.05)
        observations.append((tls_server.accepted, len(tls_server.requests)))
        if len(observations) != 2:
            raise asyncio.CancelledError

    async def send_requests():
        async with run_tunnel_proxy(route, tls_server) as proxy:
            monkeypatch.setenv("ALL_PROXY", proxy.url)
            request = build_request(tls_server) if route == "direct" else build_proxied_request(tls_server)
            before_send_hook.set(observe_server)
            for _ in range(3):
                with suppress(asyncio.CancelledError):
                    await send_model_request(request)
            await asyncio.sleep(0.05)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate_path))
    asyncio.run(send_requests())
    assert observations == [(1, 0), (2, 0), (2, 1)]
    assert len(tls_server.requests) == 1


def test_download_with_invalid_proxy_is_not_retryable(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "ftp://127.0.0.1")
    with pytest.raises(StepError, match="the proxy URL must have") as caught:
        asyncio.run(download_attachment(server.url, [f"127.0.0.1:{server.port}"]))
    assert (caught.value.type, caught.value.retryable) == ("invalid_input", False)
