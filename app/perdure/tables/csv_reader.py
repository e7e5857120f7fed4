"""`CsvReader`: reads CSV and TSV files, and detects their delimiter."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from perdure.tables.header_detection import (
    HEADER_SEARCH_ROWS,
    ColumnMapper,
    DetectedHeader,
    count_filled_cells,
    detect_header,
)
from perdure.tables.source import MAX_ROW_CHARACTERS, RawRow, get_table_format, is_blank, quote_value, read_lines
from perdure_flow.errors import UsageError

# `read_lines` rejects this character, so it splits no line.
_NO_DELIMITER = "\0"
_DELIMITER_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*\s*', re.IGNORECASE)
# In order of preference.
_DELIMITERS_BY_FORMAT = {"csv": ",;\t|", "tsv": "\t,;|"}


class CsvReader:
    def __init__(self, path: Path, expected_columns: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        self._path = path
        self._has_space_after_delimiter = False
        declaration = _DELIMITER_DECLARATION.fullmatch(next(read_lines(path), ""))
        self._skipped_line_count = 1 if declaration else 0
        candidates = declaration[1] if declaration else _DELIMITERS_BY_FORMAT[get_table_format(path)]
        delimiter, header = self._detect_delimiter(candidates, expected_columns)
        self._column_count = len(header.cells)
        # In a table with one column, a comma is part of the text.
        self.delimiter = delimiter if self._column_count > 1 else None
        later_cells = list(header.cells.values())[1:]
        if later_cells and all(cell.startswith(" ") for cell in later_cells):
            self._has_space_after_delimiter = True
            header = next(row for row in self._parse_rows(delimiter) if row.line == header.line)
        self.header_line: int | None = header.line
        self._column_mapper = ColumnMapper(str(path), header)

    @property
    def columns(self) -> list[str]:
        return self._column_mapper.columns

    def __iter__(self) -> Iterator[RawRow]:
        rows = self._parse_rows(self.delimiter or _NO_DELIMITER)
        return self._column_mapper.map_rows(map(self._flag_extra_cells, rows))

    def _detect_delimiter(self, candidates: str, expected_columns: Collection[str]) -> tuple[str, RawRow]:
        """Return the delimiter that yields the best header, and that header."""
        headers = {}
        for delimiter in candidates:
            if header := detect_header(self._sample_rows(delimiter), expected_columns):
                headers[delimiter] = header
        if not any(map(count_filled_cells, self._parse_rows(candidates[0]))) or not headers:
            raise UsageError(f"{self._path}: the table is empty; its first row must contain the column names")
        best_delimiter = max(headers, key=lambda delimiter: _score_header(headers[delimiter]))
        return best_delimiter, headers[best_delimiter].row

    def _flag_extra_cells(self, row: RawRow) -> RawRow:
        """Return `row`, with an error if it has values beyond the header's last column."""
        if len(row.cells) > self._column_count:
            extra_cells = [cell for cell in list(row.cells.values())[self._column_count :] if not is_blank(cell)]
            if extra_cells and not row.error:
                row.error = (
                    f"the row has more cells than the header's {self._column_count} "
                    f"(next is {quote_value(extra_cells[0])}); "
                    f"put double quotes around a cell that contains {self.delimiter!r}"
                )
        return row

    def _sample_rows(self, delimiter: str) -> Iterator[RawRow]:
        # With the wrong delimiter, valid quoting looks invalid. A real error is raised again when the rows are read.
        with suppress(UsageError):
            yield from islice(filter(count_filled_cells, self._parse_rows(delimiter)), HEADER_SEARCH_ROWS)

    def _parse_rows(self, delimiter: str) -> Iterator[RawRow]:
        last_line = ""

        def track_lines() -> Iterator[str]:
            nonlocal last_line
            for line in islice(read_lines(self._path), self._skipped_line_count, None):
                last_line = line
                yield line

        reader = csv.reader(
            track_lines(), delimiter=delimiter, strict=True, skipinitialspace=self._has_space_after_delimiter
        )
        while True:
            line_number = self._skipped_line_count + reader.line_num + 1
            row_error = None
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                spans_lines = self._skipped_line_count + reader.line_num > line_number
                if spans_lines or "expected after" not in str(error):
                    raise UsageError(
                        f"{self._path}:{line_number}: a quoted cell in this row is not closed correctly, or exceeds "
                        f'{MAX_ROW_CHARACTERS:,} characters; close it, and write a quote inside it as ""'
                    ) from error
                # The cell only starts with a quotation. Tab-separated files are often written without any quoting.
                cells = last_line.rstrip("\r\n").split(delimiter)
                if delimiter not in ("\t", _NO_DELIMITER):
                    row_error = (
                        f"text follows a closing quote in {quote_value(last_line.strip())}; "
                        'write a quote inside a cell as ""'
                    )
            yield RawRow(line_number, dict(enumerate(cells)), error=row_error)


def _score_header(header: DetectedHeader) -> tuple[int, int, int]:
    return header.match_count, header.same_width_count, count_filled_cells(header.row)
