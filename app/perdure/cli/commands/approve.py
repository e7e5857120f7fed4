"""The `approve` command."""

from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.run_watcher import watch_run_and_exit
lazy from perdure.cli.inputs import parse_json_object_option, parse_json_option
lazy from perdure.client.facade import AsyncClient


def approve_request(
    id: options.RunId,
    request: options.RequestId = None,
    arguments_json: Annotated[
        str | None, Option("--arguments", metavar="JSON", help="Run the tool or node with these arguments instead.")
    ] = None,
    data_json: Annotated[
        str | None, Option("--data", metavar="JSON", help="The answer, if the approval has a schema.")
    ] = None,
    comment: options.Comment = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Approve a request, and continue the run unless it is paused."""
    arguments = parse_json_object_option("--arguments", arguments_json, example='{"amount": 20}')
    data = parse_json_option("--data", data_json)

    async def send_approval(client: AsyncClient) -> str:
        await client.answer(id, request, approved=True, arguments=arguments, data=data, comment=comment)
        return id

    watch_run_and_exit(send_approval, as_json=as_json, quiet=quiet, files_directory=files_directory)


command = approve_request
