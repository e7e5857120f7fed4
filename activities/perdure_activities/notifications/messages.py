"""Writing a notification as plain text, for mail and chat services."""

import re
from typing import NamedTuple

from perdure_activities.notifications.payloads import Payload
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

_VERBS = {
    "completed": "completed",
    "failed": "failed",
    "paused": "is paused",
    "waiting": "is waiting for an answer",
    "reminder": "is still waiting",
}
_ZERO_WIDTH_SPACE = "\u200b"
# Several services interpret mentions, tags and links even in plain text. This matches the first character of each.
_MARKUP_START = re.compile(r"(?<![a-z0-9])@|@(?=everyone|here|channel|all\b)|<(?=\S)|\](?=[(\[:])", re.IGNORECASE)


class Message(NamedTuple):
    title: str
    body: str


def format_message(payload: Payload) -> Message:
    """Return the text of `payload`. Its title has only the flow's name, whose characters are restricted."""
    run = payload["run"]
    if payload["type"] == "test":
        lines = [f"This receiver will be notified about the flow {run['flow']}.", payload["url"]]
        return Message(f"Perdure: a test from {run['flow']}", "\n".join(filter(None, lines)))
    verb = _VERBS[payload["type"]]
    if "trigger" in payload:
        summary = f"The trigger {payload['trigger']} could not start a run."
    else:
        summary = f"{'Batch' if 'batch' in payload else 'Run'} {run['id']} {verb}."
    lines = [neutralize_markup(line) for line in (summary, *_list_details(payload))]
    # The link is not last, because a service truncates a long message.
    lines.insert(1, payload["url"] or (run["id"] and neutralize_markup(f"Details: perdure show {run['id']}")))
    return Message(f"Perdure: {run['flow']} {verb}", "\n".join(filter(None, lines)))


def neutralize_markup(text: str) -> str:
    """Return `text` as one short line that contains no control character, mention, tag or labelled link."""
    words = "".join(character if character.isprintable() else " " for character in text).split()
    line = truncate_for_message(" ".join(words), MAX_DETAIL_LENGTH)
    return _MARKUP_START.sub(rf"\g<0>{_ZERO_WIDTH_SPACE}", line)


def _list_details(payload: Payload) -> list[str]:
    """Return the other lines. Each starts with a label, so that its text cannot be a heading or a command."""
    details = []
    batch = payload.get("batch", {})
    if "rows" in batch:
        details.append(f"Rows: {batch['completed']:,} of {batch['rows']:,} completed, {batch['failed']:,} failed")
    if error := payload["run"]["error"]:
        location = f" in {error['node']}" if error.get("node") else ""
        details.append(f"Error{location} ({error['type']}): {error['message']}")
    if payload.get("reason"):
        details.append(f"Reason: {payload['reason']}")
    request = payload.get("request", {})
    if request:
        others = f", and at least {payload['request_count'] - 1:,} more" if payload["request_count"] > 1 else ""
        details.append(f"Node: {request['node']}{others}")
    if request.get("expires"):
        details.append(f"Expires: {request['expires']}")
    if request.get("message"):
        details.append(f"Request: {request['message']}")
    return details
