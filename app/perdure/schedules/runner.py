"""`ScheduleRunner`: the background work of a server's schedules."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from perdure.executions.failure_log import FailureLog
from perdure.schedules.definitions import get_schedule_triggers, remove_inputs
from perdure.schedules.descriptions import describe_firing, format_schedule_name
from perdure.schedules.dispatcher import FiringDispatcher
from perdure.schedules.synchronizer import ScheduleSynchronizer
from perdure.web.context import ServerContext

OVERDUE_SECONDS = 10
"""If no launcher has handled a time after this long, a server does. Temporal starts none for the times of its own
outages, nor for some times on the days when clocks change."""
_MIN_POLL_SECONDS = 0.1
_MAX_POLL_SECONDS = 2
_RETRY_DELAY_SECONDS = 3
_DRIFT_CHECK_SECONDS = 30
"""The least time between two comparisons of an idle schedule with Temporal. A poll compares at most one schedule."""
_MAX_CONCURRENT_SYNCS = 8
_MAX_DESCRIBED_FIRINGS = 10


class ScheduleRunner:
    """Each job is a task of its own, so that a slow or failing schedule delays no other."""

    def __init__(self, context: ServerContext) -> None:
        components = context.components
        deployments = context.deployments
        self._deployments = deployments
        self._repository = components.store.schedules
        self._gateway = components.schedule_gateway
        self._synchronizer = ScheduleSynchronizer(components, deployments)
        self._dispatcher = FiringDispatcher(components, deployments, context.client.session.lazy_activity_services)
        self._wake_event = self._repository.firings_saved
        self._has_new_deployments = True
        self._is_first_comparison = True
        self._sync_times: dict[str, float] = {}
        """The monotonic time of the last synchronization of each served schedule."""
        self._changed_keys: set[str] = set()
        self._sync_slots = asyncio.Semaphore(_MAX_CONCURRENT_SYNCS)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._failure_log = FailureLog()

    async def run(self) -> None:
        """Run until cancelled. Without schedules it only waits for a deployment to change."""
        self._deployments.subscribe(self._handle_new_deployments)
        poll_seconds = _MIN_POLL_SECONDS
        try:
            while True:
                self._wake_event.clear()
                await self._call_logged("read the schedules", self._poll)
                is_idle = not (self._sync_times or self._changed_keys or self._has_new_deployments or self._jobs)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake_event.wait(), None if is_idle else poll_seconds)
                # Polls are frequent after a start, so that a queue of short runs advances quickly.
                poll_seconds = _MIN_POLL_SECONDS if self._wake_event.is_set() else poll_seconds * 1.5
                poll_seconds = min(poll_seconds, _MAX_POLL_SECONDS)
        finally:
            for task in self._jobs.values():
                task.cancel()

    def _handle_new_deployments(self) -> None:
        self._has_new_deployments = True
        self._wake_event.set()

    async def _poll(self) -> None:
        self._jobs = {name: task for name, task in self._jobs.items() if not task.done()}
        if self._has_new_deployments:
            self._has_new_deployments = False
            try:
                await self._find_changed_schedules()
            except Exception:
                self._has_new_deployments = True
                raise
        keys = set(self._changed_keys)
        if self._sync_times:
            self._start_job("run the worker of schedules", self._run_worker)
            scope = self._deployments.scope
            overdue_keys, pending_keys = await self._repository.list_keys_with_work(
                scope, time.time() - OVERDUE_SECONDS
            )
            for key in pending_keys:
                self._start_job(f"start a run of {format_schedule_name(key)}", self._dispatcher.dispatch, key)
            keys.update(overdue_keys)
            oldest_key = min(self._sync_times, key=self._sync_times.__getitem__)
            if time.monotonic() > self._sync_times[oldest_key] + _DRIFT_CHECK_SECONDS:
                keys.add(oldest_key)
        for key in keys:
            self._start_job(f"synchronise the schedule {format_schedule_name(key)}", self._synchronize, key)

    async def _find_changed_schedules(self) -> None:
        """Find the schedules whose rows differ from the deployments. The first call finds all of them."""
        schedules = await self._repository.list_all(self._deployments.scope)
        stored = {schedule.key: schedule.definition for schedule in schedules if schedule.removed is None}
        served = {
            key: remove_inputs(trigger)
            for deployment in await self._deployments.list_all()
            for key, trigger in get_schedule_triggers(deployment).items()
        }
        if self._is_first_comparison:
            self._is_first_comparison = False
            self._changed_keys.update(served, (schedule.key for schedule in schedules))
        self._changed_keys.update(key for key in stored | served if stored.get(key) != served.get(key))
        self._sync_times = {key: self._sync_times.get(key, time.monotonic()) for key in served}

    async def _synchronize(self, key: str) -> None:
        async with self._sync_slots:
            self._changed_keys.discard(key)
            self._record_sync_time(key)
            try:
                await self._synchronizer.synchronize(key)
            except Exception:
                self._changed_keys.add(key)
                raise

    async def _run_worker(self) -> None:
        worker = await self._gateway.create_worker(self._deployments.scope, self._handle_launcher)
        await worker.run()

    async def _handle_launcher(self, key: str, launcher_time: float) -> list[str]:
        self._record_sync_time(key)
        firings = await self._synchronizer.synchronize(key, launcher_time)
        return [describe_firing(firing) for firing in firings[-_MAX_DESCRIBED_FIRINGS:]]

    def _record_sync_time(self, key: str) -> None:
        if key in self._sync_times:
            self._sync_times[key] = time.monotonic()

    def _start_job[*Arguments](
        self, name: str, job: Callable[[*Arguments], Awaitable[None]], *arguments: *Arguments
    ) -> None:
        """Start `job`, unless the one called `name` is running or has just failed."""

        async def run_job() -> None:
            if not await self._call_logged(name, lambda: job(*arguments)):
                await asyncio.sleep(_RETRY_DELAY_SECONDS)

        if name not in self._jobs:
            self._jobs[name] = asyncio.create_task(run_job(), name=name)

    async def _call_logged(self, name: str, job: Callable[[], Awaitable[None]]) -> bool:
        """Return whether `job` succeeded, and log its error if not."""
        try:
            await job()
        except Exception as error:
            self._failure_log.log_error(f"cannot {name}", error)
            return False
        return True
