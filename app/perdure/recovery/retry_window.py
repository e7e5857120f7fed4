"""`CongestionWindow`: how many runs a retry may have in progress, and when it may start the next one."""

import math

_MIN_SIZE = 0.01
_MIN_GROWTH_BEFORE_RATE_LIMIT = 0.25
_MAX_RELATIVE_GROWTH_AFTER_RATE_LIMIT = 0.1
_PROBE_RANGE = (0.8, 1.1)
"""The sizes, relative to the size at the last rate limit, at which the window grows with time instead of successes."""
_PROBE_GROWTH_PER_SECOND = 0.005
_LOWER_LIMIT_RATIO = 0.9
_MAX_LOWER_LIMITS = 3
"""This many consecutive rate limits, each at a smaller size, have another cause, such as other users of the key."""
_RELATIVE_GROWTH_AFTER_LOWER_LIMITS = 0.25
_DURATION_WEIGHT = 0.2
_MAX_BACKOFF_SECONDS = 60
_MAX_START_INTERVAL_SECONDS = 60


class CongestionWindow:
    """Additive increase and multiplicative decrease with pacing, as in TCP. Every `now` is a monotonic time.

    Starts are spread over a run's mean duration, so that they never arrive in a burst. A `size` below 1 therefore
    leaves idle time between consecutive runs, which a limit on requests per minute can require.

    `generation` counts the decreases. A run that started in an earlier generation causes no decrease, because it
    reports a load that has already been reduced.
    """

    def __init__(self, max_size: int) -> None:
        self.size = 1.0
        self.generation = 0
        self._max_size = max_size
        self._rate_limited_size: float | None = None
        self._lower_limit_count = 0
        self._mean_duration_seconds: float | None = None
        self._last_change_time = 0.0
        self._last_start_time = -math.inf
        self._backoff_end_time = -math.inf
        self._consecutive_rate_limit_count = 0

    @property
    def slot_count(self) -> int:
        return max(int(self.size), 1)

    @property
    def next_start_time(self) -> float:
        interval_seconds = min((self._mean_duration_seconds or 0) / self.size, _MAX_START_INTERVAL_SECONDS)
        return max(self._last_start_time + interval_seconds, self._backoff_end_time)

    def record_start(self, now: float) -> None:
        self._last_start_time = now

    def discard_start(self) -> None:
        """Allow the next start at once, because the last one has caused no load."""
        self._last_start_time = -math.inf

    def record_duration(self, duration_seconds: float) -> None:
        mean_seconds = self._mean_duration_seconds or duration_seconds
        self._mean_duration_seconds = mean_seconds + _DURATION_WEIGHT * (duration_seconds - mean_seconds)

    def record_success(self, now: float) -> None:
        self.size = min(self.size + self._compute_growth(now), self._max_size)
        self._last_change_time = now
        self._consecutive_rate_limit_count = 0

    def record_failure(self, generation: int, factor: float) -> None:
        """Multiply the size by `factor`, but do not reduce it below one run."""
        if generation == self.generation:
            self._decrease_to(max(self.size * factor, min(self.size, 1)))

    def record_rate_limit(self, generation: int, now: float, retry_after_seconds: float | None) -> None:
        """Halve the size, and start nothing for `retry_after_seconds` or, if it is None, an exponential backoff."""
        if retry_after_seconds is None:
            retry_after_seconds = 2**self._consecutive_rate_limit_count / 2
        self._backoff_end_time = max(self._backoff_end_time, now + min(retry_after_seconds, _MAX_BACKOFF_SECONDS))
        if generation == self.generation:
            self._consecutive_rate_limit_count += 1
            is_lower_limit = self.size < _LOWER_LIMIT_RATIO * (self._rate_limited_size or 0)
            self._lower_limit_count = self._lower_limit_count + 1 if is_lower_limit else 0
            self._rate_limited_size = self.size
            self._last_change_time = now
            self._decrease_to(max(self.size / 2, _MIN_SIZE))

    def _decrease_to(self, size: float) -> None:
        self.size = size
        self.generation += 1

    def _compute_growth(self, now: float) -> float:
        if self._rate_limited_size is None:
            return max(1 / self.size, _MIN_GROWTH_BEFORE_RATE_LIMIT)
        if self._lower_limit_count >= _MAX_LOWER_LIMITS:
            return min(1 / self.size, self.size * _RELATIVE_GROWTH_AFTER_LOWER_LIMITS)
        growth = min(1 / self.size, self.size * _MAX_RELATIVE_GROWTH_AFTER_RATE_LIMIT)
        low, high = _PROBE_RANGE
        if low <= self.size / self._rate_limited_size <= high:
            return min(growth, self.size * _PROBE_GROWTH_PER_SECOND * (now - self._last_change_time))
        return growth
