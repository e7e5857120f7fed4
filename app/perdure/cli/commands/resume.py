"""The `resume` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from perdure.cli import options
from perdure.cli.batch_watcher import watch_and_report_batch
from perdure.cli.event_loop import run_with_client
from perdure.cli.exit_codes import ExitCode
from perdure.cli.run_watcher import watch_and_report_run
from perdure_flow.errors import UsageError
lazy from perdure.client.facade import AsyncClient


def resume_execution(
    id: options.RunId,
    flow: Annotated[
        Path | None,
        Option(metavar="FILE", help="Continue on this edited flow and its present Python code. Finished work is kept."),
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="For a batch: also run its failed and cancelled rows again.")
    ] = False,
    max_cost: options.MaxCost = None,
    max_tokens: options.MaxTokens = None,
    files_directory: options.FilesDirectory = None,
    as_json: options.Json = False,
    quiet: options.Quiet = False,
) -> None:
    """Resume a run or batch after a pause or a crash.

    A paused run retries its failed steps, with the same id and idempotency keys. An edit in --flow that would
    invalidate finished work is rejected. --max-cost and --max-tokens set a new budget.
    """

    async def request_resume(client: AsyncClient) -> str:
        await client.request_resume(id, flow=flow, max_cost=max_cost, max_tokens=max_tokens)
        return id

    async def resume_and_watch(client: AsyncClient) -> ExitCode:
        if await client.is_batch(id):
            await client.request_resume_batch(
                id, flow=flow, retry_failed=retry_failed, max_cost=max_cost, max_tokens=max_tokens
            )
            return await watch_and_report_batch(client, id, as_json=as_json, quiet=quiet)
        if retry_failed:
            raise UsageError(f"--retry-failed needs a batch id, and {id} is not one; `rerun` continues a failed run")
        return await watch_and_report_run(
            client, request_resume(client), as_json=as_json, quiet=quiet, files_directory=files_directory
        )

    sys.exit(run_with_client(resume_and_watch))


command = resume_execution
