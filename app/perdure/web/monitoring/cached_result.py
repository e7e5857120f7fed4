"""`CachedResult`, which keeps frequent probes and scrapes from loading what they measure."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable


class CachedResult[T]:
    """Shares one call of `compute` among concurrent callers, and reuses its result for `max_age_seconds`."""

    def __init__(self, compute: Callable[[], Awaitable[T]], max_age_seconds: float) -> None:
        self._compute = compute
        self._max_age_seconds = max_age_seconds
        self._task: asyncio.Task[T] | None = None
        self._expiry_time = math.inf

    async def get(self) -> T:
        if self._task is None or time.monotonic() >= self._expiry_time:
            self._expiry_time = math.inf
            self._task = asyncio.create_task(self._compute_and_set_expiry())
        return await asyncio.shield(self._task)

    async def _compute_and_set_expiry(self) -> T:
        try:
            return await self._compute()
        finally:
            self._expiry_time = time.monotonic() + self._max_age_seconds
