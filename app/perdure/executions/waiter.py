"""`ExecutionWaiter`: the loop that waits for a run or a batch."""

import time
from abc import ABC, abstractmethod
from contextlib import suppress

from perdure_flow.errors import SetupError


class ExecutionWaiter[State](ABC):
    """Waits for one execution, takes it over if its host dies, and periodically reconciles it with Temporal."""

    def __init__(self, *, first_reconcile_seconds: float, reconcile_interval_seconds: float) -> None:
        self._first_reconcile_seconds = first_reconcile_seconds
        self._reconcile_interval_seconds = reconcile_interval_seconds

    async def wait(self, *, through_requests: bool) -> bool:
        """Return True when the execution has finished. Unless `through_requests`, return False if it needs a person."""
        reconcile_time = time.monotonic() + self._first_reconcile_seconds
        while (state := await self._load_unfinished_state()) is not None:
            await self._take_over(state)
            if not through_requests and await self._is_blocked(state):
                return False
            if time.monotonic() > reconcile_time:
                with suppress(SetupError):
                    await self._reconcile(state)
                reconcile_time = time.monotonic() + self._reconcile_interval_seconds
            await self._wait_for_change(state, reconcile_time - time.monotonic())
        return True

    @abstractmethod
    async def _load_unfinished_state(self) -> State | None:
        """Return the execution's stored state, or None if it has finished."""

    @abstractmethod
    async def _take_over(self, state: State) -> None:
        """Execute it in this process if it has no host."""

    @abstractmethod
    async def _is_blocked(self, state: State) -> bool:
        """Return whether it can make no progress without a person."""

    @abstractmethod
    async def _reconcile(self, state: State) -> None:
        """Repair or report differences between the store and Temporal."""

    @abstractmethod
    async def _wait_for_change(self, state: State, seconds_until_reconcile: float) -> None:
        """Sleep until the stored state should be loaded again."""
