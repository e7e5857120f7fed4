"""The `deliveries` command and its subcommands."""

import asyncio
from contextlib import suppress
from typing import Annotated, Literal

from typer import Argument, Context, Exit, Option, Typer

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure_flow.errors import UsageError
lazy from perdure.client.facade import AsyncClient
lazy from perdure.webhooks.records import DeliveryRecord, DeliverySummary

command = Typer(rich_markup_mode=None)
# This repeats the store's `DeliveryStatus`, so that `--help` does not import SQLAlchemy.
DeliveryStatus = Literal["pending", "started", "filtered", "invalid", "held", "handshake", "rejected"]
_REPLAY_TIMEOUT_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.1


@command.callback(invoke_without_command=True)
def list_deliveries(
    context: Context,
    flow: Annotated[
        str | None, Option("--flow-name", "--flow", metavar="NAME", help="Only deliveries to the flow with this name.")
    ] = None,
    trigger: Annotated[str | None, Option(metavar="NAME", help="Only deliveries to this trigger.")] = None,
    status: Annotated[DeliveryStatus | None, Option(help="Only deliveries with this status.")] = None,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=10**9, help="List at most N.")] = 50,
    before: Annotated[str | None, Option(metavar="ID", help="Only deliveries older than this one.")] = None,
    as_json: options.Json = False,
) -> None:
    """List, show and replay the deliveries of webhooks."""
    if context.invoked_subcommand is not None:
        if flow or trigger or status or before or as_json:
            raise UsageError(f"write the options of `{context.invoked_subcommand}` after its name; it has no filters")
        return
    deliveries = run_with_client(
        lambda client: client.deliveries(flow=flow, trigger=trigger, status=status, limit=limit, before=before)
    )
    _write_deliveries(deliveries, as_json=as_json)


@command.command(name="show")
def show_delivery(
    id: Annotated[str, Argument(metavar="ID", help="The delivery id.")], as_json: options.Json = False
) -> None:
    """Print a delivery's outcome, headers and body."""
    record = run_with_client(lambda client: client.delivery(id))
    if as_json:
        output.write_json(record)
    else:
        output.write_text(_format_record(record))


@command.command(name="replay")
def replay_deliveries(
    ids: Annotated[list[str], Argument(metavar="ID...", help="The delivery ids.")], as_json: options.Json = False
) -> None:
    """Queue deliveries again, for the present flow. Each starts a new run, even if it has had one."""
    replays = run_with_client(lambda client: _replay_and_wait(client, ids))
    _write_deliveries(replays, as_json=as_json)
    if any(replay.status == "pending" for replay in replays):
        output.print_message("A pending delivery starts when `perdure serve` is running and can start it.")
    if any(replay.status not in ("pending", "started") for replay in replays):
        raise Exit(ExitCode.FAILURE)


@command.command(name="webhooks")
def list_webhooks(as_json: options.Json = False) -> None:
    """List the webhook triggers of the served flows."""
    webhooks = run_with_client(lambda client: client.webhooks())
    if as_json:
        output.write_json(webhooks)
    elif not webhooks:
        output.print_message("No webhooks. `perdure serve` registers those of the flows that it serves.")
    else:
        rows = [
            (webhook.url or webhook.path, webhook.signature, webhook.pending_count, webhook.error)
            for webhook in webhooks
        ]
        output.write_table(("URL", "SIGNATURE", "PENDING", "INVALID EDIT"), rows)


async def _replay_and_wait(client: AsyncClient, ids: list[str]) -> list[DeliverySummary]:
    """Replay each delivery, and wait briefly for the outcomes. If one is refused, name those that were queued."""
    replays: list[DeliverySummary] = []
    for delivery_id in dict.fromkeys(ids):
        try:
            replays.append(await client.replay_delivery(delivery_id))
        except UsageError as error:
            queued_ids = ", ".join(str(replay.replay_of) for replay in replays)
            raise UsageError(f"{error}\nAlready replayed: {queued_ids}" if replays else str(error)) from None
    with suppress(TimeoutError):
        async with asyncio.timeout(_REPLAY_TIMEOUT_SECONDS):
            for index, replay in enumerate(replays):
                while replays[index].status == "pending" and replays[index].reason is None:
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                    replays[index] = DeliverySummary(**dict(await client.delivery(replay.id)))
    return replays


def _write_deliveries(deliveries: list[DeliverySummary], *, as_json: bool) -> None:
    if as_json:
        output.write_json(deliveries)
    elif not deliveries:
        output.print_message("No deliveries.")
    else:
        header = ("ID", "WEBHOOK", "STATUS", "RECEIVED", "DUPLICATES", "RUN OR REASON")
        output.write_table(header, map(_build_row, deliveries))


def _build_row(delivery: DeliverySummary) -> tuple[object, ...]:
    return (
        delivery.id,
        f"{delivery.flow}/{delivery.trigger}",
        f"{delivery.status} (replayed)" if delivery.replayed_by else delivery.status,
        output.format_timestamp(delivery.received),
        delivery.duplicate_count or None,
        delivery.reason or delivery.run,
    )


def _format_record(record: DeliveryRecord) -> str:
    last_received = output.format_timestamp(record.last_received)
    fields = {
        "Delivery": record.id,
        "Webhook": f"{record.flow}/{record.trigger}",
        "Status": record.status,
        "Reason": record.reason,
        "Run": record.run,
        "Event id": record.event_id,
        "Received": output.format_timestamp(record.received),
        "Duplicates": record.duplicate_count and f"{record.duplicate_count:,}, the last at {last_received}",
        "Replay of": record.replay_of,
        "Replayed by": record.replayed_by,
        "Query": record.query and output.format_json(record.query, indent=None),
    }
    sections = [
        "\n".join(f"{label:<13}{output.format_line(str(value), 2000)}" for label, value in fields.items() if value),
        "\n".join(f"{name}: {value}" for name, value in record.headers.items()),
        record.body,
    ]
    return "\n\n".join(filter(None, sections))
