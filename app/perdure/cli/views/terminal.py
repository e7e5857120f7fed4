"""`TerminalView`, the live display of a run on an interactive terminal."""

import time
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from perdure.cli.output import STATUS_STYLES, STATUS_SYMBOLS, escape_controls, format_duration
from perdure.cli.views.base import EVENT_WAIT_DETAIL, ActiveNode, RunView, TextChunk
from perdure.cli.views.retries import Retry
from perdure_worker.embedded.progress import console

_SPINNER_FRAMES = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_FRAMES_PER_SECOND = 10
_MIN_TAIL_CHARACTERS = 3000
_MAX_CHUNKS_PER_NODE = 3
_MAX_LINES_PER_NODE = 12
_RESERVED_LINES = 4
_STREAM_PREFIX = "  │ "
_MIN_STREAM_WIDTH = 10
_STREAM_STYLES = {"text": "", "thought": "dim italic", "tool_call": "magenta"}
_TRANSIENT_STATUS_SYMBOLS = {"retrying": "↻", "rejected": "✗", "expired": "✗", "note": "·"}


class TerminalView(RunView):
    """Finished nodes scroll up, and running nodes stay at the bottom with the last lines of their text."""

    _live: Live | None = None

    def open(self) -> None:
        self._live = Live(
            get_renderable=self._render_active_nodes,
            console=console,
            transient=True,
            refresh_per_second=_FRAMES_PER_SECOND,
            redirect_stdout=True,
        )
        self._live.start()

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None

    def show_status(self, node_path: str, status: str, detail: str = "") -> None:
        waiting_note = f"waiting {detail}" if detail == EVENT_WAIT_DETAIL else "waiting for a person"
        notes = {"note": detail, "waiting": waiting_note, "approved": "", "received": ""}
        if status in notes and node_path in self.active_nodes:
            self.active_nodes[node_path].note = notes[status]
        elif status == "completed":
            _print_status_line(STATUS_SYMBOLS[status], STATUS_STYLES[status], node_path, detail)
        elif status in STATUS_STYLES and status != "waiting":
            message = f"{status}, {detail}" if detail else status
            _print_status_line(STATUS_SYMBOLS[status], STATUS_STYLES[status], node_path, message)
        elif status in _TRANSIENT_STATUS_SYMBOLS:
            message = detail if status == "note" else f"{status} {detail}"
            _print_status_line(_TRANSIENT_STATUS_SYMBOLS[status], "yellow", node_path, message)

    def show_chunk(self, node_path: str, chunk: TextChunk) -> None:
        node = self.active_nodes[node_path]
        chunks = list(node.chunks)
        if chunks and chunks[-1].event_type == chunk.event_type:
            chunk = TextChunk(chunk.event_type, chunks.pop().text + chunk.text)
        chunks.append(TextChunk(chunk.event_type, _get_tail(chunk.text)))
        # The list is replaced instead of mutated, because Rich renders it on another thread.
        node.chunks = chunks[-_MAX_CHUNKS_PER_NODE:]

    def end_stream(self, node_path: str) -> None:
        if node_path in self.active_nodes:
            self.active_nodes[node_path].chunks = []

    def _render_active_nodes(self) -> RenderableType:
        nodes = list(self.active_nodes.copy().items())
        available_lines = max(console.height - _RESERVED_LINES, 2)
        visible_nodes = nodes[: available_lines // 2]
        streaming_count = sum(bool(node.chunks) for _, node in visible_nodes)
        lines_per_node = min((available_lines - len(visible_nodes)) // max(streaming_count, 1), _MAX_LINES_PER_NODE)
        retries = self.retry_tracker.retries.copy()
        lines = [
            line for path, node in visible_nodes for line in _render_node(path, node, retries.get(path), lines_per_node)
        ]
        if len(nodes) > len(visible_nodes):
            lines.append(Text(f"  and {len(nodes) - len(visible_nodes):,} more", "dim"))
        if len(retries) > 1:
            error_types = ", ".join(sorted({retry.error_type for retry in retries.values()}))
            message = f"↻ {len(retries):,} steps are retrying ({escape_controls(error_types)})"
            lines.append(Text(message, "yellow", no_wrap=True, overflow="ellipsis"))
        return Group(*lines)


def _print_status_line(symbol: str, style: str, node_path: str, message: str) -> None:
    path_style = "dim" if style == "dim" else ""
    message_style = "red" if style == "red" else "dim"
    line = Text.assemble((f"{symbol} ", style), (escape_controls(node_path), path_style))
    line.append(f"  {message}" if node_path else message, message_style)
    console.print(line, soft_wrap=True)


def _get_tail(text: str) -> str:
    """Return the end of a long `text`, from the start of a line if possible, so that visible lines do not rewrap."""
    if len(text) <= 2 * _MIN_TAIL_CHARACTERS:
        return text
    newline_index = text.rfind("\n", -2 * _MIN_TAIL_CHARACTERS, -_MIN_TAIL_CHARACTERS)
    return text[newline_index + 1 :] if newline_index >= 0 else text[-_MIN_TAIL_CHARACTERS:]


def _render_node(node_path: str, node: ActiveNode, retry: Retry | None, max_stream_lines: int) -> Iterator[Text]:
    now = time.time()
    spinner = _SPINNER_FRAMES[int(now * _FRAMES_PER_SECOND) % len(_SPINNER_FRAMES)]
    note = node.note
    if retry is not None and retry.start_time > now:
        note = f"{escape_controls(retry.error_type)}, retrying in {format_duration(retry.start_time - now)}"
    details = f"  {format_duration(now - node.start_time)}  {note}"
    yield Text.assemble(
        (f"{spinner} ", "cyan"),
        (escape_controls(node_path), "bold"),
        (details, "dim"),
        no_wrap=True,
        overflow="ellipsis",
    )
    chunks = node.chunks
    if not chunks or not max_stream_lines:
        return
    text = Text("\n").join(Text(chunk.text.strip("\n"), _STREAM_STYLES[chunk.event_type]) for chunk in chunks)
    width = max(console.width - len(_STREAM_PREFIX), _MIN_STREAM_WIDTH)
    for line in list(text.wrap(console, width, tab_size=4))[-max_stream_lines:]:
        yield Text.assemble((_STREAM_PREFIX, "dim"), line, no_wrap=True)
