"""The `cancel` command."""

import sys

from perdure.cli import options
from perdure.cli.batch_watcher import watch_and_report_batch
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure.cli.run_watcher import watch_and_report_run
lazy from perdure.client.facade import AsyncClient


def cancel_execution(id: options.RunId, as_json: options.Json = False, quiet: options.Quiet = False) -> None:
    """Cancel a run or batch, and undo its completed steps."""

    async def cancel_run(client: AsyncClient) -> str:
        await client.request_cancel(id)
        return id

    async def cancel_and_watch(client: AsyncClient) -> ExitCode:
        if await client.is_batch(id):
            await client.request_cancel_batch(id)
            return await watch_and_report_batch(client, id, as_json=as_json, quiet=quiet)
        return await watch_and_report_run(client, cancel_run(client), as_json=as_json, quiet=quiet, is_cancelling=True)

    sys.exit(run_with_client(cancel_and_watch))


command = cancel_execution
