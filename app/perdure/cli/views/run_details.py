"""Prints a run's metadata and node table for `perdure show`."""

from perdure.cli.output import format_elapsed_time, format_json, format_timestamp, write_table, write_text
from perdure.cli.views import run_summary
from perdure.cli.views.actions import write_execution_actions
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import NodeRecord, RunRecord

# A node's result is previewed with the first of these outputs that is not empty.
_PREVIEW_OUTPUTS = ("data", "text", "value", "reply", "results")


async def write_run_details(client: AsyncClient, record: RunRecord) -> None:
    prompts = await client.prompts_used(record.id, saved_only=True)
    metadata = {
        "Run": record.id,
        "Flow": record.flow,
        "Status": run_summary.format_status(record),
        "Started": format_timestamp(record.created),
        "Thread": record.thread,
        "Batch": record.batch,
        "Rerun of": record.origin,
        "Prompts": ", ".join(f"{prompt.name} version {prompt.version or 'unsaved'}" for prompt in prompts),
        "Temporal": await client.temporal_link(record.id),
    }
    write_text("".join(f"{label:<9} {value}\n" for label, value in metadata.items() if value) + "\n")
    nodes = record.nodes | {f"{path}~undo": undo for path, undo in record.undos.items()}
    rows = [_build_node_row(path, node, record.status) for path, node in nodes.items()]
    write_table(("NODE", "TYPE", "STATUS", "DURATION", "RESULT"), rows)
    write_execution_actions(record.actions, record.id)
    if notices := [notice.text for notice in await run_summary.build_notices(client, record)]:
        write_text("\n" + "\n".join(notices))
    if record.outputs:
        write_text("\n" + run_summary.format_outputs(record.outputs))


def _build_node_row(path: str, node: NodeRecord, run_status: str) -> tuple[str, ...]:
    if node.reused:
        status = "reused"
    elif node.status == "running" and run_status == "paused":
        status = "paused"
    elif node.attempts > 1:
        status = f"{node.status} ({node.attempts} attempts)"
    else:
        status = node.status
    has_duration = status not in ("reused", "skipped", "interrupted", "paused")
    duration = format_elapsed_time(node.started, node.finished) if has_duration else ""
    return path, node.type, status, duration, _format_node_result(node)


def _format_node_result(node: NodeRecord) -> str:
    if node.error:
        return f"{node.error.type}: {node.error.message}"
    outputs = node.output or {}
    for name in _PREVIEW_OUTPUTS:
        if value := outputs.get(name):
            return value if isinstance(value, str) else format_json(value, indent=None)
    return ", ".join(name for name, value in outputs.items() if value is True)
