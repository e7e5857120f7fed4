"""`PauseService`: the client's operations that pause and resume runs, and skip their failed steps."""

import asyncio
from collections.abc import Mapping
from typing import Any

from perdure.access.actors import record_attempt
from perdure.executions.liveness import WorkerLiveness
from perdure.executions.options import BudgetLimits
from perdure.records import RunRecord
from perdure.runs.service import RunService
from perdure_flow.errors import Conflict
from perdure_store.rows import StoredRun
from perdure_store.store import Store
lazy from perdure.runs.answers import RequestAnswerer
lazy from perdure.runs.controller import RunController
lazy from perdure.runs.pauses import PauseController, normalize_reason
lazy from perdure.runs.reader import RunReader
lazy from perdure.runs.reconciler import RunReconciler
lazy from perdure_flow.compiler.compiler import FlowSource

_PAUSE_POLL_SECONDS = 0.1


class PauseService:
    def __init__(
        self,
        *,
        store: Store,
        liveness: WorkerLiveness,
        reader: RunReader,
        controller: RunController,
        reconciler: RunReconciler,
        answerer: RequestAnswerer,
        pauses: PauseController,
        runs: RunService,
    ) -> None:
        self._store = store
        self._liveness = liveness
        self._reader = reader
        self._controller = controller
        self._reconciler = reconciler
        self._answerer = answerer
        self._pauses = pauses
        self._runs = runs

    async def request_resume(
        self, id: str, *, flow: FlowSource | None = None, max_cost: float | None = None, max_tokens: int | None = None
    ) -> None:
        """Continue a run after a pause or a crash, or with a higher budget, without waiting for it.

        The failed steps of a paused run are retried. With `flow`, the run continues on that edited flow and its present
        Python code. Raise UsageError, and change nothing, if the edit would invalidate finished work.
        """
        limits = BudgetLimits(max_cost, max_tokens)
        limits.validate()
        run = await self._reader.get_run(id)
        if flow is None and run.status != "paused":
            await self._runs.take_over(id, max_cost=max_cost, max_tokens=max_tokens)
            if run.finished is None:
                async with record_attempt(self._store, "resume", run):
                    await self._pauses.withdraw_pause(run)
            return
        run = await self._get_reconciled_run(id)
        new_flow = None
        if flow is None:
            await self._controller.check_resumable(run)
        else:
            _check_flow_replaceable(run)
            budget = await self._store.budgets.get(run.id)
            priced = max_cost is not None or (budget is not None and budget.max_cost is not None)
            new_flow = await self._pauses.compile_edit(run, flow, [run], priced=priced)
        if run.finished is None:
            if limits.is_set:
                await self._answerer.raise_budget(run, limits)
            await self._controller.take_over(run)
            async with record_attempt(self._store, "resume", run, edited_flow=None if new_flow is None else True):
                await self._pauses.resume([run], new_flow)

    async def resume(
        self, id: str, *, flow: FlowSource | None = None, max_cost: float | None = None, max_tokens: int | None = None
    ) -> RunRecord:
        """Continue a run, and wait until it finishes or needs a person. This is `request_resume` and then `wait`."""
        await self.request_resume(id, flow=flow, max_cost=max_cost, max_tokens=max_tokens)
        return await self._runs.wait(id)

    async def request_pause(self, id: str, reason: str | None = None) -> None:
        """Ask a run to finish its steps in progress and to start no others, without waiting. Nothing is undone."""
        await self._pauses.pause(await self._get_reconciled_run(id), normalize_reason(reason))

    async def pause(self, id: str, reason: str | None = None) -> RunRecord:
        """Pause a run, wait until its steps in progress have finished, and return its record."""
        run = await self._get_reconciled_run(id)
        if await self._pauses.pause(run, normalize_reason(reason)):
            return await self._reader.build_record(await self._reader.get_run(id))
        # A run that waits for an answer is reported as waiting until its worker has received the pause.
        while (record := await self._runs.wait(id)).status == "waiting" and await self._is_pause_pending(run):
            await asyncio.sleep(_PAUSE_POLL_SECONDS)
        return record

    async def request_skip(self, id: str, path: str, output: Mapping[str, Any] | None = None) -> None:
        """Give the failed step at `path` of a paused run the outputs `output`, without waiting for the run.

        Omitted outputs are null. The run continues unless it has another failed step. Raise UsageError, and change
        nothing, if `output` does not fit the step.
        """
        run = await self._get_reconciled_run(id)
        await self._controller.check_resumable(run)
        packed_outputs = await self._pauses.store_skip_outputs(run, path, output)
        await self._controller.take_over(run)
        async with record_attempt(
            self._store, "skip", run, path, output=await self._store.blobs.unpack(packed_outputs)
        ):
            await self._pauses.skip(run, path, packed_outputs)

    async def skip(self, id: str, path: str, output: Mapping[str, Any] | None = None) -> RunRecord:
        """Skip a failed step, and wait for the run. This is `request_skip` and then `wait`."""
        await self.request_skip(id, path, output)
        return await self._runs.wait(id)

    async def _get_reconciled_run(self, run_id: str) -> StoredRun:
        """Return the run after comparing it with its workflow, so that no signal is sent to a missing workflow."""
        run = await self._reader.get_run(run_id)
        if run.finished is None:
            is_abandoned = not self._liveness.is_hosted(run.id, run.host)
            await self._reconciler.reconcile(run, is_abandoned=is_abandoned)
        return await self._reader.get_run(run_id)

    async def _is_pause_pending(self, run: StoredRun) -> bool:
        """Return False if the run has been cancelled, or resumed by someone else, since `run` was read."""
        state = await self._store.journal.load_run_state(run.id)
        latest_run = await self._reader.get_run(run.id)
        return state is not None and not state.is_ending and latest_run.epoch == run.epoch


def _check_flow_replaceable(run: StoredRun) -> None:
    if run.batch is not None:
        raise Conflict(f"run {run.id} is a row of a batch, whose rows share one flow; resume {run.batch} instead")
    if run.finished is not None:
        raise Conflict(
            f"run {run.id} has finished as {run.status}; `rerun` continues from its work with an edited flow"
        )
    if run.status != "paused":
        raise Conflict(f"run {run.id} is not paused; use `pause` before resuming it with an edited flow")
