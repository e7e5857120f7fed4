"""`RunService`: the client's operations that start and control runs."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, Unpack

from perdure.executions.ids import generate_id, validate_id
from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.executions.liveness import WorkerLiveness
from perdure.executions.options import BudgetLimits, RunOptions, get_base_directory, validate_options
from perdure.lazy_resource import LazyResource
from perdure.records import RunRecord
from perdure_flow.contracts.payloads import ApprovalAnswer, RunInfo
from perdure_flow.errors import Conflict, SetupError
from perdure_store.rows import StoredRun
from perdure_store.store import Store
lazy from perdure.executions.inputs import load_inputs, validate_inputs
lazy from perdure.runs.answers import RequestAnswerer
lazy from perdure.runs.controller import RunController
lazy from perdure.runs.launcher import RunLauncher
lazy from perdure.runs.queries import RunQueryService
lazy from perdure.runs.reader import RunReader
lazy from perdure.runs.reconciler import RunReconciler
lazy from perdure.runs.waiter import RunWaiter
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import FlowSource, compile_flow
lazy from perdure_flow.compiler.planner import CompiledFlow
lazy from perdure_worker.temporal.gateway import WorkflowGateway


class RunService:
    def __init__(
        self,
        *,
        store: Store,
        gateway: WorkflowGateway,
        activity_services: LazyResource[Services],
        liveness: WorkerLiveness,
        lifecycle: ExecutionLifecycle,
        reader: RunReader,
        queries: RunQueryService,
        launcher: RunLauncher,
        controller: RunController,
        reconciler: RunReconciler,
        answerer: RequestAnswerer,
        on_row_finished: Callable[[RunRecord], Awaitable[None]] | None,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._activity_services = activity_services
        self._liveness = liveness
        self._lifecycle = lifecycle
        self._reader = reader
        self._queries = queries
        self._launcher = launcher
        self._controller = controller
        self._reconciler = reconciler
        self._answerer = answerer
        self._on_row_finished = on_row_finished

    async def start(
        self, flow: FlowSource, inputs: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> str:
        """Start a run and return its id without waiting.

        If a run with the option `id` exists, attach to it instead: an id is never run twice. Raise Conflict if that
        run has another flow or other inputs. Pass `read_paths=False` for untrusted inputs, so that a file input
        cannot name a file on this machine.
        """
        validate_options(options, RunOptions)
        validate_id("thread id", options.get("thread"))
        limits = BudgetLimits.from_options(options)
        compiled_flow = compile_flow(flow, model=options.get("model"), on_error=options.get("on_error"))
        program = compiled_flow.program
        requested_id = options.get("id")
        existing_run = await self._store.runs.get(requested_id) if requested_id else None

        requested_inputs: dict[str, Any] = {}
        # A caller that attaches to an existing run may omit the inputs.
        if inputs or existing_run is None:
            validated_inputs = await validate_inputs(program.flow, inputs or {}, get_base_directory(options))
            if existing_run is None:
                await self._lifecycle.check_id_collision("run", requested_id)
                info = RunInfo(id=requested_id or generate_id(), snapshot=program.digest, thread=options.get("thread"))
                if await self._launcher.create_run(compiled_flow, validated_inputs, info, limits=limits):
                    return info.id
                existing_run = await self._reader.get_run(info.id)
            requested_inputs = validated_inputs.values

        await self._check_same_run(existing_run, program.flow.name, requested_inputs, inputs or ())
        await self.take_over(existing_run.id, max_cost=limits.max_cost, max_tokens=limits.max_tokens)
        return existing_run.id

    async def run(
        self, flow: FlowSource, inputs: Mapping[str, Any] | None = None, **options: Unpack[RunOptions]
    ) -> RunRecord:
        """Run a flow until it finishes or needs a person, and return its record. This is `start` and then `wait`."""
        return await self.wait(await self.start(flow, inputs, **options))

    async def wait(self, id: str, *, through_requests: bool = False) -> RunRecord:
        """Wait until the run finishes or, unless `through_requests`, needs a person. Take it over if its host dies."""
        with self._store.runs.watch(id) as status_changed:
            waiter = RunWaiter(
                id, status_changed, self._gateway, self._liveness, self._reader, self._controller, self._reconciler
            )
            record = await waiter.wait_for_record(through_requests=through_requests)
        if record.batch is not None and record.finished is not None and self._on_row_finished is not None:
            await self._on_row_finished(record)
        return record

    async def take_over(self, id: str, *, max_cost: float | None = None, max_tokens: int | None = None) -> None:
        """Start executing a run that has no worker, optionally with a new budget, without waiting for it.

        A paused run stays paused.
        """
        limits = BudgetLimits(max_cost, max_tokens)
        limits.validate()
        run = await self._reader.get_run(id)
        await self._controller.check_resumable(run)
        if run.finished is not None and self._gateway.is_server_running():
            with suppress(SetupError, Conflict):
                await self._reconciler.terminate_reset_workflow(run)
        if run.finished is None and limits.is_set:
            await self._answerer.raise_budget(run, limits)
        await self._controller.take_over(run)

    async def request_cancel(self, id: str) -> None:
        """Ask a run to stop and undo its work, without waiting. For a finished run, start its pending undos."""
        await self._controller.cancel(await self._reader.get_run(id))

    async def cancel(self, id: str) -> RunRecord:
        """Stop a run, wait until its completed work is undone, and return its record."""
        await self.request_cancel(id)
        return await self.wait(id)

    async def answer(
        self,
        id: str,
        request: str | None = None,
        *,
        approved: bool,
        arguments: dict[str, Any] | None = None,
        data: Any = None,
        comment: str | None = None,
    ) -> None:
        """Answer a request without waiting for the run. Repeating the same answer has no effect.

        `request` is the request's id or its node's path, and may be omitted if the run has only one request.
        """
        run = await self._reader.get_run(id)
        await self._controller.check_resumable(run)
        answer = ApprovalAnswer(approved=approved, arguments=arguments, data=data, comment=comment)
        await self._answerer.answer_request(run, request, answer)
        await self._controller.take_over(run)

    async def approve(
        self,
        id: str,
        request: str | None = None,
        *,
        arguments: dict[str, Any] | None = None,
        data: Any = None,
        comment: str | None = None,
    ) -> RunRecord:
        """Approve a request, optionally with edited tool `arguments` or an approval's `data`, and wait for the run."""
        await self.answer(id, request, approved=True, arguments=arguments, data=data, comment=comment)
        return await self.wait(id)

    async def reject(self, id: str, request: str | None = None, *, comment: str | None = None) -> RunRecord:
        """Reject a request, and wait for the run."""
        await self.answer(id, request, approved=False, comment=comment)
        return await self.wait(id)

    async def cancel_and_take_over(self, run_id: str) -> None:
        """Request cancellation, and execute the undos in this process if the run has no worker.

        Unlike `take_over`, this does not check API keys, which a cancellation does not need.
        """
        await self.request_cancel(run_id)
        await self._controller.take_over(await self._reader.get_run(run_id))

    async def has_finished(self, run_id: str) -> bool:
        """Return whether the run has finished. A run that was terminated in Temporal is first recorded as finished."""
        await self._queries.reconcile_if_server_running([await self._reader.get_run(run_id)])
        run = await self._reader.get_run(run_id)
        return run.finished is not None

    async def get_compiled_flow(self, run_id: str) -> CompiledFlow:
        """Return the flow as it was when the run started."""
        run = await self._reader.get_run(run_id)
        activity_services = await self._activity_services.get()
        return await activity_services.get_compiled_flow(run.snapshot)

    async def _check_same_run(
        self, run: StoredRun, flow_name: str, inputs: Mapping[str, Any], input_names: Iterable[str]
    ) -> None:
        """Raise Conflict unless `run` has this flow, and the values in `inputs` for `input_names`."""
        activity_services = await self._activity_services.get()
        stored_inputs = await load_inputs(self._store, activity_services.secret_vault, run)
        advice = "choose another id, or use `resume` or `rerun`"
        if run.flow != flow_name:
            raise Conflict(f"{run.id} is the id of a run of the flow {run.flow}; {advice}")
        if any(stored_inputs.get(name) != inputs[name] for name in input_names):
            raise Conflict(f"{run.id} is the id of a run with other inputs; {advice}")
