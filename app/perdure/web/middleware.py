"""`SecurityMiddleware`, which checks each request before a route sees it and adds security headers to the response."""

from codecs import BOM_UTF8
from urllib.parse import parse_qsl

from fastapi import FastAPI
from pydantic_core import from_json
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from perdure.access.actors import use_actor
from perdure.web.access import Caller, Forbidden, RoutePolicies, RoutePolicy
from perdure.web.authentication import Authenticator
from perdure.web.callback_masking import mask_response, needs_masking
from perdure.web.errors import build_error_response, build_unauthorized_response, build_validation_response
from perdure_flow.definition.inputs import MAX_FILE_BYTES
from perdure_flow.errors import Fault, SetupError
from perdure_flow.surrogates import replace_lone_surrogates
from perdure_flow.truncation import truncate_for_message

MAX_JSON_BYTES = 32_000_000
_UPLOAD_PATH = "/api/files"
_STATIC_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; media-src blob:; "
    b"font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_COMMON_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"referrer-policy", b"no-referrer")]
_STATIC_HEADERS = [
    *_COMMON_HEADERS,
    (b"content-security-policy", _STATIC_CONTENT_SECURITY_POLICY),
    (b"cache-control", b"no-cache"),
]
_API_HEADERS = [
    *_COMMON_HEADERS,
    (b"content-security-policy", b"default-src 'none'; frame-ancestors 'none'; sandbox"),
    (b"cache-control", b"no-store"),
]


def is_api_path(scope: Scope) -> bool:
    """Return whether the request is for an API route. All other paths are static files, which contain no data."""
    return _is_public_path(scope["path"]) or _is_protected_path(scope["path"])


def _is_public_path(path: str) -> bool:
    """Return whether `path` needs no token. Such a route authenticates its sender and reads its own body."""
    return path.startswith(("/hooks/", "/callbacks/")) or path in ("/healthz", "/readyz")


def _is_protected_path(path: str) -> bool:
    return path.startswith(("/api/", "/v1/")) or path == "/metrics"


class SecurityMiddleware:
    """Rejects a request with a wrong token or role, a NUL in its URL, or a body that is too large or is not JSON."""

    def __init__(self, app: FastAPI, token: str) -> None:
        self._app = app
        self._authenticator = Authenticator(app.state.context, token)
        self._policies = RoutePolicies(app.routes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        path = scope["path"]
        policy = None if _is_public_path(path) else self._policies.find_policy(scope["method"], path)
        needs_token = policy is not None or _is_protected_path(path)
        security_headers = _API_HEADERS if needs_token or _is_public_path(path) else _STATIC_HEADERS

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *security_headers]
            await send(message)

        if not needs_token:
            return await (_check_url(scope) or self._app)(scope, receive, send_with_headers)
        caller_or_error = await self._authorize(scope, policy)
        if isinstance(caller_or_error, Response):
            return await caller_or_error(scope, receive, send_with_headers)
        return await self._handle_request(Request(scope, receive), caller_or_error, send_with_headers)

    async def _authorize(self, scope: Scope, policy: RoutePolicy | None) -> Caller | Response:
        """Return the caller, or an error response unless the request has a bearer token that satisfies `policy`."""
        scheme, _, secret = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secret:
            return build_unauthorized_response("send a token as `Authorization: Bearer TOKEN`")
        try:
            caller = await self._authenticator.find_caller(secret.strip().encode("latin-1"))
            if caller is None:
                return build_unauthorized_response("the token is incorrect, revoked or for another directory")
            if policy is not None:
                policy.check_caller(caller)
        except Forbidden as error:
            return build_error_response(403, str(error))
        except SetupError:  # Its message may name the database, and the sender is not authenticated.
            return build_error_response(503, "the token cannot be checked, because the store is unavailable")
        return caller

    async def _handle_request(self, request: Request, caller: Caller, send: Send) -> None:
        scope = request.scope
        receive = request.receive
        if (error_response := _check_url(scope)) is not None:
            return await error_response(scope, receive, send)
        if request.method not in ("GET", "HEAD"):
            try:
                body_or_error = await _read_and_check_body(request)
            except ClientDisconnect:
                return None
            if isinstance(body_or_error, Response):
                return await body_or_error(scope, receive, send)
            receive = _replay_body(body_or_error, receive)
        request.state.caller = caller
        request.state.context = await self._authenticator.get_context(caller)
        if needs_masking(caller):
            send = mask_response(send)
        with use_actor(caller.actor):
            return await self._app(scope, receive, send)


def _check_url(scope: Scope) -> Response | None:
    """Return an error response if the URL contains NUL, which no name has, and which breaks SQL and file paths."""
    if "\0" in scope["path"]:
        return build_error_response(404, "the URL path contains a NUL character")
    if b"%00" not in scope["query_string"]:
        return None
    parameters = parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True)
    invalid_names = (truncate_for_message(name) for name, value in parameters if "\0" in name + value)
    return build_validation_response(
        422, (Fault("must not contain a NUL character", (name,)) for name in invalid_names)
    )


async def _read_and_check_body(request: Request) -> bytes | Response:
    """Return the body, or an error response. A JSON body is normalised, and its content type is set."""
    is_upload = request.scope["path"] == _UPLOAD_PATH
    max_bytes = MAX_FILE_BYTES if is_upload else MAX_JSON_BYTES
    body = await read_body(request, max_bytes)
    if body is None:
        advice = "" if is_upload else f"; send files to {_UPLOAD_PATH}"
        message = f"is larger than the limit of {max_bytes:,} bytes{advice}"
        return build_validation_response(413, [Fault(message, ("body",))])
    if is_upload or not body:
        return body
    try:
        body = replace_lone_surrogates(body.removeprefix(BOM_UTF8))
        from_json(body, allow_inf_nan=False)  # FastAPI's parser would accept NaN.
    except ValueError as error:
        return build_validation_response(400, [Fault(f"is not valid JSON: {error}", ("body",))])
    # `curl -d` labels its body as a form. Accepting that permits no CSRF, because another site cannot send the token.
    other_headers = [(name, value) for name, value in request.scope["headers"] if name != b"content-type"]
    request.scope["headers"] = [*other_headers, (b"content-type", b"application/json")]
    return body


async def read_body(request: Request, max_bytes: int) -> bytes | None:
    """Return the body, or None as soon as its Content-Length or the chunks received exceed `max_bytes`."""
    if int(request.headers.get("content-length", 0)) > max_bytes:
        return None
    chunks = []
    size_bytes = 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size_bytes += len(chunk)
        if size_bytes > max_bytes:
            return None
    return b"".join(chunks)


def _replay_body(body: bytes, receive: Receive) -> Receive:
    """Return an ASGI `receive` that delivers `body`, which has already been read, and then delegates to `receive`."""
    pending_messages: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_message() -> Message:
        return pending_messages.pop() if pending_messages else await receive()

    return receive_message
