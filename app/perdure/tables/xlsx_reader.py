"""`XlsxReader`: reads one sheet of an xlsx workbook, one row at a time."""

import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from openpyxl.utils.datetime import from_excel, to_excel

from perdure.tables.header_detection import ColumnMapper, DetectedHeader, detect_header
from perdure.tables.number_format import BOOLEAN_FORMAT, format_cell, is_date_or_time_format
from perdure.tables.openpyxl_internals import (
    find_vertical_merges,
    get_epoch,
    get_number_format_id,
    is_stored_cell,
    open_workbook,
)
from perdure.tables.source import MAX_SHEET_ROWS, RawRow, quote_value
from perdure_flow.errors import UsageError, format_suggestion
from perdure_flow.surrogates import replace_surrogates

MAX_UNCOMPRESSED_BYTES = 2_000_000_000
_ESCAPED_CHARACTER = re.compile("_x([0-9A-Fa-f]{4})_")
# The built-in date and time formats of Chinese, Japanese, Korean and Thai. A file stores only their ids, whose meaning
# depends on the user's locale, so openpyxl reports them as General.
_REGIONAL_DATE_FORMAT_IDS = {*range(27, 37), *range(50, 59), *range(71, 82)}
_MAX_DATE_SERIAL = 2_957_003
_UNCALCULATED_FORMULA_ERROR = "the cell's formula has no stored result; open the workbook and save it again"


class XlsxReader:
    delimiter: str | None = None

    def __init__(self, path: Path, expected_columns: Collection[str], sheet_name: str | None) -> None:
        self._path = path
        with self._open_workbook() as workbook:
            self._sheet_name, header = self._select_sheet(workbook, expected_columns, sheet_name)
            self._merges = find_vertical_merges(workbook[self._sheet_name])
        self.header_line: int | None = header.row.line
        self._column_mapper = ColumnMapper(str(path), header.row)

    @property
    def columns(self) -> list[str]:
        return self._column_mapper.columns

    def __iter__(self) -> Iterator[RawRow]:
        with self._open_workbook() as workbook:
            rows = self._read_rows(workbook[self._sheet_name])
            yield from self._column_mapper.map_rows(self._fill_merged_cells(rows))

    @contextmanager
    def _open_workbook(self, *, with_formulas: bool = False) -> Iterator[Any]:
        # openpyxl warns about styles and extensions that saving would lose, and nothing is saved here.
        warnings.filterwarnings("ignore", module=r"openpyxl\.")
        try:
            with zipfile.ZipFile(self._path) as archive:
                if sum(part.file_size for part in archive.infolist()) > MAX_UNCOMPRESSED_BYTES:
                    raise UsageError(
                        f"{self._path}: the uncompressed workbook exceeds {MAX_UNCOMPRESSED_BYTES:,} bytes; use CSV"
                    )
            with open_workbook(self._path, with_formulas=with_formulas) as workbook:
                yield workbook
        except UsageError:
            raise
        except Exception as error:  # openpyxl has no specific exception for a damaged file.
            raise UsageError(
                f"{self._path}: not a readable xlsx workbook ({error}); save it again as .xlsx, with no password"
            ) from error

    def _select_sheet(
        self, workbook: Any, expected_columns: Collection[str], sheet_name: str | None
    ) -> tuple[str, DetectedHeader]:
        """Return the name and header of the sheet `sheet_name`, or of the visible sheet that matches best."""
        if sheet_name is None:
            sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        elif sheet_name in workbook.sheetnames:
            sheets = [sheet for sheet in workbook.worksheets if sheet.title == sheet_name]
        else:
            suggestion = format_suggestion(sheet_name, workbook.sheetnames)
            raise UsageError(f"{self._path}: there is no sheet named {quote_value(sheet_name)}{suggestion}")
        headers = {}
        for sheet in sheets:
            if header := detect_header(self._read_rows(sheet), expected_columns):
                headers[sheet.title] = header
        if not headers:
            raise UsageError(f"{self._path}: the table is empty; its first row must contain the column names")
        max_match_count = max(header.match_count for header in headers.values())
        best_names = [name for name, header in headers.items() if header.match_count == max_match_count]
        if len(best_names) > 1 and (max_match_count or not expected_columns):
            alternatives = " or ".join(map(quote_value, best_names))
            raise UsageError(f"{self._path}: the table could be on sheet {alternatives}; choose with --sheet")
        return best_names[0], headers[best_names[0]]

    def _read_rows(self, sheet: Any) -> Iterator[RawRow]:
        # A formula that was never calculated reads as an empty cell. Only a second pass over the sheet tells them
        # apart, and it starts only when such a cell is found.
        formula_rows = self._read_formula_rows(sheet.title)
        formula_line = 0
        formula_cells: Any = ()
        for line, cells in enumerate(_iterate_rows(sheet), 1):
            if line > MAX_SHEET_ROWS + 1:
                raise UsageError(
                    f"{self._path}: the sheet exceeds the limit of {MAX_SHEET_ROWS:,} rows below its header; use CSV"
                )
            row = RawRow(line, {})
            for index, cell in enumerate(cells):
                if cell.value is not None:
                    _add_cell(row, index, cell)
                elif is_stored_cell(cell) and cell.data_type == "n":
                    while formula_line < line:
                        formula_line, formula_cells = next(formula_rows)
                    if index < len(formula_cells) and formula_cells[index].data_type == "f":
                        row.cell_errors[index] = _UNCALCULATED_FORMULA_ERROR
            yield row

    def _read_formula_rows(self, sheet_name: str) -> Iterator[tuple[int, Any]]:
        with self._open_workbook(with_formulas=True) as workbook:
            yield from enumerate(_iterate_rows(workbook[sheet_name]), 1)

    def _fill_merged_cells(self, rows: Iterator[RawRow]) -> Iterator[RawRow]:
        """Copy the value of a cell that is merged across several rows into each of them that is not empty."""
        merges_by_column: dict[int, tuple[int, RawRow]] = {}
        for row in rows:
            if row.cells:
                for index, (last_line, first_row) in merges_by_column.items():
                    if row.line <= last_line and index in first_row.cells:
                        _copy_cell(first_row, row, index)
            if row.line > (self.header_line or 0):
                for index, last_line in self._merges.get(row.line, ()):
                    merges_by_column[index] = last_line, row
            yield row


def _iterate_rows(sheet: Any) -> Any:
    # Some programs store wrong dimensions, which would truncate the table.
    sheet.reset_dimensions()
    return sheet.iter_rows()


def _copy_cell(source_row: RawRow, target_row: RawRow, index: int) -> None:
    target_row.cells[index] = source_row.cells[index]
    if index in source_row.typed_cells:
        target_row.typed_cells[index] = source_row.typed_cells[index]
    if index in source_row.cell_errors:
        target_row.cell_errors[index] = source_row.cell_errors[index]


def _add_cell(row: RawRow, index: int, cell: Any) -> None:
    """Add the text of an openpyxl `cell` to `row`, with its number and format or its error."""
    value = cell.value
    if isinstance(value, str):
        text, escape_count = _ESCAPED_CHARACTER.subn(lambda match: chr(int(match[1], 16)), value)
        row.cells[index] = replace_surrogates(text) if escape_count else text
        if cell.data_type == "e":
            row.cell_errors[index] = f"the cell contains the error {quote_value(value)}"
        return
    if isinstance(value, bool):
        typed_cell = (float(value), BOOLEAN_FORMAT)
    elif isinstance(value, date | time | timedelta):
        serial = to_excel(value)  # type: ignore[no-untyped-call]
        typed_cell = (serial, cell.number_format if cell.number_format != "General" else "mm-dd-yy")
    elif get_number_format_id(cell) in _REGIONAL_DATE_FORMAT_IDS or is_date_or_time_format(cell.number_format):
        if not 0 <= value <= _MAX_DATE_SERIAL:
            row.cells[index] = str(value)
            row.cell_errors[index] = f"the cell has a date format, but {value} is outside the range of dates"
            return
        serial = to_excel(from_excel(value, get_epoch(cell)))  # type: ignore[no-untyped-call]
        has_date_format = is_date_or_time_format(cell.number_format)
        typed_cell = (serial, cell.number_format if has_date_format else _select_date_format(value))
    else:
        typed_cell = (value, cell.number_format)
    row.typed_cells[index] = typed_cell
    row.cells[index] = format_cell(*typed_cell)


def _select_date_format(serial: float) -> str:
    if serial < 1:
        return "hh:mm:ss"
    return "yyyy-mm-dd hh:mm:ss" if serial % 1 else "yyyy-mm-dd"
