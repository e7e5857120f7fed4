"""`JsonlReader`: reads files that have one JSON object per line."""

from collections.abc import Iterator
from pathlib import Path

from perdure.tables.source import MAX_COLUMNS, CellError, RawRow, parse_json, quote_value, read_lines
from perdure_flow.errors import UsageError


class JsonlReader:
    delimiter: str | None = None
    header_line: int | None = None

    def __init__(self, path: Path) -> None:
        self._path = path
        keys: dict[str, None] = {}
        first_row = None
        for row in self:
            first_row = first_row or row
            keys.update(dict.fromkeys(row.cells))
            if len(keys) > MAX_COLUMNS:
                raise UsageError(f"{path}:{row.line}: the table exceeds the limit of {MAX_COLUMNS:,} distinct keys")
        if first_row is None:
            raise UsageError(f"{path}: the table is empty; each line must be a JSON object")
        if first_row.error and not keys:
            raise UsageError(f"{path}:{first_row.line}: {first_row.error}; each line must be one complete JSON object")
        self.columns = list(keys)

    def __iter__(self) -> Iterator[RawRow]:
        for line_number, line in enumerate(read_lines(self._path), 1):
            if not line.strip():
                continue
            try:
                value = parse_json(line)
                if not isinstance(value, dict):
                    raise CellError(f"{quote_value(line.strip())} is not a JSON object")
            except CellError as error:
                yield RawRow(line_number, {}, error=str(error))
            else:
                yield RawRow(line_number, value)
