"""`CellConverter`: converts a cell to the type in its input's schema. The run validates the rest of the schema."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

from perdure.tables.date_parser import DAY_FIRST, parse_date_candidates
from perdure.tables.number_parser import parse_number_candidates
from perdure.tables.source import CellError, TypedCell, normalize_name, parse_json, quote_value, to_text
from perdure_flow.errors import format_suggestion
from perdure_flow.json_values import get_json_type
lazy from perdure.tables.number_format import (
    BOOLEAN_FORMAT,
    format_iso_date,
    format_plain_number,
    is_date_or_time_format,
)

type Schema = Mapping[str, Any]

_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "t", "on", "1"), True),
    **dict.fromkeys(("wahr", "ja", "vrai", "oui", "verdadero", "sí", "verdadeiro", "vero", "waar"), True),
    **dict.fromkeys(("false", "no", "n", "f", "off", "0"), False),
    **dict.fromkeys(("falsch", "nein", "faux", "non", "falso", "onwaar"), False),
}
_DATE_FORMATS = ("date", "date-time", "date-time-local", "time", "time-local")
_MAX_SCHEMA_DEPTH = 8
_DEFINITION_PREFIX = "#/$defs/"
# How a spreadsheet saves a long id after dropping its last digits.
_TRUNCATED_INTEGER = re.compile(r"-?\d(?:[.,](\d{1,5}))?E\+(1[1-9]|[2-9]\d)")


class CellConverter:
    """Converts the cells of one input. File paths are resolved against `base_directory`, unless it is None."""

    def __init__(self, schema: Schema, base_directory: Path | None) -> None:
        self.schema = schema
        self._base_directory = base_directory
        self._decimal_separator = "."
        self._is_separator_required = False
        self._date_order = DAY_FIRST
        self.types: set[str] = set()
        self._choices: list[Any] = []
        self._allows_other_values = False
        alternatives = _list_alternatives(schema, schema)
        for alternative in alternatives:
            choices = [alternative["const"]] if "const" in alternative else alternative.get("enum", [])
            types = alternative.get("type") or _infer_types(alternative, choices)
            self.types |= {types} if isinstance(types, str) else set(types)
            self._choices += choices
            if not choices and types != "null":
                self._allows_other_values = True
        formats = (alternative["format"] for alternative in alternatives if "format" in alternative)
        self._format = next(formats, None)
        self._is_file_list = any(map(_is_file_list, alternatives))
        self._accepts_string = "string" in self.types or not self.types
        self.accepts_any_text = self._allows_other_values and self._accepts_string
        self.is_numeric = bool(self.types & {"integer", "number"}) and "string" not in self.types
        self.is_date = self._format == "date"
        self.has_files = "file" in self.types or self._is_file_list

    def set_decimal_separator(self, separator: str, *, is_required: bool) -> None:
        """Use `separator` for ambiguous numbers. If `is_required`, reject the numbers that have the other one."""
        self._decimal_separator = separator
        self._is_separator_required = is_required

    def set_date_order(self, order: str) -> None:
        """Use `order` for ambiguous dates."""
        self._date_order = order

    def convert(self, cell: Any, typed_cell: TypedCell | None) -> Any:
        """Return the input value for a non-empty `cell`, or raise CellError."""
        is_text = isinstance(cell, str)
        if not is_text and self._accepts_type(get_json_type(cell)):
            return self._resolve_file_list(cell)
        text = to_text(cell)
        if self._choices and not self._allows_other_values:
            return self._match_choice(text, typed_cell)
        if "file" in self.types:
            return self._resolve_file(text)
        if self._accepts_string:
            return self._convert_string(text, typed_cell)
        return self._parse_text(text, typed_cell, self._decimal_separator if is_text else ".")

    def _accepts_type(self, json_type: str) -> bool:
        return not self.types or json_type in self.types or (json_type == "integer" and "number" in self.types)

    def _parse_text(self, text: str, typed_cell: TypedCell | None, decimal_separator: str) -> Any:
        """Parse `text` as the first of the input's types that accepts it."""
        last_error = CellError(f"{quote_value(text)} must be empty")
        for json_type in ("object", "array", "number", "integer", "boolean"):
            if json_type not in self.types:
                continue
            try:
                if json_type == "boolean":
                    return _parse_boolean(text)
                if json_type in ("object", "array"):
                    return self._resolve_file_list(_parse_container(text, json_type))
                value = self._parse_decimal(text, typed_cell, decimal_separator)
                return _convert_decimal(value, text, is_integer=json_type == "integer")
            except CellError as error:
                last_error = error
        if "null" in self.types and text.strip().lower() == "null":
            return None
        raise last_error

    def _convert_string(self, text: str, typed_cell: TypedCell | None) -> str:
        if typed_cell and self._format in _DATE_FORMATS:
            serial, number_format = typed_cell
            if is_date_or_time_format(number_format):
                text = self._format_date_cell(text, serial)
        if self._format in ("date-time", "date-time-local"):
            # Databases and pandas write a space between the date and the time.
            return re.sub(r"^([0-9]{4}-[0-9]{2}-[0-9]{2}) (?=[0-9])", r"\1T", text.strip())
        if not self.is_date:
            return text
        candidates = parse_date_candidates(text)
        if not candidates:
            raise CellError(f"{quote_value(text)} is not a date such as 2024-01-31")
        date = candidates.get(self._date_order) or next(iter(candidates.values()))
        return date.isoformat()

    def _format_date_cell(self, text: str, serial: float) -> str:
        if self._format in ("date-time", "time"):
            raise CellError(
                f"{quote_value(text)} has no UTC offset, which `format: {self._format}` requires; "
                f"write it as text with an offset, or use `format: {self._format}-local`"
            )
        return format_iso_date(serial, with_time=self._format == "date-time-local")

    def _parse_decimal(self, text: str, typed_cell: TypedCell | None, separator: str) -> Decimal:
        if typed_cell:
            number, number_format = typed_cell
            if number_format == BOOLEAN_FORMAT or is_date_or_time_format(number_format):
                raise CellError(f"{quote_value(text)} is not a number; check the cell's format")
            return Decimal(format_plain_number(number))
        candidates = parse_number_candidates(text)
        if not candidates:
            raise CellError(f"{quote_value(text)} is not a number")
        if separator in candidates:
            return candidates[separator]
        if self._is_separator_required:
            raise CellError(f"{quote_value(text)} is not a number with the decimal separator '{separator}'")
        return next(iter(candidates.values()))

    def _match_choice(self, text: str, typed_cell: TypedCell | None) -> Any:
        names = [to_text(choice) for choice in self._choices]
        for normalize in (str, _ignore_case, _ignore_word_separators):
            matches = [
                choice for choice, name in zip(self._choices, names, strict=True) if normalize(name) == normalize(text)
            ]
            if len(matches) == 1:
                return matches[0]
        with suppress(CellError):
            value = self._parse_text(text, typed_cell, self._decimal_separator)
            if value in self._choices:
                return value
        raise CellError(f"{quote_value(text)} is not one of the choices{format_suggestion(text, names)}")

    def _resolve_file_list(self, value: Any) -> Any:
        if self._is_file_list and isinstance(value, list):
            return [self._resolve_file(to_text(item)) for item in value]
        return value

    def _resolve_file(self, text: str) -> str:
        if self._base_directory is None or text.startswith("data:"):
            return text
        for name in (text, text.strip().replace("\\", "/")):
            path = self._base_directory / os.path.expanduser(name)
            if os.path.isfile(path):
                return str(path)
        raise CellError(f"there is no file {quote_value(text)} in {self._base_directory}")


def _list_alternatives(schema: Any, root_schema: Schema, depth: int = 0) -> list[Schema]:
    """Flatten `anyOf`, `oneOf`, `allOf` and local references into a list of schemas."""
    if not isinstance(schema, Mapping) or depth > _MAX_SCHEMA_DEPTH:
        return [{}]
    subschemas = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    reference = str(schema.get("$ref"))
    if reference.startswith(_DEFINITION_PREFIX):
        subschemas = [root_schema.get("$defs", {}).get(reference.removeprefix(_DEFINITION_PREFIX))]
    if "type" in schema or not subschemas:
        return [schema]
    return [leaf for subschema in subschemas for leaf in _list_alternatives(subschema, root_schema, depth + 1)]


def _infer_types(schema: Schema, choices: list[Any]) -> list[str]:
    """Return the types of a schema that has no `type`."""
    if choices:
        return [get_json_type(choice) for choice in choices]
    if "properties" in schema:
        return ["object"]
    return ["array"] if "items" in schema else []


def _is_file_list(schema: Schema) -> bool:
    items = schema.get("items")
    return isinstance(items, Mapping) and items.get("type") == "file"


def _ignore_case(name: str) -> str:
    return name.strip().casefold()


def _ignore_word_separators(name: str) -> str:
    """A hyphen may be a sign or part of a grade, so this applies only to words, and is tried last."""
    return normalize_name(name) if name[-1:].isalpha() else name


def _parse_boolean(text: str) -> bool:
    value = _BOOLEANS.get(text.strip().lower())
    if value is None:
        raise CellError(f"{quote_value(text)} is neither true nor false")
    return value


def _parse_container(text: str, json_type: str) -> Any:
    example = '["a", "b"]' if json_type == "array" else '{"key": "value"}'
    if not text.lstrip().startswith(example[0]):
        raise CellError(f"{quote_value(text)} is not a JSON {json_type}, such as {example}")
    return parse_json(text)


def _convert_decimal(value: Decimal, text: str, *, is_integer: bool) -> int | float:
    if is_integer and value != value.to_integral_value():
        raise CellError(f"{quote_value(text)} is not an integer")
    if is_integer and _TRUNCATED_INTEGER.fullmatch(text.strip()):
        raise CellError(f"{quote_value(text)} has lost its last digits; format the column as text and enter it again")
    if not math.isfinite(float(value)):
        raise CellError(f"the number {quote_value(text)} is too large")
    return int(value) if is_integer or value.as_tuple().exponent == 0 else float(value)
