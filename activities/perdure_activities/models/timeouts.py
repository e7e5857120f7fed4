"""The total and idle timeouts of a model call."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.types import ModelError, ModelRequest

TOTAL_TIMEOUT_SECONDS = 3600.0
STREAM_IDLE_TIMEOUT_SECONDS = 300.0
# A response that is not streamed is silent until it is complete. OpenAI's and Anthropic's SDKs wait this long for one.
UNSTREAMED_IDLE_TIMEOUT_SECONDS = 600.0


@asynccontextmanager
async def enforce_timeouts(request: ModelRequest, draft: ResponseDraft) -> AsyncIterator[None]:
    """Raise a `timeout` ModelError at the config's `timeout` or, without one, at the default timeouts."""
    total_seconds = request.config.timeout
    idle_seconds = None
    if total_seconds is None and request.default_timeout_seconds is not None:
        total_seconds = request.default_timeout_seconds
        is_streamed = request.config.stream is not False
        idle_seconds = STREAM_IDLE_TIMEOUT_SECONDS if is_streamed else UNSTREAMED_IDLE_TIMEOUT_SECONDS
    idle_timer = _IdleTimer(draft)
    try:
        async with asyncio.timeout(total_seconds or None), idle_timer.timeout:
            if idle_seconds is not None:
                idle_timer.start(idle_seconds)
            yield
    except TimeoutError:
        if idle_timer.timeout.expired():
            message = f"sent no data for {idle_seconds:g} s; set `timeout` to wait longer"
        else:
            message = f"did not finish its response in {total_seconds:g} s"
        raise ModelError("timeout", message, retryable=True) from None
    finally:
        idle_timer.stop()


class _IdleTimer:
    """Expires `timeout` when a draft stops receiving data, without the cost of a new timer at each read."""

    def __init__(self, draft: ResponseDraft) -> None:
        self.timeout = asyncio.timeout(None)
        self._draft = draft
        self._handle: asyncio.TimerHandle | None = None

    def start(self, idle_seconds: float) -> None:
        self._draft.received_at = time.monotonic()
        self._check_idle_time(idle_seconds)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.cancel()

    def _check_idle_time(self, idle_seconds: float) -> None:
        loop = asyncio.get_running_loop()
        remaining_seconds = self._draft.received_at + idle_seconds - time.monotonic()
        if remaining_seconds > 0:
            self._handle = loop.call_later(remaining_seconds, self._check_idle_time, idle_seconds)
        else:
            self.timeout.reschedule(loop.time())
