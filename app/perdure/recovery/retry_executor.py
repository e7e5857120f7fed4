"""`RetryExecutor`: resumes or reruns one run or batch, and waits for its result."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Protocol, cast

from perdure.batches.service import BatchService
from perdure.recovery.retry_ids import derive_rerun_id
from perdure.recovery.retry_planner import RetryCandidate, RetryPlanner
from perdure.recovery.retry_records import RetryItemStatus
from perdure.reruns.service import RerunService
from perdure.runs.pause_service import PauseService
from perdure.runs.service import RunService
from perdure_flow.background_tasks import start_background_task
from perdure_store.repositories.events import EVENTS_PER_ROW, EventData
from perdure_store.rows import StoredBatch, StoredRunSummary
from perdure_store.store import Store

SLEEP_CHECK_SECONDS = 2
BATCH_CHECK_SECONDS = 30
_CONTAINER_NODE_TYPES = frozenset(("map", "loop", "flow"))

type ThreadClaimer = Callable[[str | None], Awaitable[None]]


class ExecutionObserver(Protocol):
    def on_started(self) -> None:
        """Handle the start of the execution. It is not called if nothing is executed."""

    def on_event(self, event: EventData) -> None:
        """Handle an event that the run has emitted since it was started."""

    def on_idle(self) -> None:
        """Handle that the run does nothing but sleep, or that the batch finishes no rows."""


class RetryExecutor:
    """Every action is idempotent: if another process has acted first, this one attaches to the same execution.

    A server passes `claim_thread`, which rejects a thread that it does not serve, and `writes_results=False`, because
    it must not write to the output path of a batch.
    """

    def __init__(
        self,
        *,
        store: Store,
        planner: RetryPlanner,
        runs: RunService,
        pauses: PauseService,
        reruns: RerunService,
        batches: BatchService,
        claim_thread: ThreadClaimer | None,
        writes_results: bool,
    ) -> None:
        self._store = store
        self._planner = planner
        self._runs = runs
        self._pauses = pauses
        self._reruns = reruns
        self._batches = batches
        self._claim_thread = claim_thread
        self._writes_results = writes_results

    async def execute(self, candidate: RetryCandidate, observer: ExecutionObserver) -> None:
        """Retry `candidate` until it finishes or needs a person, and update it with the result."""
        if isinstance(candidate.stored, StoredBatch):
            await self._execute_batch(candidate, candidate.stored, observer)
        else:
            await self._execute_run(candidate, candidate.stored, observer)

    async def _execute_run(self, candidate: RetryCandidate, run: StoredRunSummary, observer: ExecutionObserver) -> None:
        item = candidate.item
        last_event_id = (await self._store.retries.get_last_event_row_id() + 1) * EVENTS_PER_ROW - 1
        run_id = derive_rerun_id(run.id, run.created) if run.status == "failed" else run.id
        # The reason is read first, because the rerun that a concurrent retry starts is itself a reason.
        skip_reason = await self._planner.find_skip_reason(run) if run.status == "failed" else None
        current_run = await self._store.runs.get(run_id)
        if current_run is None and skip_reason is not None:
            item.mark_skipped(skip_reason)
            return
        if run.status == "failed":
            if self._claim_thread is not None:
                await self._claim_thread(run.thread)
            item.rerun = await self._reruns.start_rerun(run.id, id=run_id, read_paths=False)
        else:
            # The takeover precedes the resume, because it fails the workflow task that is in progress.
            await self._runs.take_over(run_id)
            current_run = await self._store.runs.get(run_id)
        needs_resume = run.status == "paused" and _has_same_pause(current_run, run)
        if needs_resume:
            await self._store.retries.mark_resumed(run_id)
            await self._pauses.request_resume(run_id)
        # A run that another process has already retried to its result says nothing about the present load.
        if needs_resume or current_run is None or current_run.status == "running":
            observer.on_started()

        record = await _wait_while_monitoring(
            self._runs.wait(run_id), self._monitor_run(run_id, last_event_id, observer)
        )
        candidate.stored = await self._store.runs.get(run_id) or run
        item.status = cast(RetryItemStatus, record.status)
        item.error = record.error
        item.message = record.reason

    async def _monitor_run(self, run_id: str, last_event_id: int, observer: ExecutionObserver) -> None:
        has_new_events = asyncio.Event()

        async def report_sleep() -> None:
            while True:
                has_new_events.clear()
                await asyncio.sleep(SLEEP_CHECK_SECONDS)
                if has_new_events.is_set():
                    continue
                if await self._store.retries.list_running_node_types(run_id) - _CONTAINER_NODE_TYPES == {"sleep"}:
                    observer.on_idle()
                    await has_new_events.wait()

        async def report_events() -> None:
            async with aclosing(self._store.events.watch(run_id, last_event_id)) as pages:
                async for page in pages:
                    for event in page:
                        has_new_events.set()
                        observer.on_event(event)

        await _wait_while_monitoring(report_events(), report_sleep())

    async def _execute_batch(self, candidate: RetryCandidate, batch: StoredBatch, observer: ExecutionObserver) -> None:
        current_batch = await self._store.batches.get(batch.id)
        if current_batch is not None and current_batch.epoch == batch.epoch:
            await self._store.retries.mark_resumed(batch.id)
            await self._batches.request_resume(batch.id)
        observer.on_started()

        wait_for_batch = self._batches.wait if self._writes_results else self._batches.wait_without_writing
        await _wait_while_monitoring(wait_for_batch(batch.id), self._monitor_batch(batch.id, observer))
        record = await self._batches.get_record(batch.id)
        current_batch = await self._store.batches.get(batch.id) or batch
        errors = await self._planner.list_batch_errors(current_batch, "paused" if record.paused else "failed")
        item = candidate.item
        item.status = cast(RetryItemStatus, record.status)
        item.error = errors[0] if errors else None
        item.message = record.message

    async def _monitor_batch(self, batch_id: str, observer: ExecutionObserver) -> None:
        previous_count = None
        while True:
            record = await self._batches.get_record(batch_id)
            if record.completed + record.failed == previous_count:
                observer.on_idle()
                return
            previous_count = record.completed + record.failed
            await asyncio.sleep(BATCH_CHECK_SECONDS)


def _has_same_pause(current_run: StoredRunSummary | None, run: StoredRunSummary) -> bool:
    return current_run is not None and current_run.status == "paused" and current_run.epoch == run.epoch


async def _wait_while_monitoring[T](awaitable: Awaitable[T], monitor: Coroutine[None, None, None]) -> T:
    """Return the result of `awaitable`, and run `monitor` until then. A failure of `monitor` is only logged."""
    monitor_task = start_background_task(monitor, "retry monitor")
    try:
        return await awaitable
    finally:
        monitor_task.cancel()
