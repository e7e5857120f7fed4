"""An httpx transport on aiohttp's connection pool, for model calls.

A model's stream has one HTTP chunk per token. httpx's default transport parses each chunk in several layers of Python,
which would take most of a call's CPU time. aiohttp parses in C, and one read returns all the chunks that have arrived.
"""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, cast

import aiohttp
import httpx
import yarl
from aiohttp.connector import Connection
from aiohttp.http import HttpProcessingError
lazy import aiohttp_socks

from perdure_activities.http.sockets import KEEPALIVE_OPTIONS
from perdure_activities.http.tls import get_tls_context

CONNECT_TIMEOUT_SECONDS = 30
IDLE_TIMEOUT_SECONDS = 30
# A server that closes a connection later than this has probably started to process the request.
_MAX_RESEND_DELAY_SECONDS = 5
_WATCHDOG_INTERVAL_SECONDS = 1
_MAX_HEADER_BYTES = 2**18
_MAX_HEADER_COUNT = 1000
_DEFAULT_SOCKS_PORT = 1080
_AUTOMATIC_HEADERS = ("Accept", "Accept-Encoding", "Content-Type", "User-Agent")


class CertificateError(httpx.ConnectError):
    """The server's certificate could not be verified."""


@dataclass(slots=True)
class _SendState:
    """The progress of one attempt to send a request."""

    before_send: Callable[[], Awaitable[None]] | None
    connect_timeout: asyncio.Timeout
    is_connection_reused: bool = False
    sent_at: float | None = None
    """The event loop's time."""

    @property
    def can_resend(self) -> bool:
        """Whether a failure now may only mean that the server had already discarded the idle connection."""
        if not self.is_connection_reused or self.sent_at is None:
            return False
        return asyncio.get_running_loop().time() - self.sent_at < _MAX_RESEND_DELAY_SECONDS

    async def attach_to_request(
        self, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """An aiohttp middleware, which is the only way to pass a value to a `request_class`."""
        cast(_HookedRequest, request).send_state = self
        return await handler(request)


class _HookedRequest(aiohttp.ClientRequest):
    """Awaits `before_send`. If a trace signal did that and it raised, aiohttp would leave the connection open."""

    send_state: _SendState

    async def send(self, conn: Connection) -> aiohttp.ClientResponse:
        state = self.send_state
        state.connect_timeout.reschedule(None)
        if state.before_send:
            await state.before_send()
        state.sent_at = asyncio.get_running_loop().time()
        return await super().send(conn)


class _AbortingResponse(aiohttp.ClientResponse):
    def close(self) -> None:
        """Discard unsent data. A graceful close would finish uploading a cancelled request, which is then billed."""
        if self.connection is not None and self.connection.transport is not None:
            self.connection.transport.abort()
        super().close()


class _StaleConnectionError(Exception):
    """The server closed a reused connection when it received the request."""


class AiohttpTransport(httpx.AsyncBaseTransport):
    """Sends requests directly, or through an HTTP or SOCKS `proxy`. An instance belongs to one event loop.

    The request extension `before_send` is awaited once the connection is open, just before the request is written.
    If it raises, the request is not sent.
    """

    def __init__(self, proxy: httpx.Proxy | None = None) -> None:
        self._proxy = proxy
        self._sessions: list[aiohttp.ClientSession] = []

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        """Send `request`. If the server rejects a reused connection, send it once more on a new connection."""
        try:
            response = await self._send(self._pooled_session, request)
        except _StaleConnectionError:
            # The other idle connections are probably stale too.
            response = await self._send(self._unpooled_session, request)
        return httpx.Response(response.status, headers=response.raw_headers, stream=_ResponseStream(response))

    async def aclose(self) -> None:
        for session in self._sessions:
            await session.close()

    @cached_property
    def _pooled_session(self) -> aiohttp.ClientSession:
        return self._create_session(keepalive_timeout=IDLE_TIMEOUT_SECONDS)

    @cached_property
    def _unpooled_session(self) -> aiohttp.ClientSession:
        return self._create_session(force_close=True)

    async def _send(self, session: aiohttp.ClientSession, request: httpx.Request) -> aiohttp.ClientResponse:
        url = _convert_url(request.url.raw_scheme, request.url.netloc, request.url.raw_path)
        uses_tls = url.scheme == "https" or (self._proxy is not None and self._proxy.url.scheme == "https")
        tls_context = get_tls_context() if uses_tls else None
        state = _SendState(request.extensions.get("before_send"), asyncio.timeout(CONNECT_TIMEOUT_SECONDS))
        try:
            async with state.connect_timeout:
                response = await session.request(
                    request.method,
                    url,
                    headers=request.headers.multi_items(),
                    data=request.content or None,
                    allow_redirects=False,
                    ssl=tls_context or True,
                    trace_request_ctx=state,
                    middlewares=(state.attach_to_request,),
                )
        except _get_network_errors() as error:
            if state.can_resend and _is_closed_before_response(error):
                raise _StaleConnectionError from error
            if isinstance(error, ssl.SSLCertVerificationError):
                raise CertificateError(str(error)) from error
            if isinstance(error, aiohttp.ClientResponseError) and state.sent_at is not None:
                raise httpx.RemoteProtocolError(_describe_error(error)) from error
            error_class = httpx.ConnectError if state.sent_at is None else httpx.ReadError
            raise error_class(_describe_error(error)) from error
        # Some servers send a 408 response on an idle connection before they close it.
        if response.status == HTTPStatus.REQUEST_TIMEOUT and state.can_resend:
            response.close()
            raise _StaleConnectionError
        if response.status == HTTPStatus.SWITCHING_PROTOCOLS:
            response.close()
            raise httpx.RemoteProtocolError("invalid HTTP response: an upgrade that was not requested")
        return response

    def _create_session(self, **pool_options: Any) -> aiohttp.ClientSession:
        proxy = self._proxy
        http_proxy_url = None
        connector: aiohttp.BaseConnector
        if proxy is not None and proxy.url.scheme.startswith("socks"):
            username, password = proxy.auth or (None, None)
            port = proxy.url.port or _DEFAULT_SOCKS_PORT
            connector = aiohttp_socks.ProxyConnector(
                proxy.url.host, port, username=username, password=password, rdns=True, limit=0, **pool_options
            )
        else:
            connector = aiohttp.TCPConnector(socket_factory=_create_socket, limit=0, **pool_options)
            http_proxy_url = _get_proxy_url(proxy) if proxy else None
        trace_config = aiohttp.TraceConfig()
        trace_config.on_connection_reuseconn.append(_on_connection_reused)
        session = aiohttp.ClientSession(
            connector=connector,
            request_class=_HookedRequest,
            response_class=_AbortingResponse,
            proxy=http_proxy_url,
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=_AUTOMATIC_HEADERS,
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
            max_headers=_MAX_HEADER_COUNT,
            trace_configs=[trace_config],
        )
        self._sessions.append(session)
        return session


class _ResponseStream(httpx.AsyncByteStream):
    """A response body. Do not suspend between reads: if the connection fails, aiohttp discards the unread data."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self._watchdog: asyncio.TimerHandle | None = None
        self._watch_connection(was_closed=False)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while data := await self._response.content.readany():
                yield data
        except _get_network_errors() as error:
            raise httpx.ReadError(_describe_error(error)) from error

    async def aclose(self) -> None:
        """Close the connection if the response is incomplete. Otherwise it is already back in the pool."""
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._response.close()

    def _watch_connection(self, was_closed: bool) -> None:
        """Fail the read if the body is still incomplete a while after the connection closed.

        When aiohttp 3.14 finds a malformed chunk, it closes the connection but leaves the reader waiting.
        """
        connection = self._response.connection
        if connection is None:
            return
        if was_closed:
            self._response.content.set_exception(HttpProcessingError(message="malformed chunk"))
            return
        loop = asyncio.get_running_loop()
        self._watchdog = loop.call_later(_WATCHDOG_INTERVAL_SECONDS, self._watch_connection, connection.closed)


async def _on_connection_reused(session: aiohttp.ClientSession, context: SimpleNamespace, params: object) -> None:
    context.trace_request_ctx.is_connection_reused = True


def _create_socket(address_info: aiohttp.AddrInfoType) -> socket.socket:
    family, socket_type, protocol, *_ = address_info
    new_socket = socket.socket(family, socket_type, protocol)
    for option in KEEPALIVE_OPTIONS:
        new_socket.setsockopt(*option)
    return new_socket


@lru_cache(maxsize=256)
def _convert_url(scheme: bytes, netloc: bytes, path_and_query: bytes) -> yarl.URL:
    return yarl.URL((scheme + b"://" + netloc + path_and_query).decode(), encoded=True)


def _get_proxy_url(proxy: httpx.Proxy) -> yarl.URL:
    url = yarl.URL(str(proxy.url))
    if proxy.auth is None:
        return url
    username, password = proxy.auth
    return url.with_user(username).with_password(password)


def _get_network_errors() -> tuple[type[Exception], ...]:
    """A function, so that `aiohttp_socks` is imported only when it is needed."""
    socks_errors = (aiohttp_socks.ProxyError, aiohttp_socks.ProxyConnectionError, aiohttp_socks.ProxyTimeoutError)
    return (aiohttp.ClientError, HttpProcessingError, OSError, EOFError, *socks_errors)


def _is_closed_before_response(error: Exception) -> bool:
    if isinstance(error, aiohttp.ServerDisconnectedError):
        # `message` is the incomplete response, if any of it arrived.
        return isinstance(error.message, str)
    return isinstance(error, aiohttp.ClientOSError | aiohttp.ClientConnectionResetError)


def _describe_error(error: Exception) -> str:
    """Return the cause of `error` without its URL, which may contain a password."""
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy returned HTTP {error.status}"
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return f"invalid HTTP response: {' '.join(error.message.split())}"
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):
        return "the server closed the connection"
    if isinstance(error, TimeoutError):
        return "the connection timed out"
    return str(error) or type(error).__name__
