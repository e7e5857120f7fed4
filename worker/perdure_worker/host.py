"""`Host`: the Temporal workers of one process, and the takeover of workflows whose host has died."""

import asyncio
import gc
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace

from filelock import BaseFileLock
from temporalio.client import Client
from temporalio.worker import Worker

from perdure_activities.run_activities import RunActivities
from perdure_activities.runtime.services import Services
from perdure_activities.tools.shutdown import close_tool_resources
from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import SetupError
from perdure_store.repositories.takeovers import AbandonedRuns
from perdure_worker.embedded.watchdog import supervise_server
from perdure_worker.host_lock import HostLock, is_host_alive, list_live_hosts, release_and_delete, try_lock_task_queue
from perdure_worker.settings import Settings
from perdure_worker.temporal.lost_tasks import release_lost_tasks
from perdure_worker.worker_factory import ADOPTED_SERVER_SIZE, DEFAULT_SIZE, SERVER_SIZE, create_worker

IDLE_CHECK_SECONDS = 30
_MAX_IDLE_CHECKS = 2
_WORKER_START_POLL_SECONDS = 0.001
_WORKFLOW_CLOSE_TIMEOUT_SECONDS = 3
_MAX_CLOSING_WORKFLOWS = 200
# A call in flight references hundreds of objects, so at the default threshold a busy worker would collect constantly.
_DEFAULT_GC_THRESHOLD = 2000
_WORKER_GC_THRESHOLD = 20_000


@dataclass(frozen=True)
class _RunningWorker:
    worker: Worker
    task: asyncio.Task[None]


class Host:
    """Runs one Temporal worker for each task queue that this process serves.

    `id` identifies the process in the store and in Temporal. A server's `id` and `task_queue` start with
    `server_prefix`, by which the next server of its directory finds its runs.
    """

    def __init__(
        self, settings: Settings, client: Client, services: Services, *, server_prefix: str | None = None
    ) -> None:
        self._home = settings.home
        self._client = client
        self._store = services.store
        self._lock = HostLock(settings.home, server_prefix or "")
        self._queue_lock: BaseFileLock | None = None
        self.server_prefix = server_prefix
        self._default_grace_seconds = settings.grace_seconds
        self.id = self._lock.id
        self.task_queue = self.id if server_prefix else f"perdure-{self.id}"
        """Private to this host, so that a run never gets the environment variables of another process."""
        self.incomplete_takeovers: set[str] = set()
        """Ids of runs and batches that the store may assign to this host although it failed to start their worker."""
        self._activities = RunActivities(
            replace(services, host_id=self.id, on_run_finished=self.wait_for_workflow_on_close)
        )
        self._closing_workflows: deque[tuple[float, str]] = deque(maxlen=_MAX_CLOSING_WORKFLOWS)
        self._workers: dict[str, _RunningWorker] = {}
        self._idle_check_counts: dict[str, int] = {}
        """For each adopted task queue, the number of consecutive checks at which it was idle."""
        self._adoption_lock = asyncio.Lock()
        self._idle_cleanup_task = start_background_task(self._stop_idle_workers_repeatedly(), "idle worker cleanup")
        self._watchdog_task = None
        if settings.cluster is None:
            self._watchdog_task = start_background_task(supervise_server(settings.home), "Temporal server watchdog")
        self._has_raised_gc_threshold = gc.get_threshold()[0] == _DEFAULT_GC_THRESHOLD
        if self._has_raised_gc_threshold:
            gc.set_threshold(_WORKER_GC_THRESHOLD)

    @classmethod
    async def open(
        cls, settings: Settings, client: Client, services: Services, *, server_prefix: str | None = None
    ) -> Host:
        """Create a host. A server reuses a dead server's task queue, so that restarts do not multiply the queues."""
        if server_prefix is None:
            return cls(settings, client, services)
        abandoned = AbandonedRuns(list_live_hosts(settings.home), server_prefix)
        abandoned_queues = await services.store.takeovers.list_server_queues(abandoned)
        host = cls(settings, client, services, server_prefix=server_prefix)
        for task_queue in (*abandoned_queues, host.task_queue):
            if lock := try_lock_task_queue(settings.home, task_queue):
                host._queue_lock = lock
                host.task_queue = task_queue
                break
        return host

    @property
    def adopted_queues(self) -> set[str]:
        return set(self._idle_check_counts)

    def is_serving(self, task_queue: str) -> bool:
        """Return whether the worker on `task_queue` and this host's other background tasks are running."""
        running = self._workers.get(task_queue)
        if running is None or not running.worker.is_running:
            return False
        return not any(task and task.done() for task in (running.task, self._idle_cleanup_task, self._watchdog_task))

    async def restart_failed_workers(self) -> None:
        """Start a worker on this host's own task queue and on each adopted one, if it has none."""
        await self.ensure_worker(self.task_queue)
        async with self._adoption_lock:
            for task_queue in self.adopted_queues:
                await self.ensure_worker(task_queue)

    async def ensure_worker(self, task_queue: str, *, grace_seconds: float | None = None) -> asyncio.Task[None]:
        """Start a worker on `task_queue` unless one is running. Return the task that ends when the worker does.

        Raise `SetupError` if the worker fails to start.
        """
        running = self._workers.get(task_queue)
        if running is None or running.task.done():
            grace_seconds = self._default_grace_seconds if grace_seconds is None else grace_seconds
            size = DEFAULT_SIZE
            if self.server_prefix:
                size = ADOPTED_SERVER_SIZE if task_queue in self._idle_check_counts else SERVER_SIZE
            worker = create_worker(
                self._client, self._activities, task_queue, self.id, grace_seconds=grace_seconds, size=size
            )
            running = _RunningWorker(worker, start_background_task(worker.run(), f"worker on {task_queue}"))
            self._workers[task_queue] = running
        while not running.worker.is_running and not running.task.done():
            await asyncio.sleep(_WORKER_START_POLL_SECONDS)
        if running.task.done():
            raise SetupError(f"the worker on task queue {task_queue!r} stopped: {running.task.exception()}")
        return running.task

    async def adopt_task_queue(self, task_queue: str) -> None:
        """Serve another host's `task_queue` for as long as this host has unfinished runs on it."""
        async with self._adoption_lock:
            if task_queue != self.task_queue:
                self._idle_check_counts[task_queue] = 0
        await self.ensure_worker(task_queue)

    async def release_lost_work(self, workflow_id: str) -> None:
        """Reschedule the tasks of `workflow_id` that dead hosts had started. Its previous host must be dead."""
        await release_lost_tasks(self._client, workflow_id, self._is_dead_host)

    async def stop_idle_workers(self) -> None:
        """Stop the worker of each adopted task queue that is idle at `_MAX_IDLE_CHECKS` consecutive calls."""
        active_queues = await self._store.batches.list_active_queues(self.id)
        async with self._adoption_lock:
            idle_workers = []
            for task_queue, idle_count in list(self._idle_check_counts.items()):
                self._idle_check_counts[task_queue] = 0 if task_queue in active_queues else idle_count + 1
                if self._idle_check_counts[task_queue] >= _MAX_IDLE_CHECKS:
                    del self._idle_check_counts[task_queue]
                    if running := self._workers.pop(task_queue, None):
                        idle_workers.append(running.worker)
            await asyncio.gather(*(worker.shutdown() for worker in idle_workers))

    def wait_for_workflow_on_close(self, workflow_id: str) -> None:
        """Make an imminent `close` wait for `workflow_id`, which finishes in the store just before Temporal."""
        self._closing_workflows.append((time.monotonic(), workflow_id))

    async def close(self) -> None:
        """Stop all workers, close the resources of tools and release the host lock."""
        self._idle_cleanup_task.cancel()
        await self._wait_for_closing_workflows()
        workers = self._workers.values()
        await asyncio.gather(*(running.worker.shutdown() for running in workers if not running.task.done()))
        await asyncio.gather(*(running.task for running in workers), return_exceptions=True)
        if self._watchdog_task is not None:
            self._watchdog_task.cancel()
        self._activities.close()
        await close_tool_resources()
        self._lock.release()
        if self._queue_lock is not None:
            release_and_delete(self._queue_lock)
        if self._has_raised_gc_threshold and gc.get_threshold()[0] == _WORKER_GC_THRESHOLD:
            gc.set_threshold(_DEFAULT_GC_THRESHOLD)

    def _is_dead_host(self, host_id: str) -> bool:
        return host_id != self.id and not is_host_alive(self._home, host_id)

    async def _wait_for_closing_workflows(self) -> None:
        cutoff_time = time.monotonic() - _WORKFLOW_CLOSE_TIMEOUT_SECONDS
        results = [
            self._client.get_workflow_handle(workflow_id).result()
            for finish_time, workflow_id in self._closing_workflows
            if finish_time > cutoff_time
        ]
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*results, return_exceptions=True), _WORKFLOW_CLOSE_TIMEOUT_SECONDS)

    async def _stop_idle_workers_repeatedly(self) -> None:
        while True:
            await asyncio.sleep(IDLE_CHECK_SECONDS)
            if self._idle_check_counts:
                with suppress(SetupError):
                    await self.stop_idle_workers()
