"""`DeliveryDispatcher`: finds the triggers that have pending deliveries, and keeps a queue running for each."""

import asyncio
from contextlib import suppress

from perdure.triggers.deployments import DeploymentWatcher
from perdure.triggers.keys import TriggerKey
from perdure.triggers.launcher import TriggerLauncher
from perdure.webhooks.start_throttle import StartThrottle
from perdure.webhooks.trigger_queue import TriggerQueue
from perdure_activities.runtime.services import Services
from perdure_flow.errors import SetupError

_POLL_INTERVAL_SECONDS = 2


class DeliveryDispatcher:
    """This process wakes it for its own deliveries. It polls for those of a killed server, and for replays."""

    def __init__(self, deployments: DeploymentWatcher, services: Services, launcher: TriggerLauncher) -> None:
        self.throttle = StartThrottle()
        self._deployments = deployments
        self._services = services
        self._launcher = launcher
        self._queues: dict[TriggerKey, TriggerQueue] = {}
        self._pending_counts: dict[tuple[str, str], int] = {}
        self._poll_due = asyncio.Event()

    def wake(self, key: TriggerKey) -> None:
        """Look for the trigger's pending deliveries now."""
        if queue := self._queues.get(key):
            queue.wake()
        else:
            self._poll_due.set()

    def get_pending_count(self, key: TriggerKey) -> int:
        """Return the number of the trigger's pending deliveries, as of the last poll."""
        return self._pending_counts.get((key.flow, key.name), 0)

    async def run(self) -> None:
        """Start the runs of pending deliveries until cancelled."""
        async with asyncio.TaskGroup() as task_group:
            while True:
                self._poll_due.clear()
                with suppress(SetupError):  # The store logs its own outage.
                    await self._wake_queues(task_group)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._poll_due.wait(), _POLL_INTERVAL_SECONDS)

    async def _wake_queues(self, task_group: asyncio.TaskGroup) -> None:
        scope = self._deployments.scope
        self._pending_counts = await self._services.store.deliveries.count_pending(scope)
        self.throttle.pending_count = sum(self._pending_counts.values())
        for flow_name, trigger_name in self._pending_counts:
            key = TriggerKey(scope, flow_name, trigger_name)
            if key not in self._queues:
                self._queues[key] = TriggerQueue(key, self._deployments, self._services, self._launcher, self.throttle)
                task_group.create_task(self._queues[key].run())
            self._queues[key].wake()
