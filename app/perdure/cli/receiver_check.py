"""The part of `check` that reads the environment: the variables of a flow's notifications."""

from pathlib import Path

from perdure.cli import output
lazy from perdure_activities.notifications.validation import find_receiver_faults
lazy from perdure_flow.compiler.compiler import compile_flow
lazy from perdure_flow.errors import Fault


def check_receivers(path: Path) -> list[Fault]:
    """Return the errors in the values that a valid flow's receivers read, and print a warning for each unset variable.

    That is not an error, because a flow is often checked on a machine without its secrets.
    """
    flow = compile_flow(path).program.flow
    if not flow.notifications:
        return []
    faults = find_receiver_faults(flow)
    for fault in faults.missing:
        output.print_message(f"warning: {fault}", "yellow")
    return faults.invalid
