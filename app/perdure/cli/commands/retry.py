"""The `retry` command."""

import asyncio
import sys
from typing import Annotated, Literal

from typer import Option

from perdure.ages import parse_age
from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client, wait_for_first
from perdure.cli.exit_codes import ExitCode
lazy from perdure.cli.views.retry_progress import format_retry_summary, show_retry_progress, write_retry_plan
lazy from perdure.client.facade import AsyncClient
lazy from perdure.recovery.retry_job import RetryJob
lazy from perdure.recovery.retry_planner import RetryFilter
lazy from perdure.recovery.retry_records import RetryRecord


def retry_runs(
    flow_name: Annotated[
        str | None, Option("--flow-name", metavar="NAME", help="Only runs of the flow with this name.")
    ] = None,
    since: options.Since = None,
    error: options.ErrorType = None,
    status: Annotated[
        Literal["paused", "failed"] | None, Option("--status", help="Only runs with this status.")
    ] = None,
    concurrency: Annotated[
        int | None, Option("--concurrency", metavar="N", help="Never have more than N runs in progress.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List them without starting anything.")] = False,
    queue: options.Queue = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Resume paused runs, and rerun failed ones that have no rerun yet.

    It starts with one run, adds more while they succeed, and slows down at a rate limit. It stops early if an error
    persists. Repeating the command continues where it stopped, and starts nothing twice.
    """
    retry_filter = RetryFilter(flow_name, None if since is None else parse_age("--since", since), error, status)

    async def retry_and_report(client: AsyncClient) -> ExitCode:
        components = await client.get_components()
        job = await components.retries.create_job(retry_filter, concurrency)
        if not dry_run:
            await _run_job(job, quiet=quiet)
        record = job.build_record()
        exit_code = _get_exit_code(record)
        if as_json:
            output.write_json(record)
        elif dry_run:
            write_retry_plan(record)
        if not quiet or exit_code != ExitCode.SUCCESS:
            for line in format_retry_summary(record):
                output.print_message(line)
        return exit_code

    sys.exit(run_with_client(retry_and_report, queue=queue))


async def _run_job(job: RetryJob, *, quiet: bool) -> None:
    try:
        with output.redirect_stdout_to_stderr():
            await (job.run() if quiet else wait_for_first(job.run(), show_retry_progress(job)))
    except asyncio.CancelledError:
        output.print_message("The retry is unfinished. To continue it, repeat the command.", "yellow")
        raise


def _get_exit_code(record: RetryRecord) -> ExitCode:
    counts = record.counts
    if counts["failed"] or counts["cancelled"] or counts["error"]:
        return ExitCode.FAILURE
    if counts["paused"] or counts["waiting"]:
        return ExitCode.WAITING
    return ExitCode.FAILURE if record.status == "stopped" else ExitCode.SUCCESS


command = retry_runs
