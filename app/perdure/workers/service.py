"""`WorkerService`: runs the client as a worker on a shared task queue."""

import asyncio

from perdure.lazy_resource import LazyResource
from perdure_flow.background_tasks import start_background_task
from perdure_store.store import Store
from perdure_worker.settings import SHARED_QUEUE, Settings
lazy from perdure.runs.termination_watcher import TerminationWatcher
lazy from perdure_activities.runtime.services import Services
lazy from perdure_worker.host import Host


class WorkerService:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        host: LazyResource[Host],
        activity_services: LazyResource[Services],
        termination_watcher: TerminationWatcher,
    ) -> None:
        self._settings = settings
        self._store = store
        self._host = host
        self._activity_services = activity_services
        self._termination_watcher = termination_watcher

    async def run_worker(self, queue: str | None = None, *, grace_seconds: float = 30) -> None:
        """Run a worker on the shared task queue `queue` until cancelled.

        When the client is closed, the calls in progress get `grace_seconds` to finish.
        """
        host = await self._host.get()
        task_queue = queue or self._settings.queue or SHARED_QUEUE
        worker_task = await host.ensure_worker(task_queue, grace_seconds=grace_seconds)
        activity_services = await self._activity_services.get()
        activity_services.notification_dispatcher.adopt(queue=task_queue)
        watcher_task = start_background_task(self._termination_watcher.watch(task_queue), "termination watcher")
        try:
            async with self._store.worker_heartbeats.send_heartbeats(task_queue):
                await asyncio.shield(worker_task)
        finally:
            watcher_task.cancel()
