"""`PlainView`, which prints a run's events as log lines."""

import sys
from typing import NamedTuple

from perdure.cli.output import escape_controls, print_message
from perdure.cli.views.base import RunView, TextChunk

_STREAM_LABELS = {"text": "", "thought": "thought", "tool_call": "tool call"}


class _StreamKey(NamedTuple):
    node_path: str
    event_type: str


class PlainView(RunView):
    """Prefixes each line with its node. One node streams at a time, and the others are buffered up to a newline."""

    def __init__(self) -> None:
        super().__init__()
        self._open_stream: _StreamKey | None = None
        """The stream that has written an unterminated line."""

    def close(self) -> None:
        for node_path in self.active_nodes:
            self.end_stream(node_path)

    def show_notice(self, text: str) -> None:
        self._end_line()
        super().show_notice(text)

    def show_status(self, node_path: str, status: str, detail: str = "") -> None:
        self._end_line()
        if status == "note":
            message = detail
        elif detail:
            message = f"{status} ({detail})"
        else:
            message = status
        print_message(f"{node_path}: {message}" if node_path else message)

    def show_chunk(self, node_path: str, chunk: TextChunk) -> None:
        buffer = self.active_nodes[node_path].chunks
        if buffer and buffer[0].event_type != chunk.event_type:
            self.end_stream(node_path)
        if self._open_stream is None or self._open_stream.node_path == node_path:
            buffer.append(chunk)
            self._flush_buffer(node_path)
        elif "\n" in chunk.text:
            complete_lines, _, remainder = chunk.text.rpartition("\n")
            buffer.append(TextChunk(chunk.event_type, complete_lines + "\n"))
            self._flush_buffer(node_path)
            if remainder:
                buffer.append(TextChunk(chunk.event_type, remainder))
        else:
            buffer.append(chunk)

    def end_stream(self, node_path: str) -> None:
        if node_path in self.active_nodes:
            self._flush_buffer(node_path)
        if self._open_stream and self._open_stream.node_path == node_path:
            self._end_line()

    def _flush_buffer(self, node_path: str) -> None:
        buffer = self.active_nodes[node_path].chunks
        text = "".join(chunk.text for chunk in buffer)
        if not text:
            return
        stream = _StreamKey(node_path, buffer[0].event_type)
        buffer.clear()
        prefix = f"{escape_controls(node_path)} {_STREAM_LABELS[stream.event_type]}".rstrip() + " | "
        if self._open_stream != stream:
            self._end_line()
            sys.stderr.write(prefix)
        ends_line = text.endswith("\n")
        prefixed_text = text.removesuffix("\n").replace("\n", f"\n{prefix}")
        sys.stderr.write(prefixed_text + "\n" if ends_line else prefixed_text)
        sys.stderr.flush()
        self._open_stream = None if ends_line else stream

    def _end_line(self) -> None:
        if self._open_stream:
            sys.stderr.write("\n")
            self._open_stream = None
