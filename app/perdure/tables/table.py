"""`Table`, which reads a file as the rows of a batch, and `read_records`, which reads one without a schema."""

import codecs
import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from perdure.tables.cell_converter import CellConverter, Schema
from perdure.tables.csv_reader import CsvReader
from perdure.tables.date_parser import DateOrderDetector
from perdure.tables.jsonl_reader import JsonlReader
from perdure.tables.number_parser import DecimalSeparatorDetector
from perdure.tables.source import (
    CellError,
    RawRow,
    TableReader,
    TypedCell,
    get_table_format,
    is_blank,
    normalize_name,
    quote_value,
)
from perdure_flow.errors import UsageError
lazy from perdure.tables.xlsx_reader import XlsxReader

_MAX_LISTED_COLUMNS = 20
# The similarity from which an unused column is reported as a typo of an input's name.
_REQUIRED_INPUT_SIMILARITY = 0.6
_OPTIONAL_INPUT_SIMILARITY = 0.85


@dataclass(frozen=True)
class TableRow:
    """One row. It is stored as JSON, so `TableRow(**json.loads(json.dumps(asdict(row))))` is equivalent to it."""

    number: int
    """The row number, from 1. Titles, the header and empty rows are not counted."""
    line: int
    """The line of the file on which the row starts."""
    cells: dict[str, Any]
    """The original cells by column: text, or any JSON value from JSONL."""
    inputs: dict[str, Any] | None
    """None if there is an `error`. A file is an absolute path; a file's default is left for the flow to resolve."""
    error: str | None = None
    typed: dict[str, TypedCell] = field(default_factory=dict)
    """The numbers and formats of a workbook's cells, so that they can be written back unchanged."""


@dataclass(frozen=True)
class TableLayout:
    """The properties of an input table that writing its results requires. It is stored as JSON."""

    path: str | None
    count: int
    """The number of rows."""
    columns: list[str]
    sources: dict[str, list[str]]
    """The columns that each input is read from: none, one, or in JSONL one for each spelling."""
    delimiter: str = ","
    decimal: str = "."
    """The decimal separator."""
    from_spreadsheet: bool = False
    """Whether the table is a workbook or has a byte-order mark."""


class Table:
    """A table that is validated against a flow's `inputs`. The constructor reads it once, and so does each iteration.

    The constructor raises UsageError for an error in the table as a whole. An error in one row is that row's `error`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        inputs: Mapping[str, Schema],
        *,
        sheet: str | None = None,
        decimal: str | None = None,
        read_paths: bool = True,
    ) -> None:
        if decimal not in (None, ".", ","):
            raise UsageError(f"the decimal separator must be '.' or ',', not {quote_value(decimal)}")
        self.path = Path(path)
        self._format = get_table_format(self.path)
        self._file_version = _get_file_version(self.path)
        self._reader = _create_reader(self.path, inputs, sheet)
        with self.path.open("rb") as file:
            self._is_from_spreadsheet = self._format == "xlsx" or file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
        base_directory = self.path.absolute().parent if read_paths else None
        self._converters = {name: CellConverter(schema, base_directory) for name, schema in inputs.items()}
        self._columns_by_input = _match_columns(self._reader.columns, inputs)
        self._validate_columns(inputs)
        self._decimal_separator = decimal or "."
        self._row_count, self.digest = self._scan_rows(decimal)
        self._columns = self._reader.columns

    @property
    def layout(self) -> TableLayout:
        return TableLayout(
            path=str(self.path.absolute()),
            count=self._row_count,
            columns=list(self._columns),
            sources=self._columns_by_input,
            delimiter=self._reader.delimiter or ",",
            decimal=self._decimal_separator,
            from_spreadsheet=self._is_from_spreadsheet,
        )

    def __len__(self) -> int:
        return self._row_count

    def __iter__(self) -> Iterator[TableRow]:
        for number, row in enumerate(self._reader, 1):
            self._check_unchanged()
            inputs, errors = self._convert_row(row)
            error = f"line {row.line}: {'; '.join(errors)}" if errors else None
            yield TableRow(number, row.line, row.cells, None if error else inputs, error, row.typed_cells)
        self._check_unchanged()

    def _check_unchanged(self) -> None:
        if _get_file_version(self.path) != self._file_version:
            raise UsageError(f"{self.path}: the table changed while it was in use")

    def _validate_columns(self, inputs: Mapping[str, Schema]) -> None:
        """Raise UsageError if an input has several columns, or lacks a column that it needs."""
        used_columns = {column for columns in self._columns_by_input.values() for column in columns}
        errors = []
        for name, columns in self._columns_by_input.items():
            if len(columns) > 1 and self._format != "jsonl":
                errors.append(f"{_join_quoted(columns)} both name the input '{name}'; rename or remove one")
            elif not columns and (advice := self._describe_missing_column(name, inputs, used_columns)):
                errors.append(f"no column for the input '{name}'; {advice}")
        if errors:
            location = f"{self.path}:{self._reader.header_line}" if self._reader.header_line else self.path
            raise UsageError("\n".join(f"{location}: {error}" for error in errors))

    def _describe_missing_column(self, name: str, inputs: Mapping[str, Schema], used_columns: set[str]) -> str | None:
        """Return how to supply the input `name`, which has no column, or None if it can take its default."""
        columns = self._reader.columns
        unused_columns = {normalize_name(column): column for column in columns if column not in used_columns}
        is_required = "default" not in inputs[name]
        # A misspelt optional column would give every row the default, and nobody would notice.
        cutoff = _REQUIRED_INPUT_SIMILARITY if is_required or not used_columns else _OPTIONAL_INPUT_SIMILARITY
        if matches := get_close_matches(normalize_name(name), unused_columns, n=1, cutoff=cutoff):
            return f"is it {quote_value(unused_columns[matches[0]])}? Rename that column"
        are_all_optional = all("default" in schema for schema in inputs.values())
        if is_required or (are_all_optional and not used_columns):
            return f"add one, or rename one of {', '.join(map(quote_value, columns[:_MAX_LISTED_COLUMNS]))}"
        return None

    def _scan_rows(self, decimal_separator: str | None) -> tuple[int, str]:
        """Return the number of rows and a digest of the cells, and configure how numbers and dates are parsed."""
        delimiter = self._reader.delimiter
        defaults_to_point = self._format == "jsonl" or delimiter == "," or (self._format == "csv" and not delimiter)
        separator_detector = DecimalSeparatorDetector(str(self.path), defaults_to_point=defaults_to_point)
        order_detectors = {name: DateOrderDetector(str(self.path), name) for name in self._converters}
        digest = hashlib.sha256()
        row_count = 0
        for row in self._reader:
            row_count += 1
            digest.update(self._serialize_for_digest(row))
            for name, converter, text in self._iterate_text_cells(row):
                if converter.is_numeric:
                    separator_detector.observe_cell(row.line, name, text, is_integer="number" not in converter.types)
                elif converter.is_date:
                    order_detectors[name].observe_cell(row.line, text)
        for name, converter in self._converters.items():
            if converter.is_numeric:
                separator = decimal_separator or separator_detector.get_separator(name)
                converter.set_decimal_separator(separator, is_required=decimal_separator is not None)
                if separator == ",":
                    digest.update(f"{name} has decimal commas".encode())
            elif converter.is_date:
                converter.set_date_order(order_detectors[name].get_order())
        if not decimal_separator and separator_detector.observed_separators == {","}:
            self._decimal_separator = ","
        return row_count, digest.hexdigest()

    def _serialize_for_digest(self, row: RawRow) -> bytes:
        cells = {column: cell for column, cell in row.cells.items() if cell != "" or self._format == "jsonl"}
        numbers = {column: float(number) for column, (number, _) in row.typed_cells.items()}
        return json.dumps([cells, numbers, bool(row.error)], sort_keys=True).encode()

    def _iterate_text_cells(self, row: RawRow) -> Iterator[tuple[str, CellConverter, str]]:
        """Yield the input name, converter and text of each of the row's input cells that is stored as text."""
        if row.error:
            return
        for name, converter in self._converters.items():
            for column in self._columns_by_input[name]:
                cell = row.cells.get(column)
                if isinstance(cell, str) and column not in row.typed_cells:
                    yield name, converter, cell

    def _convert_row(self, row: RawRow) -> tuple[dict[str, Any], list[str]]:
        """Return the row's inputs and its errors."""
        if row.error:
            return {}, [row.error]
        inputs = {}
        errors = []
        for name, converter in self._converters.items():
            try:
                column = self._find_value_column(row, name)
                if column is not None:
                    inputs[name] = converter.convert(row.cells[column], row.typed_cells.get(column))
                elif "default" in converter.schema:
                    if not converter.has_files:
                        inputs[name] = deepcopy(converter.schema["default"])
                elif "null" in converter.types:
                    inputs[name] = None
                else:
                    raise CellError("the cell is empty, and the input has no default")
            except CellError as error:
                errors.append(f"{name}: {error}")
        return inputs, errors

    def _find_value_column(self, row: RawRow, input_name: str) -> str | None:
        """Return the column in which `row` has a value for the input, or None. Raises CellError if it is invalid."""
        columns = [column for column in self._columns_by_input[input_name] if column in row.cells]
        if len(columns) > 1:
            raise CellError(f"the keys {_join_quoted(columns)} both name this input")
        if not columns:
            return None
        column = columns[0]
        if column in row.cell_errors:
            raise CellError(row.cell_errors[column])
        cell = row.cells[column]
        # JSON distinguishes an empty string from a missing value.
        if self._format == "jsonl" and isinstance(cell, str) and self._converters[input_name].accepts_any_text:
            return column
        return None if is_blank(cell) else column


def read_records(
    path: str | os.PathLike[str], columns: Collection[str] = (), *, sheet: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield each row as a dict of its unconverted cells. Raises UsageError for any invalid row.

    `columns` are names that the table may have. They help to detect the header, and their spelling is used as keys.
    """
    path = Path(path)
    get_table_format(path)  # These two raise UsageError for an unsupported suffix or an unreadable file.
    _get_file_version(path)
    spellings = {normalize_name(column): column for column in columns}
    for row in _create_reader(path, columns, sheet):
        cell_errors = (f"{quote_value(column)}: {error}" for column, error in row.cell_errors.items())
        if error := row.error or next(cell_errors, None):
            raise UsageError(f"{path}:{row.line}: {error}")
        record = {spellings.get(normalize_name(column), column): cell for column, cell in row.cells.items()}
        if len(record) < len(row.cells):
            raise UsageError(
                f"{path}:{row.line}: two of the columns {quote_value(list(row.cells))} have the same name; rename one"
            )
        yield record


def _match_columns(columns: list[str], input_names: Collection[str]) -> dict[str, list[str]]:
    """Return the columns that match each input. A column with the exact name of one input matches no other."""
    columns_by_key = defaultdict(list)
    for column in columns:
        columns_by_key[normalize_name(column)].append(column)
    return {
        name: [column for column in columns_by_key[normalize_name(name)] if column == name or column not in input_names]
        for name in input_names
    }


def _join_quoted(columns: list[str]) -> str:
    return " and ".join(map(quote_value, columns))


def _get_file_version(path: Path) -> tuple[int, int]:
    """Return the file's size and modification time, or raise UsageError if it cannot be read."""
    try:
        file_stat = path.stat()
    except OSError as error:
        raise UsageError(f"{path}: cannot read the table: {error.strerror}") from error
    if not path.is_file() or not os.access(path, os.R_OK):
        raise UsageError(f"{path}: cannot read the table: it is not a readable file")
    return file_stat.st_size, file_stat.st_mtime_ns


def _create_reader(path: Path, expected_columns: Collection[str], sheet: str | None) -> TableReader:
    table_format = get_table_format(path)
    if table_format == "xlsx":
        return XlsxReader(path, expected_columns, sheet)
    if sheet is not None:
        raise UsageError(f"{path}: only an .xlsx table has sheets")
    return JsonlReader(path) if table_format == "jsonl" else CsvReader(path, expected_columns)
