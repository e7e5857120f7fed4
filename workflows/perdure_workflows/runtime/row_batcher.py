"""Recording a chunk's completed rows in groups.

A local activity for each row would keep the workflow task open, and so delay the next calls of all the other rows.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from temporalio import workflow
from temporalio.exceptions import FailureError

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import (
    FINISH_ROWS_ACTIVITY,
    Failure,
    FinishInput,
    FinishRowsInput,
    Grouping,
    StepResult,
)
from perdure_workflows.runtime.activity_invoker import start_remote_activity
from perdure_workflows.runtime.activity_scheduler import MIN_TIMER_SECONDS, ActivityScheduler, measure_payload_bytes
from perdure_workflows.runtime.cancellation import resolve_future
from perdure_workflows.runtime.errors import ExecutionFailed, convert_activity_error

_ROW_OVERHEAD_BYTES = 10


@dataclass
class _RowGroup:
    rows: list[FinishInput] = field(default_factory=list)
    size_bytes: int = 0
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    failures: dict[str, Failure] = field(default_factory=dict)
    """By run id."""


class RowCompletionBatcher:
    """Collects completed rows, and sends each group to one `finish_rows` activity."""

    def __init__(
        self, scheduler: ActivityScheduler, get_grouping: Callable[[], Grouping], has_more_rows: Callable[[], bool]
    ) -> None:
        self.pending_row_count = 0
        """The number of rows that are only waiting to be recorded."""
        self._scheduler = scheduler
        self._get_grouping = get_grouping
        self._has_more_rows = has_more_rows
        self._open_group: _RowGroup | None = None
        self._last_sent_at = 0.0

    async def finish_row(self, row: FinishInput) -> None:
        """Wait until `row` is recorded as completed. Raises ExecutionFailed if it cannot be."""
        self.pending_row_count += 1
        try:
            await self._scheduler.run_activity(lambda: self._join_group(row), row)
        finally:
            self.pending_row_count -= 1

    async def _join_group(self, row: FinishInput) -> StepResult:
        row_bytes = measure_payload_bytes(row) + _ROW_OVERHEAD_BYTES
        group = self._open_group
        if group is None or group.size_bytes + row_bytes > self._get_grouping().most_bytes:
            group = self._open_group = _RowGroup()
            self._scheduler.start_background_task(self._send_group(group))
        group.rows.append(row)
        group.size_bytes += row_bytes
        waiter: asyncio.Future[None] = asyncio.Future()
        group.waiters.append(waiter)
        await waiter
        if row.run.id in group.failures:
            raise ExecutionFailed(group.failures[row.run.id])
        return StepResult()

    async def _send_group(self, group: _RowGroup) -> None:
        await self._wait_until_due(group)
        if self._open_group is group:
            self._open_group = None
        self._last_sent_at = workflow.time()
        summary = f"outputs of {len(group.rows)} rows"
        try:
            result = await start_remote_activity(FINISH_ROWS_ACTIVITY, FinishRowsInput(rows=group.rows), summary)
            failures = ops.ROW_FAILURES.get_control(result)
            group.failures = {run_id: Failure.model_validate(failure) for run_id, failure in failures.items()}
        except FailureError as error:
            group.failures = {row.run.id: convert_activity_error(error) for row in group.rows}
        self._scheduler.on_new_workflow_task()
        for waiter in group.waiters:
            resolve_future(waiter)

    async def _wait_until_due(self, group: _RowGroup) -> None:
        """Wait until `gap_seconds` after the previous group, unless this one is full or is the last of its history."""

        def must_send_now() -> bool:
            return self._open_group is not group or self._scheduler.is_draining or not self._has_more_rows()

        await workflow.wait_condition(lambda: True)  # Returns once every other coroutine is blocked.
        gap_seconds = self._get_grouping().gap_seconds
        remaining_seconds = gap_seconds - (workflow.time() - self._last_sent_at)
        if gap_seconds and remaining_seconds > 0 and not must_send_now():
            with suppress(TimeoutError):
                await workflow.wait_condition(must_send_now, timeout=max(remaining_seconds, MIN_TIMER_SECONDS))
