"""The scheduler that keeps a workflow within Temporal's limits on pending activities, task size and history length."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine
from datetime import timedelta
from typing import Any

from temporalio import workflow

from perdure_flow.contracts.payloads import MAX_INLINE_PAYLOAD_BYTES, StepResult
from perdure_flow.contracts.plan import PayloadModel
from perdure_workflows.runtime.cancellation import CancellationToken

ActivityStarter = Callable[[], Coroutine[Any, Any, StepResult]]

TASK_TIMEOUT = timedelta(seconds=30)
"""A history must replay within this on a slow worker. On a shared queue, a lost task delays its run this long."""
HOSTED_TASK_TIMEOUT = timedelta(seconds=60)
"""The task timeout of a run that one process hosts. Its takeover fails a lost task instead of waiting for it."""
MAX_IN_FLIGHT = 1000
"""Temporal stalls a workflow that has 2,000 pending activities."""
MAX_TASK_BYTES = 2_500_000
"""Temporal terminates a workflow whose commands in one task exceed 4 MiB."""
MAX_LOCAL_STEPS = 1200
"""Per history. A replay must fit in the task timeout, and Temporal counts a local activity as only one event."""
MIN_TIMER_SECONDS = 0.001
_COMMAND_OVERHEAD_BYTES = 600


def get_next_task_timeout() -> timedelta:
    """Return the task timeout for this workflow's next history, and for its children."""
    return max(workflow.info().task_timeout, TASK_TIMEOUT)


def measure_payload_bytes(payload: PayloadModel) -> int:
    """Return the size of `payload` in a history. A larger one than the maximum is replaced by a reference.

    These sizes decide where workflow tasks and groups of rows end, so a replay must compute the same ones. That
    includes the length of an error message that workflow code creates.
    """
    return min(len(payload.model_dump_json(exclude_defaults=True).encode()), MAX_INLINE_PAYLOAD_BYTES)


class ActivityScheduler:
    """Admits and runs the activities of all the runs in one workflow, and decides when to continue as new.

    It keeps counters instead of reading the history's length, which a replay does not reproduce inside a task.
    """

    def __init__(self) -> None:
        self.in_flight_count = 0
        self.is_draining = False
        """Whether the workflow must continue as new, so that only work in progress may start activities."""
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._task_bytes = 0
        self._local_step_count = 0
        self._step_count = 0
        self._has_short_timeout = workflow.info().task_timeout < TASK_TIMEOUT
        self._task_boundary: asyncio.Task[None] | None = None
        self._background_tasks: dict[asyncio.Task[None], None] = {}

    @property
    def is_congested(self) -> bool:
        return self.is_draining or bool(self._waiters)

    async def wait_for_capacity(self, token: CancellationToken) -> None:
        """Wait until fewer than `MAX_IN_FLIGHT` activities are in flight. While draining, wait for continue-as-new."""
        try:
            token.raise_if_cancelled()
            while self.is_draining or self.in_flight_count >= MAX_IN_FLIGHT:
                waiter: asyncio.Future[None] = asyncio.Future()
                self._waiters.append(waiter)
                await token.wait_for(waiter)
        except Exception:
            self.wake_next_waiter()
            raise

    async def run_activity(self, start_activity: ActivityStarter, argument: PayloadModel | None) -> StepResult:
        """Call `start_activity` in the first workflow task that has enough bytes left for its command.

        `argument` is None for a local activity, whose command contains its result instead of its argument.
        """
        self.in_flight_count += 1
        try:
            payload_bytes = MAX_INLINE_PAYLOAD_BYTES if argument is None else measure_payload_bytes(argument)
            command_bytes = _COMMAND_OVERHEAD_BYTES + payload_bytes
            while self._task_bytes + command_bytes > MAX_TASK_BYTES:
                self._task_boundary = self._task_boundary or asyncio.create_task(self._end_workflow_task())
                await self._task_boundary
            self._task_bytes += command_bytes
            result = await start_activity()
            if argument is None:
                self._count_local_step(result)
            self._drain_if_timeout_is_short()
            return result
        finally:
            self.in_flight_count -= 1
            self.wake_next_waiter()

    def on_new_workflow_task(self) -> None:
        """Reset the byte count. Call this after any event from the server, which proves that a new task has begun."""
        self._task_bytes = 0
        self.is_draining = self.is_draining or workflow.info().is_continue_as_new_suggested()

    def start_background_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._background_tasks[task] = None
        task.add_done_callback(self._background_tasks.pop)

    async def wait_until_idle(self, is_done: Callable[[], bool], on_cancel: Callable[[], None]) -> bool:
        """Wait until no activity is in flight, and either `is_done()` is true or the workflow must continue as new.

        Returns `is_done()`. A cancellation of the workflow calls `on_cancel`, and the wait continues.
        """
        while True:
            try:
                await workflow.wait_condition(lambda: self.in_flight_count == 0 and (is_done() or self.is_draining))
                return is_done()
            except asyncio.CancelledError:
                on_cancel()

    def _count_local_step(self, result: StepResult) -> None:
        """Replace the bytes reserved for a local activity's result by its actual size, and count the step."""
        self._task_bytes = max(self._task_bytes - MAX_INLINE_PAYLOAD_BYTES, 0) + measure_payload_bytes(result)
        self._local_step_count += 1
        self.is_draining = self.is_draining or self._local_step_count >= MAX_LOCAL_STEPS

    def _drain_if_timeout_is_short(self) -> None:
        """Give a workflow of an earlier release `TASK_TIMEOUT`: it continues as new after its first step since replay.

        `patched` caches its first result for an id, so each step uses a different id.
        """
        self._step_count += 1
        if self._has_short_timeout and not self.is_draining:
            self.is_draining = workflow.patched(f"task-timeout-{self._step_count}")

    async def _end_workflow_task(self) -> None:
        await workflow.sleep(MIN_TIMER_SECONDS)
        self._task_boundary = None
        self.on_new_workflow_task()

    def wake_next_waiter(self) -> None:
        while self._waiters and not self.is_draining and self.in_flight_count < MAX_IN_FLIGHT:
            waiter = self._waiters.popleft()
            if not waiter.done():
                waiter.set_result(None)
                return
