"""Routes for threads."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from perdure.threads.records import ThreadRecord, ThreadSummary
from perdure.web.access import require_role
from perdure.web.dependencies import ContextDep
from perdure.web.schemas import Name, RequestModel

router = APIRouter(prefix="/threads", tags=["threads"])
_SCAN_PAGE_SIZE = 500


class ThreadFilter(RequestModel):
    flow: Name | None = None
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    offset: Annotated[int, Field(ge=0, le=1_000_000)] = 0


@router.get("", openapi_extra=require_role("viewer"))
async def list_threads(query: Annotated[ThreadFilter, Query()], context: ContextDep) -> list[ThreadSummary]:
    """List threads, most recently used first."""
    served_threads: list[ThreadSummary] = []
    end_index = query.offset + query.limit
    scanned_count = 0
    while len(served_threads) < end_index:
        page = await context.client.threads(flow=query.flow, limit=_SCAN_PAGE_SIZE, offset=scanned_count)
        if not page:
            break
        is_served = await context.scope.classify_threads([thread.id for thread in page])
        served_threads += [thread for thread in page if is_served.get(thread.id)]
        scanned_count += len(page)
    return served_threads[query.offset : end_index]


@router.get("/{id}", openapi_extra=require_role("viewer"))
async def get_thread(id: str, context: ContextDep) -> ThreadRecord:
    """Return a thread's completed turns, oldest first. To add a turn, start a run with this `thread`."""
    await context.scope.require_thread(id)
    return await context.client.thread(id)


@router.delete("/{id}", status_code=204, openapi_extra=require_role("operator"))
async def delete_thread(id: str, context: ContextDep) -> None:
    """Delete a thread's turns. The records of its runs remain."""
    await context.scope.require_thread(id)
    await context.client.delete_thread(id)
