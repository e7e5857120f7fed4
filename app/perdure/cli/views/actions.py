"""Prints tables of who did what."""

from collections.abc import Sequence

from perdure.cli.output import format_json, format_timestamp, write_table, write_text
lazy from perdure.records import Action


def write_actions(actions: Sequence[Action]) -> None:
    rows = [
        (*_build_common_cells(action), action.flow, action.run or action.batch, _format_details(action))
        for action in actions
    ]
    write_table(("TIME", "ACTOR", "ACTION", "FLOW", "RUN OR BATCH", "DETAILS"), rows)


def write_execution_actions(actions: Sequence[Action], execution_id: str) -> None:
    """Print a blank line and the actions of one run or batch, if it has any."""
    if not actions:
        return
    rows = []
    for action in actions:
        row_label = "" if action.run in (None, execution_id) else f"{action.run} "
        rows.append((*_build_common_cells(action), row_label + _format_details(action)))
    write_text("")
    write_table(("TIME", "ACTOR", "ACTION", "DETAILS"), rows)


def _build_common_cells(action: Action) -> tuple[str, str, str]:
    kind = action.kind if action.confirmed else f"{action.kind} (unconfirmed)"
    return format_timestamp(action.created), action.actor, kind


def _format_details(action: Action) -> str:
    details = [
        f"{name}={format_json(value, indent=None)}" for name, value in action.details.items() if name != "request"
    ]
    return " ".join([action.target, *details] if action.target else details)
