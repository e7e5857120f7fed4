"""Rendering of a request's `body` template, with each value escaped for the body's content type."""

import json
import re
from collections.abc import Callable, Sequence
from email.message import Message
from html import escape
from urllib.parse import quote_plus

from perdure_activities.runtime.scope import TemplateScope
from perdure_flow.conversation.messages import is_file
from perdure_flow.errors import StepError
from perdure_flow.templates.template import Segment

FORM_TYPE = "application/x-www-form-urlencoded"
_JSON_TYPE = re.compile(r".*[/+.-](json|ndjson|jsonl|jsonlines)(-1\.[01])?")
_MARKUP_TYPE = re.compile(r".*[/+](xml|html)")
_JSON_STRING_TOKEN = re.compile(r'\\.|"')
_MARKUP_TOKEN = re.compile(r"<!\[CDATA\[|\]\]>|[<>]")
_INVALID_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_MAX_FILE_PREFIX_CHARACTERS = 1000
"""The JSON of a file value has its `sha256` key within this many characters of its start."""

_Encoder = Callable[[str], str]


def parse_content_type(header: str) -> Message:
    """Return a message that has `header` as its Content-Type. With no valid header, its type is empty."""
    message = Message()
    message.set_default_type("")
    if "/" in header:
        message["Content-Type"] = header
    return message


def is_json_type(media_type: str) -> bool:
    return _JSON_TYPE.fullmatch(media_type) is not None


def is_markup_type(media_type: str) -> bool:
    return _MARKUP_TYPE.fullmatch(media_type) is not None


def render_body(source: str, scope: TemplateScope, content_type: str) -> str:
    """Render the template `source`, escaping each value that does not come from an escaping filter or from `safe`."""
    segments = scope.render_segments(source, for_escaping=True)
    for text, is_value in segments:
        if is_value and _is_file_text(text):
            raise StepError("invalid_input", "a file cannot be a part of `body`; send it alone, or in `multipart`")
    header = parse_content_type(content_type)
    media_type = header.get_content_type()
    if media_type == FORM_TYPE:
        return _join_segments(segments, lambda text: quote_plus(text, errors="replace"))
    if is_json_type(media_type):
        return _join_json(segments)
    if is_markup_type(media_type):
        return _join_markup(segments)
    boundary = header.get_boundary()
    if boundary and any(is_value and f"--{boundary}" in text for text, is_value in segments):
        raise StepError("invalid_input", "a value in `body` contains the multipart boundary; use `multipart` instead")
    return _join_segments(segments, str)


def _is_file_text(text: str) -> bool:
    if not text.startswith(("{", "[{")) or '"sha256"' not in text[:_MAX_FILE_PREFIX_CHARACTERS] or not _is_json(text):
        return False
    value = json.loads(text)
    return is_file(value[0] if isinstance(value, list) else value)


def _join_segments(segments: Sequence[Segment], encode: _Encoder) -> str:
    return "".join(encode(text) if is_value else text for text, is_value in segments)


def _join_json(segments: Sequence[Segment]) -> str:
    """Join `segments` as JSON.

    A value inside quotes is escaped. Outside quotes, it is inserted unchanged if it is JSON, and otherwise as a string.
    """
    parts = []
    in_string = False
    follows_key = False
    for text, is_value in segments:
        if not is_value:
            quote_count = _JSON_STRING_TOKEN.findall(text).count('"')
            if quote_count % 2 == 1:
                in_string = not in_string
        elif in_string:
            text = json.dumps(text, ensure_ascii=False)[1:-1]
        elif not _is_json(text) and (follows_key or not _is_list_fragment(text)):
            text = json.dumps(text, ensure_ascii=False)
        if text.strip():
            follows_key = text.rstrip().endswith(":")
        parts.append(text)
    return "".join(parts)


def _is_list_fragment(text: str) -> bool:
    """Return whether `text` is the separator or the joined items of a list that the template writes."""
    return text.strip() == "," or _is_json(f"[{text}]")


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_constant=int)  # NaN and Infinity are not JSON, and `int` rejects them.
    except ValueError, RecursionError:
        return False
    return True


def _join_markup(segments: Sequence[Segment]) -> str:
    parts = []
    last_token = ">"
    for text, is_value in segments:
        if is_value:
            text = _escape_markup(text, last_token)
        else:
            for token in _MARKUP_TOKEN.findall(text):
                if last_token != "<![CDATA[" or token == "]]>":
                    last_token = token
        parts.append(text)
    return "".join(parts)


def _escape_markup(text: str, last_token: str) -> str:
    if match := _INVALID_XML_CHARACTER.search(text):
        raise StepError(
            "invalid_input", f"a value in `body` contains U+{ord(match[0]):04X}, which XML cannot represent"
        )
    if last_token == "<![CDATA[":
        # The section restarts after a `]`, so that no `]]>` can form, even with the text that follows.
        return re.sub(r"\](?=\]>|>|\]?\Z)", "]]]><![CDATA[", text).replace("\r", "]]>&#13;<![CDATA[")
    # A parser turns a carriage return into a line feed, and in an attribute any whitespace into a space.
    whitespace = "[\r\n\t]" if last_token == "<" else "\r"
    return re.sub(whitespace, lambda match: f"&#{ord(match[0])};", escape(text))
