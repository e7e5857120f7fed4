"""`RunAdopter`: gives a worker to each served run whose host is dead, at a cost that does not grow with waiting runs.

A workflow cannot change its task queue, and each queue needs its own worker. So a server keeps a worker on a few of its
predecessors' queues, whose waiting runs it takes over in one write. A waiting run on any other queue has a worker only
while one of its timers is due, or it has been answered or cancelled.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial

from perdure.web.context import ServerContext
from perdure_flow.errors import PerdureError
from perdure_store.repositories.takeovers import UNKNOWN_WAKE_TIME, AbandonedRuns, DueRun
from perdure_worker.host import Host
from perdure_worker.host_lock import list_live_hosts

WAKE_LEAD_SECONDS = 5
"""A run is taken over this long before its timer, which may otherwise fall between two polls."""
MIN_RELEASE_SECONDS = 30
"""A run keeps its worker if its next timer is sooner than this."""
COMMAND_PRIORITY_SECONDS = 4
"""A command that has answered or cancelled a run gets this long to take it over, with its own environment."""
MAX_RETAINED_QUEUES = 4
MAX_WAKING_QUEUES = 32
"""The number of queues that timers may have had adopted within `_WAKING_SECONDS`, and that still have a worker."""
_WAKING_SECONDS = 60
_RUNS_PER_PASS = 100
_MAX_CONCURRENT_RUNS = 8

type Operation = Callable[[], Awaitable[object]]
type Attempt = Callable[[str, Operation], Awaitable[None]]
"""Calls an operation on the execution with an id, unless it failed recently, and logs its error."""


class RunAdopter:
    def __init__(self, context: ServerContext, host: Host, attempt: Attempt) -> None:
        self._context = context
        self._components = context.components
        self._repository = context.components.store.takeovers
        self._home = context.client.session.settings.home
        self._host = host
        self._attempt = attempt
        self._retained_queues = {host.task_queue}
        """The queues whose waiting runs keep their worker."""
        self._adoption_times: dict[str, float] = {}
        self._urgent_since: dict[str, float] = {}
        self._has_backlog = False

    async def adopt_due_runs(self, failing_run_count: int) -> bool:
        """Take over some of the runs that need a worker, and return whether more may be left.

        `failing_run_count` bounds the number of due runs that `attempt` skips.
        """
        self._has_backlog = False
        self._expire_reservations()
        due_time = time.time() + WAKE_LEAD_SECONDS
        all_snapshots = await self._repository.list_snapshots(self._select_abandoned(), due_time)
        snapshots = {digest for digest in all_snapshots if await self._context.scope.contains(digest)}
        if not snapshots:
            self._urgent_since.clear()
            return False
        if await self._repository.has_new_runs(self._select_abandoned(), snapshots):
            await self._take_over_retained_queues(snapshots)
            await self._repository.assign_new_runs(self._select_abandoned(), snapshots)
        limit = _RUNS_PER_PASS + failing_run_count
        runs = await self._repository.list_due(self._select_abandoned(), due_time, snapshots, limit)
        self._urgent_since = {run.id: self._urgent_since[run.id] for run in runs if run.id in self._urgent_since}
        await self._attempt_all({run.id: partial(self._adopt_run, run) for run in runs})
        return self._has_backlog or len(runs) == limit

    async def release_idle_runs(self) -> None:
        """Release the runs that wait on a queue which is not retained, and stop the workers that are left idle."""
        queues = self._host.adopted_queues - self._retained_queues
        if queues:
            workflow_ids = await self._repository.list_idle_runs(self._host.id, queues)
            await self._attempt_all({id: partial(self._release_run, id, workflow_ids[id]) for id in workflow_ids})
            await self._host.stop_idle_workers()

    def _select_abandoned(self) -> AbandonedRuns:
        return AbandonedRuns({*list_live_hosts(self._home), self._host.id}, self._context.queue_prefix)

    async def _attempt_all(self, operations: Mapping[str, Operation]) -> None:
        """Attempt the operation of each run id, several at a time. An outage ends each of those sequences."""
        remaining_items = iter(operations.items())

        async def attempt_remaining() -> None:
            for run_id, operation in remaining_items:
                await self._attempt(run_id, operation)

        sequences = (attempt_remaining() for _ in range(_MAX_CONCURRENT_RUNS))
        for result in await asyncio.gather(*sequences, return_exceptions=True):
            if result is not None:
                raise result

    async def _take_over_retained_queues(self, snapshots: set[str]) -> None:
        """Retain the servers' queues that have most runs, and take over the runs that merely wait on them."""
        host = self._host
        self._retained_queues &= {host.task_queue, *host.adopted_queues}
        for queue in await self._repository.list_server_queues(self._select_abandoned()):
            if queue in self._retained_queues or len(self._retained_queues) < MAX_RETAINED_QUEUES:
                await host.adopt_task_queue(queue)
                self._retained_queues.add(queue)
        groups = await self._repository.list_idle_groups(self._select_abandoned(), self._retained_queues)
        cluster = await self._components.gateway.get_cluster()
        for old_host, old_snapshots in groups.items():
            if not self._components.liveness.is_host_alive(old_host):
                await self._repository.transfer_idle_runs(
                    old_host,
                    host.id,
                    queues=self._retained_queues,
                    snapshots=[digest for digest in old_snapshots & snapshots if await self._can_run(digest)],
                    namespace_id=cluster.namespace_id,
                )

    async def _can_run(self, snapshot_digest: str) -> bool:
        """Return whether this process has the flow's API keys. If not, the takeover of each run reports that."""
        with suppress(PerdureError):
            await self._components.placement.check_snapshot_requirements(snapshot_digest)
            return True
        return False

    async def _adopt_run(self, run: DueRun) -> None:
        if not run.is_urgent and run.queue not in self._retained_queues:
            if run.wake_time == UNKNOWN_WAKE_TIME:
                wake_time = await self._components.gateway.find_wake_time(run.workflow)
                await self._repository.set_wake_time(run, wake_time)
                if wake_time > time.time() + WAKE_LEAD_SECONDS:
                    return
            if not self._reserve_queue(run.queue):
                self._has_backlog = True
                return
        elif not run.queue.startswith(self._context.queue_prefix):
            first_seen_time = self._urgent_since.setdefault(run.id, time.monotonic())
            if time.monotonic() - first_seen_time < COMMAND_PRIORITY_SECONDS:
                return
        await self._context.client.take_over(run.id)

    def _reserve_queue(self, queue: str) -> bool:
        """Return whether a timer may have `queue` adopted now."""
        if queue not in self._adoption_times and queue not in self._host.adopted_queues:
            if len(self._adoption_times) >= MAX_WAKING_QUEUES:
                return False
            self._adoption_times[queue] = time.monotonic()
        return True

    def _expire_reservations(self) -> None:
        adopted_queues = self._host.adopted_queues
        self._adoption_times = {
            queue: adoption_time
            for queue, adoption_time in self._adoption_times.items()
            if queue in adopted_queues and time.monotonic() - adoption_time < _WAKING_SECONDS
        }

    async def _release_run(self, run_id: str, workflow_id: str) -> None:
        if self._components.store.runs.is_watched(run_id):
            return  # The request that waits for it would take it over again.
        wake_time = await self._components.gateway.find_wake_time(workflow_id)
        if wake_time > time.time() + MIN_RELEASE_SECONDS:
            await self._repository.release_run(run_id, self._host.id, f"{self._context.queue_prefix}none", wake_time)
