"""`StrictArchive`: presents a Strict Open XML workbook as a Transitional one, the only form that openpyxl reads.

For the parts that contain a table, the two differ only in their namespaces and relationship types.
"""

import io
import re
import zipfile
from collections.abc import Buffer
from typing import IO, Any

# Namespaces are declared on the root element, and the lists of relationships are small.
_HEAD_BYTES = 1 << 20
_STRICT_URI = re.compile(
    rb"""(\s(?:xmlns(?::\w+)?|Type)=["'])http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument|drawingml)/"""
)
_TRANSITIONAL_URI = rb"\1http://schemas.openxmlformats.org/\2/2006/"


def is_strict_archive(archive: zipfile.ZipFile) -> bool:
    for name in ("_rels/.rels", "xl/_rels/workbook.xml.rels"):
        if name in archive.namelist():
            with archive.open(name) as part:
                if _STRICT_URI.search(part.read(_HEAD_BYTES)):
                    return True
    return False


class StrictArchive(zipfile.ZipFile):
    def open(self, *args: Any, **kwargs: Any) -> IO[bytes]:
        return io.BufferedReader(_TranslatedPart(super().open(*args, **kwargs)))


class _TranslatedPart(io.RawIOBase):
    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._head = io.BytesIO(_STRICT_URI.sub(_TRANSITIONAL_URI, source.read(_HEAD_BYTES)))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer, /) -> int:
        view = memoryview(buffer)
        data = self._head.read(len(view)) or self._source.read(len(view))
        view[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._source.close()
        super().close()
