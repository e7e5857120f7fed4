"""Reads a run's inputs, and other values, from command-line options and files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from getpass import getpass
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from perdure_flow.definition.base import Schema
from perdure_flow.definition.inputs import expand_file_types, read_file
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.errors import Fault, FlowError, UsageError
from perdure_flow.loader.document import MAX_INPUT_BYTES, Document, load_json, read_document
from perdure_flow.schemas.validation import validate_value
from perdure_flow.truncation import truncate_for_message

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


class CliInputs:
    """The input values from `--inputs`, `-i` and `-f`, parsed according to `schemas`. The run validates them."""

    def __init__(
        self,
        schemas: Mapping[str, Schema],
        value_pairs: Sequence[str] | None = None,
        inputs_file: Path | None = None,
        file_pairs: Sequence[str] | None = None,
    ) -> None:
        self._schemas = schemas
        self._secret_names = list_secret_names(schemas)
        self._document = _read_inputs_file(inputs_file) if inputs_file else Document({})
        base_directory = inputs_file.parent if inputs_file else Path()
        self.values = {
            name: _resolve_paths(schemas.get(name), value, base_directory)
            for name, value in self._document.data.items()
        }
        self._option_texts: dict[str, list[str]] = {}
        for pair in value_pairs or ():
            name, text = _split_pair(pair, "-i", "VALUE")
            self._option_texts.setdefault(name, []).append(text)
        for pair in file_pairs or ():
            name, path = _split_pair(pair, "-f", "PATH")
            self._option_texts.setdefault(name, []).append(self._read_file_option(name, path))
        for name, texts in self._option_texts.items():
            self.values[name] = _parse_input(name, schemas.get(name, {}), texts)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Add the file and line, or the option to use, to validation errors that are raised for these inputs."""
        try:
            yield
        except FlowError as error:
            raise FlowError([self._locate_error(validation_error) for validation_error in error.faults]) from None

    def _read_file_option(self, name: str, path: str) -> str:
        """Return the text of the file, or `path` itself if the input's type is `file`."""
        if name in self._secret_names:
            return _read_secret(name, Path(path))
        schema = self._schemas.get(name, {})
        if "file" in (schema.get("type"), _get_item_schema(schema).get("type")):
            return path
        return _read_text_file(Path(path))

    def _locate_error(self, error: Fault) -> Fault:
        if error.file or error.path[:1] != ("inputs",) or len(error.path) < 2:
            return error
        name = error.path[1]
        if name in self._option_texts:
            return error
        if name in self._document.data:
            return self._document.create_error(error.path[1:], error.message)
        option = f"-f {name}=/dev/stdin" if name in self._secret_names else f"-i {name}=VALUE"
        return Fault(f"{error.message}; set it with {option}", error.path)


def parse_value(schema: Any, text: str) -> Any:
    """Convert `text` to the type of `schema`. Text that is valid as a string is unchanged, so `007` is not 7."""
    if not isinstance(schema, dict) or schema.get("type") in ("string", "file"):
        return text
    first_error = next(validate_value(expand_file_types(schema), text), None)
    if first_error is None:
        return text
    try:
        return load_json(text)
    except ValueError, RecursionError:
        return _BOOLEANS.get(text.strip().lower(), text)


def parse_json_option(option: str, text: str | None) -> Any:
    try:
        return None if text is None else from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{option} takes JSON, with strings in double quotes: {error}") from None


def parse_json_object_option(option: str, text: str | None, *, example: str) -> dict[str, Any] | None:
    value = parse_json_option(option, text)
    if not isinstance(value, dict | None):
        raise UsageError(f"{option} takes a JSON object, such as '{example}'")
    return value


def _parse_input(name: str, schema: Schema, texts: list[str]) -> Any:
    """Convert the texts of every option that sets the input `name` to its value."""
    is_json_array = len(texts) == 1 and texts[0].lstrip().startswith("[")
    if schema.get("type") == "array" and not is_json_array:
        return [parse_value(_get_item_schema(schema), text) for text in texts]
    if len(texts) > 1:
        raise UsageError(f"the input {name} is set {len(texts)} times, but its type is not array")
    return parse_value(schema, texts[0])


def _split_pair(pair: str, option: str, value_metavar: str) -> tuple[str, str]:
    name, separator, text = pair.partition("=")
    if not separator or not name.strip():
        raise UsageError(f"{option} takes NAME={value_metavar}, not {truncate_for_message(pair)!r}")
    return name.strip(), text


def _read_inputs_file(path: Path) -> Document:
    document = read_document(path, max_bytes=MAX_INPUT_BYTES)
    if document.errors:
        raise FlowError(document.errors)
    if not isinstance(document.data, dict | None):
        raise FlowError([document.create_error((), "must be a mapping of input names to values")])
    return Document(document.data or {}, document.file, document.lines)


def _read_text_file(path: Path) -> str:
    try:
        return read_file(path.expanduser()).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise UsageError(str(error)) from None


def _read_secret(name: str, path: Path) -> str:
    """Read a secret from `path`, or prompt without echo if that is a terminal.

    A single line loses its trailing newline, which `echo` and editors add.
    """
    if str(path) == "/dev/stdin" and os.isatty(0):
        return getpass(f"{name}: ")
    text = _read_text_file(path)
    return text.removesuffix("\n") if text.count("\n") == 1 else text


def _get_item_schema(schema: Schema) -> Schema:
    item_schema = schema.get("items")
    return item_schema if isinstance(item_schema, dict) else {}


def _resolve_paths(schema: Any, value: Any, base_directory: Path) -> Any:
    """Return `value` with the paths of its file inputs resolved against `base_directory`."""
    if not isinstance(schema, dict):
        return value
    if schema.get("type") == "file" and isinstance(value, str) and not value.startswith(("data:", "~")):
        return str(base_directory / value)
    if isinstance(value, list) and "items" in schema:
        return [_resolve_paths(schema["items"], item, base_directory) for item in value]
    if isinstance(value, dict) and "properties" in schema:
        return {key: _resolve_paths(schema["properties"].get(key), item, base_directory) for key, item in value.items()}
    return value
