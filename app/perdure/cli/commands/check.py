"""The `check` command."""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from perdure.cli import options, output
from perdure.cli.exit_codes import ExitCode
from perdure.cli.receiver_check import check_receivers
lazy from perdure.schedules.descriptions import format_scheduled_time
lazy from perdure_flow.compiler import compiler
lazy from perdure_flow.definition.schedule_trigger import ScheduleTrigger

_NEXT_TIME_COUNT = 3


def check_flows(
    flows: Annotated[list[Path], Argument(metavar="FLOW...", help="The flow files.")], as_json: options.Json = False
) -> None:
    """Report a flow's validation errors without running it, and print the next times of its schedules."""
    errors_by_flow = {flow: compiler.check(flow) or check_receivers(flow) for flow in flows}
    if as_json:
        output.write_json([asdict(error) for errors in errors_by_flow.values() for error in errors])
    else:
        for flow, errors in errors_by_flow.items():
            if errors:
                output.print_message("\n".join(map(str, errors)), "red")
            else:
                output.write_text(f"{flow}: ok")
                _write_next_times(flow)
    sys.exit(ExitCode.USAGE_ERROR if any(errors_by_flow.values()) else ExitCode.SUCCESS)


def _write_next_times(flow: Path) -> None:
    for name, trigger in compiler.load(flow).triggers.items():
        if isinstance(trigger, ScheduleTrigger):
            times = trigger.timetable.list_next_datetimes(time.time(), _NEXT_TIME_COUNT)
            output.write_text(f"  {name}: {trigger.timetable}, next {', '.join(map(format_scheduled_time, times))}")


command = check_flows
