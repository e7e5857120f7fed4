"""`RerunPlanner`: selects the flow, inputs, results and thread that a rerun takes from its origin."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from perdure.executions.options import BudgetLimits
from perdure.reruns.from_paths import resolve_from_paths
from perdure.runs.launcher import InitialState
from perdure_activities.reuse.origin import OriginRun
from perdure_activities.reuse.outcomes import get_outcome
from perdure_activities.reuse.planning import plan_reuse
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.compiler import FlowSource, compile_flow, recompile_flow
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.contracts.plan import ErrorPolicy
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_store.database import Write
from perdure_store.repositories.threads import PRIVATE_THREAD_PREFIX
from perdure_store.rows import StoredExchange
from perdure_store.store import Store
from perdure_workflows.state import NodeOutcome

_MAX_FORK_PREFIX_LENGTH = 190
"""Leaves space for a forked thread's random suffix within the maximum length of an id."""


class RerunPlanner:
    def __init__(
        self, store: Store, activity_services: Services, origin: OriginRun, origin_inputs: Mapping[str, Any]
    ) -> None:
        self._store = store
        self._activity_services = activity_services
        self._origin = origin
        self._origin_inputs = origin_inputs

    def select_flow(self, flow: FlowSource | None, model: str | None, on_error: ErrorPolicy | None) -> CompiledFlow:
        """Return `flow` compiled, or by default the origin's flow with the present Python code.

        `model` and `on_error` default to the origin's options.
        """
        origin_flow = self._origin.compiled_flow
        if flow is None:
            return recompile_flow(origin_flow, model=model, on_error=on_error)
        program = origin_flow.program
        return compile_flow(flow, model=model or program.model, on_error=on_error or program.on_error)

    def get_inherited_inputs(self, compiled_flow: CompiledFlow) -> dict[str, Any]:
        """Return the origin's inputs, except those that the new flow does not declare or supplies a default for."""
        new_schemas = compiled_flow.program.flow.inputs
        old_schemas = self._origin.compiled_flow.program.flow.inputs
        # A value that was passed as a secret must not be stored as plain text because the flow has changed.
        formerly_secret_names = set(list_secret_names(old_schemas)) - set(list_secret_names(new_schemas))
        inherited_inputs = {}
        for name, value in self._origin_inputs.items():
            if name not in new_schemas or name in formerly_secret_names:
                continue
            old_schema = old_schemas.get(name, {})
            had_default_value = "default" in old_schema and old_schema["default"] == value
            if not (had_default_value and "default" in new_schemas[name]):
                inherited_inputs[name] = value
        return inherited_inputs

    async def inherit_limits(self, requested_limits: BudgetLimits) -> BudgetLimits:
        """Return `requested_limits`, with each unset limit taken from the budget of the origin or of its batch."""
        origin_run = self._origin.run
        budget = await self._store.budgets.get(origin_run.batch or origin_run.id)
        if budget is None:
            return requested_limits
        return BudgetLimits(
            max_cost=requested_limits.max_cost or budget.max_cost,
            max_tokens=requested_limits.max_tokens or budget.max_tokens,
        )

    async def plan_rerun(
        self, run_id: str, compiled_flow: CompiledFlow, inputs: Mapping[str, Any], from_path: str | None
    ) -> tuple[RunInfo, InitialState]:
        """Return the identity of the new run `run_id`, and the reused results and thread rows that it starts with."""
        origin = self._origin
        from_paths = () if from_path is None else resolve_from_paths(origin, compiled_flow, from_path)
        plan = await plan_reuse(
            self._activity_services,
            origin,
            run_id,
            compiled_flow,
            old_inputs=self._origin_inputs,
            new_inputs=inputs,
            from_paths=from_paths,
        )
        outcomes = {}
        for name in plan.settled_paths.intersection(compiled_flow.plan.root.nodes):
            if outcome := get_outcome(self._store.database, compiled_flow.sites[name], origin.nodes[name]):
                outcomes[name] = NodeOutcome(status=outcome.status, value=outcome.value)
        writes = list(plan.writes)
        thread_id = origin.run.thread
        if thread_id is not None:
            thread_id, fork_writes = await self._select_thread(thread_id, run_id)
            writes += fork_writes
            writes += self._build_exchange_writes(thread_id, run_id, plan.settled_paths)
        info = RunInfo(id=run_id, snapshot=compiled_flow.program.digest, thread=thread_id, has_origin=True)
        return info, InitialState(origin.run.id, dict(sorted(outcomes.items())), writes)

    async def _select_thread(self, origin_thread_id: str, run_id: str) -> tuple[str, list[Write]]:
        """Return the id of the rerun's thread, and the writes that create it.

        The rerun uses the origin's thread if no turn has followed the origin. Otherwise it uses a copy of the turns
        that preceded the origin.
        """
        thread = await self._store.threads.get(origin_thread_id)
        earlier_exchanges = thread.committed_exchanges if thread else []
        has_later_turn = False
        if thread is not None and self._origin.exchanges:
            # The position of a failed or replaced turn is negated.
            origin_position = abs(_get_position(next(iter(self._origin.exchanges.values()))))
            exchanges = thread.committed_exchanges
            earlier_exchanges = [exchange for exchange in exchanges if _get_position(exchange) < origin_position]
            has_committed_later_turn = any(_get_position(exchange) > origin_position for exchange in exchanges)
            has_later_turn = has_committed_later_turn or bool(thread.unfinished_run_ids)

        if origin_thread_id.startswith(PRIVATE_THREAD_PREFIX):
            fork_id = PRIVATE_THREAD_PREFIX + run_id
        elif has_later_turn:
            fork_id = f"{origin_thread_id[:_MAX_FORK_PREFIX_LENGTH]}@{os.urandom(3).hex()}"
        else:
            return origin_thread_id, []
        return fork_id, [self._store.threads.build_copy_write(exchange, fork_id) for exchange in earlier_exchanges]

    def _build_exchange_writes(self, thread_id: str, run_id: str, reused_paths: Collection[str]) -> list[Write]:
        """Return writes that copy the exchanges at `reused_paths`, ranked before any that the new run will save."""
        exchanges_by_path = {
            path: self._store.database.decode_json(exchange.messages)
            for path, exchange in self._origin.exchanges.items()
            if path in reused_paths
        }
        paths = sorted(exchanges_by_path, key=lambda path: exchanges_by_path[path]["rank"])
        if self._origin.exchanges and not paths:
            # An empty exchange reserves the turn's position, in case this rerun fails and is itself rerun.
            paths = [""]
            exchanges_by_path[""] = {"messages": []}
        return [
            self._store.threads.build_exchange_write(thread_id, run_id, path, {**exchanges_by_path[path], "rank": rank})
            for rank, path in enumerate(paths, -len(paths))
        ]


def _get_position(exchange: StoredExchange) -> int:
    """Return the position of an exchange's turn. Only the exchanges of an unfinished run have none."""
    assert exchange.position is not None
    return exchange.position
