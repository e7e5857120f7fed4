"""Watches a batch until it finishes, and reports its result."""

import asyncio

from perdure.cli import output
from perdure.cli.event_loop import wait_for_first
from perdure.cli.exit_codes import ExitCode, get_batch_exit_code
from perdure.cli.views.batch_summary import format_batch_summary
lazy from perdure.cli.views.batch_progress import show_batch_progress
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import BatchRecord


async def watch_and_report_batch(client: AsyncClient, batch_id: str, *, as_json: bool, quiet: bool) -> ExitCode:
    """Show progress until the batch finishes or needs a person, print its summary and return the exit code."""
    if not quiet:
        output.print_message(f"Batch {batch_id}", "dim")
    try:
        with output.redirect_stdout_to_stderr():
            if quiet:
                record = await client.wait_batch(batch_id)
            else:
                record = await wait_for_first(client.wait_batch(batch_id), show_batch_progress(client, batch_id))
    except asyncio.CancelledError:
        commands = f"To resume it: perdure resume {batch_id}. To cancel it: perdure cancel {batch_id}"
        output.print_message(f"Batch {batch_id} is unfinished. {commands}", "yellow")
        raise
    with_summary = not quiet or record.status != "completed" or bool(record.uncertain_rows)
    await report_batch(client, record, as_json=as_json, with_summary=with_summary)
    return get_batch_exit_code(record.status)


async def report_batch(client: AsyncClient, record: BatchRecord, *, as_json: bool, with_summary: bool) -> None:
    if as_json:
        output.write_json(record)
    if with_summary:
        for line in await format_batch_summary(client, record):
            output.print_message(line)
