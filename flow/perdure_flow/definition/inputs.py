"""Validation of a flow's input declarations, and conversion and validation of input values."""

import base64
import binascii
import hashlib
import json
import mimetypes
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes
lazy import asyncio

from pydantic_core import PydanticSerializationError, from_json

from perdure_flow.conversation.messages import File, is_file
from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.definition.secret_inputs import is_placeholder, list_secret_names
from perdure_flow.errors import FlowError, StepError, format_suggestion
from perdure_flow.isolation.computation import call_suspendable
from perdure_flow.loader.document import MAX_DEPTH, MAX_INPUT_BYTES
from perdure_flow.schemas.validation import FILE_SCHEMA, validate_schema, validate_value
from perdure_flow.surrogates import replace_surrogates, serialize_json
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

MAX_FILE_BYTES = 200_000_000
_MAX_ERRORS = 20


def expand_file_types(schema: Any) -> Any:
    """Convert an input declaration to plain JSON Schema, by replacing `type: file` with the schema of a file value."""
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "file":
        return FILE_SCHEMA
    expanded = dict(schema)
    if "items" in schema:
        expanded["items"] = expand_file_types(schema["items"])
    if isinstance(schema.get("properties"), dict):
        expanded["properties"] = {name: expand_file_types(child) for name, child in schema["properties"].items()}
    return expanded


def validate_input_declaration(schema: Schema) -> Iterator[tuple[KeyPath, str]]:
    """Yield the errors of an input's schema, or else the errors of its `default` against that schema."""
    expanded = expand_file_types(schema)
    errors = validate_schema(expanded)
    yield from errors
    if not errors and schema.get("default") is not None and expanded == schema:
        try:
            for key_path, message in validate_value(schema, schema["default"]):
                yield ("default", *key_path), message
        except StepError as error:
            yield ("default",), error.message


def create_file_value(content: bytes, name: str, media_type: str | None = None) -> File:
    media_type = media_type or mimetypes.guess_type(name)[0] or "application/octet-stream"
    return {"sha256": hashlib.sha256(content).hexdigest(), "name": name, "media_type": media_type, "size": len(content)}


class InputLimitError(FlowError):
    """An input could not be validated within the limits."""


@dataclass
class ValidatedInputs:
    """The result of validating a run's inputs."""

    values: dict[str, Any] = field(default_factory=dict)
    """The inputs as JSON data, including defaults."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The content of the files in `values`, by SHA-256 digest."""
    errors: list[tuple[KeyPath, str]] = field(default_factory=list)
    is_external: bool = True
    """Whether the values come from outside the flow, as opposed to from a parent flow."""
    exceeded_limit: bool = False
    """One of the errors is that validation exceeded a limit, so the value was neither accepted nor rejected."""

    @classmethod
    def validate(
        cls,
        declarations: Mapping[str, Schema],
        values: Mapping[str, Any],
        *,
        flow_directory: Path,
        base_directory: Path | None,
        is_external: bool = True,
    ) -> ValidatedInputs:
        """Convert `values` to JSON data, add the defaults, and validate them against `declarations`.

        A string for a file input is a path relative to `base_directory`, or to `flow_directory` in a default. If
        `base_directory` is None, the caller is untrusted: paths are rejected, and with `is_external` also URL parts.
        """
        inputs = cls(is_external=is_external)
        inputs._convert_values(declarations, values, flow_directory, base_directory)
        inputs._validate_values(declarations)
        return inputs

    @classmethod
    async def validate_async(
        cls,
        declarations: Mapping[str, Schema],
        values: Mapping[str, Any],
        *,
        flow_directory: Path,
        base_directory: Path | None,
        is_external: bool = True,
    ) -> ValidatedInputs:
        """Like `validate`, without blocking the event loop or occupying one of its threads during validation."""
        inputs = cls(is_external=is_external)
        has_only_scalars = all(type(value) in (str, int, float, bool) for value in values.values())
        if has_only_scalars and all(schema.get("type") != "file" for schema in declarations.values()):
            inputs._convert_values(declarations, values, flow_directory, base_directory)
        else:
            await asyncio.to_thread(inputs._convert_values, declarations, values, flow_directory, base_directory)
        await call_suspendable(inputs._validate_values, declarations)
        return inputs

    def _convert_values(
        self,
        declarations: Mapping[str, Schema],
        values: Mapping[str, Any],
        flow_directory: Path,
        base_directory: Path | None,
    ) -> None:
        unknown_names = (name for name in values if name not in declarations)
        for name in islice(unknown_names, _MAX_ERRORS):
            self.errors.append(((replace_surrogates(name),), f"unknown input{format_suggestion(name, declarations)}"))
        for name, schema in declarations.items():
            if name in values and not (values[name] is None and _has_null_default(schema)):
                self._convert_value(name, schema, values[name], base_directory)
            elif "default" not in schema:
                self.errors.append(((name,), "this input is required"))
            elif schema["default"] is None:
                self.values[name] = None
            else:
                self._convert_value(name, schema, schema["default"], flow_directory)

    def _validate_values(self, declarations: Mapping[str, Schema]) -> None:
        for name, value in self.values.items():
            schema = declarations[name]
            if value is None and _has_null_default(schema):
                continue
            is_secret = name in list_secret_names(declarations)
            if is_secret and is_placeholder(value):
                continue  # This is a subflow's input, whose value was validated as an input of the root flow.
            try:
                for key_path, message in islice(validate_value(expand_file_types(schema), value), _MAX_ERRORS):
                    if is_secret:
                        message = f"the secret value does not match the schema {json.dumps(schema)}"
                    self.errors.append(((name, *key_path), message))
            except StepError as error:
                self.exceeded_limit |= error.type == "limit"
                self.errors.append(((name,), error.message))
        if self.errors:
            indexes: dict[str | int, int] = {name: index for index, name in enumerate(declarations)}
            self.errors.sort(key=lambda error: indexes.get(error[0][0], -1))

    def _convert_value(self, name: str, schema: Schema, value: Any, directory: Path | None) -> None:
        is_trusted = directory is not None or not self.is_external
        try:
            self.values[name] = _convert_to_json(self._resolve_files(schema, value, directory), is_trusted=is_trusted)
        except ValueError as error:
            self.errors.append(((name,), str(error)))

    def _resolve_files(self, schema: Any, value: Any, directory: Path | None) -> Any:
        """Return `value` with a file value wherever `schema` has `type: file`."""
        if not isinstance(schema, dict):
            return value
        if schema.get("type") == "file":
            return self._resolve_file(value, directory)
        if isinstance(value, list | tuple) and "items" in schema:
            return [self._resolve_files(schema["items"], item, directory) for item in value]
        if isinstance(value, dict) and "properties" in schema:
            properties = schema["properties"]
            return {key: self._resolve_files(properties.get(key), item, directory) for key, item in value.items()}
        return value

    def _resolve_file(self, value: Any, directory: Path | None) -> File:
        if is_file(value):
            # Drop any other key, because one such as `url` could cause a download later.
            return File(sha256=value["sha256"], name=value["name"], media_type=value["media_type"], size=value["size"])
        if isinstance(value, str) and value.startswith("data:"):
            content, media_type = decode_data_url(value)
            file = create_file_value(content, f"file{mimetypes.guess_extension(media_type) or ''}", media_type)
        elif isinstance(value, str | os.PathLike) and directory is not None:
            content = read_file(directory / Path(value).expanduser())
            file = create_file_value(content, Path(value).name)
        else:
            raise ValueError(f"must be {'a path, ' if directory else ''}a file value or a data URL")
        self.files[file["sha256"]] = content
        return file


def _has_null_default(schema: Schema) -> bool:
    return "default" in schema and schema["default"] is None


def read_file(path: Path) -> bytes:
    """Return the content of `path`. Raises ValueError if it is unreadable or larger than `MAX_FILE_BYTES`."""
    try:
        with path.open("rb") as stream:
            if os.fstat(stream.fileno()).st_size <= MAX_FILE_BYTES:
                content = stream.read(MAX_FILE_BYTES + 1)
                if len(content) <= MAX_FILE_BYTES:
                    return content
    except OSError as error:
        raise ValueError(f"cannot read {truncate_for_message(path, MAX_DETAIL_LENGTH)}: {error.strerror}") from None
    raise ValueError(f"{path} is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def decode_data_url(url: str) -> tuple[bytes, str]:
    """Return the content and the media type of a data URL. Raises ValueError if `url` is malformed."""
    header, comma, payload = url.removeprefix("data:").partition(",")
    if not comma:
        raise ValueError("a data URL needs a comma before its content")
    try:
        if header.endswith(";base64"):
            content = base64.b64decode("".join(payload.split()), validate=True)
        else:
            content = unquote_to_bytes(replace_surrogates(payload))
    except binascii.Error:
        raise ValueError("the data URL is not valid base64") from None
    return content, header.split(";")[0] or "text/plain"


def _convert_to_json(value: Any, *, is_trusted: bool) -> Any:
    """Return `value` as JSON data. Raises ValueError if it exceeds a limit, or is untrusted and has a URL part."""
    try:
        serialized = serialize_json(value)
        if len(serialized) > MAX_INPUT_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_INPUT_BYTES:,} bytes")
        json_value = from_json(serialized, allow_inf_nan=False)
    except PydanticSerializationError as error:
        raise ValueError(f"is not JSON data: {error}") from None
    level = [json_value]
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for item in level:
            if type(item) is list:
                next_level += item
            elif type(item) is dict:
                if not is_trusted and item.get("type") == "url" and "url" in item:
                    raise ValueError(
                        "contains a part of type url, which is not fetched for remote callers; send the file's content"
                    )
                next_level += item.values()
        if not next_level:
            return json_value
        level = next_level
    raise ValueError(f"is nested more than {MAX_DEPTH} levels deep")
