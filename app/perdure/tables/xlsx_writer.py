"""Writing of xlsx workbooks, one row at a time."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from perdure.tables.number_format import BOOLEAN_FORMAT
from perdure.tables.source import MAX_COLUMNS, make_unique_name, to_text
from perdure_flow.errors import UsageError

MAX_CELL_CODE_UNITS = 32_767
"""Excel measures text in UTF-16 code units, so an emoji counts as two."""
_EXACT_INTEGER_LIMIT = 10**15
"""A spreadsheet keeps 15 digits."""
_GENERAL_FORMAT_LIMIT = 10**11
"""The General format displays an exponent from the 12th digit."""
_COLUMN_WIDTH = 24


def write_xlsx(path: Path, header: list[str], rows: Iterable[list[Any]]) -> None:
    """Write JSON values, or `(number, format)` pairs. Text that is too long for a cell continues in added columns."""
    # The header comes first in the file but depends on the longest text, so the rows are buffered on disk.
    with tempfile.TemporaryFile(dir=path.parent) as buffer:
        column_spans = [1] * len(header)
        row_count = 0
        for row in rows:
            split_row = [_convert_to_cells(value) for value in row]
            column_spans = [max(span, len(cells)) for span, cells in zip(column_spans, split_row, strict=True)]
            pickle.dump(split_row, buffer)
            row_count += 1
        if sum(column_spans) > MAX_COLUMNS:
            raise UsageError(f"{path.name}: a sheet is limited to {MAX_COLUMNS:,} columns; use .csv or .jsonl")
        buffer.seek(0)
        try:
            _write_workbook(path, header, column_spans, (pickle.load(buffer) for _ in range(row_count)))
        except FileCreateError as error:
            raise OSError(str(error)) from error


def _convert_to_cells(value: Any) -> list[Any]:
    """Return the cells that `value` occupies. Each is text, a boolean, or a `(number, format)` pair."""
    if isinstance(value, bool | tuple):
        return [value]
    if isinstance(value, float) and math.isfinite(value):
        return [(value, "General")]
    if isinstance(value, int) and abs(value) < _EXACT_INTEGER_LIMIT:
        return [(value, "General" if abs(value) < _GENERAL_FORMAT_LIMIT else "0")]
    return list(_split_text(to_text(value).encode(errors="backslashreplace").decode()))


def _split_text(text: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        code_units = text[start : start + MAX_CELL_CODE_UNITS].encode("utf-16-le")[: 2 * MAX_CELL_CODE_UNITS]
        # A surrogate pair that the limit cuts in half goes into the next part.
        part = code_units.decode("utf-16-le", errors="ignore")
        yield part
        start += len(part)


def _write_workbook(path: Path, header: list[str], column_spans: list[int], rows: Iterable[list[list[Any]]]) -> None:
    with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True}) as workbook:
        sheet = workbook.add_worksheet("Results")
        get_style = cache(lambda number_format: workbook.add_format({"num_format": number_format}))
        header_style = workbook.add_format({"bold": True, "num_format": "@"})
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, sum(column_spans) - 1, _COLUMN_WIDTH)
        start_indexes = [0, *accumulate(column_spans)]
        for start_index, name, span in zip(start_indexes, header, column_spans, strict=False):
            for offset in range(span):
                title = make_unique_name(f"{name} ({offset + 1})", header) if offset else name
                sheet.write_string(0, start_index + offset, title, header_style)
        for row_index, row in enumerate(rows, 1):
            for start_index, cells in zip(start_indexes, row, strict=False):
                for column_index, cell in enumerate(cells, start_index):
                    match cell:
                        case str():
                            sheet.write_string(row_index, column_index, cell)
                        case bool():
                            sheet.write_boolean(row_index, column_index, cell)
                        case (number, number_format) if number_format == BOOLEAN_FORMAT:
                            sheet.write_boolean(row_index, column_index, bool(number))
                        case (number, number_format):
                            sheet.write_number(row_index, column_index, number, get_style(number_format))
