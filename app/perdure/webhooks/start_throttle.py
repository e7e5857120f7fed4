"""`StartThrottle`, which gives acknowledgements priority over the starts of runs."""

import asyncio
import math
import time

_MAX_CPU_SHARE = 0.5
_MAX_PENDING_COUNT = 1000
"""With more pending deliveries, throughput has priority, so that throttling cannot grow a backlog without bound."""
_MAX_DELAY_SECONDS = 0.25
_POLL_INTERVAL_SECONDS = 0.005


class StartThrottle:
    """Runs execute on the receiver's event loop, whose latency rises steeply as the process nears a full core."""

    def __init__(self) -> None:
        self.pending_count = 0
        self._delivery_time = -math.inf
        self._start_time = time.monotonic()
        self._start_cpu_seconds = time.process_time()

    def record_delivery(self) -> None:
        self._delivery_time = time.monotonic()

    async def wait_before_start(self) -> None:
        """Wait until the process has used at most `_MAX_CPU_SHARE` of a core since the previous start.

        The wait ends `_MAX_DELAY_SECONDS` after the latest delivery, so a backlog is throttled only while more arrive.
        """
        if self.pending_count > _MAX_PENDING_COUNT:
            return
        deadline = self._delivery_time + _MAX_DELAY_SECONDS
        while time.monotonic() < deadline and self._is_over_cpu_share():
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        self._start_time = time.monotonic()
        self._start_cpu_seconds = time.process_time()

    def _is_over_cpu_share(self) -> bool:
        return time.process_time() - self._start_cpu_seconds > _MAX_CPU_SHARE * (time.monotonic() - self._start_time)
