"""`SharedTimer`: one Temporal timer for many deadlines."""

import asyncio
import heapq
import math
from itertools import count

from temporalio import workflow

from perdure_workflows.runtime.activity_scheduler import MIN_TIMER_SECONDS
from perdure_workflows.runtime.cancellation import resolve_future


class SharedTimer:
    """Resolves futures at their deadlines, with a timer for the earliest only.

    Each history starts its timers again, so a timer for each of thousands of requests would fill it immediately.
    """

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, asyncio.Future[None]]] = []
        self._entry_numbers = count()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_deadline = math.inf

    def resolve_at(self, deadline: float, future: asyncio.Future[None]) -> None:
        heapq.heappush(self._heap, (deadline, next(self._entry_numbers), future))
        if deadline < self._timer_deadline:
            if self._timer is not None:
                self._timer.cancel()
            self._start_timer(deadline)

    def _start_timer(self, deadline: float) -> None:
        self._timer_deadline = deadline
        remaining_seconds = max(deadline - workflow.time(), MIN_TIMER_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(remaining_seconds, self._resolve_due_futures)

    def _resolve_due_futures(self) -> None:
        now = max(workflow.time(), self._timer_deadline)
        self._timer = None
        self._timer_deadline = math.inf
        while self._heap and (self._heap[0][0] <= now or self._heap[0][2].done()):
            resolve_future(heapq.heappop(self._heap)[2])
        if self._heap:
            self._start_timer(self._heap[0][0])
