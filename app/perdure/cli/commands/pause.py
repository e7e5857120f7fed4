"""The `pause` command."""

import asyncio
import sys
from typing import Annotated

from typer import Option

from perdure.cli import options, output
from perdure.cli.batch_watcher import report_batch
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure.cli.views import run_summary
from perdure_flow.errors import Conflict
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import BatchRecord, RunRecord


def pause_execution(
    id: options.RunId,
    reason: Annotated[str | None, Option(metavar="TEXT", help="A reason, which `show` and `runs` print.")] = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Pause a run or batch, and keep its finished work.

    Steps in progress finish, no other step starts, and nothing is undone. The command exits with code 0 when the pause
    has taken effect. `resume` continues the run or batch.
    """

    async def pause_and_wait(client: AsyncClient) -> RunRecord | BatchRecord:
        is_batch = await client.is_batch(id)
        await (client.request_pause_batch if is_batch else client.request_pause)(id, reason)
        if not quiet:
            output.print_message(f"Pausing {id} after its steps in progress.", "dim")
        try:
            with output.redirect_stdout_to_stderr():
                return await (client.pause_batch if is_batch else client.pause)(id, reason)
        except Conflict:  # It has finished, or started its undos, since the request.
            return await (client.show_batch if is_batch else client.show)(id)
        except asyncio.CancelledError:
            output.print_message(f"The pause is still requested. To check it: perdure show {id}", "yellow")
            raise

    async def pause_and_report(client: AsyncClient) -> ExitCode:
        record = await pause_and_wait(client)
        is_paused = record.status == "paused"
        is_quiet = quiet and is_paused
        if isinstance(record, BatchRecord):
            await report_batch(client, record, as_json=as_json, with_summary=not is_quiet)
        else:
            if not is_quiet:
                run_summary.print_status(record)
                await run_summary.print_notices(client, record)
            if as_json:
                output.write_json(record)
        if not is_paused:
            output.print_message(f"{id} ended before the pause took effect.", "yellow")
        return ExitCode.SUCCESS if is_paused else ExitCode.FAILURE

    sys.exit(run_with_client(pause_and_report))


command = pause_execution
