"""`FiringDispatcher`: starts the runs of queued firings, as their schedule's `overlap` allows."""

import logging
import time
from dataclasses import replace

from perdure.client.components import Components
from perdure.executions.options import BudgetLimits
from perdure.lazy_resource import LazyResource
from perdure.schedules.counters import count_outcome
from perdure.schedules.definitions import get_schedule_triggers
from perdure.schedules.descriptions import format_schedule_name
from perdure.schedules.policies import list_startable_sources
from perdure.triggers.deployments import Deployment, DeploymentWatcher
from perdure.triggers.keys import TriggerKey
from perdure_activities.runtime.services import Services
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.errors import Fault, FlowError, PerdureError, StepError, UsageError
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message
from perdure_store.repositories.schedules import StoredFiring

CLAIM_TIMEOUT_SECONDS = 10
"""After this long, any server repeats the start of a firing's run. The run's id makes that harmless."""
_MAX_START_ATTEMPTS = 5
_logger = logging.getLogger("perdure")


class FiringDispatcher:
    def __init__(
        self, components: Components, deployments: DeploymentWatcher, activity_services: LazyResource[Services]
    ) -> None:
        self._activity_services = activity_services
        self._components = components
        self._deployments = deployments
        self._store = components.store
        self._repository = components.store.schedules
        self._logged_errors: dict[str, str | None] = {}

    async def dispatch(self, key: str) -> None:
        """Start the firings of the schedule `key`, in order, until none may start."""
        while firing := await self._claim_next_firing(key):
            deployment = await self._deployments.get(TriggerKey.parse(key).flow, may_wait=True)
            if deployment is None or key not in get_schedule_triggers(deployment):
                return
            await self._record_outcome(await self._attempt_start(firing, deployment), deployment)

    async def _claim_next_firing(self, key: str) -> StoredFiring | None:
        while (schedule := await self._repository.get(key)) is not None and schedule.removed is None:
            load = await self._repository.get_load(key)
            now = time.time()
            candidates = [firing for firing in load.starting if now > (firing.claimed or 0) + CLAIM_TIMEOUT_SECONDS]
            if not candidates and (sources := list_startable_sources(schedule, load)):
                candidates = await self._repository.list_queued(key, sources, 1)
            if not candidates:
                break
            firing = replace(candidates[0], status="starting", claimed=now)
            if await self._repository.save(schedule, [firing]):
                return firing
        return None

    async def _attempt_start(self, firing: StoredFiring, deployment: Deployment) -> StoredFiring:
        """Return `firing` as started, as failed, or still starting if a later attempt may succeed."""
        key = TriggerKey.parse(firing.schedule)
        run_id = key.derive_run_id(firing.id, time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(firing.time)))
        try:
            if not await self._components.trigger_launcher.ensure_started(run_id):
                await self._create_run(key, run_id, firing, deployment)
        except Exception as error:
            is_permanent = isinstance(error, UsageError | StepError)
            if not is_permanent:
                await self._components.gateway.describe(run_id)  # It raises in an outage, which is not an attempt.
            if not isinstance(error, PerdureError):
                _logger.exception("unexpected error in the start of the run %s", run_id)
            attempts = firing.attempts + 1
            message = truncate_for_message(str(error) or repr(error), MAX_DETAIL_LENGTH)
            if not is_permanent and attempts < _MAX_START_ATTEMPTS:
                return replace(firing, attempts=attempts, error=message)
            if await self._store.runs.get(run_id) is None:
                return replace(firing, status="failed", attempts=attempts, error=message)
        return replace(firing, status="started", run_id=run_id, error=None)

    async def _create_run(self, key: TriggerKey, run_id: str, firing: StoredFiring, deployment: Deployment) -> None:
        trigger = get_schedule_triggers(deployment)[firing.schedule]
        flow = deployment.compiled_flow.program.flow
        inputs = await ValidatedInputs.validate_async(
            flow.inputs, trigger.inputs, flow_directory=flow.directory, base_directory=flow.directory
        )
        if inputs.errors:
            raise FlowError([Fault(message, ("inputs", *key_path)) for key_path, message in inputs.errors])
        await self._components.trigger_launcher.start_run(
            key,
            run_id,
            deployment.compiled_flow,
            inputs,
            trigger.timetable.to_datetime(firing.time),
            is_scheduled=True,
            limits=BudgetLimits(trigger.max_cost, trigger.max_tokens),
        )

    async def _record_outcome(self, firing: StoredFiring, deployment: Deployment) -> None:
        """Store `firing`, unless another server has recorded its outcome. A started run replaces a failure."""
        key = firing.schedule
        if firing.status == "failed":
            # The notification comes first, so that a crash cannot lose it. A repeat with the same id is ignored.
            services = await self._activity_services.get()
            name = TriggerKey.parse(key).name
            await services.notifier.notify_trigger_failure(
                deployment.compiled_flow, name, firing.id, firing.error or ""
            )
        replaceable_statuses = ("starting", "failed") if firing.status == "started" else ("starting",)
        while True:
            schedule = await self._repository.get(key)
            current = await self._repository.get_firing(key, firing.id)
            if schedule is None or current is None or current.status not in replaceable_statuses:
                return
            if await self._repository.save(schedule, [firing]):
                break
        count_outcome(firing)
        if firing.error is not None and firing.error != self._logged_errors.get(key):
            _logger.warning("the schedule %s could not start a run: %s", format_schedule_name(key), firing.error)
        self._logged_errors[key] = firing.error
