"""Shows a batch's progress as a bar on a terminal, and otherwise as periodic log lines."""

import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import NamedTuple

lazy from rich.progress import BarColumn, Progress, TextColumn

from perdure.cli import output
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import BatchRecord
lazy from perdure_worker.embedded.progress import console

_RATE_WINDOW_SECONDS = 30
_BAR_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10
_BAR_WIDTH = 20


class _ProgressUpdate(NamedTuple):
    finished_count: int
    row_count: int
    description: str


async def show_batch_progress(client: AsyncClient, batch_id: str) -> None:
    """Show the batch's progress until cancelled."""
    if sys.stderr.isatty():
        await _show_progress_bar(client, batch_id)
    else:
        async for update in _poll_progress(client, batch_id, _LOG_INTERVAL_SECONDS):
            output.print_message(update.description)


async def _show_progress_bar(client: AsyncClient, batch_id: str) -> None:
    columns = (BarColumn(bar_width=_BAR_WIDTH), TextColumn("{task.description}"))
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("")
        async for update in _poll_progress(client, batch_id, _BAR_INTERVAL_SECONDS):
            bar.update(task, completed=update.finished_count, total=update.row_count, description=update.description)


async def _poll_progress(client: AsyncClient, batch_id: str, interval_seconds: float) -> AsyncIterator[_ProgressUpdate]:
    samples: deque[tuple[float, int]] = deque(maxlen=int(_RATE_WINDOW_SECONDS / interval_seconds) + 1)
    while True:
        record = await client.show_batch(batch_id)
        finished_count = record.completed + record.failed + record.cancelled
        now = time.monotonic()
        is_stalled = bool(samples) and samples[-1][1] == finished_count
        samples.append((now, finished_count))
        oldest_time, oldest_count = samples[0]
        rows_per_second = 0.0
        if finished_count > oldest_count:
            rows_per_second = (finished_count - oldest_count) / (now - oldest_time)
        error_type = await _find_outage_error_type(client, batch_id) if is_stalled else None
        description = _format_progress(record, finished_count, 0 if error_type else rows_per_second)
        if error_type:
            description += f", waiting for the provider ({error_type})"
        yield _ProgressUpdate(finished_count, record.rows, description)
        await asyncio.sleep(interval_seconds)


async def _find_outage_error_type(client: AsyncClient, batch_id: str) -> str | None:
    """Return the error type of the outage that the first running row is waiting out, or None if there is none."""
    rows = await client.batch_rows(batch_id, status="running", limit=1)
    if not rows or rows[0].run is None:
        return None
    components = await client.get_components()
    error_types_by_path: dict[str, str] = {}
    async with aclosing(components.store.events.watch(rows[0].run)) as pages:
        while page := await anext(pages):  # An empty page follows the stored events.
            for event in page:
                if event["type"] == "retry" and event["data"].get("outage"):
                    error_types_by_path[event["node"]] = event["data"]["type"]
                elif event["type"] == "node_finished":
                    error_types_by_path.pop(event["node"], None)
    return next(iter(error_types_by_path.values()), None)


def _format_progress(record: BatchRecord, finished_count: int, rows_per_second: float) -> str:
    parts = [f"{finished_count:,}/{record.rows:,} rows"]
    if rows_per_second:
        parts.append(f"{rows_per_second:,.1f}/s" if rows_per_second >= 1 else f"{rows_per_second * 60:.1f}/min")
        remaining_seconds = (record.rows - finished_count) / rows_per_second
        parts.append(f"{output.format_duration(remaining_seconds)} left")
    parts.append(f"{record.failed:,} failed")
    if record.waiting:
        parts.append(f"{record.waiting:,} waiting")
    if record.paused:
        parts.append(f"{record.paused:,} paused")
    parts.append(output.format_cost(record.usage.cost) if record.usage.cost else output.format_usage(record.usage))
    return ", ".join(filter(None, parts))
