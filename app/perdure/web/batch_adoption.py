"""`BatchAdopter`: takes over the served batches whose host is dead."""

import time
from functools import partial

from perdure.web.context import ServerContext
from perdure.web.run_adoption import WAKE_LEAD_SECONDS, Attempt
from perdure_store.repositories.takeovers import AbandonedBatch
from perdure_worker.host import Host
from perdure_worker.host_lock import list_live_hosts
from perdure_worker.temporal.wake_times import NO_TIMER_WAKE_TIME


class BatchAdopter:
    """Takes over a server's batch at once, and one that a command left waiting when its first timer is due."""

    def __init__(self, context: ServerContext, host: Host, attempt: Attempt) -> None:
        self._context = context
        self._components = context.components
        self._store = context.components.store
        self._host = host
        self._attempt = attempt
        self._wake_times: dict[AbandonedBatch, float] = {}
        """A new request, which may have timers of its own, changes the key."""

    async def adopt_due_batches(self) -> None:
        live_hosts = {*list_live_hosts(self._context.client.session.settings.home), self._host.id}
        batches = await self._store.takeovers.list_abandoned_batches(live_hosts, self._context.queue_prefix)
        self._wake_times = {batch: self._wake_times[batch] for batch in batches if batch in self._wake_times}
        for batch in batches:
            if await self._context.scope.contains(batch.snapshot):
                adopt = self._adopt_server_batch if batch.belongs_to_server else self._adopt_command_batch
                await self._attempt(batch.id, partial(adopt, batch))

    async def _adopt_server_batch(self, batch: AbandonedBatch) -> None:
        """Take over `batch`, unless its unfinished rows are all paused. Those need no worker until they are resumed."""
        record = await self._context.client.show_batch(batch.id)
        if record.status != "paused" or record.waiting:
            await self._components.batches.take_over_unless_paused(batch.id)

    async def _adopt_command_batch(self, batch: AbandonedBatch) -> None:
        due_time = time.time() + WAKE_LEAD_SECONDS
        if self._wake_times.get(batch, 0) > due_time:
            return
        workflow_ids = await self._store.batch_rows.list_unfinished_workflows(batch.id)
        wake_times = [await self._components.gateway.find_wake_time(id) for id in workflow_ids]
        self._wake_times[batch] = min(wake_times, default=NO_TIMER_WAKE_TIME)
        if self._wake_times[batch] > time.time() + WAKE_LEAD_SECONDS:
            return
        rows = await self._store.batch_rows.list_unfinished_summaries(batch.id)
        if rows and (run := await self._store.runs.get(rows[0].id)):
            await self._components.placement.check_takeover_requirements(run)
        await self._adopt_server_batch(batch)
