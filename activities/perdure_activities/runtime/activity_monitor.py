"""Sending the heartbeats of a worker's activities, and stopping the steps that the store has a stop for."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from temporalio import activity

from perdure_activities.runtime.step import Step
from perdure_store.poller import Poller
from perdure_store.repositories.journal import RUN_STOP_KEY
from perdure_store.store import Store

_HEARTBEAT_INTERVAL_SECONDS = 8
_HEARTBEAT_POLL_SECONDS = 1
_STOP_POLL_SECONDS = 0.25

_CallId = tuple[str, str]
"""A run's id and a call's key."""


@dataclass(eq=False, slots=True)
class _Heartbeat:
    activity_context: contextvars.Context
    last_sent_at: float


class ActivityMonitor:
    """Tracks the activities in progress in one worker.

    Heartbeats are infrequent, because each costs the server a write. So a stop is delivered through the store instead.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._steps: dict[_CallId, Step] = {}
        self._step_ended_events: dict[_CallId, asyncio.Event] = {}
        self._heartbeats: set[_Heartbeat] = set()
        self._stop_poller = Poller(self._apply_stops, _STOP_POLL_SECONDS)
        self._heartbeat_poller = Poller(self._send_due_heartbeats, _HEARTBEAT_POLL_SECONDS)

    @contextmanager
    def send_heartbeats(self) -> Iterator[None]:
        """Send heartbeats for the current activity until the block ends."""
        heartbeat = _Heartbeat(contextvars.copy_context(), time.monotonic())
        self._heartbeats.add(heartbeat)
        self._heartbeat_poller.start()
        try:
            yield
        finally:
            self._heartbeats.remove(heartbeat)

    @asynccontextmanager
    async def register_step(self, step: Step) -> AsyncIterator[None]:
        """Make `step` stoppable. First wait for any earlier attempt at its call in this worker, as after a reset."""
        call_id = (step.run.id, step.input.key)
        while call_id in self._steps:
            step_ended = self._step_ended_events.setdefault(call_id, asyncio.Event())
            await step_ended.wait()
        self._steps[call_id] = step
        self._stop_poller.start()
        try:
            yield
        finally:
            del self._steps[call_id]
            if call_id in self._step_ended_events:
                self._step_ended_events.pop(call_id).set()

    def check_stops_now(self) -> None:
        self._stop_poller.poll_now()

    def close(self) -> None:
        self._stop_poller.stop()
        self._heartbeat_poller.stop()

    async def _send_due_heartbeats(self) -> bool:
        """Send the heartbeats that are due, and return whether to keep polling."""
        now = time.monotonic()
        for heartbeat in self._heartbeats:
            if now - heartbeat.last_sent_at >= _HEARTBEAT_INTERVAL_SECONDS:
                heartbeat.last_sent_at = now
                heartbeat.activity_context.run(activity.heartbeat)
        return bool(self._heartbeats)

    async def _apply_stops(self) -> bool:
        """Stop the steps whose call or run has a stop in the store, and return whether to keep polling."""
        if not self._steps:
            return False
        stops = set(await self._store.journal.list_stops())
        if stops:
            for call_id, step in self._steps.items():
                # A run's cancellation does not wait for its workflow, which may be in the middle of a long task.
                if (step.run.id, RUN_STOP_KEY) in stops and not step.is_compensation:
                    step.is_run_ending = True
                    step.stop()
                elif call_id in stops:
                    step.stop()
        return bool(self._steps)
