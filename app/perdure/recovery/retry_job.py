"""`RetryJob`: starts the candidates of one retry as the window and the circuit breaker allow."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Literal, NamedTuple, get_args

from perdure.executions.ids import generate_id
from perdure.recovery.retry_attempt import RetryAttempt
from perdure.recovery.retry_breaker import CircuitBreaker, FailureGroup
from perdure.recovery.retry_executor import RetryExecutor
from perdure.recovery.retry_planner import RetryCandidate
from perdure.recovery.retry_records import RetryItemStatus, RetryRecord
from perdure.recovery.retry_window import CongestionWindow
from perdure_flow.errors import PerdureError, SetupError

DEFAULT_MAX_WINDOW_SIZE = 20
MAX_RATE_LIMITED_ATTEMPTS = 3
"""A run that fails or pauses on a rate limit is tried again, because this retry's own load may have caused it."""
_log = logging.getLogger("perdure")


class _QueueEntry(NamedTuple):
    is_batch: bool
    sequence_number: int
    candidate: RetryCandidate
    attempt_number: int


class RetryJob:
    """`concurrency` bounds the runs that are not idle. If it is None, only the window applies, and omits long runs.

    A batch has a concurrency of its own, so it starts after the runs, when nothing else holds a slot.
    """

    def __init__(
        self,
        candidates: Sequence[RetryCandidate],
        executor: RetryExecutor,
        concurrency: int | None,
        messages: Sequence[str] = (),
    ) -> None:
        self.id = generate_id()
        self._items = [candidate.item for candidate in candidates]
        self._executor = executor
        self._concurrency = concurrency
        self._messages = messages
        self._status: Literal["planned", "running", "finished", "stopped"] = "planned"
        self._is_stop_requested = False
        self._window = CongestionWindow(concurrency or DEFAULT_MAX_WINDOW_SIZE)
        self._breaker = CircuitBreaker()
        self._attempts: set[RetryAttempt] = set()
        self._changed = asyncio.Event()
        self._sequence_numbers = count()
        self._queues: defaultdict[FailureGroup, deque[_QueueEntry]] = defaultdict(deque)
        for candidate in candidates:
            if candidate.item.status == "pending":
                self._enqueue(candidate, 1)

    @property
    def has_startable_items(self) -> bool:
        """Whether an item is pending, and neither a persistent error nor `request_stop` keeps it from starting."""
        if self._is_stop_requested:
            return False
        return any(queue and not self._breaker.get_persistent_error(group) for group, queue in self._queues.items())

    async def run(self) -> None:
        """Return when no candidate may start, and all that have started have finished or need a person."""
        self._status = "running"
        try:
            async with asyncio.TaskGroup() as task_group:
                while (queue := self._select_queue()) is not None or self._attempts:
                    delay_seconds = None
                    if queue is not None and self._has_free_slot(queue[0]):
                        delay_seconds = self._window.next_start_time - time.monotonic()
                    if queue is not None and delay_seconds is not None and delay_seconds <= 0:
                        self._start_attempt(queue.popleft(), task_group)
                        continue
                    self._changed.clear()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._changed.wait(), delay_seconds)
        finally:
            self._status = "stopped" if any(self._queues.values()) else "finished"

    def request_stop(self) -> None:
        """Start no more candidates."""
        self._is_stop_requested = True
        self._changed.set()

    def build_record(self, *, with_items: bool = True) -> RetryRecord:
        counts = Counter(item.status for item in self._items)
        return RetryRecord(
            id=self.id,
            status=self._status,
            total=len(self._items),
            counts={status: counts[status] for status in get_args(RetryItemStatus)},
            concurrency=self._window.slot_count,
            messages=[*self._messages, *filter(None, map(self._describe_blocked_group, self._queues))],
            items=[item.model_copy() for item in self._items] if with_items else [],
        )

    def _enqueue(self, candidate: RetryCandidate, attempt_number: int) -> None:
        entry = _QueueEntry(candidate.item.kind == "batch", next(self._sequence_numbers), candidate, attempt_number)
        self._queues[candidate.group].append(entry)

    def _select_queue(self) -> deque[_QueueEntry] | None:
        """Return the queue whose first entry starts next, or None if no entry may start."""
        if self._is_stop_requested:
            return None
        queues = [queue for group, queue in self._queues.items() if queue and not self._breaker.is_blocked(group)]
        return min(queues, key=lambda queue: (queue[0].is_batch, queue[0].sequence_number), default=None)

    def _has_free_slot(self, entry: _QueueEntry) -> bool:
        if self._concurrency and sum(attempt.phase != "idle" for attempt in self._attempts) >= self._concurrency:
            return False
        active_kinds = [attempt.candidate.item.kind for attempt in self._attempts if attempt.phase == "active"]
        if entry.is_batch or "batch" in active_kinds:
            return not active_kinds
        return len(active_kinds) < self._window.slot_count

    def _start_attempt(self, entry: _QueueEntry, task_group: asyncio.TaskGroup) -> None:
        attempt = RetryAttempt(entry.candidate, self._window, self._breaker, self._changed.set)
        self._attempts.add(attempt)
        self._window.record_start(time.monotonic())
        entry.candidate.item.status = "running"
        task_group.create_task(self._run_attempt(attempt, entry.attempt_number))

    async def _run_attempt(self, attempt: RetryAttempt, attempt_number: int) -> None:
        item = attempt.candidate.item
        try:
            await self._executor.execute(attempt.candidate, attempt)
        except Exception as error:
            if not isinstance(error, PerdureError):
                _log.exception("cannot retry %s %s", item.kind, item.id)
            item.status = "error"
            item.message = str(error) or type(error).__name__
            if isinstance(error, SetupError):
                attempt.record_setup_error(item.message)
        attempt.finish()
        self._attempts.remove(attempt)
        is_rate_limited = item.status in ("failed", "paused") and item.error and item.error.type == "rate_limit"
        if is_rate_limited and item.kind == "run" and attempt_number < MAX_RATE_LIMITED_ATTEMPTS:
            item.status = "pending"
            self._enqueue(attempt.candidate, attempt_number + 1)
        self._changed.set()

    def _describe_blocked_group(self, group: FailureGroup) -> str | None:
        pending_count = len(self._queues[group])
        if pending_count and (error := self._breaker.get_persistent_error(group)) is not None:
            return (
                f"Stopped early with {pending_count:,} of the flow {group.flow} not started, because the {error.type}"
                f" error persists: {error.message}"
            )
        if (message := self._breaker.get_outage_message(group)) is not None:
            return f"Runs of the flow {group.flow} are waiting for an outage to end: {message}"
        return None
