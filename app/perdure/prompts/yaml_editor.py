"""Replacing one string in a YAML or JSON file while preserving every other byte.

Several scalar styles are tried in order. The first result that parses to the expected data is used.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events

from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import FlowError, UsageError
from perdure_flow.loader.document import parse_document
from perdure_flow.loader.prompt_files import replace_at_path

_ANCHORS_AND_TAGS = re.compile(r"(?:[&!]\S*\s+(?:#.*\s+)*)*", re.ASCII)
_LINE_END_COMMENT = re.compile(r"[ \t]+#[^\r\n]*|[ \t]*(?=[\r\n]|\Z)")
_BLOCK_HEADER = re.compile(r"[|>][-+0-9]*")
_FIRST_LINE_INDENT = re.compile(r"\n( +)[^ \r\n]")
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")
"""The characters that JSON does not escape, and that YAML forbids or treats as line breaks."""
_DEFAULT_INDENT_WIDTH = 2


@dataclass
class _Mapping:
    is_flow_style: bool
    entries: dict[str, tuple[Any, Any]]
    """The parser events of each key and of the start of its value."""


@dataclass
class _ScalarContext:
    """A source text, split around the scalar that is to be replaced."""

    prefix: str
    comment: str
    """The comment after the scalar or, for a block scalar, after its header."""
    suffix: str
    style: str | None
    key_column: int
    block_indent: str

    @property
    def is_block(self) -> bool:
        return self.style in ("|", ">")

    def insert_inline(self, scalar: str) -> str:
        return self.prefix + scalar + self.comment + self.suffix

    def insert_block(self, text: str, newline: str, *, with_indent_indicator: bool) -> str:
        """Return the source with `text` as a literal block scalar."""
        header = "|"
        if with_indent_indicator:
            header += str(max(len(self.block_indent) - self.key_column, 1))
        header += _get_chomping_indicator(text)
        lines = [self.block_indent + line if line else "" for line in text.removesuffix("\n").split("\n")]
        suffix = self.suffix
        if not suffix and text.endswith("\n"):
            suffix = newline
        return self.prefix + newline.join([header + self.comment, *lines]) + suffix


def replace_scalar(source: str, key_path: KeyPath, text: str, newline: str) -> str:
    """Return `source` with `text` at `key_path`. The last key of `key_path` is added if it is missing.

    Raise UsageError if the value cannot be changed without changing other values.
    """
    expected_data = replace_at_path(parse_document(source).data, key_path, text)
    for candidate in _iter_candidates(source, key_path, text, newline):
        with suppress(FlowError):
            if parse_document(candidate).data == expected_data:
                return candidate
    location = ".".join(map(str, key_path))
    raise UsageError(f"{location} is shared through a YAML alias; edit the file manually, or use a prompt file")


def _iter_candidates(source: str, key_path: KeyPath, text: str, newline: str) -> Iterator[str]:
    """Yield `source` with `text` in each applicable scalar style, starting with the closest to the current style."""
    mapping = _find_mapping(source, key_path[:-1])
    if mapping is None or not mapping.entries:
        return
    key = str(key_path[-1])
    if key not in mapping.entries:
        yield from _iter_candidates(_insert_key(source, mapping, key, newline), key_path, text, newline)
        return
    context = _split_around_scalar(source, *mapping.entries[key])
    is_multiline = "\n" in text.rstrip("\n")
    if not mapping.is_flow_style and (context.is_block or is_multiline):
        yield context.insert_block(text, newline, with_indent_indicator=False)
        yield context.insert_block(text, newline, with_indent_indicator=True)
    if not mapping.is_flow_style and not context.style:
        yield context.insert_inline(text)
    if context.style == "'":
        yield context.insert_inline("'" + text.replace("'", "''") + "'")
    double_quoted = _UNPRINTABLE.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(text, ensure_ascii=False))
    yield context.insert_inline(double_quoted)


def _split_around_scalar(source: str, key_event: Any, value_event: Any) -> _ScalarContext:
    start = value_event.start_mark.index
    end = value_event.end_mark.index
    if start == end:  # The key has no value.
        start = end = source.index(":", key_event.end_mark.index) + 1
    start = _skip_match(_ANCHORS_AND_TAGS, source, start, end)
    context = _ScalarContext(
        prefix=source[:start] + " " if start == end else source[:start],
        comment="",
        suffix="",
        style=getattr(value_event, "style", None),
        key_column=key_event.start_mark.column,
        block_indent=" " * (key_event.start_mark.column + _DEFAULT_INDENT_WIDTH),
    )
    if not context.is_block:
        comment_end = _skip_match(_LINE_END_COMMENT, source, end, len(source))
        context.comment = source[end:comment_end]
        context.suffix = source[comment_end:]
        return context
    header_end = _skip_match(_BLOCK_HEADER, source, start, end)
    body_start = _skip_match(_LINE_END_COMMENT, source, header_end, len(source))
    body = source[body_start:end].rstrip(" \r\n")
    context.comment = source[header_end:body_start]
    context.suffix = source[_skip_match(_LINE_END_COMMENT, source, body_start + len(body), len(source)) :]
    if indent_match := _FIRST_LINE_INDENT.search(body):
        context.block_indent = indent_match[1]
    return context


def _get_chomping_indicator(text: str) -> str:
    """Return the block scalar indicator that preserves the trailing newlines of `text`."""
    if text.endswith("\n\n"):
        return "+"
    return "" if text.endswith("\n") else "-"


def _skip_match(pattern: re.Pattern[str], source: str, start: int, limit: int) -> int:
    """Return the index after the match of `pattern` at `start`, or `start` if it does not match."""
    match = pattern.match(source, start, limit)
    return match.end() if match else start


def _insert_key(source: str, mapping: _Mapping, key: str, newline: str) -> str:
    """Add `key` with an empty string, before the key `prompt` (or else the last key) and the comments above it."""
    next_key_event, _ = mapping.entries.get("prompt") or list(mapping.entries.values())[-1]
    key_start = next_key_event.start_mark.index
    line_start = source.rfind("\n", 0, key_start) + 1
    entry = f'"{key}": ""' if next_key_event.style == '"' else f'{key}: ""'
    indent = source[line_start:key_start]
    if indent.strip():  # The next key is not the first token on its line.
        return f"{source[:key_start]}{entry}, {source[key_start:]}"
    while line_start:
        previous_line_start = source.rfind("\n", 0, line_start - 1) + 1
        if not source.startswith(f"{indent}#", previous_line_start):
            break
        line_start = previous_line_start
    separator = "," if mapping.is_flow_style else ""
    return f"{source[:line_start]}{indent}{entry}{separator}{newline}{source[line_start:]}"


def _find_mapping(source: str, key_path: KeyPath) -> _Mapping | None:
    """Return the mapping at `key_path`, or None if it is reached through an alias or a merge key."""
    if source.lstrip().startswith("{"):
        # JSON may be indented with tabs, which YAML forbids. One space for each tab preserves every index.
        source = re.sub(r"(?m)^\t+", lambda match: " " * len(match[0]), source)
    event_stream: Iterator[Any] = YAML(typ="safe", pure=True).parse(source)
    start_event: Any = next(event for event in event_stream if isinstance(event, events.MappingStartEvent))
    for name in key_path:
        start_event = next((value for key, value in _iter_entries(event_stream) if key.value == name), None)
        if not isinstance(start_event, events.MappingStartEvent):
            return None
    entries = {key.value: (key, value) for key, value in _iter_entries(event_stream)}
    return _Mapping(bool(start_event.flow_style), entries)


def _iter_entries(event_stream: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield the events of each key of a mapping and of the start of its value.

    The rest of a value is consumed only when the next entry is requested, so that the caller can descend into it.
    """
    while not isinstance(key_event := next(event_stream), events.MappingEndEvent):
        value_event = next(event_stream)
        yield key_event, value_event
        if isinstance(value_event, events.CollectionStartEvent):
            _skip_collection(event_stream)


def _skip_collection(event_stream: Iterator[Any]) -> None:
    depth = 1
    while depth:
        event = next(event_stream)
        if isinstance(event, events.CollectionStartEvent):
            depth += 1
        elif isinstance(event, events.CollectionEndEvent):
            depth -= 1
