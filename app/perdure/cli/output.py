"""Formats and prints text. Results go to stdout and messages to stderr.

Control characters are escaped, so that text from a model or a user cannot control the terminal.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import UTC, datetime
from typing import Any

lazy from pydantic_core import to_jsonable_python
lazy from rich.cells import cell_len
lazy from rich.console import Console
lazy from rich.text import Text

lazy from perdure.records import Usage
lazy from perdure_worker.embedded.progress import console

STATUS_SYMBOLS = {
    "completed": "✓",
    "failed": "✗",
    "cancelled": "✗",
    "skipped": "-",
    "waiting": "?",
    "interrupted": "!",
}
STATUS_STYLES = {
    "completed": "green",
    "failed": "red",
    "cancelled": "yellow",
    "uncertain": "yellow",
    "waiting": "yellow",
    "paused": "yellow",
    "interrupted": "yellow",
    "running": "cyan",
    "skipped": "dim",
    "pending": "dim",
    "reused": "dim",
}
# Control characters other than newline and tab, line separators, bidirectional overrides and surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# `format_line` reads this multiple of its width, to allow for whitespace that it collapses.
_LINE_SCAN_FACTOR = 4
_COLUMN_GAP = 2
_MIN_LAST_COLUMN_WIDTH = 8
_DURATION_UNIT_SECONDS = {"d": 86_400, "h": 3600, "min": 60}


def print_message(text: str, style: str = "") -> None:
    """Print a line to stderr, in the Rich `style` if stderr is a terminal."""
    if sys.stderr.isatty():
        console.print(escape_controls(text), style=style, soft_wrap=True)
    else:
        print(escape_controls(text), file=sys.stderr, flush=True)


def write_text(text: str) -> None:
    """Write a result to stdout, ending in a newline. A pipe or file receives it unescaped, as UTF-8."""
    if sys.stdout.isatty():
        text = escape_controls(text)
    data = text.encode(errors="replace")
    sys.stdout.flush()
    sys.stdout.buffer.write(data if data.endswith(b"\n") else data + b"\n")
    sys.stdout.buffer.flush()


def write_json(value: Any) -> None:
    """Write plain data or records to stdout as JSON."""
    write_text(format_json(value))


def write_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write aligned columns to stdout. Only the last is truncated to fit a terminal, so that ids can be copied."""
    table = [list(header)]
    for row in rows:
        table.append([format_line("" if cell is None else str(cell)) for cell in row])
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    min_line_width = sum(widths[:-1]) + _COLUMN_GAP * len(widths) + _MIN_LAST_COLUMN_WIDTH
    stdout_console = Console(highlight=False)
    for row_index, cells in enumerate(table):
        line = Text(style="bold" if row_index == 0 else "")
        for title, cell, width in zip(header, cells, widths, strict=True):
            style = STATUS_STYLES.get(cell.split(" ")[0]) if title == "STATUS" else None
            line.append(cell + " " * (width - cell_len(cell) + _COLUMN_GAP), style)
        line.rstrip()
        if stdout_console.is_terminal:
            line.truncate(max(stdout_console.width, min_line_width), overflow="ellipsis")
        stdout_console.print(line, soft_wrap=True)


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Keep the output of a flow's Python functions and their child processes out of the command's result."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


def escape_controls(text: str) -> str:
    """Replace the control characters in `text` with their JSON escapes."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def format_line(text: str, max_width: int = 200) -> str:
    """Return `text` as one escaped line of at most `max_width` characters."""
    line = escape_controls(" ".join(text[: max_width * _LINE_SCAN_FACTOR].split()))
    return line if len(line) <= max_width else f"{line[: max_width - 1]}…"


def format_list(items: Sequence[str], max_items: int) -> str:
    """Join the first `max_items` items with commas, and count the others."""
    text = ", ".join(items[:max_items])
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text


def format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def format_json(value: Any, *, indent: int | None = 2) -> str:
    return escape_controls(json.dumps(to_jsonable_python(value, by_alias=True), ensure_ascii=False, indent=indent))


def format_timestamp(timestamp: datetime) -> str:
    return f"{timestamp.astimezone():%Y-%m-%d %H:%M}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in _DURATION_UNIT_SECONDS.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:.0f} {unit}"
    return f"{max(seconds, 0):.1f} s"


def format_elapsed_time(start: datetime | None, end: datetime | None) -> str:
    """Format the time from `start` to `end`, or to now if there is no `end`."""
    if start is None:
        return ""
    elapsed = (end or datetime.now(UTC)) - start
    return format_duration(elapsed.total_seconds())


def format_usage(usage: Usage | None) -> str:
    if usage is None or not usage.total_tokens:
        return ""
    tokens = f"{usage.total_tokens:,} tokens"
    return f"{tokens}, {format_cost(usage.cost)}" if usage.cost else tokens


def format_cost(cost_dollars: float) -> str:
    """Format a cost with enough decimal places that a small one does not round to zero."""
    if cost_dollars >= 1:
        return f"${cost_dollars:,.2f}"
    if cost_dollars >= 0.001:
        return f"${cost_dollars:.4f}"
    return f"${cost_dollars:.6f}"
