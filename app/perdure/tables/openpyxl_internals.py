"""Every use of openpyxl's undocumented internals. tests/tables/test_openpyxl_internals.py checks each one."""

import pickle
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.cell import range_boundaries
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from perdure.tables.strict_archive import StrictArchive, is_strict_archive

_OFFSET_STRUCT = struct.Struct("Q")
_STRING_ITEM_TAG = f"{{{SHEET_MAIN_NS}}}si"
_RICH_TEXT_RUN_TAG = f"{{{SHEET_MAIN_NS}}}r"
_TEXT_TAG = f"{{{SHEET_MAIN_NS}}}t"
_MERGE_CELL_TAG = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")
_READ_CHUNK_BYTES = 1 << 16
_MAX_TAG_BYTES = 200


class _SharedStringTable:
    """A workbook's shared strings, in temporary files.

    openpyxl would keep all of them in memory, and would corrupt text that contains an escaped `_x`.
    """

    def __init__(self, string_file: IO[bytes], offset_file: IO[bytes]) -> None:
        self._string_file = string_file
        self._offset_file = offset_file

    def load(self, source: IO[bytes]) -> None:
        events = iterparse(source, ("start", "end"))
        _, root = next(events)
        for event, element in events:
            if event == "end" and element.tag == _STRING_ITEM_TAG:
                parts = (element, *element.findall(_RICH_TEXT_RUN_TAG))
                self._offset_file.write(_OFFSET_STRUCT.pack(self._string_file.tell()))
                pickle.dump("".join(part.findtext(_TEXT_TAG, "") for part in parts), self._string_file)
                root.clear()

    def __getitem__(self, index: int) -> Any:
        self._offset_file.seek(index * _OFFSET_STRUCT.size)
        (offset,) = _OFFSET_STRUCT.unpack(self._offset_file.read(_OFFSET_STRUCT.size))
        self._string_file.seek(offset)
        return pickle.load(self._string_file)


class _StreamingExcelReader(ExcelReader):
    shared_strings: Any

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):  # type: ignore[no-untyped-call]
            with self.archive.open(part.PartName[1:]) as source:
                self.shared_strings.load(source)


@contextmanager
def open_workbook(path: Path, *, with_formulas: bool) -> Iterator[Any]:
    """Open a Transitional or Strict workbook read-only, with its shared strings on disk."""
    reader = _StreamingExcelReader(path, read_only=True, data_only=not with_formulas, keep_links=False)
    if is_strict_archive(reader.archive):
        reader.archive.close()
        reader.archive = StrictArchive(path)
    with closing(reader.archive), tempfile.TemporaryFile() as string_file, tempfile.TemporaryFile() as offset_file:
        reader.shared_strings = _SharedStringTable(string_file, offset_file)
        reader.read()
        yield reader.wb


def find_vertical_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """Return the column index and last row number of each merged range that spans rows, by its first row number.

    The ranges follow the rows in the file, so openpyxl reports them only if it loads the entire sheet into memory.
    """
    merges: dict[int, list[tuple[int, int]]] = {}
    incomplete_tag = b""
    with sheet._get_source() as source:
        while chunk := source.read(_READ_CHUNK_BYTES):
            complete_tags, _, incomplete_tag = (incomplete_tag[-_MAX_TAG_BYTES:] + chunk).rpartition(b">")
            for reference in _MERGE_CELL_TAG.findall(complete_tags):
                column_number, first_row, _, last_row = range_boundaries(reference.decode())
                if column_number and first_row and last_row and last_row > first_row:
                    merges.setdefault(first_row, []).append((column_number - 1, last_row))
    return merges


def is_stored_cell(cell: Any) -> bool:
    """Return whether `cell` is in the file, and is not one with which openpyxl fills a gap in a row."""
    return cell is not EMPTY_CELL


def get_number_format_id(cell: Any) -> int:
    """Return the id of the cell's number format. `number_format` is General for a built-in id that openpyxl lacks."""
    format_id: int = cell.style_array.numFmtId
    return format_id


def get_epoch(cell: Any) -> datetime:
    """Return the date from which the cell's workbook counts serial dates."""
    epoch: datetime = cell.parent.parent.epoch
    return epoch
