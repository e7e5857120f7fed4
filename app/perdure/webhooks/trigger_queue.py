"""`TriggerQueue`: starts the runs of one trigger's pending deliveries, oldest first."""

import asyncio
import logging
from collections.abc import Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from perdure.executions.options import BudgetLimits
from perdure.triggers.deployments import DeploymentWatcher
from perdure.triggers.keys import TriggerKey
from perdure.triggers.launcher import TriggerLauncher
from perdure.webhooks.endpoints import Endpoint, build_trigger_filter, find_endpoint
from perdure.webhooks.evaluation import evaluate_request
from perdure.webhooks.metrics import count_outcome
from perdure.webhooks.requests import load_request
from perdure.webhooks.start_throttle import StartThrottle
from perdure_activities.runtime.services import Services
from perdure_flow.definition.webhook_trigger import DEFAULT_CONCURRENCY
from perdure_flow.errors import Conflict, NotFound, PerdureError, SetupError, UsageError
from perdure_store.repositories.deliveries import DeliveryStatus, StoredDelivery

_MIN_RETRY_DELAY_SECONDS = 0.5
_MAX_RETRY_DELAY_SECONDS = 10
_RECONCILE_INTERVAL_SECONDS = 30
_logger = logging.getLogger("perdure")


class TriggerQueue:
    """A delivery occupies one of the trigger's `concurrency` slots until its run finishes, waits or pauses.

    A run's id is derived from its delivery's, so servers need no lock: only one of them can create the run.
    """

    def __init__(
        self,
        key: TriggerKey,
        deployments: DeploymentWatcher,
        services: Services,
        launcher: TriggerLauncher,
        throttle: StartThrottle,
    ) -> None:
        self._key = key
        self._deployments = deployments
        self._services = services
        self._store = services.store
        self._launcher = launcher
        self._throttle = throttle
        self._slots: set[str] = set()
        """The ids of the runs that are starting or executing."""
        self._has_work = asyncio.Event()
        self._has_backlog = False
        """Whether deliveries may be waiting for a slot."""
        self._error: Exception | None = None
        """The latest failure to start a run, until it has been recorded."""
        self._recorded_reason: str | None = None
        self._retry_delay_seconds: float = _MIN_RETRY_DELAY_SECONDS

    def wake(self) -> None:
        self._has_work.set()

    async def run(self) -> None:
        """Start runs until cancelled. After a failure, record its reason and retry with backoff."""
        async with asyncio.TaskGroup() as task_group:
            with suppress(SetupError):
                for run_id in await self._store.deliveries.list_executing_runs(str(self._key)):
                    self._occupy_slot(task_group, run_id, self._wait_while_executing(run_id))
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                if self._error is not None:
                    await self._back_off(self._error)
                try:
                    await self._fill_slots(task_group)
                except Exception as error:
                    self._error = error

    async def _fill_slots(self, task_group: asyncio.TaskGroup) -> None:
        endpoint = await find_endpoint(self._deployments, self._key.flow, self._key.name)
        concurrency = endpoint.trigger.concurrency if endpoint else DEFAULT_CONCURRENCY
        self._has_backlog = len(self._slots) >= concurrency
        if self._has_backlog:
            return
        delivery_ids = await self._store.deliveries.list_pending_ids(build_trigger_filter(self._key), concurrency)
        self._has_backlog = len(delivery_ids) + len(self._slots) >= concurrency
        for delivery_id in delivery_ids:
            run_id = self._key.derive_run_id(delivery_id)
            if run_id not in self._slots and len(self._slots) < concurrency:
                await self._throttle.wait_before_start()
                self._occupy_slot(task_group, run_id, self._dispatch(delivery_id, run_id, endpoint))

    def _occupy_slot(self, task_group: asyncio.TaskGroup, run_id: str, work: Coroutine[Any, Any, None]) -> None:
        async def hold_slot() -> None:
            try:
                await work
            except Exception as error:  # It must not end the task group, and so the server.
                self._error = error
            self._slots.remove(run_id)
            if self._has_backlog or self._error is not None:
                self._has_work.set()

        self._slots.add(run_id)
        task_group.create_task(hold_slot()).add_done_callback(lambda _: work.close())

    async def _dispatch(self, delivery_id: str, run_id: str, endpoint: Endpoint | None) -> None:
        delivery = await self._store.deliveries.get(delivery_id)
        if delivery is None or delivery.status != "pending":
            return
        if delivery.run is not None:
            with suppress(Conflict):  # The run exists, and `perdure resume` explains what is wrong with it.
                await self._launcher.ensure_started(delivery.run)
        elif endpoint is None:
            raise NotFound(f"the served flows have no webhook {self._key.flow}/{self._key.name}")
        elif not await self._start_run(delivery, run_id, endpoint):
            return
        await self._store.deliveries.mark_started(delivery_id)
        self._retry_delay_seconds = _MIN_RETRY_DELAY_SECONDS
        self._recorded_reason = None
        await self._wait_while_executing(run_id)

    async def _start_run(self, delivery: StoredDelivery, run_id: str, endpoint: Endpoint) -> bool:
        """Start the delivery's run, or record why it gets none and return False.

        The delivery is evaluated again, because the flow may have changed since it was received.
        """
        request = await load_request(self._store, delivery)
        evaluation = await evaluate_request(endpoint, request)
        if evaluation.inputs is None:
            await self._finish_without_run(delivery, endpoint, evaluation.status, evaluation.reason)
            return False
        key = evaluation.compute_key(self._key, request)
        try:
            is_created = await self._launcher.start_run(
                self._key,
                run_id,
                endpoint.compiled_flow,
                evaluation.inputs,
                datetime.fromtimestamp(delivery.received, UTC),
                limits=BudgetLimits(endpoint.trigger.max_cost, endpoint.trigger.max_tokens),
                writes=self._store.deliveries.build_run_writes(delivery.id, run_id, evaluation.short_event_id, key),
            )
        except Conflict as error:
            await self._finish_without_run(delivery, endpoint, "held", str(error))
            return False
        except UsageError as error:  # Unlike an outage, a missing API key does not end by itself.
            await endpoint.notify_failure(self._services, delivery.id, str(error))
            raise
        if is_created:
            count_outcome(self._key, "started")
        return True

    async def _finish_without_run(
        self, delivery: StoredDelivery, endpoint: Endpoint, status: DeliveryStatus, reason: str | None
    ) -> None:
        if status in ("invalid", "held"):
            await endpoint.notify_failure(self._services, delivery.id, reason)
        await self._store.deliveries.finish_without_run(delivery, status, reason)
        count_outcome(self._key, status)

    async def _wait_while_executing(self, run_id: str) -> None:
        with self._store.runs.watch(run_id) as has_stopped:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(has_stopped.wait(), _RECONCILE_INTERVAL_SECONDS)
                    return
                # A workflow that was terminated in Temporal would otherwise occupy its slot forever.
                try:
                    if not await self._launcher.ensure_started(run_id):
                        return
                except SetupError:
                    continue
                except Conflict:
                    return

    async def _back_off(self, error: Exception) -> None:
        reason = str(error) if isinstance(error, PerdureError) else "internal error; the server's log has the cause"
        is_new_reason = reason != self._recorded_reason
        if is_new_reason:
            _logger.warning(
                "the deliveries of %s/%s stay pending: %s",
                *(self._key.flow, self._key.name, error),
                exc_info=None if isinstance(error, PerdureError) else error,
            )
        self._recorded_reason = reason
        with suppress(SetupError):
            trigger_filter = build_trigger_filter(self._key)
            await self._store.deliveries.set_pending_reason(trigger_filter, reason, overwrite=is_new_reason)
        await asyncio.sleep(self._retry_delay_seconds)
        self._retry_delay_seconds = min(2 * self._retry_delay_seconds, _MAX_RETRY_DELAY_SECONDS)
        self._error = None
