"""The loop in which a server executes runs, and takes over the runs and batches that other processes left."""

import asyncio
from functools import partial

from perdure.executions.failure_log import FailureLog, RetrySchedule
from perdure.web.batch_adoption import BatchAdopter
from perdure.web.context import ServerContext
from perdure.web.run_adoption import Operation, RunAdopter
from perdure_flow.errors import SetupError
from perdure_worker.host import Host

_POLL_INTERVAL_SECONDS = 5
_BACKLOG_POLL_INTERVAL_SECONDS = 0.5


async def execute_runs(context: ServerContext, *, grace_seconds: float) -> None:
    """Run the server's workers until cancelled, through any outage of Temporal or the store."""
    session = context.client.session
    failure_log = FailureLog()
    while True:
        try:
            if session.settings.shared_queue is None:
                await _Recovery(context, await session.get_host()).run()
            else:
                await context.client.work(grace_seconds=grace_seconds)
        except SetupError as error:
            failure_log.log_error("cannot execute runs yet, and will retry", error)
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


class _Recovery:
    """Keeps polling, because a command or another server may stop after this one has started."""

    def __init__(self, context: ServerContext, host: Host) -> None:
        self._context = context
        self._store = context.components.store
        self._host = host
        self._adopter = RunAdopter(context, host, self._attempt)
        self._batch_adopter = BatchAdopter(context, host, self._attempt)
        self._outage_log = FailureLog()
        self._takeover_log = FailureLog()
        self._retries = RetrySchedule(_POLL_INTERVAL_SECONDS)

    async def run(self) -> None:
        while True:
            has_backlog = False
            try:
                await self._host.restart_failed_workers()
                await self._repeat_incomplete_takeovers()
                await self._batch_adopter.adopt_due_batches()
                has_backlog = await self._adopter.adopt_due_runs(len(self._retries))
                await self._adopter.release_idle_runs()
            except (SetupError, OSError) as error:
                self._outage_log.log_error("cannot take over unfinished runs yet, and will retry", error)
            await asyncio.sleep(_BACKLOG_POLL_INTERVAL_SECONDS if has_backlog else _POLL_INTERVAL_SECONDS)

    async def _attempt(self, execution_id: str, operation: Operation) -> None:
        """Call `operation`. If only this execution fails, log that and back off, so that the others continue."""
        if not self._retries.is_due(execution_id):
            return
        try:
            await operation()
        except Exception as error:
            if isinstance(error, SetupError):
                await self._context.components.gateway.check_available()  # An outage ends the pass instead.
            self._takeover_log.log_error(f"cannot take over {execution_id}", error)
            self._retries.record_failure(execution_id)
        else:
            self._retries.record_success(execution_id)

    async def _repeat_incomplete_takeovers(self) -> None:
        """Start the runs and batches that this host has in the store, but whose start or takeover failed."""
        for id in list(self._host.incomplete_takeovers):
            run = await self._store.runs.get(id)
            if run is not None and run.host == self._host.id and run.finished is None:
                await self._attempt(id, partial(self._context.client.take_over, id))
            elif (batch := await self._store.batches.get(id)) and batch.host == self._host.id:
                await self._attempt(id, partial(self._context.components.batches.take_over_unless_paused, id))
