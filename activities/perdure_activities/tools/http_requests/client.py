"""Sending of a flow's HTTP request, with redirects, a size limit and tracking of uncertain outcomes."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import httpx

from perdure_activities.http.client import create_http_client
from perdure_activities.http.status import classify_status, is_retryable_status, parse_retry_after
from perdure_activities.secrets.redaction import Redactor
from perdure_activities.tools.http_requests.response_body import decode_text, parse_json
from perdure_activities.tools.output_format import format_error_detail
from perdure_activities.tools.shutdown import call_on_shutdown
from perdure_flow.errors import ErrorType, StepError
from perdure_flow.templates.jinja_environment import to_text

MAX_RESPONSE_BYTES = 64 * 2**20
MAX_REDIRECTS = 10
SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
SUCCESS_STATUSES = range(200, 300)
_MAX_IDLE_CLIENTS = 32
_MAX_PORT = 65_535
# Any other header may contain a credential, so only these follow a redirect to another origin.
_PUBLIC_HEADERS = {"host", "user-agent", "accept", "accept-encoding", "content-type", "content-length"}
# A gateway lost its connection to the server, or timed out on it. 520 and 524 are Cloudflare's codes for these.
_GATEWAY_STATUSES = (502, 504, 520, 524)
_UNSENT_ERRORS = (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError, httpx.UnsupportedProtocol)
_idle_clients: dict[asyncio.AbstractEventLoop, list[httpx.AsyncClient]] = {}
_is_sending = ContextVar("is_sending", default=False)
# httpx logs each URL at the level INFO, and a step's URL may contain a secret.
logging.getLogger("httpx").addFilter(lambda _record: not _is_sending.get())


@dataclass(frozen=True)
class HttpResult:
    status: int
    headers: dict[str, str]
    text: str
    """Empty if the body `is_binary`."""
    data: Any
    content: bytes
    is_binary: bool
    url_path: str
    """The percent-encoded path of the last request, or empty if the URL is a secret."""


@dataclass
class _DeliveryState:
    """Whether a server may have processed a request, across all its redirects."""

    is_pending: bool = False
    """The latest request has no response yet."""
    is_accepted: bool = False
    """The status of at least one response indicates that the request may have been processed."""

    @property
    def may_have_effect(self) -> bool:
        return self.is_pending or self.is_accepted


async def send_request(
    method: str,
    url: str,
    *,
    query: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    json_body: Any = None,
    body: str | bytes | None = None,
    parts: Sequence[tuple[str, Any]] = (),
    ok_status: Collection[int] | None = None,
    idempotency_key: str | None = None,
    url_secret_name: str | None = None,
    has_secret_body: bool = False,
) -> HttpResult:
    """Send a request, follow its redirects and return the response. There is no timeout: cancel the task instead.

    Raise `StepError` for a transport error or a status that is not in `ok_status`. The error is `uncertain` if the
    server may have processed the request. If `url` is a secret, errors show `url_secret_name` instead of it and of its
    path. A body that `has_secret_body` is not redirected to another origin.
    """
    ok_status = ok_status or SUCCESS_STATUSES
    request = _build_request(method.upper(), url, query or {}, headers or {}, json_body, body, parts)
    if idempotency_key and request.method not in SAFE_METHODS:
        request.headers.setdefault("Idempotency-Key", idempotency_key)
    public_url = request.url.copy_with(userinfo=b"", query=None, fragment=None)
    label = f"{request.method} {f'[secret {url_secret_name}]' if url_secret_name else public_url}"
    delivery = _DeliveryState()
    try:
        async with (
            _acquire_client() as client,
            aclosing(
                await _send_with_redirects(
                    client,
                    request,
                    ok_status,
                    label,
                    delivery,
                    has_secret_url=url_secret_name is not None,
                    has_secret_body=has_secret_body,
                )
            ) as response,
        ):
            content = await _read_body(response, label)
        text = decode_text(content, response.headers)
        status = response.status_code
        if status not in ok_status:
            # An error page often quotes the path, which is the credential of a chat service's webhook.
            redactor = Redactor({url_secret_name: request.url.path.strip("/")} if url_secret_name else {})
            message = f"{label} returned HTTP {status}{format_error_detail(redactor.redact_text(text or ''))}"
            raise create_status_error(status, response.headers, message)
    except StepError as error:
        error.uncertain = delivery.may_have_effect
        raise
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        if isinstance(error, _UNSENT_ERRORS):
            delivery.is_pending = False
        is_transient = isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError | httpx.TimeoutException)
        message = f"{label} failed: {str(error) or type(error).__name__}"
        error_type: ErrorType = "unavailable" if is_transient else "http"
        raise StepError(error_type, message, retryable=is_transient, uncertain=delivery.may_have_effect) from error
    return HttpResult(
        status=status,
        headers=dict(response.headers),
        text=text or "",
        data=parse_json(text or ""),
        content=content,
        is_binary=text is None,
        url_path="" if url_secret_name else response.url.raw_path.decode().partition("?")[0],
    )


def list_fields(fields: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the `(name, value)` pairs of a query or a form. A list repeats its name, and None is omitted."""
    return [
        (name, item)
        for name, value in fields.items()
        for item in (value if isinstance(value, list) else [value])
        if item is not None
    ]


@call_on_shutdown
async def close_clients() -> None:
    """Close the running event loop's idle connections."""
    for client in _idle_clients.pop(asyncio.get_running_loop(), []):
        await client.aclose()


def encode_headers(headers: Mapping[str, str]) -> dict[bytes, bytes]:
    """Validate `headers` and return them as bytes. An error never includes a value, which may be a secret."""
    for name, value in headers.items():
        if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
            raise StepError("invalid_input", f"{name!r} is not a valid header name")
        if re.search(r"[\x00-\x08\x0a-\x1f\x7f]", value.strip()):
            raise StepError("invalid_input", f"the header {name} contains a line break or another control character")
    return {name.encode(): value.strip().encode(errors="replace") for name, value in headers.items()}


def _build_request(
    method: str,
    url: str,
    query: Mapping[str, Any],
    headers: Mapping[str, str],
    json_body: Any,
    body: str | bytes | None,
    parts: Sequence[tuple[str, Any]],
) -> httpx.Request:
    request_headers = httpx.Headers({"User-Agent": "perdure", "Accept": "*/*", "Accept-Encoding": "gzip, deflate"})
    request_headers.update(httpx.Headers(encode_headers(headers)))
    query_pairs = tuple((name, to_text(value)) for name, value in list_fields(query))
    try:
        request_url = httpx.URL(url)
        if query_pairs:
            # httpx's own `params` would replace the query that the URL already has.
            encoded_query = str(httpx.QueryParams(query_pairs)).encode()
            request_url = request_url.copy_with(query=b"&".join(filter(None, (request_url.query, encoded_query))))
        if (
            request_url.scheme not in ("http", "https")
            or not request_url.host
            or not 0 <= (request_url.port or 0) <= _MAX_PORT
        ):
            raise httpx.InvalidURL("the URL needs http:// or https://, a host and a valid port")
        return httpx.Request(
            method, request_url, headers=request_headers, json=json_body, content=body, files=parts or None
        )
    except (httpx.InvalidURL, ValueError) as error:
        raise StepError("invalid_input", f"invalid request: {error}") from error


async def _send_with_redirects(
    client: httpx.AsyncClient,
    request: httpx.Request,
    ok_status: Collection[int],
    label: str,
    delivery: _DeliveryState,
    *,
    has_secret_url: bool,
    has_secret_body: bool,
) -> httpx.Response:
    for _ in range(MAX_REDIRECTS + 1):
        delivery.is_pending = True
        with _is_sending.set(True):
            response = await client.send(request, stream=True)
        delivery.is_pending = False
        delivery.is_accepted |= response.status_code in ok_status or _may_have_effect(request, response.status_code)
        next_request = response.next_request
        if next_request is None or response.status_code in ok_status:
            return response
        await response.aclose()
        if response.status_code == HTTPStatus.MOVED_PERMANENTLY and next_request.method != request.method:
            # Redirected as a GET, the request would appear to succeed although its body was not delivered.
            location = next_request.url.copy_with(userinfo=b"", query=None, fragment=None)
            if has_secret_url:
                raise StepError("http", f"{label} has moved to a URL at {location.copy_with(path='')}; use that URL")
            raise StepError("http", f"{label} has moved to {location}; use that URL")
        if not _is_same_origin(request.url, next_request.url):
            if has_secret_body and next_request.method == request.method:
                raise StepError("http", f"{label} redirects to {next_request.url.host}, but its body has a secret")
            for name in set(next_request.headers) - _PUBLIC_HEADERS:
                del next_request.headers[name]
        request = next_request
    raise StepError("http", f"{label} was redirected more than {MAX_REDIRECTS} times")


def _may_have_effect(request: httpx.Request, status: int) -> bool:
    # After a POST, 302 and 303 point to its result; the other redirects ask for the request to be sent again.
    if status in (HTTPStatus.FOUND, HTTPStatus.SEE_OTHER):
        return request.method not in SAFE_METHODS
    return status < HTTPStatus.MULTIPLE_CHOICES or status in _GATEWAY_STATUSES


def _is_same_origin(original_url: httpx.URL, redirect_url: httpx.URL) -> bool:
    """Return whether the redirect keeps the host and port, and keeps the scheme or upgrades it to HTTPS."""
    has_same_address = (original_url.host, original_url.port) == (redirect_url.host, redirect_url.port)
    return has_same_address and redirect_url.scheme in (original_url.scheme, "https")


async def _read_body(response: httpx.Response, label: str) -> bytes:
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > MAX_RESPONSE_BYTES:
            raise StepError("limit", f"{label} returned more than {MAX_RESPONSE_BYTES // 2**20} MB")
    return bytes(content)


def create_status_error(status: int, headers: Mapping[str, str], message: str) -> StepError:
    """Return the error for a response whose `status` is not accepted."""
    error = StepError(
        classify_status(status, default="http"),
        message,
        retryable=is_retryable_status(status),
        retry_after_seconds=parse_retry_after(headers.get("retry-after", "")),
        uncertain=status in _GATEWAY_STATUSES,
    )
    error.status = status
    return error


@asynccontextmanager
async def _acquire_client() -> AsyncIterator[httpx.AsyncClient]:
    """Yield a client for the exclusive use of one request. httpx's pool takes quadratic time when it is shared."""
    idle_clients = _idle_clients.setdefault(asyncio.get_running_loop(), [])
    client = idle_clients.pop() if idle_clients else await create_http_client()
    try:
        yield client
    finally:
        # The next request may belong to another run.
        client.cookies.clear()
        if len(idle_clients) < _MAX_IDLE_CLIENTS:
            idle_clients.append(client)
        else:
            await client.aclose()
