"""`RerunService`: the client's operations that start a rerun."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

from perdure.access.actors import build_action_write
from perdure.executions.ids import generate_id
from perdure.executions.options import BudgetLimits, StartOptions, get_base_directory, validate_options
from perdure.lazy_resource import LazyResource
from perdure.records import RunRecord
from perdure_flow.errors import Conflict
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
lazy from perdure.executions.inputs import load_inputs, validate_inputs
lazy from perdure.executions.lifecycle import ExecutionLifecycle
lazy from perdure.reruns.planner import RerunPlanner
lazy from perdure.runs.controller import RunController
lazy from perdure.runs.launcher import RunLauncher
lazy from perdure.runs.reader import RunReader
lazy from perdure.runs.service import RunService
lazy from perdure_activities.reuse.origin import load_origin
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import FlowSource
lazy from perdure_store.store import Store


class RerunService:
    def __init__(
        self,
        *,
        store: Store,
        activity_services: LazyResource[Services],
        lifecycle: ExecutionLifecycle,
        reader: RunReader,
        launcher: RunLauncher,
        controller: RunController,
        runs: RunService,
    ) -> None:
        self._store = store
        self._activity_services = activity_services
        self._lifecycle = lifecycle
        self._reader = reader
        self._launcher = launcher
        self._controller = controller
        self._runs = runs

    async def start_rerun(
        self,
        origin: str,
        /,
        from_node: str | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        flow: FlowSource | None = None,
        **options: Unpack[StartOptions],
    ) -> str:
        """Start a new run that reuses the results of the finished run `origin`, and return its id without waiting.

        These steps run again, at any depth: the one at the path `from_node` and its dependents, those whose request
        `inputs`, `flow` or `model` changes, and those that did not finish or were undone. The budget defaults to that
        of `origin`. If a run with the option `id` exists, attach to it, as `start` does.
        """
        validate_options(options, StartOptions)
        requested_id = options.get("id")
        requested_limits = BudgetLimits.from_options(options)
        await self._lifecycle.check_id_collision("run", requested_id)
        run_id = requested_id or generate_id()
        if requested_id is None or await self._store.runs.get(requested_id) is None:
            planner = await self._create_planner(origin)
            compiled_flow = planner.select_flow(flow, options.get("model"), options.get("on_error"))
            all_inputs = {**planner.get_inherited_inputs(compiled_flow), **(inputs or {})}
            validated_inputs = await validate_inputs(
                compiled_flow.program.flow, all_inputs, get_base_directory(options)
            )
            info, initial_state = await planner.plan_rerun(run_id, compiled_flow, validated_inputs.values, from_node)
            origin_run = await self._reader.get_run(origin)
            action = build_action_write(self._store, "rerun", origin_run, from_node, rerun=run_id)
            initial_state = replace(initial_state, writes=[*initial_state.writes, action])
            limits = await planner.inherit_limits(requested_limits)
            if await self._launcher.create_run(compiled_flow, validated_inputs, info, initial_state, limits=limits):
                return run_id

        existing_run = await self._reader.get_run(run_id)
        if existing_run.origin != origin:
            origin_id = truncate_for_message(origin, MAX_IDENTIFIER_LENGTH)
            raise Conflict(f"{run_id} is the id of a run that is not a rerun of {origin_id}; choose another id")
        await self._runs.take_over(run_id, max_cost=requested_limits.max_cost, max_tokens=requested_limits.max_tokens)
        return run_id

    async def rerun(
        self,
        origin: str,
        /,
        from_node: str | None = None,
        *,
        inputs: Mapping[str, Any] | None = None,
        flow: FlowSource | None = None,
        **options: Unpack[StartOptions],
    ) -> RunRecord:
        """Rerun `origin` until the new run finishes or needs a person. This is `start_rerun` and then `wait`."""
        return await self._runs.wait(await self.start_rerun(origin, from_node, inputs=inputs, flow=flow, **options))

    async def _create_planner(self, origin_id: str) -> RerunPlanner:
        """Load the run to be reused. Raise Conflict if it is unfinished."""
        run = await self._reader.get_run(origin_id)
        run = await self._controller.finish_if_workflow_ended(run, status_if_lost="failed")
        if run.status == "paused":
            run_id = shlex.quote(run.id)
            raise Conflict(
                f"run {run.id} is paused, and only a finished run can be rerun. `perdure resume {run_id}` retries its"
                f" failed steps, with `--flow FILE` on an edited flow; `perdure skip {run_id} PATH` skips one;"
                f" `perdure cancel {run_id}` undoes and finishes it"
            )
        if run.finished is None:
            raise Conflict(f"run {run.id} has not finished; resume or cancel it first")
        activity_services = await self._activity_services.get()
        origin = await load_origin(activity_services, run)
        if origin.unfinished_source_ids:
            source_id = origin.unfinished_source_ids[0]
            raise Conflict(
                f"run {source_id}, whose work would be reused, is running its undos; wait until it has finished"
            )
        inputs = await load_inputs(self._store, activity_services.secret_vault, run)
        return RerunPlanner(self._store, activity_services, origin, inputs)
