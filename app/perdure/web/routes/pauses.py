"""Routes for pausing and resuming runs and batches, and for skipping a paused run's failed step."""

from typing import Any

from fastapi import APIRouter, Request
from pydantic import StrictBool

from perdure.records import BatchRecord, RunRecord
from perdure.web.access import require_role
from perdure.web.context import ServerContext
from perdure.web.dependencies import ContextDep
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_file_references
from perdure.web.routes.batches import WaitForBatch, get_batch_record
from perdure.web.routes.runs import WaitForRun, get_run_record
from perdure.web.schemas import Budget, Name, RequestModel
from perdure.web.streaming import wait_while_connected
from perdure_flow.errors import Conflict
from perdure_store.rows import StoredExecution

router = APIRouter()


class Pause(RequestModel):
    reason: Name | None = None
    """A reason, which the record shows until the pause ends."""


class Resumption(Budget):
    current_flow: StrictBool = False
    """Continue on the served flow file's present content and Python code. Finished work is kept."""


class Skip(RequestModel):
    node: Name
    """The path of a failed step: one of the run's `failed_steps`."""
    output: dict[str, Any] | None = None
    """The step's outputs. Those that it omits are null."""


@router.post("/runs/{id}/pause", tags=["runs"], openapi_extra=require_role("operator"))
async def pause_run(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    body: Pause | None = None,
    wait: WaitForRun = False,
) -> RunRecord:
    """Pause the run after its steps in progress. Nothing is undone."""
    run = await context.components.run_reader.get_run(id)
    if await attempt.has_first_state(run.epoch or 0) and not (attempt.is_retry and run.finished):
        reason = (body or Pause()).reason
        if wait:
            return await wait_while_connected(request, context.client.pause(id, reason))
        await context.client.request_pause(id, reason)
    return await get_run_record(request, id, wait)


@router.post("/runs/{id}/resume", tags=["runs"], openapi_extra=require_role("operator"))
async def resume_run(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    body: Resumption | None = None,
    wait: WaitForRun = False,
) -> RunRecord:
    """Resume a run that is paused or interrupted, or raise its budget. A paused run retries its failed steps."""
    run = await context.components.run_reader.get_run(id)
    if await attempt.has_first_state(run.epoch or 0):
        await context.client.request_resume(id, **await _build_resume_arguments(context, run, body))
    return await get_run_record(request, id, wait)


@router.post("/runs/{id}/skip", tags=["runs"], openapi_extra=require_role("operator"))
async def skip_step(
    id: str, body: Skip, context: ContextDep, request: Request, attempt: AttemptDep, wait: WaitForRun = False
) -> RunRecord:
    """Give outputs to a paused run's failed step. The run continues when it has no other failed step."""
    run = await context.components.run_reader.get_run(id)
    await validate_file_references(context, body.output, "output")
    if await attempt.has_first_state(run.epoch or 0):
        record = await context.components.run_reader.build_record(run)
        if not attempt.is_retry or body.node in record.failed_steps:
            await context.client.request_skip(id, body.node, body.output)
    return await get_run_record(request, id, wait)


@router.post("/batches/{id}/pause", tags=["batches"], openapi_extra=require_role("operator"))
async def pause_batch(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    body: Pause | None = None,
    wait: WaitForBatch = False,
) -> BatchRecord:
    """Pause the batch after its steps in progress. Nothing is undone."""
    batch = await context.scope.require_batch(id)
    if await attempt.has_first_state(batch.epoch):
        try:
            await context.client.request_pause_batch(id, (body or Pause()).reason)
        except Conflict:
            if not attempt.is_retry:  # The batch may have finished since the first attempt.
                raise
    return await get_batch_record(request, id, wait)


@router.post("/batches/{id}/resume", tags=["batches"], openapi_extra=require_role("operator"))
async def resume_batch(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    body: Resumption | None = None,
    wait: WaitForBatch = False,
) -> BatchRecord:
    """Resume a batch that is paused or interrupted, with its paused rows, or raise its budget."""
    batch = await context.scope.require_batch(id)
    unfinished_runs = await context.components.store.batch_rows.list_unfinished_summaries(id)
    paused_runs = [run for run in unfinished_runs if run.status == "paused"]
    if await attempt.has_first_state([batch.epoch, [(run.id, run.epoch) for run in paused_runs]]):
        await context.client.request_resume_batch(id, **await _build_resume_arguments(context, batch, body))
    return await get_batch_record(request, id, wait)


async def _build_resume_arguments(
    context: ServerContext, execution: StoredExecution, body: Resumption | None
) -> dict[str, Any]:
    body = body or Resumption()
    arguments = body.model_dump(exclude={"current_flow"})
    if body.current_flow:
        entry = await context.scope.get_current_entry(execution.snapshot)
        arguments["flow"] = entry.read_flow()
    return arguments
