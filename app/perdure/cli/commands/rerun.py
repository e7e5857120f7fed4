"""The `rerun` command."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.output import format_count, format_line, print_message
from perdure.cli.run_watcher import watch_run_and_exit
from perdure_flow.contracts.node_paths import get_top_level_node
from perdure_flow.errors import UsageError
lazy from perdure.client.facade import AsyncClient
lazy from perdure.runs.reader import RunReader
lazy from perdure_flow.compiler.compiler import compile_flow
lazy from perdure_flow.compiler.program import Program
lazy from perdure_store.repositories.threads import PRIVATE_THREAD_PREFIX
lazy from perdure_store.rows import StoredRun

_MAX_REUSE_MESSAGE_WIDTH = 500


@options.expand_option_groups
def rerun_flow(
    origin: options.RunId,
    *,
    from_node: Annotated[
        str | None,
        Option(
            "--from", metavar="PATH", help="Run this step and its dependents again, such as draft or 'each[4].send'."
        ),
    ] = None,
    input_options: options.InputOptionGroup,
    flow: Annotated[Path | None, Option(metavar="FILE", help="An edited flow to use instead of the original.")] = None,
    id: options.NewId = None,
    start_options: options.StartOptionGroup,
    queue: options.Queue = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Start a new run that reuses a finished run's results.

    Finished steps are reused at any depth. These run again: PATH and its dependents, steps whose request has changed,
    and steps that failed or were undone.
    """
    edited_flow = compile_flow(flow, model=start_options.model).program.flow if flow else None

    async def start_rerun(client: AsyncClient) -> str:
        components = await client.get_components()
        origin_run = await components.run_reader.get_run(origin)
        compiled_flow = await components.runs.get_compiled_flow(origin)
        program = compiled_flow.program
        inputs = input_options.read_inputs((edited_flow or program.flow).inputs)
        with inputs.locate_errors():
            run_id = await client.start_rerun(
                origin, from_node, inputs=inputs.values, id=id, flow=edited_flow, **vars(start_options)
            )
        if edited_flow is None:
            _warn_if_file_changed(program)
        if not quiet:
            await _print_reuse_summary(components.run_reader, run_id, origin_run)
        return run_id

    watch_run_and_exit(start_rerun, as_json=as_json, quiet=quiet, files_directory=files_directory, queue=queue)


def _warn_if_file_changed(program: Program) -> None:
    path = program.flow.directory / Path(program.flow.document.file or "").name
    if not _matches_file(program, path) and path.is_file():
        message = f"{path} has changed since that run. The rerun uses the original flow; pass --flow FILE to use edits."
        print_message(message, "yellow")


def _matches_file(program: Program, path: Path) -> bool:
    """Return whether the flow in `path` and its subflows are the same as those of `program`."""
    try:
        current_modules = compile_flow(path, model=program.model).program.modules
    except UsageError:
        return False
    return all(
        key in program.modules and module.flow.to_dict() == program.modules[key].flow.to_dict()
        for key, module in current_modules.items()
    )


async def _print_reuse_summary(reader: RunReader, run_id: str, origin: StoredRun) -> None:
    """Print what the rerun has reused at its start. It may reuse more steps when it reaches them."""
    run = await reader.get_run(run_id)
    steps = await reader.list_steps(run, outputs=False)
    paths = [path for path, step in steps.items() if step.reused and step.status != "skipped" and step.type != "item"]
    parts = [path for path in paths if path == get_top_level_node(path)]
    nested_counts = Counter(name for name in map(get_top_level_node, paths) if name not in parts)
    parts += [f"{name} ({format_count(count, 'step', 'steps')})" for name, count in nested_counts.items()]
    message = f"Reusing {', '.join(parts) or 'any unchanged steps'} of run {origin.id}"
    print_message(format_line(message, _MAX_REUSE_MESSAGE_WIDTH), "dim")
    if run.thread != origin.thread and not (run.thread or "").startswith(PRIVATE_THREAD_PREFIX):
        print_message(f"The thread has later turns, so this turn goes to a copy: {run.thread}", "yellow")


command = rerun_flow
