"""The deterministic order in which a case's steps and approval requests receive their responses.

Each one waits until the run is idle. Then the first by priority, and within a priority by path, is released.
"""

import asyncio
from contextlib import suppress
from enum import IntEnum
from typing import Any

from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import WorkflowExecutionStatus, WorkflowHandle

from perdure.testing.node_paths import SortKey, get_sort_key
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.site_lookup import resolve_sites
from perdure_flow.contracts.node_paths import UNDO_SUFFIX

_POLL_INTERVAL_SECONDS = 0.03
_STARTED = PendingActivityState.PENDING_ACTIVITY_STATE_STARTED
_OPEN_STATUSES = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)


class Priority(IntEnum):
    """A lower value is released first."""

    NORMAL = 0
    STOPS_BODY = 1
    STOPS_RUN = 2
    UNSCRIPTED = 3
    """Released last, because a step that a failure cancels needs no response."""


type QueuePosition = tuple[Priority, SortKey]


def get_queue_position(priority: Priority, path: str) -> QueuePosition:
    return priority, get_sort_key(path)


def get_failure_priority(compiled_flow: CompiledFlow, path: str, error_type: str) -> Priority:
    """Return the priority of a failure of the node at `path`, which depends on how far the failure propagates."""
    parts = path.split(".")
    sites = resolve_sites(compiled_flow, path)
    for index in reversed(range(len(parts))):
        node = sites[index].planned_node
        is_origin = index == len(parts) - 1
        policy = node.on_error if node.has_policy_for(error_type) else None
        if node.max_failures is not None and not is_origin:
            return Priority.STOPS_BODY
        if policy == "pause":
            break
        is_tool_call = index > 0 and ":" in parts[index - 1]
        if policy in ("output", "run") or is_tool_call or UNDO_SUFFIX in parts[index]:
            return Priority.NORMAL if is_origin else Priority.STOPS_BODY
    return Priority.STOPS_RUN


class StepScheduler:
    """Blocks the steps of one run, and releases them one at a time."""

    def __init__(self) -> None:
        self._waiters: dict[asyncio.Future[None], QueuePosition] = {}
        self._waiter_added = asyncio.Event()

    async def wait_for_release(self, path: str, priority: Priority = Priority.NORMAL) -> None:
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiters[waiter] = get_queue_position(priority, path)
        self._waiter_added.set()
        try:
            await waiter
        finally:
            self._waiters.pop(waiter, None)

    def release_next(self, before: QueuePosition | None = None) -> bool:
        """Release the first waiting step unless it comes after `before`. Return whether a step was released."""
        waiter = min(self._waiters, key=self._waiters.__getitem__, default=None)
        if waiter is None or (before is not None and before < self._waiters[waiter]):
            return False
        del self._waiters[waiter]
        if not waiter.done():
            waiter.set_result(None)
        return True

    async def wait_until_idle(self, workflow: WorkflowHandle[Any, Any]) -> bool:
        """Wait until all activities of `workflow` are blocked in this scheduler. Return False if it ends instead."""
        while True:
            self._waiter_added.clear()
            waiters = set(self._waiters)
            description = await workflow.describe()
            if description.status not in _OPEN_STATUSES:
                return False
            raw_description = description.raw_description
            activity_states = [activity.state for activity in raw_description.pending_activities]
            if (
                description.status == WorkflowExecutionStatus.RUNNING
                and not raw_description.HasField("pending_workflow_task")
                and waiters == set(self._waiters)
                and activity_states == [_STARTED] * len(waiters)
            ):
                return True
            await self.wait_for_change()

    async def wait_for_change(self) -> None:
        """Wait for a new waiting step, for at most the poll interval."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_INTERVAL_SECONDS):
                await self._waiter_added.wait()
