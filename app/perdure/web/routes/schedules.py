"""Routes for schedules."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import Field

from perdure.schedules.pauses import MAX_REASON_LENGTH
from perdure.schedules.records import BackfillRecord, FiringRecord, ScheduleRecord
from perdure.triggers.keys import TriggerKey
from perdure.web.access import CallerDep, require_role
from perdure.web.dependencies import ClientDep, ContextDep
from perdure.web.schemas import Name, RequestModel
from perdure_flow.errors import NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

router = APIRouter(prefix="/schedules", tags=["schedules"])


class ScheduleFilter(RequestModel):
    flow: Name | None = None


class FiringFilter(RequestModel):
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    offset: Annotated[int, Field(ge=0, le=1_000_000)] = 0


class SchedulePause(RequestModel):
    reason: Annotated[str, Field(max_length=MAX_REASON_LENGTH)] | None = None


class ScheduleBackfill(RequestModel):
    start: str
    """The first ISO 8601 date or time of the range. Without an offset, it is in the schedule's time zone."""
    end: str | None = None
    """The last date or time of the range. A date includes that day. The default is now."""
    dry_run: bool = False
    """Only return the times that would be queued."""


async def _find_schedule_id(flow: str, name: str, context: ContextDep, caller: CallerDep) -> str:
    key = str(TriggerKey(context.deployments.scope, flow, name))
    is_allowed = key.isprintable() and caller.permissions.allows_flow(flow)
    schedule = await context.components.store.schedules.get(key) if is_allowed else None
    if schedule is None or schedule.removed is not None:
        raise NotFound(f"there is no schedule {truncate_for_message(f'{flow}/{name}', MAX_IDENTIFIER_LENGTH)!r}")
    return key


ScheduleId = Annotated[str, Depends(_find_schedule_id)]


@router.get("", openapi_extra=require_role("viewer"))
async def list_schedules(
    query: Annotated[ScheduleFilter, Query()], context: ContextDep, caller: CallerDep
) -> list[ScheduleRecord]:
    """List the schedules of the served flows, by name."""
    reader = context.components.schedules.reader
    records = []
    for schedule in await reader.list_schedules(context.deployments.scope):
        flow = TriggerKey.parse(schedule.key).flow
        if query.flow in (None, flow) and caller.permissions.allows_flow(flow):
            records.append(await reader.build_record(schedule))
    return records


@router.get("/{flow}/{name}", openapi_extra=require_role("viewer"))
async def get_schedule(id: ScheduleId, client: ClientDep) -> ScheduleRecord:
    """Return a schedule, with its next times and its last firing."""
    return await client.schedule(id)


@router.get("/{flow}/{name}/firings", openapi_extra=require_role("viewer"))
async def list_schedule_firings(
    id: ScheduleId, query: Annotated[FiringFilter, Query()], client: ClientDep
) -> list[FiringRecord]:
    """List what happened at a schedule's times, the most recently recorded first."""
    return await client.schedule_firings(id, limit=query.limit, offset=query.offset)


@router.post("/{flow}/{name}/pause", openapi_extra=require_role("operator"))
async def pause_schedule(id: ScheduleId, client: ClientDep, body: SchedulePause | None = None) -> ScheduleRecord:
    """Stop a schedule from starting runs, including its queued ones."""
    return await client.pause_schedule(id, reason=body.reason if body else None)


@router.post("/{flow}/{name}/resume", openapi_extra=require_role("operator"))
async def resume_schedule(id: ScheduleId, client: ClientDep) -> ScheduleRecord:
    """Continue a schedule from its next time. The times of the pause are not run."""
    return await client.resume_schedule(id)


@router.post("/{flow}/{name}/trigger", openapi_extra=require_role("operator"))
async def trigger_schedule(id: ScheduleId, client: ClientDep) -> FiringRecord:
    """Start one run now, or queue it behind the schedule's unfinished runs."""
    return await client.trigger_schedule(id)


@router.post("/{flow}/{name}/backfill", openapi_extra=require_role("operator"))
async def backfill_schedule(id: ScheduleId, body: ScheduleBackfill, client: ClientDep) -> BackfillRecord:
    """Queue a run for each time in a range that has not had one."""
    return await client.backfill_schedule(id, body.start, body.end, dry_run=body.dry_run)


@router.post("/{flow}/{name}/clear", openapi_extra=require_role("operator"))
async def clear_schedule(id: ScheduleId, client: ClientDep) -> ScheduleRecord:
    """Skip every queued firing of a schedule."""
    return await client.clear_schedule(id)


@router.delete("/{flow}", status_code=204, openapi_extra=require_role("editor"))
async def delete_schedules(flow: str, context: ContextDep, caller: CallerDep) -> None:
    """Delete the triggers of a flow whose file no longer exists."""
    if not caller.permissions.allows_flow(flow):
        raise NotFound(f"there is no schedule of a flow {truncate_for_message(flow, MAX_IDENTIFIER_LENGTH)!r}")
    await context.components.schedules.delete_in_scope(flow, context.deployments.scope)
