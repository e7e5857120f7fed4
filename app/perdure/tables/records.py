"""Writing of plain records as a table, so that they can be read back unchanged."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from perdure.tables.results import translate_write_errors
from perdure.tables.source import get_table_format, to_text
from perdure.tables.text_writer import escape_formula, unescape_formula, write_csv, write_lines
from perdure_flow.atomic_files import replace_atomically
from perdure_flow.errors import UsageError
lazy from perdure.tables.xlsx_writer import MAX_CELL_CODE_UNITS, write_xlsx


def write_records(path: str | os.PathLike[str], header: list[str], records: Sequence[Mapping[str, Any]]) -> None:
    """Replace the file at `path` atomically. In CSV and TSV, formulas are escaped; `unescape_records` reverses that."""
    path = Path(path)
    table_format = get_table_format(path)
    rows = ([to_text(record.get(name)) for name in header] for record in records)
    with translate_write_errors(path), replace_atomically(path.resolve()) as temporary_path:
        if table_format == "jsonl":
            write_lines(temporary_path, (json.dumps(record) + "\n" for record in records))
        elif table_format == "xlsx":
            _write_unsplit_xlsx(temporary_path, header, list(rows))
        else:
            escaped_rows = ([escape_formula(cell, reversible=True) for cell in row] for row in (header, *rows))
            delimiter = "\t" if table_format == "tsv" else ","
            write_csv(
                temporary_path, escaped_rows, delimiter=delimiter, with_bom=True, quote_all=True, line_terminator="\r\n"
            )


def unescape_records(path: str | os.PathLike[str], records: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Return the `records` that were read from `path`, without the apostrophes that `write_records` adds."""
    if get_table_format(Path(path)) in ("jsonl", "xlsx"):
        return records
    return ({name: unescape_formula(cell) for name, cell in record.items()} for record in records)


def _write_unsplit_xlsx(path: Path, header: list[str], rows: list[list[Any]]) -> None:
    """Write a workbook, or raise UsageError if a cell would have to be split over several columns."""
    if any(len(cell.encode("utf-16-le", "replace")) > 2 * MAX_CELL_CODE_UNITS for row in rows for cell in row):
        raise UsageError(
            f"{path.name}: a cell exceeds the limit of {MAX_CELL_CODE_UNITS:,} characters; "
            "use .csv or .jsonl for longer text"
        )
    write_xlsx(path, header, rows)
