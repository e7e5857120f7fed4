"""`TokenBucket`, which limits the rate of a trigger's requests."""

import math
import time

BURST_SECONDS = 10


class TokenBucket:
    """Holds the allowance of `BURST_SECONDS`. A cost may overdraw it, so that no single request is too large for it."""

    def __init__(self) -> None:
        self._balance = math.inf
        self._updated = time.monotonic()

    def try_acquire(self, rate_per_second: float, cost: float = 1) -> int:
        """Deduct `cost` and return 0, or else return the seconds until that is possible."""
        now = time.monotonic()
        capacity = max(rate_per_second * BURST_SECONDS, 1)
        self._balance = min(self._balance + (now - self._updated) * rate_per_second, capacity)
        self._updated = now
        if self._balance < 1:
            return math.ceil((1 - self._balance) / rate_per_second)
        self._balance -= cost
        return 0
