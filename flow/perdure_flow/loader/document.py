"""Parsing of a YAML 1.2 or JSON file into plain data, with the line number of every key."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import from_json
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import Fault, FlowError
from perdure_flow.loader.yaml_composer import YamlComposer
from perdure_flow.surrogates import replace_surrogates

MAX_FLOW_BYTES = 2_000_000
MAX_INPUT_BYTES = 100_000_000
MAX_DEPTH = 64

_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_JSON_TOKEN = re.compile(rf"(?P<key>{_JSON_STRING})\s*:|{_JSON_STRING}|[][{{}},]")
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"')


@dataclass
class Document:
    """The parsed content of a file."""

    data: Any = None
    file: str | None = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    errors: list[Fault] = field(default_factory=list)
    """The errors that did not prevent the rest of the file from being parsed."""

    def create_error(self, key_path: KeyPath, message: str) -> Fault:
        """Return a validation error at the line of `key_path`, or of its closest ancestor that is in the file."""
        for length in range(len(key_path), 0, -1):
            if line := self.lines.get(key_path[:length]):
                return Fault(message, key_path, self.file, line)
        return Fault(message, key_path, self.file, 1 if self.lines else None)


def read_document(path: Path, *, max_bytes: int = MAX_FLOW_BYTES) -> Document:
    """Read and parse the file `path`. Raises FlowError.

    The result is cached and shared between reads of the same text, so callers must not modify it.
    """
    try:
        with path.open("rb") as stream:
            content = stream.read(max_bytes + 1)
        if len(content) > max_bytes:
            raise FlowError([Fault(f"is larger than the limit of {max_bytes:,} bytes", file=str(path))])
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise FlowError([Fault(f"cannot be read: {error.strerror}", file=str(path))]) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise FlowError([Fault("is not UTF-8 text; save it as UTF-8", file=str(path), line=line)]) from None
    parse = _parse_cached if len(content) <= MAX_FLOW_BYTES else parse_document
    return parse(text, str(path))


def parse_document(text: str, file: str | None = None) -> Document:
    """Parse `text` as JSON, or else as YAML unless `file` ends in `.json`. Raises FlowError."""
    suffix = Path(file or "").suffix.lower()
    # JSON comes first, because the YAML scanner is slow on it and rejects its tabs, long keys and unescaped characters.
    try:
        return _parse_json(text, file)
    except ValueError as error:
        json_error = _describe_json_error(error, file)
    # YAML would accept much invalid JSON: it reads `tru` and `None` as strings, and `{"a" 1}` as a single key.
    if suffix == ".json":
        raise FlowError([json_error])
    try:
        return _parse_yaml(text, file)
    except MarkedYAMLError as error:
        _reject_no_break_space(text, file)
        if suffix not in (".yaml", ".yml") and _JSON_START.match(text):
            raise FlowError([json_error]) from None
        mark = error.problem_mark or error.context_mark
        reason = ", ".join(filter(None, (error.context, error.problem)))
        if "'\\t'" in reason:
            reason = "tabs cannot indent; use spaces"
        raise FlowError([Fault(f"not valid YAML: {reason}", file=file, line=mark.line + 1)]) from None
    except YAMLError as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise FlowError([Fault(f"not valid YAML: {str(error).splitlines()[0]}", file=file, line=line)]) from None


_parse_cached = lru_cache(maxsize=32)(parse_document)


def load_json(text: str) -> Any:
    """Parse strict JSON, replacing each lone surrogate with U+FFFD. Raises ValueError or RecursionError."""

    def reject_constant(name: str) -> NoReturn:
        position = next(match.start() for match in re.finditer(f"{_JSON_STRING}|{name}", text) if match[0] == name)
        raise json.JSONDecodeError(f"{name} is not a JSON value", text, position)

    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError, TypeError:
        # This parser is slower, but it accepts lone surrogates and reports the position of an error.
        return replace_surrogates(json.loads(text, parse_constant=reject_constant))


def _parse_yaml(text: str, file: str | None) -> Document:
    composer = YamlComposer(text, file, max_depth=MAX_DEPTH)
    data = composer.compose()
    if isinstance(data, str):
        _reject_no_break_space(text, file)
    return Document(data, file, composer.lines, composer.errors)


def _parse_json(text: str, file: str | None) -> Document:
    """Parse `text`, then scan it for the lines of its keys. Raises ValueError if it is not JSON."""
    document = Document(file=file)
    # The scan below reports the line at which the nesting becomes too deep.
    with suppress(RecursionError):
        document.data = load_json(text)
    keys: list[Any] = []
    line = 1
    previous_offset = 0
    for token in _JSON_TOKEN.finditer(text):
        line += text.count("\n", previous_offset, token.start())
        previous_offset = token.start()
        if token["key"]:
            keys[-1] = load_json(token["key"])
            key_path = tuple(keys)
            if first_line := document.lines.get(key_path):
                document.errors.append(Fault(f"repeats the key on line {first_line}", key_path, file, line))
            document.lines[key_path] = line
        elif token[0] in "[{":
            keys.append(0 if token[0] == "[" else "")
            if len(keys) > MAX_DEPTH:
                raise FlowError([Fault(f"is nested more than {MAX_DEPTH} levels deep", (), file, line)])
        elif token[0] in "]}":
            keys.pop()
        elif token[0] == "," and isinstance(keys[-1], int):
            keys[-1] += 1
    return document


def _describe_json_error(error: ValueError, file: str | None) -> Fault:
    if isinstance(error, json.JSONDecodeError):
        reason = "a no-break space" if error.doc.startswith("\xa0", error.pos) else error.msg.removesuffix(" at")
        return Fault(f"not valid JSON: {reason} at column {error.colno}", file=file, line=error.lineno)
    return Fault(f"not valid JSON: {error}", file=file)


def _reject_no_break_space(text: str, file: str | None) -> None:
    """Raise FlowError if `text` has a no-break space in its indentation or after a key.

    Text that is copied from a web page often has one, and the YAML parser would report an error on a later line.
    """
    if match := re.search(r"^ *(- )?([\w-]+:|-)?\xa0", text, re.M):
        line = text.count("\n", 0, match.start()) + 1
        raise FlowError([Fault("has a no-break space where YAML needs a plain one", file=file, line=line)])
