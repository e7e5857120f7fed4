"""Reading, validating, scoring and splitting the examples that a prompt is evaluated on."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

from perdure.tables import Table, read_records
from perdure.tables.source import normalize_name
from perdure_flow.definition.base import Schema
from perdure_flow.errors import UsageError
from perdure_flow.schemas.validation import format_validation_errors, validate_value

Examples = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
"""The path of a table file, or one mapping from column to value for each example."""
EXPECTED_COLUMN = "expected"
MIN_EXAMPLES = 4
MAX_EXAMPLES = 2000
_FILE_OR_REFERENCE = re.compile(r'"\$ref"|"file"')

type _ColumnSchemas = dict[str, Schema]
type _LabeledRow = tuple[str, dict[str, Any]]
"""The label that identifies a row in error messages, and the row's values by column."""


@dataclass
class Example:
    inputs: dict[str, Any]
    """The values that the node reads, by column."""
    expected: dict[str, Any]
    """The expected answer, or the expected properties of the answer, by column."""

    @property
    def input_digest(self) -> str:
        return hashlib.sha256(json.dumps(self.inputs, sort_keys=True, default=str).encode()).hexdigest()

    def is_correct(self, outputs: dict[str, Any]) -> bool:
        """Return whether a trial's `outputs` match the expected answer, ignoring case and whitespace."""
        answer = get_answer(outputs)
        properties = answer if isinstance(answer, dict) else {}
        for column, expected_value in self.expected.items():
            actual_value = answer if column == EXPECTED_COLUMN else properties.get(column.partition(".")[2])
            if _normalize_answer(actual_value) != _normalize_answer(expected_value):
                return False
        return True


def get_answer(outputs: dict[str, Any]) -> Any:
    """Return a trial's structured data, or its text if it has none."""
    return outputs["text"] if outputs["data"] is None else outputs["data"]


def read_examples(
    examples: Examples, input_schemas: _ColumnSchemas, response_schema: Schema | None, *, read_paths: bool
) -> list[Example]:
    """Return the distinct examples. Raise UsageError for any invalid row, so that no model call is wasted."""
    properties = (response_schema or {}).get("properties", {})
    answer_schemas = {EXPECTED_COLUMN: response_schema or {}}
    answer_schemas |= {f"{EXPECTED_COLUMN}.{name}": schema for name, schema in properties.items()}
    # If the answer has a single property, the column `expected` contains the value of that property.
    default_column = f"{EXPECTED_COLUMN}.{next(iter(properties))}" if len(properties) == 1 else EXPECTED_COLUMN
    answer_schemas[EXPECTED_COLUMN] = answer_schemas[default_column]

    if isinstance(examples, str | os.PathLike):
        rows, answer_schemas = _read_table(examples, input_schemas, answer_schemas, read_paths)
    else:
        rows = [(f"example {number}", dict(row)) for number, row in enumerate(islice(examples, MAX_EXAMPLES + 1), 1)]
    if len(rows) > MAX_EXAMPLES:
        raise UsageError(f"provide at most {MAX_EXAMPLES:,} examples, because each costs one model call per prompt")

    examples_by_digest: dict[str, Example] = {}
    for label, row in rows:
        example = _parse_example(label, row, input_schemas, answer_schemas)
        example.expected = {
            default_column if column == EXPECTED_COLUMN else column: value for column, value in example.expected.items()
        }
        first_example = examples_by_digest.setdefault(example.input_digest, example)
        if _normalize_answer(first_example.expected) != _normalize_answer(example.expected):
            raise UsageError(f"{label}: an earlier example has the same inputs and a different expected answer")
    return list(examples_by_digest.values())


def split_examples(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Return the training half and the held-out half of `examples`."""
    if len(examples) < MIN_EXAMPLES:
        raise UsageError(f"provide at least {MIN_EXAMPLES} different examples, not {len(examples)}; dozens are better")
    # Alternating in the order of the expected answers puts every answer in both halves.
    sorted_examples = sorted(
        examples, key=lambda example: (json.dumps(_normalize_answer(example.expected)), example.input_digest)
    )
    return sorted_examples[1::2], sorted_examples[::2]


def _read_table(
    path: str | os.PathLike[str], input_schemas: _ColumnSchemas, answer_schemas: _ColumnSchemas, read_paths: bool
) -> tuple[list[_LabeledRow], _ColumnSchemas]:
    """Return the table's rows, and the schemas of the answer columns that it has."""
    first_record = next(read_records(path, [*input_schemas, *answer_schemas]), {})
    header = {normalize_name(column) for column in first_record}
    if not header:
        raise UsageError(f"{path}: the table has no examples")
    if header.isdisjoint(map(normalize_name, input_schemas)):
        # Require the input columns, because default values alone would make all examples identical.
        input_schemas = {column: _remove_default(schema) for column, schema in input_schemas.items()}
    answer_schemas = {column: schema for column, schema in answer_schemas.items() if normalize_name(column) in header}
    answer_schemas = answer_schemas or {EXPECTED_COLUMN: {}}
    rows = []
    for row in islice(Table(path, {**input_schemas, **answer_schemas}, read_paths=read_paths), MAX_EXAMPLES + 1):
        if row.inputs is None:
            raise UsageError(f"{path}: {row.error}")
        rows.append((f"{path}:{row.line}", row.inputs))
    return rows, answer_schemas


def _remove_default(schema: Schema) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword != "default"}


def _parse_example(
    label: str, row: dict[str, Any], input_schemas: _ColumnSchemas, answer_schemas: _ColumnSchemas
) -> Example:
    missing_columns = [
        column for column, schema in input_schemas.items() if column not in row and "default" not in schema
    ]
    if missing_columns:
        raise UsageError(f"{label}: no value for {', '.join(missing_columns)}")
    expected = {column: row[column] for column in answer_schemas if column in row}
    if all(value in (None, "") for value in expected.values()):
        raise UsageError(f"{label}: no expected answer; provide {' or '.join(answer_schemas)}")
    for column, schema in {**input_schemas, **answer_schemas}.items():
        # Files are validated later, when they are read.
        if column not in row or _FILE_OR_REFERENCE.search(json.dumps(schema)):
            continue
        if error_message := format_validation_errors(validate_value(schema, row[column])):
            raise UsageError(f"{label}: {column} does not match its schema: {error_message}")
    return Example({column: row[column] for column in input_schemas if column in row}, expected)


def _normalize_answer(value: Any) -> Any:
    """Convert each scalar in `value` to case-folded text with collapsed whitespace."""
    if isinstance(value, dict):
        return {key: _normalize_answer(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_normalize_answer(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return " ".join(text.split()).casefold()
