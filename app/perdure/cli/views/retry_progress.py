"""Shows a retry's plan, progress and summary."""

import asyncio
import sys
import time
from collections import Counter, defaultdict

lazy from rich.progress import BarColumn, Progress, TextColumn

from perdure.cli import output
lazy from perdure.recovery.retry_job import RetryJob
lazy from perdure.recovery.retry_records import RetryItem, RetryItemStatus, RetryRecord
lazy from perdure_worker.embedded.progress import console

_POLL_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10
_BAR_WIDTH = 20
_MAX_MESSAGE_WIDTH = 500
_MAX_LISTED_IDS = 3
_MAX_CAUSES_PER_STATUS = 5
_STATUS_LABELS: dict[RetryItemStatus, str] = {
    "completed": "completed",
    "running": "running",
    "failed": "failed",
    "cancelled": "cancelled",
    "paused": "paused",
    "waiting": "waiting for a person or an event",
    "error": "could not be retried",
    "skipped": "skipped",
    "pending": "not started",
}
_LISTED_STATUSES: tuple[RetryItemStatus, ...] = ("failed", "cancelled", "paused", "waiting", "error", "skipped")


def write_retry_plan(record: RetryRecord) -> None:
    if record.items:
        rows = [(item.id, item.flow, item.action, _describe_cause(item)) for item in record.items]
        output.write_table(("ID", "FLOW", "ACTION", "REASON"), rows)


async def show_retry_progress(job: RetryJob) -> None:
    """Show progress until cancelled: as a bar on a terminal, and otherwise as periodic log lines."""
    if actions := _format_actions(job.build_record()):
        output.print_message(f"Retrying: {actions}", "dim")
    is_terminal = sys.stderr.isatty()
    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
    columns = (BarColumn(bar_width=_BAR_WIDTH), TextColumn("{task.description}"))
    printed_messages: set[str] = set()
    with Progress(*columns, console=console, transient=True, disable=not is_terminal) as bar:
        task = bar.add_task("")
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            record = job.build_record(with_items=False)
            ended_count = record.total - record.counts["pending"] - record.counts["running"]
            description = f"{ended_count:,}/{record.total:,}: {_format_counts(record)}"
            bar.update(task, completed=ended_count, total=record.total, description=description)
            if time.monotonic() < next_log_time:
                continue
            next_log_time += _LOG_INTERVAL_SECONDS
            if not is_terminal:
                output.print_message(description)
            for message in record.messages:
                if message not in printed_messages:
                    printed_messages.add(message)
                    output.print_message(output.format_line(message, _MAX_MESSAGE_WIDTH), "yellow")


def format_retry_summary(record: RetryRecord) -> list[str]:
    messages = [output.format_line(message, _MAX_MESSAGE_WIDTH) for message in record.messages]
    if not record.items:
        return messages
    if record.status == "planned":
        return [f"Dry run: {_format_actions(record)}. Nothing was started."]
    lines = [f"{record.status.capitalize()}: {_format_counts(record)}"]
    for status in _LISTED_STATUSES:
        lines += _format_causes(status, [item for item in record.items if item.status == status])
    lines += messages
    if record.counts["waiting"]:
        lines.append("To see a run's request: perdure show ID")
    if any(record.counts[status] for status in ("failed", "paused", "error", "pending")):
        lines.append("When the cause is fixed, repeat the command. It reuses the work that was not undone.")
        lines.append(
            "It keeps each run's flow. To correct one, use `perdure rerun` or `perdure resume` with --flow FILE."
        )
    return lines


def _format_actions(record: RetryRecord) -> str:
    action_counts = Counter(item.action for item in record.items)
    return ", ".join(f"{count:,} to {action}" for action, count in action_counts.items())


def _format_counts(record: RetryRecord) -> str:
    counts = record.counts
    return ", ".join(f"{counts[status]:,} {label}" for status, label in _STATUS_LABELS.items() if counts[status])


def _format_causes(status: RetryItemStatus, items: list[RetryItem]) -> list[str]:
    """Return one line for each of the most common causes among `items`, which all have `status`."""
    ids_by_cause: defaultdict[str, list[str]] = defaultdict(list)
    for item in items:
        ids_by_cause[_describe_cause(item)].append(item.rerun or item.id)
    groups = sorted(ids_by_cause.items(), key=lambda group: -len(group[1]))
    label = _STATUS_LABELS[status].capitalize()
    lines = []
    for cause, ids in groups[:_MAX_CAUSES_PER_STATUS]:
        lines.append(f"{label}: {output.format_list(ids, _MAX_LISTED_IDS)}")
        if cause:
            lines.append(f"  {cause}")
    if other_count := sum(len(ids) for _, ids in groups[_MAX_CAUSES_PER_STATUS:]):
        lines.append(f"{label}: {other_count:,} more with other causes, which --json lists")
    return lines


def _describe_cause(item: RetryItem) -> str:
    cause = item.message or (f"{item.error.type}: {item.error.message}" if item.error else "")
    return output.format_line(cause, _MAX_MESSAGE_WIDTH)
