"""The `reject` command."""

from perdure.cli import options
from perdure.cli.run_watcher import watch_run_and_exit
lazy from perdure.client.facade import AsyncClient


def reject_request(
    id: options.RunId,
    request: options.RequestId = None,
    comment: options.Comment = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Reject a request, and continue the run unless it is paused."""

    async def send_rejection(client: AsyncClient) -> str:
        await client.answer(id, request, approved=False, comment=comment)
        return id

    watch_run_and_exit(send_rejection, as_json=as_json, quiet=quiet, files_directory=files_directory)


command = reject_request
