"""The `runs` command."""

from typing import Annotated, Literal

from typer import Option

from perdure.ages import parse_age
from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.output import format_elapsed_time, format_timestamp, format_usage
from perdure_flow.errors import UsageError
lazy from perdure.records import BatchRecord, RunSummary

# This repeats `perdure.records.RunStatus`, so that `--help` does not import pydantic.
RunStatus = Literal["running", "waiting", "paused", "interrupted", "completed", "failed", "cancelled"]


def list_runs(
    flow: Annotated[str | None, Option(metavar="NAME", help="Only runs of the flow with this name.")] = None,
    status: Annotated[RunStatus | None, Option(help="Only runs with this status.")] = None,
    since: options.Since = None,
    error: options.ErrorType = None,
    thread: Annotated[str | None, Option(metavar="ID", help="Only the turns of this thread.")] = None,
    batch: Annotated[str | None, Option(metavar="ID", help="The rows of this batch.")] = None,
    list_batches: Annotated[bool, Option("--batches", help="List batches instead.")] = False,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=10**9, help="List at most N.")] = 50,
    before: Annotated[str | None, Option(metavar="ID", help="Only runs older than this one.")] = None,
    as_json: options.Json = False,
) -> None:
    """List runs, newest first."""
    if list_batches:
        if flow or status or since or error or thread or batch or before:
            raise UsageError("--batches accepts no filter except --limit")
        _write_batches(run_with_client(lambda client: client.batches(limit=limit)), as_json=as_json)
        return
    max_age = None if since is None else parse_age("--since", since)
    runs = run_with_client(
        lambda client: client.runs(
            flow=flow, status=status, since=max_age, error=error, thread=thread, batch=batch, limit=limit, before=before
        )
    )
    _write_runs(runs, as_json=as_json)


def _write_runs(runs: list[RunSummary], *, as_json: bool) -> None:
    if as_json:
        output.write_json(runs)
    elif not runs:
        output.print_message("No runs.")
    else:
        header = ("ID", "FLOW", "STATUS", "STARTED", "DURATION", "USAGE", "CAUSE")
        output.write_table(header, map(_build_run_row, runs))


def _build_run_row(run: RunSummary) -> tuple[object, ...]:
    duration = format_elapsed_time(run.created, run.finished)
    start_time = format_timestamp(run.created)
    return run.id, run.flow, run.status, start_time, duration, format_usage(run.usage), _format_cause(run)


def _format_cause(run: RunSummary) -> str | None:
    """Return why the run is paused or has failed, starting with the type that `--error` selects."""
    if run.error is not None and run.status in ("paused", "failed"):
        return f"{run.error.type}: {run.error.message}"
    return run.reason


def _write_batches(batches: list[BatchRecord], *, as_json: bool) -> None:
    if as_json:
        output.write_json(batches)
    elif not batches:
        output.print_message("No batches.")
    else:
        header = ("ID", "FLOW", "STATUS", "STARTED", "COMPLETED", "FAILED", "PAUSED", "USAGE")
        output.write_table(header, map(_build_batch_row, batches))


def _build_batch_row(batch: BatchRecord) -> tuple[object, ...]:
    start_time = format_timestamp(batch.created)
    row_counts = (batch.completed, batch.failed, batch.paused)
    return batch.id, batch.flow, batch.status, start_time, *row_counts, format_usage(batch.usage)


command = list_runs
