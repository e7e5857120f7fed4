"""The Temporal workflow of a batch. It only allocates the batch's concurrency to chunks, which run the rows."""

import asyncio
from contextlib import suppress

from pydantic import Field
from temporalio import workflow
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import CLAIM_ROWS_ACTIVITY, DROP_ROWS_ACTIVITY, ChunkRef
from perdure_flow.contracts.plan import PayloadModel
from perdure_workflows.chunk_workflow import CHUNK_WORKFLOW, ChunkState
from perdure_workflows.runtime.activity_invoker import execute_local_activity
from perdure_workflows.runtime.activity_scheduler import get_next_task_timeout

BATCH_WORKFLOW = "perdure.batch"
_RUN_ID_SUFFIX_LENGTH = 8


class SlotAllocation(PayloadModel):
    """One chunk's part of the batch's concurrency."""

    slots: int
    rows: int
    """The maximum number of slots that the chunk can use; 0 once it has started all its rows."""


class BatchState(PayloadModel):
    """Stored in the histories of batches in flight, so a field may be added with a default but never changed."""

    id: str
    concurrency: int
    width: int
    """The maximum number of slots of one chunk while there are unclaimed rows.

    A chunk stays on one worker, so several workers need several chunks.
    """
    chunks: dict[str, SlotAllocation] = Field(default_factory=dict)
    """The running chunks, by workflow id."""
    more: bool = True
    """Whether the batch may have unclaimed rows."""
    cancelled: bool = False


@workflow.defn(name=BATCH_WORKFLOW)
class BatchWorkflow:
    @workflow.init
    def __init__(self, state: BatchState) -> None:
        self._state = state
        self._has_state_changed = False
        self._is_rescan_requested = False
        self._is_cancel_requested = False
        self._claim_count = 0

    @workflow.signal(name="rescan")
    def rescan_rows(self, concurrency: int, width: int) -> None:
        """Apply new limits, and look for unclaimed rows again."""
        self._state.concurrency = concurrency
        self._state.width = width
        self._state.cancelled = False
        self._is_rescan_requested = True
        self._has_state_changed = True

    @workflow.signal(name="release")
    def release_slots(self, chunk_id: str, remaining_slots: int, has_ended: bool) -> None:
        """Take back slots from a chunk that has started all its rows."""
        if has_ended:
            self._state.chunks.pop(chunk_id, None)
        elif chunk_id in self._state.chunks:
            self._state.chunks[chunk_id] = SlotAllocation(slots=remaining_slots, rows=0)
        self._has_state_changed = True

    @workflow.signal(name="request")
    def request_slots(self, chunk_id: str, row_count: int) -> None:
        """Let a chunk use slots again, because its paused rows have been resumed."""
        if chunk_id in self._state.chunks:
            self._state.chunks[chunk_id].rows = row_count
        self._has_state_changed = True

    @workflow.run
    async def run(self, state: BatchState) -> None:
        execution = asyncio.create_task(self._manage_chunks())
        while not execution.done():
            try:
                await asyncio.shield(execution)
            except asyncio.CancelledError:
                state.cancelled = True
                self._is_cancel_requested = True
                self._has_state_changed = True
                await workflow.wait_condition(lambda: True)  # Raises if the workflow is being evicted instead.
        if state.chunks or state.more:
            workflow.continue_as_new(state, task_timeout=get_next_task_timeout())
        if workflow.cancellation_reason() is not None:
            raise asyncio.CancelledError

    async def _manage_chunks(self) -> None:
        """Handle each change of state, until the batch has finished or must continue as new."""
        state = self._state
        while True:
            self._has_state_changed = False
            state.more = state.more or self._is_rescan_requested
            self._is_rescan_requested = False
            if self._is_cancel_requested:
                await self._cancel_chunks()
            elif not state.cancelled:
                await self._allocate_slots()
            if self._has_state_changed:
                continue
            if not (state.chunks or state.more) or workflow.info().is_continue_as_new_suggested():
                return
            await workflow.wait_condition(lambda: self._has_state_changed)

    async def _allocate_slots(self) -> None:
        """Give the free slots to running chunks that can use them, and then to new chunks."""
        state = self._state
        while (free_slots := self._count_free_slots()) > 0:
            max_slots = state.width if state.more else state.concurrency
            chunk_id = self._find_underallocated_chunk(max_slots)
            if chunk_id is not None:
                allocation = state.chunks[chunk_id]
                allocation.slots = min(allocation.slots + free_slots, allocation.rows, max_slots)
                with suppress(FailureError):  # The chunk has just ended.
                    await workflow.get_external_workflow_handle(chunk_id).signal("grant", allocation.slots)
            elif state.more and not self._is_cancel_requested:
                await self._start_chunk(free_slots)
            else:
                return

    def _count_free_slots(self) -> int:
        return self._state.concurrency - sum(allocation.slots for allocation in self._state.chunks.values())

    def _find_underallocated_chunk(self, max_slots: int) -> str | None:
        for chunk_id, allocation in self._state.chunks.items():
            if allocation.slots < min(allocation.rows, max_slots):
                return chunk_id
        return None

    async def _start_chunk(self, free_slots: int) -> None:
        """Claim the next rows, and start a chunk for them if there are any."""
        state = self._state
        info = workflow.info()
        self._claim_count += 1
        chunk_id = f"{state.id}/{info.original_execution_run_id[-_RUN_ID_SUFFIX_LENGTH:]}-{self._claim_count}"
        chunk_ref = ChunkRef(batch=state.id, chunk=chunk_id)
        control = ops.CLAIMED_ROWS.get_control(await execute_local_activity(CLAIM_ROWS_ACTIVITY, chunk_ref))
        state.more = control["more"]
        row_count = control["rows"]
        if not row_count:
            return
        slots = min(free_slots, row_count, state.width)
        state.chunks[chunk_id] = SlotAllocation(slots=slots, rows=row_count)
        with suppress(WorkflowAlreadyStartedError):  # After a reset, the chunk may already be running.
            await workflow.start_child_workflow(
                CHUNK_WORKFLOW,
                ChunkState(ref=chunk_ref, slots=slots),
                id=chunk_id,
                task_timeout=get_next_task_timeout(),
                search_attributes=info.typed_search_attributes,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,  # The chunk must survive continue-as-new.
            )

    async def _cancel_chunks(self) -> None:
        self._is_cancel_requested = False
        self._state.more = False
        await execute_local_activity(DROP_ROWS_ACTIVITY, ChunkRef(batch=self._state.id, chunk=""))
        handles = [workflow.get_external_workflow_handle(chunk_id) for chunk_id in self._state.chunks]
        await asyncio.gather(*(handle.cancel() for handle in handles), return_exceptions=True)
