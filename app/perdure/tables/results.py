"""Writing of a batch's results, next to the columns of its input table."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from perdure.tables.source import MAX_SHEET_ROWS, get_table_format, make_unique_name, normalize_name, to_text
from perdure.tables.table import TableLayout, TableRow
from perdure.tables.text_writer import escape_formula, write_csv, write_lines
from perdure_flow.atomic_files import replace_atomically
from perdure_flow.errors import UsageError
lazy from perdure.tables.xlsx_writer import write_xlsx

# Many readers of JSONL end a line at these characters too.
_UNICODE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


@dataclass(frozen=True)
class RowResult:
    row: TableRow
    status: str
    outputs: Mapping[str, Any] | None = None
    error: Mapping[str, Any] | None = None
    """As in a run's record: `type`, `message` and optionally `node`."""


def validate_output_path(path: str | os.PathLike[str], layout: TableLayout) -> None:
    """Raise UsageError if the results cannot be written to `path`. Call it before any row runs."""
    path = Path(path)
    if get_table_format(path) == "xlsx" and layout.count > MAX_SHEET_ROWS:
        raise UsageError(
            f"{path}: the table has {layout.count:,} rows, but a sheet is limited to {MAX_SHEET_ROWS:,} rows; "
            "use .csv or .jsonl"
        )
    with translate_write_errors(path):
        if path.exists():
            if layout.path and Path(layout.path).exists() and path.samefile(layout.path):
                raise UsageError(f"{path}: the results would replace the input table; choose another file name")
            if not path.is_file():
                raise UsageError(f"{path}: cannot write the results: it is not a file")
            path.open("r+b").close()
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_results(
    path: str | os.PathLike[str], layout: TableLayout, output_names: Sequence[str], results: Iterable[RowResult]
) -> None:
    """Replace the file at `path` atomically with `results`, in their order."""
    path = Path(path)
    validate_output_path(path, layout)
    table_format = get_table_format(path)
    with translate_write_errors(path), replace_atomically(path.resolve()) as temporary_path:
        if table_format == "jsonl":
            write_lines(temporary_path, (_format_json_line(layout, result) for result in results))
        elif table_format == "xlsx":
            rows = (_get_xlsx_cells(layout, result.row) + _get_result_cells(output_names, result) for result in results)
            write_xlsx(temporary_path, _build_header(layout, output_names), rows)
        else:
            _write_csv_results(temporary_path, table_format, layout, output_names, results)


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path}: cannot write the results: {error.strerror or error}") from error


def _format_json_line(layout: TableLayout, result: RowResult) -> str:
    row = result.row
    inputs = row.cells
    if row.inputs is not None:
        input_columns = set(chain.from_iterable(layout.sources.values()))
        inputs = {column: cell for column, cell in row.cells.items() if column not in input_columns} | row.inputs
    record = {
        "row": row.number,
        "status": result.status,
        "inputs": inputs,
        "outputs": result.outputs,
        "error": result.error,
    }
    text = json.dumps(record, ensure_ascii=False)
    return _UNICODE_LINE_BREAK.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def _build_header(layout: TableLayout, output_names: Sequence[str]) -> list[str]:
    header = list(layout.columns)
    for prefix, names in (("output", output_names), ("run", ("status", "error"))):
        for name in names:
            is_in_use = normalize_name(name) in map(normalize_name, header)
            header.append(make_unique_name(f"{prefix}_{name}", header) if is_in_use else name)
    return header


def _get_result_cells(output_names: Sequence[str], result: RowResult) -> list[Any]:
    outputs = result.outputs or {}
    error = result.error or {}
    message = ": ".join(str(error[key]) for key in ("node", "type", "message") if error.get(key))
    return [*(outputs.get(name) for name in output_names), result.status, message]


def _get_xlsx_cells(layout: TableLayout, row: TableRow) -> list[Any]:
    """Return the original cells, with numeric inputs as numbers so that they can be summed and sorted."""
    cells = dict(row.cells)
    for name, value in (row.inputs or {}).items():
        if type(value) in (int, float):
            cells |= {column: value for column in layout.sources[name] if to_text(cells.get(column)).strip()}
    return [tuple(row.typed[column]) if column in row.typed else cells.get(column) for column in layout.columns]


def _write_csv_results(
    path: Path, table_format: str, layout: TableLayout, output_names: Sequence[str], results: Iterable[RowResult]
) -> None:
    """Write CSV or TSV in the input table's dialect, which is the one that the user's spreadsheet opens."""
    csv_delimiter = ";" if layout.delimiter == ";" else ","
    delimiter = "\t" if table_format == "tsv" else csv_delimiter

    def format_value(value: Any) -> str:
        text = to_text(value)
        if isinstance(value, float):
            text = text.replace(".", layout.decimal)
        return escape_formula(text)

    data_rows = (
        [*map(result.row.cells.get, layout.columns), *_get_result_cells(output_names, result)] for result in results
    )
    rows: Iterable[list[Any]] = chain([_build_header(layout, output_names)], data_rows)
    write_csv(path, (map(format_value, row) for row in rows), delimiter=delimiter, with_bom=layout.from_spreadsheet)
