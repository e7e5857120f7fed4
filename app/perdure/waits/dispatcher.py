"""`EventDispatcher`: the task of a server that sends stored events to their workflows."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

from perdure.executions.failure_log import FailureLog
from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.runs.service import RunService
from perdure_flow.errors import NotFound
from perdure_store.rows import UndeliveredAnswer
from perdure_store.store import Store

_POLL_INTERVAL_SECONDS = 5
_FIRST_REPEAT_DELAY_SECONDS = 10
_MAX_CONCURRENT_DELIVERIES = 16


@dataclass(frozen=True)
class _Delivery:
    sent_at: float
    repeat_delay_seconds: float


class EventDispatcher:
    """Sends each event that has answered a request, until the request's workflow has processed it.

    The store is the queue, so an event survives this process and an outage of Temporal. A workflow ignores a repeated
    signal, but its history grows, so the delay between repeats doubles while a run is paused or has no worker.
    """

    def __init__(self, store: Store, lifecycle: ExecutionLifecycle, runs: RunService) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._runs = runs
        self._deliveries: dict[tuple[str, str], _Delivery] = {}
        """By run id and request id."""
        self._slots = asyncio.Semaphore(_MAX_CONCURRENT_DELIVERIES)

    async def dispatch_events(self) -> None:
        """Run until cancelled."""
        request_answered = self._store.callbacks.request_answered
        failure_log = FailureLog()
        while True:
            request_answered.clear()
            for error in await self._send_pending_events():
                failure_log.log_error("an event is stored, but its run cannot continue yet", error)
            with suppress(TimeoutError):
                await asyncio.wait_for(request_answered.wait(), _POLL_INTERVAL_SECONDS)

    async def _send_pending_events(self) -> list[Exception]:
        """Send the events that are due, and return the errors."""
        try:
            requests = await self._store.approval_requests.list_undelivered_events()
        except Exception as error:
            return [error]
        pending_keys = {(request.run, request.id) for request in requests}
        self._deliveries = {key: delivery for key, delivery in self._deliveries.items() if key in pending_keys}
        results = await asyncio.gather(*map(self._send_event, filter(self._is_due, requests)), return_exceptions=True)
        return [result for result in results if isinstance(result, Exception)]

    def _is_due(self, request: UndeliveredAnswer) -> bool:
        delivery = self._deliveries.get((request.run, request.id))
        return delivery is None or time.monotonic() >= delivery.sent_at + delivery.repeat_delay_seconds

    async def _send_event(self, request: UndeliveredAnswer) -> None:
        """Signal the workflow. If the run is one of this server's and has no worker, continue it here."""
        key = (request.run, request.id)
        async with self._slots:
            await self._lifecycle.deliver_answer(request.workflow, request)
            previous = self._deliveries.get(key)
            delay_seconds = _FIRST_REPEAT_DELAY_SECONDS if previous is None else 2 * previous.repeat_delay_seconds
            self._deliveries[key] = _Delivery(time.monotonic(), delay_seconds)
            run = await self._store.runs.get(request.run)
            if run is not None and run.host is not None and run.status != "paused":
                with suppress(NotFound):  # The run is of another directory.
                    await self._runs.take_over(run.id)
