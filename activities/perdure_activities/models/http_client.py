"""Sends HTTP requests to model providers.

Requests go directly to an httpx transport, so no cookies are stored and no redirect is followed, which could send an
API key to another host. `httpx.AsyncClient` would also log each URL, whose query may contain a key.
"""

import asyncio
import base64
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import lru_cache

lazy import httpx

from perdure_activities.models.types import ModelError
lazy from perdure_activities.http.aiohttp_transport import AiohttpTransport, CertificateError
lazy from perdure_activities.http.proxies import InvalidProxyError, ProxyRouter, is_valid_port
lazy from perdure_activities.http.tls import get_tls_context

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_HEADER_LINE = re.compile(r"[\w!#$%&'*+.^`|~-]+: [ -~]*", re.ASCII)
_transports: dict[asyncio.AbstractEventLoop, tuple[ProxyRouter, AsyncGenerator[None]]] = {}

before_send_hook: ContextVar[Callable[[], Awaitable[None]] | None] = ContextVar("before_send_hook", default=None)
"""Awaited once the connection is open, just before a request is written. If it raises, the request is not sent."""


@asynccontextmanager
async def stream_request(
    url: str, headers: dict[str, str], body: bytes | None, on_send: Callable[[], None] | None = None
) -> AsyncIterator[httpx.Response]:
    """Send a POST request with `body`, or a GET request without one, and yield the response before its body is read.

    `on_send` is called just before the request is written. Exiting before the response is complete closes the
    connection. Network errors, including those inside the block, are raised as ModelError.
    """

    async def before_send() -> None:
        if hook := before_send_hook.get():
            await hook()
        if on_send:
            on_send()

    request = _build_request(url, headers, body)
    request.extensions["before_send"] = before_send
    transport = await _get_transport()
    try:
        response = await transport.handle_async_request(request)
    except InvalidProxyError as error:
        raise ModelError("invalid_input", f"has invalid proxy settings: {error}") from error
    except httpx.RemoteProtocolError as error:
        raise ModelError("unavailable", f"sent an {error}", retryable=True) from error
    except httpx.RequestError as error:
        message = f"could not be reached at {request.url.netloc.decode()}: {error}"
        connection_error = ModelError("unavailable", message, retryable=not isinstance(error, CertificateError))
        connection_error.status = None
        raise connection_error from error
    try:
        yield response
    except httpx.RequestError as error:
        raise ModelError("unavailable", f"sent an incomplete response: {error}", retryable=True) from error
    finally:
        await response.aclose()


def _build_request(url: str, headers: dict[str, str], body: bytes | None) -> httpx.Request:
    try:
        parsed_url, url_headers = _parse_url(url)
    except (httpx.InvalidURL, ValueError) as error:
        raise ModelError("invalid_input", f"has an invalid URL: {error}") from error
    if parsed_url.scheme == "https":
        _check_tls_settings()
    for name, value in headers.items():
        if not _HEADER_LINE.fullmatch(f"{name}: {value}"):
            raise ModelError("invalid_input", f"has a header that is not valid in HTTP: {name!r}")
    return httpx.Request("POST" if body else "GET", parsed_url, headers={**url_headers, **headers}, content=body)


@lru_cache(maxsize=256)
def _parse_url(url: str) -> tuple[httpx.URL, dict[str, str]]:
    """Return `url` without its credentials, and the header that replaces them."""
    parsed_url = httpx.URL(url)
    if parsed_url.scheme not in ("http", "https") or not parsed_url.host or not is_valid_port(parsed_url.port):
        raise ValueError("expected http:// or https://, a host and a valid port")
    # This raises for an empty or overlong label, as the DNS lookup would.
    parsed_url.raw_host.decode().encode("idna")
    if not parsed_url.userinfo:
        return parsed_url, {}
    credentials = base64.b64encode(f"{parsed_url.username}:{parsed_url.password}".encode()).decode()
    return parsed_url.copy_with(userinfo=b""), {"authorization": f"Basic {credentials}"}


def _check_tls_settings() -> None:
    try:
        get_tls_context()
    except OSError as error:
        message = f"cannot load the certificates in SSL_CERT_FILE or SSL_CERT_DIR: {error}"
        raise ModelError("invalid_input", message) from error


async def _get_transport() -> ProxyRouter:
    """Return the running event loop's transport."""
    loop = asyncio.get_running_loop()
    if loop not in _transports:
        finalizer = _close_transport_at_shutdown(loop)
        _transports[loop] = (ProxyRouter(AiohttpTransport, direct_hosts=_LOOPBACK_HOSTS), finalizer)
        await anext(finalizer)
    transport, _ = _transports[loop]
    return transport


async def _close_transport_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None]:
    """An event loop's only shutdown hook is that it closes its suspended async generators."""
    try:
        yield
    finally:
        transport, _ = _transports.pop(loop)
        await transport.aclose()
