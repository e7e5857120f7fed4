"""Sends a model request, and reads its streamed or non-streamed response into a draft."""

import asyncio
import time
from http import HTTPStatus
from typing import Any

lazy import httpx

from perdure_activities.http.sse import EventParser
from perdure_activities.models.error_classification import classify_error, find_embedded_error
from perdure_activities.models.http_client import stream_request
from perdure_activities.models.json_parsing import parse_provider_json
from perdure_activities.models.protocol import Protocol
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.types import JsonObject, ModelError
from perdure_flow.surrogates import serialize_json

MAX_RESPONSE_BYTES = 256 * 2**20
MAX_REQUESTS = 32
"""The limit for one response that the provider asks to have continued."""
# After the last event, a server has this long to end the response so that its connection can be reused.
_END_OF_STREAM_TIMEOUT_SECONDS = 0.5
_EVENT_STREAM_PREFIXES = (b"data:", b"event:", b":")


async def receive_response(url: str, headers: dict[str, str], body: JsonObject, protocol: Protocol) -> tuple[str, str]:
    """Send `body` and any continuation requests, fill `protocol.draft`, and return its reasoning and text."""
    draft = protocol.draft
    next_body: JsonObject | None = body
    try:
        while next_body is not None:
            try:
                await _send_and_read(url, headers, serialize_json(next_body), protocol)
            except ModelError as error:
                next_body = protocol.build_continuation(body) if error.retryable else None
                if next_body is None:
                    raise
                draft.estimate_missing_usage()
            else:
                next_body = protocol.build_continuation(body)
            if next_body is not None:
                draft.start_continuation()
                if len(draft.earlier_usage) >= MAX_REQUESTS:
                    raise ModelError("limit", f"had not finished its response after {MAX_REQUESTS} requests")
        protocol.conclude()
        return draft.close()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        message = f"sent a response that violates its protocol ({type(error).__name__}: {error})"
        raise ModelError("unavailable", message, retryable=True) from error


async def fetch_json(url: str, headers: dict[str, str], body: bytes | None = None) -> Any:
    """Send a request to a provider, and return the JSON object in its response. Raise ModelError on failure."""
    async with stream_request(url, headers, body) as response:
        return _require_json_object(_parse_json_or_text(await _read_body(response)))


async def _send_and_read(url: str, headers: dict[str, str], body: bytes, protocol: Protocol) -> None:
    draft = protocol.draft
    status = None
    try:
        async with stream_request(url, headers, body, draft.mark_sent) as response:
            status = response.status_code
            draft.received_at = time.monotonic()
            protocol.read_headers(response.headers)
            is_streamed = await _read_response(response, protocol)
    except ModelError as error:
        is_interrupted = status == HTTPStatus.OK and isinstance(error.__cause__, httpx.RequestError)
        draft.is_billable = is_interrupted or draft.count_output_bytes() > 0
        raise
    _check_complete(protocol, is_streamed=is_streamed)
    if not (draft.ended and draft.tokens):
        # Some servers report no usage, and a stream can be interrupted between its finish reason and its usage.
        draft.estimate_missing_usage()


async def _read_response(response: httpx.Response, protocol: Protocol) -> bool:
    """Read the body of `response` into the draft, and return whether it was an event stream."""
    if response.status_code == HTTPStatus.OK and "event-stream" in response.headers.get("content-type", ""):
        await _read_stream(response, protocol)
        return True
    content = await _read_body(response, protocol.draft)
    # Some servers send an event stream with another content type.
    if content.lstrip().startswith(_EVENT_STREAM_PREFIXES):
        _read_events(EventParser().feed(content + b"\n\n"), protocol)
        return True
    protocol.read_whole(_require_json_object(_parse_json_or_text(content)))
    protocol.draft.ended = True
    return False


def _check_complete(protocol: Protocol, *, is_streamed: bool) -> None:
    draft = protocol.draft
    if draft.finish:
        return
    message = "ended its response before it was complete"
    if draft.ended and draft.started:
        # A gateway can send the terminal marker after its upstream connection failed.
        if not (is_streamed and protocol.has_finish_reason and protocol.prompt.profile.sends_finish_reason):
            return
        message += " (no finish reason; if this server never sends one, set `profile: no-finish-reason`)"
    raise ModelError("unavailable", message, retryable=True)


async def _read_body(response: httpx.Response, draft: ResponseDraft | None = None) -> bytes:
    """Return the complete body of `response`, or raise ModelError if its status is not 2xx."""
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if draft is not None:
            draft.received_at = time.monotonic()
        _check_size(len(content))
    if response.is_success:
        return bytes(content)
    location = response.headers.get("location") if response.is_redirect else None
    error = f"the endpoint has moved to {location}" if location else _parse_json_or_text(bytes(content))
    raise classify_error(error, response.status_code, response.headers)


async def _read_stream(response: httpx.Response, protocol: Protocol) -> None:
    parser = EventParser()
    draft = protocol.draft
    size_bytes = 0
    read_error = None
    try:
        async with asyncio.timeout(None) as timeout:
            async for chunk in response.aiter_bytes():
                draft.received_at = time.monotonic()
                size_bytes += len(chunk)
                _check_size(size_bytes)
                _read_events(parser.feed(chunk), protocol)
                draft.flush()
                if draft.ended and timeout.when() is None:
                    timeout.reschedule(asyncio.get_running_loop().time() + _END_OF_STREAM_TIMEOUT_SECONDS)
    except (httpx.RequestError, TimeoutError) as error:
        read_error = error
    # The last event may lack its blank line.
    _read_events([event for event in parser.feed(b"\n\n") if _is_complete_event(*event)], protocol)
    if read_error and not (draft.finish or draft.ended):
        raise read_error


def _is_complete_event(data: bytes, is_error: bool) -> bool:
    return is_error or data.strip() == b"[DONE]" or isinstance(_parse_json_or_text(data), dict)


def _read_events(events: list[tuple[bytes, bool]], protocol: Protocol) -> None:
    # This loop runs once per token, so the attributes are looked up in advance.
    parse_text_delta = protocol.parse_text_delta
    text_fragments = protocol.draft.text
    for data, is_error in events:
        if not is_error and (text := parse_text_delta(data)) is not None:
            text_fragments.append(text)
            continue
        event = _parse_json_or_text(data)
        if is_error:
            raise classify_error(event)
        if event == "[DONE]":
            protocol.draft.ended = True
        elif event or isinstance(event, dict):
            protocol.read_event(_require_json_object(event))


def _parse_json_or_text(data: bytes) -> Any:
    try:
        return parse_provider_json(data)
    except ValueError, RecursionError:
        return data.decode(errors="replace").strip()


def _require_json_object(value: Any) -> JsonObject:
    """Return `value` if it is a JSON object that contains no error. Otherwise raise ModelError."""
    if not isinstance(value, dict):
        raise ModelError("unavailable", f"sent a response that is not a JSON object: {value}", retryable=True)
    if error := find_embedded_error(value):
        raise classify_error(error)
    return value


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_RESPONSE_BYTES:
        raise ModelError("limit", f"sent a response that is larger than {MAX_RESPONSE_BYTES // 2**20} MB")
