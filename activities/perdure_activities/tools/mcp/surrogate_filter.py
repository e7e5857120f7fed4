"""A filter and a codec that replace lone surrogates in a stream of JSON text."""

import codecs
from collections.abc import Buffer

from perdure_flow.surrogates import replace_lone_surrogates

JSON_LINES_ENCODING = "perdure_json_lines"
"""A codec for libraries that parse a stream themselves: UTF-8 whose decoder applies `replace_lone_surrogates`."""


class SurrogateFilter:
    """Applies `replace_lone_surrogates` to a stream. It buffers incomplete lines, since a chunk can split an escape."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def filter_chunk(self, chunk: bytes, *, final: bool = False) -> bytes:
        end = len(chunk) if final else max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
        if end == 0 and not final:
            self._buffer += chunk
            return b""
        lines = bytes(self._buffer) + chunk[:end]
        self._buffer = bytearray(chunk[end:])
        return replace_lone_surrogates(lines)


class _JsonLinesDecoder(codecs.IncrementalDecoder):
    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._filter = SurrogateFilter()

    def decode(self, input: Buffer, final: bool = False) -> str:
        return self._filter.filter_chunk(bytes(input), final=final).decode(errors=self.errors)


def _find_codec(name: str) -> codecs.CodecInfo | None:
    if name != JSON_LINES_ENCODING:
        return None
    utf8 = codecs.lookup("utf-8")
    return codecs.CodecInfo(utf8.encode, utf8.decode, incrementaldecoder=_JsonLinesDecoder, name=name)


codecs.register(_find_codec)
