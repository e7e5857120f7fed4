"""`QueryThrottle`: limits how often a waiter asks a workflow whether it is idle."""

import time

_FIRST_DELAY_SECONDS = 0.02
_MAX_DELAY_SECONDS = 2


class QueryThrottle:
    """Doubles the delay after each query. The store shows a run as waiting for as long as a `sleep` beside it lasts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._delay_seconds = _FIRST_DELAY_SECONDS
        self._next_query_time = 0.0

    def try_acquire(self) -> bool:
        """Return whether a query may be sent now."""
        if time.monotonic() < self._next_query_time:
            return False
        self._next_query_time = time.monotonic() + self._delay_seconds
        self._delay_seconds = min(2 * self._delay_seconds, _MAX_DELAY_SECONDS)
        return True
