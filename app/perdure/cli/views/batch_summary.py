"""Formats a batch's result, and the commands to run next."""

import shlex
from pathlib import Path

from perdure.cli.output import format_line, format_usage
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import BatchRecord, BatchRow

_MAX_LISTED_ROWS = 5
_ROW_STATUSES = ("completed", "failed", "cancelled", "paused", "waiting", "running", "pending")


async def format_batch_summary(client: AsyncClient, record: BatchRecord) -> list[str]:
    lines = [_format_status(record)]
    has_results = record.completed or record.failed or record.waiting or record.paused
    if record.output and has_results and Path(record.output).exists():
        lines.append(f"Results: {record.output}")
        store = (await client.get_components()).store
        if Path(record.output).stat().st_mtime < await store.retries.get_last_row_time(record.id):
            lines.append(f"That file is older than the batch's rows. To write it again: perdure resume {record.id}")
    if record.projected is not None:
        usage = format_usage(record.projected) or "no tokens"
        price_note = "; the model's price is not known" if record.projected.cost is None else ""
        lines.append(f"All {record.table_rows:,} rows would use about {usage}{price_note}.")
        lines.append(f"To run the remaining rows, repeat the command with --id {record.id} and without --limit.")
    for row in await client.batch_rows(record.id, status="failed", limit=_MAX_LISTED_ROWS):
        lines.append(f"Row {row.row} failed{_format_row_error(row)}")
    if record.uncertain_rows:
        numbers = ", ".join(map(str, record.uncertain_rows))
        lines.append(f"A step may have taken effect in the rows numbered {numbers}. See perdure show {record.id}:ROW")
    if record.pending_undo_rows:
        numbers = ", ".join(map(str, record.pending_undo_rows))
        lines.append(f"Undos did not run in the rows numbered {numbers}. To run them: perdure cancel {record.id}")
    if record.failed or record.cancelled:
        lines.append(f"To inspect a row: perdure show {record.id}:ROW")
        lines.append(f"To retry these rows: perdure resume {record.id} --retry-failed")
        lines.append("That keeps their finished steps, except those that were undone. Add --flow FILE to use edits.")
    for row in await client.batch_rows(record.id, status="waiting", limit=_MAX_LISTED_ROWS):
        run = await client.show(row.run or "")
        if {request.kind for request in run.requests} == {"wait"}:
            command = shlex.join(("perdure", "signal", run.id, run.requests[0].node))
            lines.append(f"Row {row.row} waits for an event: {command} --data JSON")
        else:
            lines.append(f"Row {row.row} waits for a person: perdure show {row.run}, then approve or reject it")
    lines += await _format_paused_rows(client, record)
    if record.message:
        lines.append(f"Reason for the pause: {record.message}")
    if record.status in ("paused", "waiting", "interrupted"):
        purpose = "resume, and write the latest results" if record.waiting and record.output else "resume"
        lines.append(f"To {purpose}: perdure resume {record.id}")
    if record.status == "paused":
        lines.append(f"To resume with an edited flow: perdure resume {record.id} --flow FILE")
    return lines


async def _format_paused_rows(client: AsyncClient, record: BatchRecord) -> list[str]:
    """Return the cause of the first paused rows, and the command that skips the first of their failed steps."""
    rows = await client.batch_rows(record.id, status="paused", limit=_MAX_LISTED_ROWS) if record.paused else []
    lines = [f"Row {row.row} is paused{_format_row_error(row)}" for row in rows]
    if record.paused > len(rows):
        lines.append(f"To list all {record.paused:,} paused rows: perdure runs --batch {record.id} --status paused")
    if run_id := next((row.run for row in rows if row.error), None):
        run = await client.show(run_id)
        for path in run.failed_steps[:1]:
            lines.append(f"To skip a failed step: perdure skip {run_id} {shlex.quote(path)} --output JSON")
    return lines


def _format_status(record: BatchRecord) -> str:
    row_counts = {status: getattr(record, status) for status in _ROW_STATUSES}
    labels = {"running": "started"} if record.status == "paused" else {}
    parts = [f"{count:,} {labels.get(status, status)}" for status, count in row_counts.items() if count]
    parts.append(format_usage(record.usage))
    return f"{record.status.capitalize()}: {', '.join(filter(None, parts))}"


def _format_row_error(row: BatchRow) -> str:
    if row.error is None:
        return ""
    location = f" at {row.error.node}" if row.error.node else ""
    return f"{location}: {format_line(row.error.message)}"
