"""`RunQueryService`: the client's operations that read runs. None of them starts a worker or a Temporal server."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import timedelta

from perdure.records import CallRecord, Event, NodeRecord, Request, RunRecord, RunStatus, RunSummary
from perdure.runs.filters import RunFilter
from perdure.runs.reader import RunReader
from perdure.runs.reconciler import RunReconciler
from perdure_flow.errors import Conflict, SetupError
from perdure_store.repositories.events import EventData
from perdure_store.rows import StoredRun
from perdure_store.store import Store
from perdure_worker.settings import Settings
from perdure_worker.temporal.gateway import WorkflowGateway

_MAX_RECONCILED_RUNS = 100


class RunQueryService:
    def __init__(
        self, settings: Settings, store: Store, gateway: WorkflowGateway, reader: RunReader, reconciler: RunReconciler
    ) -> None:
        self._settings = settings
        self._store = store
        self._gateway = gateway
        self._reader = reader
        self._reconciler = reconciler

    async def get_record(self, id: str) -> RunRecord:
        """Return the run's record. This needs no worker."""
        run = await self._reader.get_run(id)
        if await self.reconcile_if_server_running([run]):
            run = await self._reader.get_run(id)
        return await self._reader.build_record(run)

    async def list_steps(self, id: str) -> dict[str, NodeRecord]:
        """Return the record of every node that has started, by path, including nodes in bodies and tool calls."""
        return await self._reader.list_steps(await self._reader.get_run(id))

    async def list_calls(self, id: str, node: str) -> list[CallRecord]:
        """Return each call of the node at the path `node`, with the exact request and the errors of its attempts."""
        run = await self._reader.get_run(id)
        return await self._reader.list_calls(run.id, node)

    async def list_runs(
        self,
        *,
        flow: str | None = None,
        status: RunStatus | None = None,
        thread: str | None = None,
        batch: str | None = None,
        since: timedelta | None = None,
        error: str | None = None,
        limit: int = 50,
        before: str | None = None,
    ) -> list[RunSummary]:
        """Return run summaries, newest first, starting after the run whose id is `before`.

        The rows of a batch are listed only if `batch` is that batch's id. `since` selects the runs that started,
        paused or finished within that time, and `error` those with that error type.
        """
        since_timestamp = None if since is None else time.time() - since.total_seconds()
        run_filter = RunFilter(flow, status, thread, batch, since_timestamp, error)
        summaries = await self._reader.list_summaries(run_filter, limit=limit, before=before)
        unfinished_runs = [
            await self._reader.get_run(summary.id)
            for summary in summaries[:_MAX_RECONCILED_RUNS]
            if summary.finished is None and summary.batch is None
        ]
        if await self.reconcile_if_server_running(unfinished_runs):
            return await self._reader.list_summaries(run_filter, limit=limit, before=before)
        return summaries

    async def list_open_requests(self, *, limit: int = 200, waits: bool = False) -> list[Request]:
        """Return all runs' open requests for a person or, with `waits`, those of `wait` nodes, oldest first."""
        return await self._reader.list_open_requests(limit, is_wait=waits)

    async def get_temporal_link(self, id: str) -> str | None:
        """Return the URL of the run's page in Temporal UI, or None if the UI is not running."""
        run = await self._reader.get_run(id)
        return self._settings.get_ui_link(run.workflow)

    async def stream_events(self, id: str, *, after: int = 0, through_requests: bool = False) -> AsyncGenerator[Event]:
        """Yield the run's stored events that follow the event id `after`, and then new events as they occur.

        The iteration ends when the run finishes or, unless `through_requests`, needs a person.
        """
        run = await self._reader.get_run(id)
        was_finished = run.finished is not None
        is_caught_up = False
        # An empty page marks the end of the events that are already stored.
        async with aclosing(self._store.events.watch(id, after)) as pages:
            async for page in pages:
                for event in page:
                    if "workflow" in event and await self._is_from_earlier_workflow(id, event):
                        continue
                    yield Event(**event)
                    if event["type"] == "run_finished":
                        return
                if not page:
                    if was_finished:
                        return
                    is_caught_up = True
                if through_requests or not is_caught_up:
                    continue
                may_be_waiting = not page or any(event["type"] in ("run_waiting", "run_paused") for event in page)
                if may_be_waiting and await self._is_waiting(id):
                    return

    async def reconcile_if_server_running(self, runs: Iterable[StoredRun]) -> bool:
        """Reconcile the unfinished `runs` with Temporal, and return whether their rows may have changed.

        Nothing is reconciled if the embedded server is stopped, because reading a run must never start a server.
        """
        unfinished_runs = [run for run in runs if run.finished is None]
        if not unfinished_runs or not self._gateway.is_server_running():
            return False

        async def reconcile(run: StoredRun) -> None:
            # A workflow that is lost or on another cluster is reported by the operations that change the run.
            with suppress(Conflict):
                await self._reconciler.reconcile(run)

        with suppress(SetupError):
            await asyncio.gather(*map(reconcile, unfinished_runs))
        return True

    async def _is_from_earlier_workflow(self, run_id: str, event: EventData) -> bool:
        """Return whether `event` is the end of a run that has since been reopened for its pending undos."""
        run = await self._reader.get_run(run_id)
        return bool(event["workflow"] != run.workflow)

    async def _is_waiting(self, run_id: str) -> bool:
        record = await self._reader.build_record(await self._reader.get_run(run_id))
        return record.status in ("waiting", "paused")
