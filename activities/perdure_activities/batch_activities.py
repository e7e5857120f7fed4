"""The activities that assign a batch's rows to its chunks."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import (
    CLAIM_ROWS_ACTIVITY,
    DROP_ROWS_ACTIVITY,
    LOAD_ROWS_ACTIVITY,
    ChunkRef,
    Grouping,
    RunInfo,
    StepResult,
    get_activity_type,
)
from perdure_store.repositories.runs import get_nonce
lazy from perdure_activities.reuse.planning import prepare_retried_row

_TARGET_CHUNK_EVENTS = 3600
"""A chunk is sized to end before it must continue as new, which is at 4,096 events or a third as many local steps."""
_EVENTS_PER_ROW = 1
_EVENTS_PER_LOCAL_STEP = 3
_EVENTS_PER_REMOTE_STEP = 4
_MIN_CHUNK_ROWS = 10
_MAX_CHUNK_ROWS = 600
_GROUPING = Grouping(gap_seconds=0.5, most_bytes=200_000, lots=4)
"""A message costs Temporal at least as much as a model call, however small it is."""


class BatchActivities:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store

    def list_activities(self) -> list[Callable[..., Any]]:
        return [self.claim_rows, self.load_rows, self.cancel_pending_rows]

    @activity.defn(name=get_activity_type(CLAIM_ROWS_ACTIVITY))
    async def claim_rows(self, chunk_ref: ChunkRef) -> StepResult:
        """Assign the batch's next pending rows to the chunk."""
        batch = await self._store.batches.get(chunk_ref.batch)
        if batch is None:
            raise LookupError(f"batch {chunk_ref.batch} is not in this worker's store")
        chunk_size = _compute_chunk_size(await self._services.get_compiled_flow(batch.snapshot))
        claim = await self._store.batch_rows.claim(chunk_ref.batch, chunk_ref.chunk, chunk_size)
        return ops.CLAIMED_ROWS.create_result({"rows": claim.row_count, "more": claim.has_more_rows})

    @activity.defn(name=get_activity_type(LOAD_ROWS_ACTIVITY))
    async def load_rows(self, chunk_ref: ChunkRef) -> StepResult:
        """Return the plan, and the initial state of each unfinished row that the chunk has claimed."""
        runs = await self._store.batch_rows.list_chunk_runs(chunk_ref.batch, chunk_ref.chunk)
        budget = await self._store.budgets.get(chunk_ref.batch)
        if not runs:  # The store is older than the workflow, or the batch was pruned.
            return ops.LOADED_ROWS.create_result({"plan": {"root": {}}, "queued": [], "epoch": 0})
        compiled_flow = await self._services.get_compiled_flow(runs[0].snapshot)
        queued_rows: list[ops.QueuedRow] = []
        for run in runs:
            if run.finished is None:  # After a reset, rows may already have finished.
                nonce = get_nonce(run.created)
                info = RunInfo(id=run.id, snapshot=run.snapshot, batch=chunk_ref.batch, retry=run.retries, nonce=nonce)
                if run.retries:
                    info.has_origin = True
                    await prepare_retried_row(self._services, info)
                queued_rows.append({"info": info, "inputs": self._store.database.decode_json(run.inputs)})
        pause = self._store.database.decode_json(budget.pause) if budget else None
        return ops.LOADED_ROWS.create_result(
            {
                "plan": compiled_flow.plan,
                "queued": queued_rows,
                "epoch": budget.epoch if budget else 0,
                "grouping": _GROUPING,
                "is_paused": pause is not None and pause["kind"] == "manual",
            }
        )

    @activity.defn(name=get_activity_type(DROP_ROWS_ACTIVITY))
    async def cancel_pending_rows(self, chunk_ref: ChunkRef) -> StepResult:
        await self._store.batch_rows.cancel_pending(chunk_ref.batch)
        return StepResult()


def _compute_chunk_size(compiled_flow: CompiledFlow) -> int:
    event_count = _EVENTS_PER_ROW
    for site in compiled_flow.sites.values():
        event_count += _EVENTS_PER_LOCAL_STEP if site.node.kind == "quick" else _EVENTS_PER_REMOTE_STEP
    return min(max(_TARGET_CHUNK_EVENTS // event_count, _MIN_CHUNK_ROWS), _MAX_CHUNK_ROWS)
