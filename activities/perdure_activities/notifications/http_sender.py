"""Sending a notification as a JSON POST, signed as Standard Webhooks specifies."""

import os
import socket
import ssl
from datetime import UTC, datetime
from http import HTTPStatus

import httpx
from standardwebhooks import Webhook

from perdure_activities.http.client import create_http_transport
from perdure_activities.http.proxies import InvalidProxyError
from perdure_activities.http.status import parse_retry_after
from perdure_activities.notifications.errors import DeliveryError
from perdure_activities.notifications.payloads import Payload
from perdure_activities.notifications.routes import Destination
from perdure_flow.surrogates import serialize_json


async def post_payload(destination: Destination, message_id: str, payload: Payload) -> None:
    """Send `payload`, and raise DeliveryError unless the status is 2xx. The response's body is never read."""
    try:
        request = _build_request(destination, message_id, payload)
        # An `httpx.AsyncClient` would log the URL.
        async with await create_http_transport() as transport:
            response = await transport.handle_async_request(request)
            await response.aclose()
    except (httpx.HTTPError, httpx.InvalidURL, OSError, UnicodeError) as error:
        raise DeliveryError(_describe_error(error)) from None
    if response.is_success:
        return
    message = f"the receiver responded with status {response.status_code}"
    if response.status_code == HTTPStatus.GONE:
        raise DeliveryError(f"{message}, so it is not retried", is_final=True)
    if response.is_redirect:
        message += "; redirects are not followed, so use the final URL"
    elif response.status_code == HTTPStatus.BAD_REQUEST:
        message += "; a chat service needs its Apprise URL, such as slack://..., instead of its https URL"
    raise DeliveryError(message, retry_after_seconds=parse_retry_after(response.headers.get("retry-after", "")))


def _build_request(destination: Destination, message_id: str, payload: Payload) -> httpx.Request:
    content = serialize_json(payload)
    now = datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "user-agent": "perdure",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if destination.secret is not None:
        headers["webhook-signature"] = Webhook(destination.secret).sign(message_id, now, content)
    request = httpx.Request("POST", destination.url, headers=headers, content=content)
    if request.url.userinfo:
        return next(httpx.BasicAuth(request.url.username, request.url.password).auth_flow(request))
    return request


def _describe_error(error: BaseException) -> str:
    """Describe `error` by its cause, because its own message may quote the URL's host."""
    if isinstance(error, InvalidProxyError):
        return str(error)
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "the receiver's TLS certificate is not valid"
        if isinstance(cause, ssl.SSLError):
            return f"the TLS connection failed: {cause.reason}"
        if isinstance(cause, socket.gaierror):
            return "the receiver's host name cannot be resolved"
        if isinstance(cause, OSError) and cause.errno:
            return f"the connection failed: {os.strerror(cause.errno)}"
        cause = cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause.__cause__ or cause.__context__
    return f"the request failed: {type(error).__name__}"
