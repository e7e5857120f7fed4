"""`FailureLog` and `RetrySchedule`, with which a server's loops repeat what fails without flooding the log."""

import logging
import time

from cachetools import TTLCache

from perdure_flow.errors import PerdureError

_MAX_MESSAGES_PER_INTERVAL = 20
_LOG_INTERVAL_SECONDS = 3600
_MAX_RETRY_DELAY_SECONDS = 3600
_logger = logging.getLogger("perdure")


class FailureLog:
    """Logs each distinct message at most once an hour, and at most `_MAX_MESSAGES_PER_INTERVAL` messages in all."""

    def __init__(self) -> None:
        self._messages: TTLCache[str, None] = TTLCache(_MAX_MESSAGES_PER_INTERVAL, _LOG_INTERVAL_SECONDS)

    def log_error(self, description: str, error: Exception) -> None:
        message = f"{description}: {error}"
        if message in self._messages or len(self._messages) >= _MAX_MESSAGES_PER_INTERVAL:
            return
        self._messages[message] = None
        _logger.warning("%s", message, exc_info=None if isinstance(error, PerdureError) else error)
        if len(self._messages) == _MAX_MESSAGES_PER_INTERVAL:
            _logger.warning("further errors of this kind are not logged for up to an hour")


class RetrySchedule:
    """The exponential backoff of each key whose operation has failed."""

    def __init__(self, first_delay_seconds: float) -> None:
        self._first_delay_seconds = first_delay_seconds
        self._retries: dict[str, tuple[float, float]] = {}
        """The time of the next attempt and the delay before it."""

    def __len__(self) -> int:
        return len(self._retries)

    def is_due(self, key: str) -> bool:
        return key not in self._retries or self._retries[key][0] <= time.monotonic()

    def record_failure(self, key: str) -> None:
        delay_seconds = self._first_delay_seconds
        if key in self._retries:
            delay_seconds = min(2 * self._retries[key][1], _MAX_RETRY_DELAY_SECONDS)
        self._retries[key] = (time.monotonic() + delay_seconds, delay_seconds)

    def record_success(self, key: str) -> None:
        self._retries.pop(key, None)
