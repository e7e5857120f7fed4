"""`TriggerLauncher`: starts the run for one event of a trigger."""

from collections.abc import Sequence
from datetime import datetime

from perdure.executions.options import NO_LIMITS, BudgetLimits
from perdure.runs.launcher import InitialState, RunLauncher
from perdure.runs.reconciler import RunReconciler
from perdure.triggers.keys import TriggerKey
from perdure_activities.runtime.run_variables import format_timestamp
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_store.database import Write
from perdure_store.repositories.run_contexts import RunContext
from perdure_store.store import Store


class TriggerLauncher:
    def __init__(self, store: Store, launcher: RunLauncher, reconciler: RunReconciler) -> None:
        self._store = store
        self._launcher = launcher
        self._reconciler = reconciler

    async def start_run(
        self,
        key: TriggerKey,
        run_id: str,
        compiled_flow: CompiledFlow,
        inputs: ValidatedInputs,
        time: datetime,
        *,
        is_scheduled: bool = False,
        limits: BudgetLimits = NO_LIMITS,
        writes: Sequence[Write] = (),
    ) -> bool:
        """Create the run `run_id`, commit `writes` with it, and start its workflow. Return False if it exists.

        `time` is the scheduled time in the schedule's time zone, or when the webhook was received. The run is stored
        before its workflow starts, so a caller that may have been interrupted must call this or `ensure_started` again.
        Raise UsageError if the run cannot start, as when an API key is missing, and SetupError during an outage.
        """
        if await self.ensure_started(run_id):
            return False
        previous = None
        if "previous" in compiled_flow.run_fields:
            previous = await self._store.run_contexts.find_previous_outputs(str(key), time.timestamp())
        scheduled_at = format_timestamp(time) if is_scheduled else None
        context = RunContext(str(key), time.timestamp(), scheduled_at=scheduled_at, previous=previous)
        info = RunInfo(id=run_id, snapshot=compiled_flow.program.digest)
        initial_state = InitialState(context=context, writes=writes)
        return await self._launcher.create_run(compiled_flow, inputs, info, initial_state, limits=limits)

    async def ensure_started(self, run_id: str) -> bool:
        """Start the workflow of `run_id` if the run is stored and never started. Return whether it is stored."""
        run = await self._store.runs.get(run_id)
        if run is not None and run.finished is None:
            await self._reconciler.reconcile(run, is_abandoned=True)
        return run is not None
