"""Sending a notification through Apprise."""

import asyncio
import logging
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

lazy from apprise import Apprise, NotifyFormat, NotifyType
lazy from apprise.conversion import text_to_markdown

from perdure_activities.notifications.errors import DeliveryError
from perdure_activities.notifications.messages import format_message
from perdure_activities.notifications.payloads import Payload
from perdure_activities.notifications.routes import compute_digest
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

_SEVERITIES = {"failed": "failure", "paused": "warning", "completed": "success"}
_URL_SEPARATOR = re.compile(r"[:/@?&=#,\s]+")
_QUERY_KEY = re.compile(r"(^|&)[\w+:-]+=")
_TARGET_DIGEST_LENGTH = 8
"""Too short to recover a target from, such as a device's token."""
_captured_warnings: ContextVar[list[str] | None] = ContextVar("captured_warnings", default=None)


def _capture_record(record: logging.LogRecord) -> bool:
    """Keep the records of a delivery out of the log, since they may quote its URL. Other callers are unaffected."""
    warnings = _captured_warnings.get()
    if warnings is not None and record.levelno >= logging.WARNING:
        warnings.append(record.getMessage())
    return warnings is None


logging.getLogger("apprise").addFilter(_capture_record)


async def send_message(url: str, payload: Payload, accepted_targets: list[str]) -> None:
    """Send the text of `payload` to the Apprise URL `url`. Raise DeliveryError unless all of its targets accept it.

    A target, such as a mail address, is skipped if its digest is in `accepted_targets`, and is appended if it accepts.
    """
    result: Future[str | None] = Future()
    result.set_running_or_notify_cancel()
    # Apprise blocks and cannot be interrupted. A pool's thread would delay the exit of the process after a timeout.
    threading.Thread(
        target=lambda: result.set_result(_notify(url, payload, accepted_targets)), name="apprise", daemon=True
    ).start()
    if (error_message := await asyncio.wrap_future(result)) is not None:
        raise DeliveryError(truncate_for_message(_remove_url_parts(error_message, url), MAX_DETAIL_LENGTH))


def _notify(url: str, payload: Payload, accepted_targets: list[str]) -> str | None:
    """Send the message, and return None or the reason why it failed."""
    warnings: list[str] = []
    _captured_warnings.set(warnings)
    try:
        message = format_message(payload)
        severity = NotifyType(_SEVERITIES.get(payload["type"], "info"))
        service = Apprise.instantiate(url)
        assert service is not None
        _track_targets(service, accepted_targets)
        is_markdown = service.resolve_format(NotifyFormat.TEXT) == NotifyFormat.MARKDOWN
        body = _convert_to_markdown(message.body, payload["url"]) if is_markdown else message.body
        body_format = NotifyFormat.MARKDOWN if is_markdown else NotifyFormat.TEXT
        if service.notify(body=body, title=message.title, notify_type=severity, body_format=body_format):
            return None
    except Exception as error:
        return f"Apprise failed with {type(error).__name__}"
    return warnings[0].rstrip(".") if warnings else "the service did not accept the message"


def _track_targets(service: Any, accepted_targets: list[str]) -> None:
    """Override the methods by which a plugin skips targets in a retry, since Apprise's own last for only one call."""
    skipped_targets = set(accepted_targets)

    def digest_target(key: object, per_message: bool) -> str:
        # The slot also identifies the part of a message that `overflow=split` has divided.
        return compute_digest(repr(service._slot(key, per_message)))[:_TARGET_DIGEST_LENGTH]

    service.is_delivered = lambda key, per_message=False: digest_target(key, per_message) in skipped_targets
    service.mark_delivered = lambda key, per_message=False: accepted_targets.append(digest_target(key, per_message))


def _convert_to_markdown(text: str, link: str | None) -> str:
    """Escape each line of `text` but `link`, which Apprise's own conversion would break by escaping it too."""
    escape: Callable[[str], str] = text_to_markdown
    return "\n\n".join(f"[Open in Perdure]({link})" if line == link else escape(line) for line in text.splitlines())


def _remove_url_parts(text: str, url: str) -> str:
    """Replace each part of `url` but its scheme and the keys of its query, since any of them may be a token."""
    path, _, query = url.partition("://")[2].partition("?")
    location = f"{path}?{_QUERY_KEY.sub('&', query)}"
    parts = _URL_SEPARATOR.split(location)
    all_parts = {*parts, *map(unquote, parts), *_URL_SEPARATOR.split(unquote(location))} - {""}
    pattern = "|".join(map(re.escape, sorted(all_parts, key=len, reverse=True)))
    return re.sub(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", "***", text, flags=re.IGNORECASE) if pattern else text
