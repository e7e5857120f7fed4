"""The `notifications` command and its subcommands."""

import sys
from typing import Annotated, Literal

from typer import Argument, Context, Option, Typer

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
lazy from perdure.notifications.records import NotificationRecord

# This repeats the type in `perdure.notifications.records`, so that `--help` does not import pydantic.
NotificationStatus = Literal["pending", "delivered", "failed", "obsolete"]
command = Typer(help="List, retry and test notifications.", rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def list_notifications(
    context: Context,
    status: Annotated[NotificationStatus | None, Option(help="Only notifications with this status.")] = None,
    flow: Annotated[str | None, Option("--flow-name", metavar="NAME", help="Only those of this flow.")] = None,
    run: Annotated[str | None, Option("--run", metavar="ID", help="Only those of this run or batch.")] = None,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=10_000, help="List at most N.")] = 50,
    offset: Annotated[int, Option(metavar="N", min=0, max=10**9, help="Skip the first N.")] = 0,
    as_json: options.Json = False,
) -> None:
    if context.invoked_subcommand is not None:
        return
    records = run_with_client(
        lambda client: client.notifications(status=status, flow=flow, run=run, limit=limit, offset=offset)
    )
    if as_json:
        output.write_json(records)
    elif not records:
        output.print_message("No notifications.")
    else:
        header = ("ID", "CREATED", "EVENT", "FLOW", "SUBJECT", "RECEIVER", "STATUS", "ATTEMPTS", "LAST ERROR")
        output.write_table(header, map(_list_cells, records))


@command.command(name="retry")
def retry_notification(
    id: Annotated[str, Argument(metavar="ID", help="The notification's id.")], as_json: options.Json = False
) -> None:
    """Send a pending or failed notification now, to the URL in this environment."""
    record = run_with_client(lambda client: client.retry_notification(id))
    if as_json:
        output.write_json(record)
    elif record.status == "obsolete":
        output.print_message("Not sent, because the pause or the wait that it reports has ended.")
    else:
        _print_outcome(record.receiver, record.error)
    sys.exit(ExitCode.FAILURE if record.error else ExitCode.SUCCESS)


@command.command(name="test")
def send_test_notifications(flow: options.FlowFile, as_json: options.Json = False) -> None:
    """Send a test notification to each receiver of a flow."""
    outcomes = run_with_client(lambda client: client.test_notifications(flow))
    if as_json:
        output.write_json(outcomes)
    else:
        for outcome in outcomes:
            _print_outcome(outcome.receiver, outcome.error)
    sys.exit(ExitCode.SUCCESS if all(outcome.delivered for outcome in outcomes) else ExitCode.FAILURE)


def _list_cells(record: NotificationRecord) -> tuple[object, ...]:
    subject = record.run or record.batch or record.trigger
    event_cells = (output.format_timestamp(record.created), record.event, record.flow, subject)
    return record.id, *event_cells, record.receiver, record.status, record.attempts, record.error


def _print_outcome(receiver: str, error: str | None) -> None:
    if error is None:
        output.write_text(f"{receiver}: delivered")
    else:
        output.print_message(f"{receiver}: not delivered: {error}", "red")
