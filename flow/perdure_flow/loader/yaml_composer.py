"""Composition of YAML parser events into plain data, with limits on nesting and alias expansion."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events

from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import Fault, FlowError
from perdure_flow.surrogates import replace_surrogates

MAX_ALIASED_VALUES = 200_000
MAX_ALIASED_CHARACTERS = 20_000_000

# The YAML 1.2 core schema. Unlike in YAML 1.1, `no`, `on` and dates are strings.
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,4000}|0o[0-7]{1,64}|0x[0-9a-fA-F]{1,64}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True)
class _Anchor:
    """An anchored value, and its size with all its aliases expanded."""

    value: Any
    value_count: int
    character_count: int
    depth: int


class YamlComposer:
    """Builds data from parser events, so that the expansion of an alias can be measured before it takes memory."""

    def __init__(self, text: str, file: str | None, *, max_depth: int) -> None:
        self.lines: dict[KeyPath, int] = {}
        """The line number of each key and list item."""
        self.errors: list[Fault] = []
        """The errors that did not stop the composition."""
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._file = file
        self._max_depth = max_depth
        self._anchors: dict[str, _Anchor] = {}
        self._value_count = 0
        self._character_count = 0
        self._aliased_value_count = 0
        self._aliased_character_count = 0
        self._deepest_level = 0

    def compose(self) -> Any:
        """Return the data of the only non-empty document. Raises FlowError or YAMLError."""
        data = None
        for event in self._events:
            if not isinstance(event, events.DocumentStartEvent):
                continue
            value = self._compose_value(next(self._events), ())
            if value is None:
                continue
            if data is not None:
                raise self._create_fatal_error(event, "contains a second YAML document; use one document per file")
            data = value
        return data

    def _create_fatal_error(self, event: Any, message: str) -> FlowError:
        return FlowError([*self.errors, Fault(message, (), self._file, _get_line(event))])

    def _record_depth(self, event: Any, depth: int) -> None:
        if depth > self._max_depth:
            raise self._create_fatal_error(event, f"is nested more than {self._max_depth} levels deep")
        self._deepest_level = max(self._deepest_level, depth)

    def _compose_value(self, event: Any, key_path: KeyPath) -> Any:
        if isinstance(event, events.AliasEvent):
            return self._resolve_alias(event, key_path)
        if event.tag not in (None, "!", "tag:yaml.org,2002:str"):
            message = f"the tag {event.tag} is not supported; quote text that starts with !"
            raise self._create_fatal_error(event, message)
        initial_value_count = self._value_count
        initial_character_count = self._character_count
        outer_deepest_level = self._deepest_level
        self._value_count += 1
        self._deepest_level = 0
        self._record_depth(event, len(key_path))
        value: Any
        if isinstance(event, events.MappingStartEvent):
            value = self._compose_mapping(key_path)
        elif isinstance(event, events.SequenceStartEvent):
            value = self._compose_sequence(key_path)
        else:
            value = self._compose_scalar(event)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value,
                value_count=self._value_count - initial_value_count,
                character_count=self._character_count - initial_character_count,
                depth=self._deepest_level - len(key_path),
            )
        self._deepest_level = max(self._deepest_level, outer_deepest_level)
        return value

    def _resolve_alias(self, event: Any, key_path: KeyPath) -> Any:
        anchor = self._anchors.get(event.anchor)
        if anchor is None:
            message = f"the alias *{event.anchor} must come after the end of its anchor's value"
            raise self._create_fatal_error(event, message)
        self._record_depth(event, len(key_path) + anchor.depth)
        self._value_count += anchor.value_count
        self._character_count += anchor.character_count
        self._aliased_value_count += anchor.value_count
        self._aliased_character_count += anchor.character_count
        if self._aliased_value_count > MAX_ALIASED_VALUES or self._aliased_character_count > MAX_ALIASED_CHARACTERS:
            limit = f"{MAX_ALIASED_VALUES:,} values or {MAX_ALIASED_CHARACTERS:,} characters"
            raise self._create_fatal_error(event, f"aliases expand to more than {limit}")
        return anchor.value

    def _read_text(self, event: Any) -> str:
        text: str = event.value
        self._character_count += len(text)
        # JSON escapes an emoji as a surrogate pair, which the scanner does not join.
        return text if text.isascii() else replace_surrogates(text)

    def _compose_scalar(self, event: Any) -> Any:
        text = self._read_text(event)
        if event.style or event.tag:
            return text
        if text in _CONSTANTS:
            return _CONSTANTS[text]
        if _INTEGER.fullmatch(text):
            return int(text, 0) if text.startswith(("0o", "0x")) else int(text)
        return float(text) if _FLOAT.fullmatch(text) else text

    def _compose_sequence(self, key_path: KeyPath) -> list[Any]:
        items: list[Any] = []
        for event in self._events:
            if isinstance(event, events.SequenceEndEvent):
                break
            item_path = (*key_path, len(items))
            self.lines[item_path] = _get_line(event)
            items.append(self._compose_value(event, item_path))
        return items

    def _compose_mapping(self, key_path: KeyPath) -> dict[str, Any]:
        explicit_items: dict[str, Any] = {}
        merged_items: dict[str, Any] = {}
        for event in self._events:
            if isinstance(event, events.MappingEndEvent):
                break
            if not isinstance(event, events.ScalarEvent):
                message = 'a key must be text; a value that starts with {{ needs quotes: "{{ ... }}"'
                raise self._create_fatal_error(event, message)
            key = self._read_text(event)
            item_path = (*key_path, key)
            first_line = self.lines.get(item_path)
            self.lines[item_path] = _get_line(event)
            value = self._compose_value(next(self._events), item_path)
            if key == "<<" and not event.style:
                sources = value if isinstance(value, list) else [value]
                for source in sources:
                    if not isinstance(source, dict):
                        raise self._create_fatal_error(event, "the value of << must be a mapping or a list of mappings")
                    merged_items = {**source, **merged_items}
                continue
            if key in explicit_items:
                message = f"repeats the key on line {first_line}"
                self.errors.append(Fault(message, item_path, self._file, _get_line(event)))
            explicit_items[key] = value
        return {**merged_items, **explicit_items}


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1
