"""`RetryAttempt`: reports the events and the result of one retried run to the window and the circuit breaker."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from perdure.records import RunError
from perdure.recovery.retry_breaker import CircuitBreaker
from perdure.recovery.retry_planner import RetryCandidate
from perdure.recovery.retry_window import CongestionWindow
from perdure_store.repositories.events import EventData

SLOT_TIMEOUT_SECONDS = 30
_DECREASE_FACTORS = {"auth": 0.0, "quota": 0.0, "unavailable": 0.5}
_DEFAULT_DECREASE_FACTOR = 0.9


class RetryAttempt:
    """Only an `active` attempt holds a slot of the window. A run becomes `long` after `SLOT_TIMEOUT_SECONDS`."""

    def __init__(
        self,
        candidate: RetryCandidate,
        window: CongestionWindow,
        breaker: CircuitBreaker,
        on_change: Callable[[], None],
    ) -> None:
        self.candidate = candidate
        self.phase: Literal["active", "long", "idle"] = "active"
        self._window = window
        self._breaker = breaker
        self._on_change = on_change
        self._generation = window.generation
        self._start_time: float | None = None
        self._slot_timer: asyncio.TimerHandle | None = None
        self._has_progress = candidate.item.action == "continue"
        self._was_delayed = False
        self._outage_message: str | None = None
        """The error that the run is waiting out."""

    def on_started(self) -> None:
        self._start_time = time.monotonic()
        if self.candidate.item.kind == "run":
            self._slot_timer = asyncio.get_running_loop().call_later(SLOT_TIMEOUT_SECONDS, self._release_slot, "long")

    def on_event(self, event: EventData) -> None:
        if self.phase == "idle":
            self.phase = "long"
        data = event.get("data", {})
        if event["type"] == "retry" and data.get("type") in ("rate_limit", "unavailable"):
            self._was_delayed = True
            self._set_outage_message(event.get("text", data["type"]))
            if self.phase == "active":
                self._decrease_window(data["type"], data.get("seconds"))
        elif event["type"] == "node_finished" and data.get("status") == "completed":
            self._has_progress = True
            if self._outage_message is not None:
                self._set_outage_message(None)

    def on_idle(self) -> None:
        self._release_slot("idle")
        self.phase = "idle"
        self._on_change()

    def record_setup_error(self, message: str) -> None:
        """Count that Temporal or the store is unavailable, so that not every remaining run waits for its timeout."""
        now = time.monotonic()
        error = RunError(type="unavailable", message=message, attempts=0)
        self._breaker.record_failure(self.candidate.group, error, now, now)

    def finish(self) -> None:
        """Report the result in the candidate's item."""
        item = self.candidate.item
        now = time.monotonic()
        if self._slot_timer is not None:
            self._slot_timer.cancel()
        was_stalled = self._outage_message is not None and self.phase != "active"
        self._set_outage_message(None)
        if self._start_time is None:
            self._window.discard_start()
        elif item.status in ("completed", "waiting"):
            self._breaker.record_success(self.candidate.group)
            if self.phase == "active" and not self._was_delayed:
                self._window.record_success(now)
                # A continued run may first have had to finish a delay that began before this retry.
                if item.kind == "run" and item.action != "continue":
                    self._window.record_duration(now - self._start_time)
        elif item.status in ("failed", "paused") and item.error is not None:
            self._record_failure(item.error, now if was_stalled else self._start_time)

    def _record_failure(self, error: RunError, start_time: float) -> None:
        self._decrease_window(error.type, None)
        self._breaker.record_failure(self.candidate.group, error, start_time, time.monotonic())

    def _decrease_window(self, error_type: str, retry_after_seconds: float | None) -> None:
        if error_type == "rate_limit":
            self._window.record_rate_limit(self._generation, time.monotonic(), retry_after_seconds)
        else:
            self._window.record_failure(self._generation, _DECREASE_FACTORS.get(error_type, _DEFAULT_DECREASE_FACTOR))

    def _release_slot(self, phase: Literal["long", "idle"]) -> None:
        if self.phase != "active":
            return
        self.phase = phase
        if self._has_progress and not self._was_delayed:
            self._window.record_success(time.monotonic())
        self._set_outage_message(self._outage_message)

    def _set_outage_message(self, message: str | None) -> None:
        self._outage_message = message
        if message is not None and self.phase != "active":
            self._breaker.record_stall(self.candidate.group, self.candidate.item.id, message)
        else:
            self._breaker.discard_stall(self.candidate.group, self.candidate.item.id)
        self._on_change()
