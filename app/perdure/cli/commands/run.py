"""The `run` command."""

from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.run_watcher import watch_run_and_exit
lazy from perdure.client.facade import AsyncClient
lazy from perdure_flow.compiler.compiler import compile_flow


@options.expand_option_groups
def run_flow(
    flow: options.FlowFile,
    *,
    input_options: options.InputOptionGroup,
    id: options.NewId = None,
    thread: Annotated[str | None, Option(metavar="ID", help="The conversation that the run is a turn of.")] = None,
    start_options: options.StartOptionGroup,
    queue: options.Queue = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Run a flow until it finishes.

    Outputs go to stdout, and progress to stderr. Ctrl-C cancels the run and undoes its completed steps. The exit code
    is 3 if the run pauses or waits for a person or an event.
    """
    definition = compile_flow(flow, model=start_options.model).program.flow
    inputs = input_options.read_inputs(definition.inputs)

    async def start_run(client: AsyncClient) -> str:
        with inputs.locate_errors():
            return await client.start(definition, inputs.values, id=id, thread=thread, **vars(start_options))

    watch_run_and_exit(start_run, as_json=as_json, quiet=quiet, files_directory=files_directory, queue=queue)


command = run_flow
