"""The `skip` command."""

from typing import Annotated

from typer import Argument, Option

from perdure.cli import options
from perdure.cli.run_watcher import watch_run_and_exit
from perdure_flow.errors import UsageError
lazy from perdure.cli.inputs import parse_json_object_option
lazy from perdure.client.facade import AsyncClient


def skip_step(
    id: options.RunId,
    path: Annotated[str, Argument(metavar="PATH", help="The failed step, such as 'each[4].send'. `show` lists them.")],
    output_json: Annotated[
        str | None, Option("--output", metavar="JSON", help="The step's outputs. Those that it omits are null.")
    ] = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Give outputs to a paused run's failed step, and continue.

    The run stays paused while it has another failed step. In a batch, ID is the row's run id: BATCH:ROW.
    """
    step_output = parse_json_object_option("--output", output_json, example='{"text": "none"}')

    async def request_skip(client: AsyncClient) -> str:
        if await client.is_batch(id):
            raise UsageError(f"{id} is a batch; to skip a step of one of its rows, pass the row's run id: {id}:ROW")
        await client.request_skip(id, path, step_output)
        return id

    watch_run_and_exit(request_skip, as_json=as_json, quiet=quiet, files_directory=files_directory)


command = skip_step
