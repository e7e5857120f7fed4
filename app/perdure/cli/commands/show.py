"""The `show` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure.cli.generated_files import save_generated_files
from perdure.cli.views.actions import write_execution_actions
from perdure.cli.views.batch_summary import format_batch_summary
from perdure.cli.views.run_details import write_run_details
from perdure_flow.errors import NotFound, format_suggestion
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import RunRecord


def show_execution(
    id: options.RunId,
    node: Annotated[
        str | None, Option(metavar="PATH", help="Print this node's outputs and its calls' exact requests, as JSON.")
    ] = None,
    steps: Annotated[bool, Option("--steps", help="Also list nested nodes and tool calls.")] = False,
    files_directory: Annotated[
        Path | None, Option("--files", metavar="DIRECTORY", help="Save the run's generated files in this directory.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show a run's nodes, outputs, requests and next commands."""

    async def show_run_or_batch(client: AsyncClient) -> ExitCode:
        if await client.is_batch(id):
            await _show_batch(client, id, as_json=as_json)
            return ExitCode.SUCCESS
        record = await client.show(id)
        if steps or node:
            record.nodes |= await client.steps(id)
        if node is not None:
            await _show_node(client, record, node)
        elif as_json:
            output.write_json(record)
        else:
            await write_run_details(client, record)
        if files_directory is not None and not await save_generated_files(client, record, files_directory):
            return ExitCode.FAILURE
        return ExitCode.SUCCESS

    sys.exit(run_with_client(show_run_or_batch))


async def _show_node(client: AsyncClient, record: RunRecord, node_path: str) -> None:
    if node_path not in record.nodes:
        raise NotFound(f"run {record.id} has no node {node_path!r}{format_suggestion(node_path, record.nodes)}")
    calls = await client.calls(record.id, node_path)
    output.write_json({**dict(record.nodes[node_path]), "calls": calls})


async def _show_batch(client: AsyncClient, batch_id: str, *, as_json: bool) -> None:
    record = await client.show_batch(batch_id)
    if as_json:
        output.write_json(record)
    else:
        lines = await format_batch_summary(client, record)
        output.write_text("\n".join([f"Batch {batch_id} of the flow {record.flow}", *lines]))
        write_execution_actions(record.actions, batch_id)


command = show_execution
