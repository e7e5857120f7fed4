"""Detection of a table's header row, and naming of the cells below it."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from perdure.tables.source import MAX_COLUMNS, RawRow, is_blank, make_unique_name, normalize_name, quote_value
from perdure_flow.errors import UsageError

HEADER_SEARCH_ROWS = 50
_MAX_TITLE_ROWS = 3
_MAX_TITLE_WIDTH = 2
_MAX_NAME_LENGTH = 200


@dataclass(frozen=True)
class DetectedHeader:
    row: RawRow
    match_count: int
    """The number of expected column names in the row."""
    same_width_count: int
    """The number of sampled rows that have the same number of cells, if that is more than one."""


def count_filled_cells(row: RawRow) -> int:
    return sum(not is_blank(cell) for cell in row.cells.values())


def detect_header(rows: Iterable[RawRow], expected_columns: Collection[str]) -> DetectedHeader | None:
    """Return the row with the most `expected_columns`, or else the first that is about as wide as the table.

    Return None if all rows are empty.
    """
    sample = list(islice(filter(count_filled_cells, rows), HEADER_SEARCH_ROWS))
    if not sample:
        return None
    expected_names = {normalize_name(name) for name in expected_columns}

    def count_matches(row: RawRow) -> int:
        return len(expected_names & {normalize_name(cell[:_MAX_NAME_LENGTH]) for cell in row.cells.values()})

    header = max(_find_candidates(sample), key=lambda row: (count_matches(row), count_filled_cells(row) > 1))
    if not count_matches(header):
        median_width = sorted(map(count_filled_cells, sample))[len(sample) // 2]
        header = next(row for row in sample if count_filled_cells(row) > median_width / 2)
    width = len(header.cells)
    same_width_count = sum(len(row.cells) == width for row in sample) if width > 1 else 0
    return DetectedHeader(header, count_matches(header), same_width_count)


def _find_candidates(sample: list[RawRow]) -> Iterator[RawRow]:
    """Yield the rows that have only a title directly above them.

    A data row is therefore not taken for the header because one of its cells equals an input's name.
    """
    max_width = 0
    previous_line = 0
    for index, row in enumerate(sample):
        is_near_top = index <= _MAX_TITLE_ROWS
        follows_empty_line = row.line > previous_line + 1
        if follows_empty_line and (is_near_top or max_width <= _MAX_TITLE_WIDTH):
            max_width = 0
        width = count_filled_cells(row)
        if width > max_width or (max_width == 1 and is_near_top):
            yield row
        max_width = max(max_width, width)
        previous_line = row.line


class ColumnMapper:
    """Names the cells below a header. A column with no name is omitted until one of its cells has a value."""

    def __init__(self, path: str, header: RawRow) -> None:
        self._path = path
        self._header = header
        self._check_width(header)
        self._names: dict[int, str] = {index: name.strip() for index, name in header.cells.items() if name.strip()}
        first_indexes: dict[str, int] = {}
        for index, name in self._names.items():
            if first_indexes.setdefault(name, index) != index:
                raise UsageError(
                    f"{path}:{header.line}: columns {first_indexes[name] + 1} and {index + 1} are both named "
                    f"{quote_value(name)}; rename or remove one"
                )

    @property
    def columns(self) -> list[str]:
        return [self._names[index] for index in sorted(self._names)]

    def map_rows(self, rows: Iterable[RawRow]) -> Iterator[RawRow]:
        """Yield the non-empty data rows, with their cells keyed by column name."""
        names = self._names
        for row in rows:
            if row.line <= self._header.line or not (count_filled_cells(row) or row.cell_errors):
                continue
            # Concatenated exports repeat their header.
            if row.cells == self._header.cells and count_filled_cells(row) > 1:
                continue
            self._check_width(row)
            for index, cell in row.cells.items():
                if index not in names and not is_blank(cell):
                    names[index] = make_unique_name(f"column {index + 1}", names.values())
            yield RawRow(
                row.line,
                {name: row.cells.get(index, "") for index, name in sorted(names.items())},
                {names[index]: typed_cell for index, typed_cell in row.typed_cells.items() if index in names},
                {names[index]: error for index, error in row.cell_errors.items() if index in names},
                row.error,
            )

    def _check_width(self, row: RawRow) -> None:
        if len(row.cells) > MAX_COLUMNS:
            raise UsageError(f"{self._path}:{row.line}: the row exceeds the limit of {MAX_COLUMNS:,} columns")
