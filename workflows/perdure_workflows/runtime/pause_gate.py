"""`PauseGate`: blocks a run's new steps while the run is paused."""

import asyncio
from typing import Literal

from temporalio import workflow

from perdure_flow.contracts.payloads import Failure, Packed, PauseUpdate
from perdure_workflows.runtime.cancellation import CancellationToken, resolve_future
from perdure_workflows.runtime.errors import ExecutionCancelled
from perdure_workflows.state import PausedStep, RunState


class PauseGate:
    """Changes `RunState.pause`, and wakes the coroutines that wait for a change."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._pause = state.pause
        self._listeners: dict[asyncio.Future[None], None] = {}

    @property
    def is_paused(self) -> bool:
        return self._pause.is_paused

    @property
    def is_closed(self) -> bool:
        return self._pause.is_paused or self._pause.needs_slot

    def get_active_time(self) -> float:
        """Return a time that does not advance while the run or its batch is paused."""
        return (self._pause.clock_stopped_at or workflow.time()) - self._pause.stopped_seconds

    def set_batch_pause(self, kind: Literal["manual", "automatic"] | None) -> None:
        self._pause.batch_pause = kind
        self._update_clock()
        self._wake_listeners()

    def set_needs_slot(self, needs_slot: bool) -> None:
        self._pause.needs_slot = needs_slot
        self._update_clock()
        self._wake_listeners()

    def pause(self, reason: str) -> None:
        """Pause the run at a person's request, unless it is being undone."""
        if not self._state.cancelled and self._state.failure is None:
            self._pause.reason = reason
            self._apply_change()

    def pause_at_timeout(self, failure: Failure) -> None:
        self._pause.timeout_failure = failure
        self._apply_change()

    def pause_at_step(self, path: str, failure: Failure) -> None:
        self._pause.failed_steps[path] = PausedStep(failure=failure, snapshot=self._state.info.snapshot)
        if path in self._pause.early_skips:
            self._release_with_output(path, self._pause.early_skips.pop(path))
        self._apply_change()

    def resume(self, epoch: int | None = None) -> None:
        """End the pause and retry its failed steps, unless the run has already reached `epoch`."""
        pause = self._pause
        if pause.is_paused and (epoch is None or epoch > pause.epoch):
            if epoch is not None:
                pause.epoch = epoch - 1  # The end of the pause increments it.
            pause.reason = None
            pause.timeout_failure = None
            pause.released_steps |= pause.failed_steps
            pause.failed_steps.clear()
        self._apply_change()

    def skip(self, path: str, output: Packed) -> None:
        """Give the failed step at `path` its outputs. The pause ends unless another step has failed."""
        pause = self._pause
        if path not in pause.failed_steps:
            pause.early_skips[path] = output
            return
        self._release_with_output(path, output)
        if not pause.failed_steps:
            pause.reason = None
            pause.timeout_failure = None
        self._apply_change()

    def has_step(self, path: str) -> bool:
        """Return whether the step at `path` has failed and not continued yet."""
        return path in self._pause.failed_steps or path in self._pause.released_steps

    def is_retried_on_edited_flow(self, path: str) -> bool:
        step = self._pause.released_steps.get(path)
        return step is not None and step.output is None and step.snapshot != self._state.info.snapshot

    def remove_step(self, path: str) -> None:
        self._pause.released_steps.pop(path, None)
        if self._pause.failed_steps.pop(path, None) is not None:
            self._apply_change()

    async def wait_for_release(self, path: str, token: CancellationToken) -> PausedStep:
        """Wait until the step at `path` is resumed or skipped. If `token` is cancelled, the step is removed."""
        try:
            token.raise_if_cancelled()
            while path in self._pause.failed_steps:
                await token.wait_for(self.create_listener())
        except ExecutionCancelled:
            self.remove_step(path)
            raise
        return self._pause.released_steps[path]

    async def wait_until_open(self, token: CancellationToken) -> None:
        while self.is_closed:
            await token.wait_for(self.create_listener())

    def create_listener(self) -> asyncio.Future[None]:
        """Return a future that the next change resolves. Its holder may also resolve it."""
        listener: asyncio.Future[None] = asyncio.Future()
        self._listeners[listener] = None
        listener.add_done_callback(lambda _: self._listeners.pop(listener, None))
        return listener

    def _wake_listeners(self) -> None:
        for listener in list(self._listeners):
            resolve_future(listener)

    def create_update(self, *, is_paused: bool) -> PauseUpdate:
        pause = self._pause
        failures = (step.failure for step in pause.failed_steps.values())
        direct_signals = pause.direct_signals
        pause.direct_signals = []
        return PauseUpdate(
            is_paused=is_paused,
            epoch=pause.epoch,
            reason=pause.reason,
            failure=next(failures, pause.timeout_failure),
            paths=list(pause.failed_steps),
            direct_signals=direct_signals,
        )

    def _release_with_output(self, path: str, output: Packed) -> None:
        step = self._pause.released_steps[path] = self._pause.failed_steps.pop(path)
        step.output = output

    def _apply_change(self) -> None:
        pause = self._pause
        was_paused = pause.is_paused
        pause.is_paused = pause.reason is not None or pause.timeout_failure is not None or bool(pause.failed_steps)
        if was_paused and not pause.is_paused:
            pause.epoch += 1
            pause.is_reported = True  # The store needs the new epoch even if it never showed this pause.
        self._update_clock()
        self._state.seq += 1  # The status is reported again after each change of `seq`.
        if pause.is_paused != was_paused or pause.released_steps:
            self._wake_listeners()

    def _update_clock(self) -> None:
        pause = self._pause
        if self.is_closed or pause.batch_pause is not None:
            pause.clock_stopped_at = pause.clock_stopped_at or workflow.time()
        elif pause.clock_stopped_at is not None:
            pause.stopped_seconds += workflow.time() - pause.clock_stopped_at
            pause.clock_stopped_at = None
