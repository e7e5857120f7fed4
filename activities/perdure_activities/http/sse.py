"""An incremental parser for server-sent events, which works on bytes.

Libraries for this format drop an `error:` field, a first event after a byte order mark, and a last event that has no
blank line after it. Each of those would hide an error or corrupt a complete response.
"""

from codecs import BOM_UTF8

_DATA_PREFIX_LENGTH = len(b"data:")


class EventParser:
    def __init__(self) -> None:
        self._partial_line: list[bytes] = []
        self._data_lines: list[bytes] = []
        self._is_error = False
        self._is_after_carriage_return = False

    def feed(self, chunk: bytes) -> list[tuple[bytes, bool]]:
        """Return the data of each event that `chunk` completes, and whether that event is marked as an error."""
        if (self._is_after_carriage_return and chunk) or b"\r" in chunk:
            chunk = self._normalize_newlines(chunk)
        lines = chunk.split(b"\n")
        incomplete_line = lines.pop()
        if lines and self._partial_line:
            lines[0] = b"".join([*self._partial_line, lines[0]])
            self._partial_line.clear()
        if incomplete_line:
            self._partial_line.append(incomplete_line)
        events = []
        for line in lines:
            if not line:
                if self._data_lines:
                    events.append((b"\n".join(self._data_lines), self._is_error))
                    self._data_lines.clear()
                self._is_error = False
            elif line.startswith(b"data:"):
                self._data_lines.append(line[_DATA_PREFIX_LENGTH:])
            else:
                name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
                if name in (b"data", b"error"):
                    self._data_lines.append(value)
                if name == b"error" or (name == b"event" and value.strip() == b"error"):
                    self._is_error = True
        return events

    def _normalize_newlines(self, chunk: bytes) -> bytes:
        # A CRLF sequence may be split between two chunks.
        if self._is_after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._is_after_carriage_return = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
