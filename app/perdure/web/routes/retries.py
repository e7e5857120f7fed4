"""Routes for retrying many runs. A retry continues in the server after its request has been answered."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field, StrictBool

from perdure.batches.service import MAX_CONCURRENCY
from perdure.recovery.retry_job import RetryJob
from perdure.recovery.retry_planner import RetryFilter
from perdure.recovery.retry_records import RetryRecord
from perdure.web.access import Caller, CallerDep, require_role
from perdure.web.dependencies import ContextDep
from perdure.web.schemas import Age, Name, RequestModel
from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

router = APIRouter(prefix="/retries", tags=["retries"])
_MAX_ENDED_RETRIES = 20
_PLAN_RESPONSE = {"model": RetryRecord, "description": "The plan of a dry run."}


class NewRetry(RequestModel):
    """A request to retry the paused and failed runs that match all of these filters."""

    flow: Name | None = None
    since: Age | None = None
    """An age, such as `30min` or `2d`."""
    error: Name | None = None
    """An error type, such as `auth`."""
    status: Literal["paused", "failed"] | None = None
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY, strict=True)] | None = None
    """The maximum number of runs in progress."""
    dry_run: StrictBool = False
    """Whether only to list what would be retried."""


@dataclass(frozen=True)
class _StartedRetry:
    body: NewRetry
    flows: frozenset[str] | None
    """The flows of the token that started it, or None for all."""
    job: RetryJob
    task: asyncio.Task[None]


class RetryRegistry:
    """The retries that this server process has started, oldest first."""

    def __init__(self) -> None:
        self._retries: dict[str, _StartedRetry] = {}

    def start_job(self, body: NewRetry, caller: Caller, job: RetryJob, shutdown_event: asyncio.Event) -> RetryJob:
        """Run `job` until it ends or the server shuts down, unless the job of an equal request is still starting runs.

        Return the job that runs.
        """
        flows = caller.permissions.flows
        for retry in self._retries.values():
            if retry.body == body and retry.flows == flows and not retry.task.done() and retry.job.has_startable_items:
                return retry.job
        ended_ids = [retry_id for retry_id, retry in self._retries.items() if retry.task.done()]
        for retry_id in ended_ids[:-_MAX_ENDED_RETRIES]:
            del self._retries[retry_id]
        task = start_background_task(job.run(), f"retry {job.id}")
        shutdown_task = start_background_task(shutdown_event.wait(), f"shutdown of retry {job.id}")
        shutdown_task.add_done_callback(lambda _: task.cancel())
        task.add_done_callback(lambda _: shutdown_task.cancel())
        self._retries[job.id] = _StartedRetry(body, flows, job, task)
        return job

    def get_job(self, retry_id: str, caller: Caller) -> RetryJob:
        if retry_id not in self._retries or not caller.permissions.includes_flows(self._retries[retry_id].flows):
            quoted_id = repr(truncate_for_message(retry_id, MAX_IDENTIFIER_LENGTH))
            raise NotFound(f"there is no retry {quoted_id}; after a restart of the server, post the retry again")
        return self._retries[retry_id].job

    def list_jobs(self, caller: Caller) -> list[RetryJob]:
        """Return the jobs that can contain only runs of the caller's flows."""
        return [retry.job for retry in self._retries.values() if caller.permissions.includes_flows(retry.flows)]


async def _provide_registry(request: Request) -> RetryRegistry:
    registry: RetryRegistry = request.app.state.retries
    return registry


RegistryDep = Annotated[RetryRegistry, Depends(_provide_registry)]


@router.post("", status_code=202, responses={200: _PLAN_RESPONSE}, openapi_extra=require_role("operator"))
async def start_retry(
    context: ContextDep, caller: CallerDep, registry: RegistryDep, response: Response, body: NewRetry
) -> RetryRecord:
    """Resume each matching paused run or batch, and rerun each matching failed run that has no rerun yet."""
    job = await context.components.retries.create_job(
        RetryFilter(body.flow, body.since, body.error, body.status),
        body.concurrency,
        claim_thread=context.scope.claim_thread,
        writes_results=False,
    )
    if body.dry_run:
        response.status_code = 200
    else:
        job = registry.start_job(body, caller, job, context.shutdown_event)
        await asyncio.sleep(0)  # The job's task sets its status when it starts.
    return job.build_record()


@router.get("", openapi_extra=require_role("viewer"))
async def list_retries(caller: CallerDep, registry: RegistryDep) -> list[RetryRecord]:
    """List the retries since the server started, newest first and without their items."""
    return [job.build_record(with_items=False) for job in reversed(registry.list_jobs(caller))]


@router.get("/{id}", openapi_extra=require_role("viewer"))
async def get_retry(
    id: str,
    caller: CallerDep,
    registry: RegistryDep,
    items: Annotated[bool, Query(description="Whether to list the items.")] = True,
) -> RetryRecord:
    """Return a retry's progress."""
    return registry.get_job(id, caller).build_record(with_items=items)


@router.post("/{id}/stop", openapi_extra=require_role("operator"))
async def stop_retry(id: str, caller: CallerDep, registry: RegistryDep) -> RetryRecord:
    """Start no more runs. Those in progress continue."""
    job = registry.get_job(id, caller)
    job.request_stop()
    return job.build_record()
