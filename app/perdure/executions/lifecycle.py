"""The lifecycle that runs and batches share: id checks, takeover, cancellation and the delivery of answers."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from perdure.lazy_resource import LazyResource
from perdure_flow.errors import Conflict
from perdure_store.rows import StoredRequest, StoredRunSummary
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway, translate_rpc_errors
lazy from perdure_worker.host import Host

type ExecutionKind = Literal["run", "batch"]
_ROLLBACK_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Execution:
    """An unfinished run or batch, and the workflows and task queues that execute it."""

    kind: ExecutionKind
    id: str
    host_id: str | None
    workflow_ids: Sequence[str]
    task_queues: Collection[str]

    @classmethod
    def from_run(cls, run: StoredRunSummary) -> Self:
        return cls("run", run.id, run.host, [run.workflow], [run.queue])


class ExecutionLifecycle:
    def __init__(self, store: Store, gateway: WorkflowGateway, host: LazyResource[Host]) -> None:
        self._store = store
        self._gateway = gateway
        self._host = host

    async def check_id_collision(self, kind: ExecutionKind, execution_id: str | None) -> None:
        """Raise Conflict if the other kind of execution has this id. Runs and batches share Temporal's workflow ids."""
        other_kind: ExecutionKind = "batch" if kind == "run" else "run"
        if execution_id and await self._is_stored(other_kind, execution_id):
            raise Conflict(f"{execution_id} is the id of a {other_kind}; choose another id for the {kind}")

    async def check_no_orphan_workflow(self, execution_id: str) -> None:
        """Raise Conflict if Temporal has a running workflow with this id, and the store has no run or batch for it."""
        workflow = await self._gateway.describe(execution_id)
        if workflow is None or workflow.is_closed:
            return
        if not await self._is_stored("run", execution_id) and not await self._is_stored("batch", execution_id):
            raise Conflict(
                f"Temporal has a running workflow {execution_id} that is not in the store: the store was deleted, was"
                " restored from an older backup, or is a different store. Restore the matching store, or choose"
                " another id"
            )

    async def take_over(self, execution: Execution, reconcile: Callable[[], Awaitable[None]] | None = None) -> None:
        """Make this process the host of an execution whose host is dead, unless another process does so first.

        `reconcile` is awaited once this process serves the execution's task queues. If any step fails, the previous
        host is restored in the store. This host can try again even if that rollback fails too.
        """
        host = await self._host.get()
        repository = self._store.runs if execution.kind == "run" else self._store.batches
        try:
            if await repository.transfer_host(execution.id, execution.host_id, host.id):
                await _adopt_work(host, execution)
                if reconcile is not None:
                    await reconcile()
                await self.redeliver_answers(execution)
        except BaseException:
            host.incomplete_takeovers.add(execution.id)
            with suppress(Exception):
                rollback = repository.transfer_host(execution.id, host.id, execution.host_id)
                await asyncio.wait_for(rollback, _ROLLBACK_TIMEOUT_SECONDS)
            raise
        host.incomplete_takeovers.discard(execution.id)

    async def cancel(self, execution: Execution) -> None:
        """Record the cancellation in the store, and then send it to the execution's workflows.

        The store comes first, because Temporal gives a lost call to a new worker before the workflow can stop it.
        """
        await self._store.journal.record_cancellation(execution.id)
        await self.cancel_workflows(execution)

    async def cancel_workflows(self, execution: Execution) -> None:
        for workflow_id in execution.workflow_ids:
            if execution.kind == "run" and workflow_id != execution.id:
                await self._gateway.cancel_chunk_run(workflow_id, execution.id)
            else:
                await self._gateway.cancel(workflow_id)

    async def redeliver_answers(self, execution: Execution) -> None:
        """Send each stored answer that is still unsettled. The process that stored it may have died before sending."""
        if execution.kind == "run":
            requests = await self._store.approval_requests.list_undelivered(run_id=execution.id)
        else:
            requests = await self._store.approval_requests.list_undelivered(batch_id=execution.id)
        for request in requests:
            await self.deliver_answer(request.workflow, request)

    async def deliver_answer(self, workflow_id: str, request: StoredRequest) -> None:
        await self._gateway.send_answer(workflow_id, request.id, self._store.database.decode_json(request.answer))

    async def _is_stored(self, kind: ExecutionKind, execution_id: str) -> bool:
        repository = self._store.runs if kind == "run" else self._store.batches
        return await repository.get(execution_id) is not None


async def _adopt_work(host: Host, execution: Execution) -> None:
    for workflow_id in execution.workflow_ids:
        with translate_rpc_errors():
            await host.release_lost_work(workflow_id)
    for task_queue in execution.task_queues:
        await host.adopt_task_queue(task_queue)
