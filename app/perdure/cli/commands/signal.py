"""The `signal` command."""

from typing import Annotated

from typer import Argument, Option

from perdure.cli import options
from perdure.cli.run_watcher import watch_run_and_exit
lazy from perdure.cli.inputs import parse_json_option
lazy from perdure.client.facade import AsyncClient


def signal_wait(
    id: options.RunId,
    node: Annotated[str, Argument(metavar="NODE", help="The name of the `wait` node, or its path in a body.")],
    data_json: Annotated[
        str | None, Option("--data", metavar="JSON", help="The event, which becomes the node's output `data`.")
    ] = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Send an event to a `wait` node, and continue the run unless it is paused."""
    data = parse_json_option("--data", data_json)

    async def send_event(client: AsyncClient) -> str:
        await client.send_signal(id, node, data)
        return id

    watch_run_and_exit(send_event, as_json=as_json, quiet=quiet, files_directory=files_directory)


command = signal_wait
