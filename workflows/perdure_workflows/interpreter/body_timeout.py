"""The timeout of a map, a loop, a subflow or a sleep. It does not advance while the run is paused."""

import asyncio

from perdure_flow.contracts.payloads import Failure
from perdure_workflows.interpreter.error_policy import is_delayed_by_outage, should_pause
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.runtime.activity_scheduler import MIN_TIMER_SECONDS
from perdure_workflows.runtime.cancellation import CancellationToken


class BodyTimeout:
    """Cancels `token` at the node's timeout. If that failure pauses the run instead, the timeout starts again."""

    def __init__(self, context: NodeContext, token: CancellationToken) -> None:
        message = f"the node timed out after {context.node.timeout:g} s"
        self.failure = Failure(type="timeout", message=message, curable=True, node=context.path)
        self._context = context
        self._attempt = context.frame.work
        self._gate = context.run.pause_gate
        self._token = token
        self._timer: asyncio.TimerHandle | None = None
        self._pause = context.run.state.pause
        self._stopped_seconds = 0.0
        self._is_closed = False

    def __enter__(self) -> BodyTimeout:
        self._start_timer()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()

    def _start_timer(self) -> None:
        if self._is_closed:
            return
        if self._pause.clock_stopped_at is not None:
            self._gate.create_listener().add_done_callback(lambda _: self._start_timer())
            return
        now = self._gate.get_active_time()
        self._attempt.deadline = self._attempt.deadline or now + self._context.node.timeout
        self._stopped_seconds = self._pause.stopped_seconds
        remaining_seconds = max(self._attempt.deadline - now, MIN_TIMER_SECONDS)
        self._timer = asyncio.get_running_loop().call_later(remaining_seconds, self._handle_timer)

    def _handle_timer(self) -> None:
        if self._pause.clock_stopped_at is not None or self._stopped_seconds != self._pause.stopped_seconds:
            self._start_timer()
        elif is_delayed_by_outage(self._context) or should_pause(self._context, self.failure):
            self._attempt.deadline = None
            self._gate.pause_at_timeout(self.failure)
            self._context.run.start_status_reporter()
            self._start_timer()
        else:
            self._token.cancel()
