"""The `schedules` command and its subcommands."""

import sys
from collections import Counter
from typing import Annotated

from typer import Argument, Context, Option, Typer

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
lazy from perdure.client.facade import AsyncClient
lazy from perdure.schedules.descriptions import format_scheduled_time
lazy from perdure.schedules.records import BackfillRecord, FiringRecord, ScheduleRecord
lazy from perdure_flow.definition.timetable import Timetable

command = Typer(help="List and control the schedules that `serve` runs.", rich_markup_mode=None)
ScheduleName = Annotated[
    str, Argument(metavar="SCHEDULE", help="FLOW/NAME, or either part alone if that is unambiguous.")
]
FlowName = Annotated[str | None, Option(metavar="NAME", help="List only the schedules of the flow with this name.")]


@command.callback(invoke_without_command=True)
def _list_schedules_by_default(context: Context, flow: FlowName = None, as_json: options.Json = False) -> None:
    if context.invoked_subcommand is None:
        list_schedules(flow, as_json)
    else:
        context.default_map = {context.invoked_subcommand: {"flow": flow, "as_json": as_json}}


@command.command(name="list")
def list_schedules(flow: FlowName = None, as_json: options.Json = False) -> None:
    """List schedules with their next times."""
    schedules = run_with_client(lambda client: client.schedules(flow=flow))
    if as_json:
        output.write_json(schedules)
        return
    if not schedules:
        output.print_message("No schedules. `perdure serve` creates them from the `triggers` of its flows.")
        return
    name_counts = Counter(map(_format_name, schedules))
    names = [item.id if name_counts[_format_name(item)] > 1 else _format_name(item) for item in schedules]
    rows = [
        (
            name,
            Timetable(schedule.cron, schedule.timezone, schedule.interval),
            f"{schedule.status} ({schedule.queued:,} queued)" if schedule.queued else schedule.status,
            format_scheduled_time(schedule.next_times[0]) if schedule.next_times else None,
            _format_last_firing(schedule.last_firing),
        )
        for name, schedule in zip(names, schedules, strict=True)
    ]
    output.write_table(("SCHEDULE", "TIMES", "STATUS", "NEXT", "LAST"), rows)
    for name, schedule in zip(names, schedules, strict=True):
        _print_warnings(name, schedule)


@command.command(name="show")
def show_schedule(name: ScheduleName, as_json: options.Json = False) -> None:
    """Print a schedule's settings, state and next times."""
    schedule = run_with_client(lambda client: client.schedule(name))
    if as_json:
        output.write_json(schedule)
        return
    fields = {
        "schedule": _format_name(schedule),
        "file": schedule.file,
        "times": Timetable(schedule.cron, schedule.timezone, schedule.interval),
        "overlap": schedule.overlap,
        "catchup": schedule.catchup,
        "max_cost": schedule.max_cost and output.format_cost(schedule.max_cost),
        "max_tokens": schedule.max_tokens,
        "status": f"{schedule.status}: {schedule.pause_reason}" if schedule.pause_reason else schedule.status,
        "queued": schedule.queued,
        "next": ", ".join(map(format_scheduled_time, schedule.next_times)),
        "last": _format_last_firing(schedule.last_firing),
    }
    output.write_text("\n".join(f"{label:<12}{value}" for label, value in fields.items() if value))
    _print_warnings(_format_name(schedule), schedule)


@command.command(name="history")
def list_firings(
    name: ScheduleName,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=5000, help="List at most N.")] = 20,
    offset: Annotated[int, Option(metavar="N", min=0, max=10**9, help="Skip the first N.")] = 0,
    as_json: options.Json = False,
) -> None:
    """List what happened at a schedule's times, the most recent first."""
    firings = run_with_client(lambda client: client.schedule_firings(name, limit=limit, offset=offset))
    if as_json:
        output.write_json(firings)
    elif not firings:
        output.print_message("The schedule has not fired yet.")
    else:
        rows = [
            (format_scheduled_time(firing.time), firing.source, _format_status(firing), _format_details(firing))
            for firing in firings
        ]
        output.write_table(("TIME", "SOURCE", "STATUS", "RUN OR REASON"), rows)


@command.command(name="pause")
def pause_schedule(
    name: ScheduleName,
    reason: Annotated[str | None, Option(metavar="TEXT", help="A note that is shown with the schedule.")] = None,
) -> None:
    """Stop a schedule from starting runs. Runs in progress continue."""
    schedule = run_with_client(lambda client: client.pause_schedule(name, reason=reason))
    output.print_message(f"Paused {_format_name(schedule)}. To continue: perdure schedules resume {name}")


@command.command(name="resume")
def resume_schedule(name: ScheduleName) -> None:
    """Continue a schedule from its next time. The times of the pause are not run."""
    schedule = run_with_client(lambda client: client.resume_schedule(name))
    next_times = "".join(f" Next: {format_scheduled_time(time)}" for time in schedule.next_times[:1])
    output.print_message(f"Resumed {_format_name(schedule)}.{next_times}")


@command.command(name="trigger")
def trigger_schedule(name: ScheduleName, as_json: options.Json = False) -> None:
    """Make `serve` start one run of a schedule now, and print the run's id."""
    firing = run_with_client(lambda client: client.trigger_schedule(name))
    if as_json:
        output.write_json(firing)
    elif firing.run is not None:
        output.write_text(firing.run)
    elif firing.status == "failed":
        output.print_message(f"The run could not start: {firing.message}", "red")
    else:
        output.print_message(
            "Queued. It needs a running `perdure serve`, and may wait for the schedule's earlier runs."
        )
    sys.exit(ExitCode.FAILURE if firing.status == "failed" else ExitCode.SUCCESS)


@command.command(name="backfill")
def backfill_schedule(
    name: ScheduleName,
    start: Annotated[
        str, Option("--start", metavar="TIME", help="An ISO date or time, by default in the schedule's time zone.")
    ],
    end: Annotated[
        str | None, Option("--end", metavar="TIME", help="The last time. A date includes that day. The default is now.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only list the times that would run.")] = False,
    as_json: options.Json = False,
) -> None:
    """Queue a run for each time in a past range that has not had one."""
    record, schedule = run_with_client(lambda client: _backfill_and_get_schedule(client, name, start, end, dry_run))
    if as_json:
        output.write_json(record)
        return
    times = [format_scheduled_time(time) for time in record.times]
    if dry_run and times:
        output.write_text("\n".join(times))
    message = f"{'Would queue' if dry_run else 'Queued'} {output.format_count(len(times), 'run', 'runs')}"
    if times:
        message += f", from {times[0]} to {times[-1]}"
    if record.existing:
        message += f"; {output.format_count(record.existing, 'time has', 'times have')} already run or been queued"
    output.print_message(f"{message}.")
    if times and schedule.paused:
        output.print_message("The schedule is paused, so queued runs start only after it is resumed.", "yellow")
    if times and not dry_run:
        output.print_message(f"To drop those that have not started: perdure schedules clear {name}")


@command.command(name="clear")
def clear_schedule(name: ScheduleName) -> None:
    """Skip a schedule's queued firings, such as the rest of a backfill."""
    schedule = run_with_client(lambda client: client.clear_schedule(name))
    output.print_message(f"Cleared the queue of {_format_name(schedule)}.")


@command.command(name="delete")
def delete_schedules(flow_name: Annotated[str, Argument(metavar="FLOW", help="The flow's name.")]) -> None:
    """Delete the triggers of a flow whose file or directory no longer exists."""
    ids = run_with_client(lambda client: client.delete_schedules(flow_name))
    output.print_message(f"Deleted {output.format_count(len(ids), 'schedule', 'schedules')} of {flow_name}.")


async def _backfill_and_get_schedule(
    client: AsyncClient, name: str, start: str, end: str | None, dry_run: bool
) -> tuple[BackfillRecord, ScheduleRecord]:
    return await client.backfill_schedule(name, start, end, dry_run=dry_run), await client.schedule(name)


def _format_name(schedule: ScheduleRecord) -> str:
    return f"{schedule.flow}/{schedule.name}"


def _format_status(firing: FiringRecord) -> str:
    if firing.status == "failed":
        return "failed to start"
    return f"skipped {firing.count:,} times" if firing.count > 1 else firing.run_status or firing.status


def _format_details(firing: FiringRecord) -> str | None:
    if firing.count > 1:
        return f"{firing.message}, until {format_scheduled_time(firing.last_time)}"
    return firing.run or firing.message


def _format_last_firing(firing: FiringRecord | None) -> str | None:
    return None if firing is None else f"{_format_status(firing)}, {format_scheduled_time(firing.last_time)}"


def _print_warnings(name: str, schedule: ScheduleRecord) -> None:
    for warning in schedule.warnings:
        output.print_message(f"{name}: {warning}", "yellow")
