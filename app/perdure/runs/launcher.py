"""Creating a run: first its row in the store, and then its workflow."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from perdure.executions.ids import is_generated_id
from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.executions.options import NO_LIMITS, BudgetLimits
from perdure.executions.placement import Placement, PlacementSelector
from perdure.lazy_resource import LazyResource
from perdure_flow.contracts.payloads import RunInfo
from perdure_store.database import Write
from perdure_store.repositories.run_contexts import RunContext
from perdure_store.repositories.runs import get_nonce
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway
from perdure_workflows.state import BodyState, NodeOutcome, RunState
lazy from perdure.executions.inputs import pack_inputs
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.planner import CompiledFlow
lazy from perdure_flow.definition.inputs import ValidatedInputs
lazy from perdure_worker.host import Host


@dataclass
class InitialState:
    """What a new run starts with besides its inputs: the results that a rerun reuses, a chat history or a trigger."""

    origin: str | None = None
    """The id of the run whose results are reused."""
    outcomes: dict[str, NodeOutcome] = field(default_factory=dict)
    writes: Sequence[Write] = ()
    """Committed with the run's row, and only if the run is created."""
    context: RunContext = field(default_factory=RunContext)
    """Ignored if there is an `origin`, whose context is inherited."""


class RunLauncher:
    def __init__(
        self,
        store: Store,
        gateway: WorkflowGateway,
        host: LazyResource[Host],
        activity_services: LazyResource[Services],
        placement_selector: PlacementSelector,
        lifecycle: ExecutionLifecycle,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._host = host
        self._activity_services = activity_services
        self._placement_selector = placement_selector
        self._lifecycle = lifecycle

    async def create_run(
        self,
        compiled_flow: CompiledFlow,
        inputs: ValidatedInputs,
        info: RunInfo,
        initial_state: InitialState | None = None,
        *,
        limits: BudgetLimits = NO_LIMITS,
    ) -> bool:
        """Store a run and start its workflow. Return False, and start nothing, if its id is already in use."""
        placement = await self._placement_selector.select_placement(compiled_flow, priced=limits.max_cost is not None)
        if not is_generated_id(info.id):
            await self._lifecycle.check_no_orphan_workflow(info.id)
        state = await self._insert_run(compiled_flow, inputs, info, initial_state or InitialState(), limits, placement)
        if state is None:
            return False
        if placement.host is None and placement.queue not in await self._store.worker_heartbeats.list_served_queues():
            text = f"waiting for a `perdure worker` on the queue {placement.queue}"
            self._store.events.emit(info.id, "progress", text=text)
        try:
            await self._gateway.start_run(info.id, placement.queue, state, compiled_flow.plan)
        except BaseException:
            if placement.host is not None:
                host = await self._host.get()
                host.incomplete_takeovers.add(info.id)
            raise
        return True

    async def _insert_run(
        self,
        compiled_flow: CompiledFlow,
        inputs: ValidatedInputs,
        info: RunInfo,
        initial_state: InitialState,
        limits: BudgetLimits,
        placement: Placement,
    ) -> RunState | None:
        """Commit the run's rows, and return its workflow's initial state. Return None if its id is in use."""
        store = self._store
        program = compiled_flow.program
        created = time.time()
        info.nonce = get_nonce(created)
        info.budgeted = limits.is_set
        dependent_writes = list(initial_state.writes)
        if limits.is_set:
            dependent_writes.append(store.budgets.build_insert_write(info.id, limits.max_cost, limits.max_tokens))

        activity_services = await self._activity_services.get()
        packer = store.blobs.create_packer()
        packed_inputs, secrets = pack_inputs(packer, activity_services.secret_vault, program.flow, inputs)
        body = BodyState(outcomes=initial_state.outcomes)
        state = RunState(flow=program.flow.name, inputs=packed_inputs, info=info, body=body)

        context = await store.run_contexts.get(initial_state.origin) if initial_state.origin else initial_state.context
        if public_url := await activity_services.get_public_url(program):
            context = replace(context, public_url=public_url)

        await store.snapshots.save(program.digest, program.snapshot)
        insert_write = store.runs.build_insert_write(
            info,
            state.inputs,
            flow=program.flow.name,
            workflow=info.id,
            origin=initial_state.origin,
            created=created,
            secrets=secrets,
            **vars(placement),
            **store.run_contexts.build_columns(context),
        )
        if not await store.runs.create(insert_write, packer.build_writes(), dependent_writes):
            return None
        packer.mark_committed()
        return state
