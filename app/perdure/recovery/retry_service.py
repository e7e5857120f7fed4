"""`RetryService`: the client's operation that recovers many paused and failed runs."""

from datetime import timedelta
from typing import Literal

from perdure.batches.service import MAX_CONCURRENCY, BatchService
from perdure.recovery.retry_records import RetryRecord
from perdure.reruns.service import RerunService
from perdure.runs.pause_service import PauseService
from perdure.runs.queries import RunQueryService
from perdure.runs.scope import RunScope
from perdure.runs.service import RunService
from perdure_flow.errors import UsageError
from perdure_store.store import Store
lazy from perdure.recovery.retry_executor import RetryExecutor, ThreadClaimer
lazy from perdure.recovery.retry_job import RetryJob
lazy from perdure.recovery.retry_planner import RetryFilter, RetryPlanner


class RetryService:
    def __init__(
        self,
        *,
        store: Store,
        scope: RunScope | None,
        queries: RunQueryService,
        runs: RunService,
        pauses: PauseService,
        reruns: RerunService,
        batches: BatchService,
    ) -> None:
        self._store = store
        self._runs = runs
        self._pauses = pauses
        self._reruns = reruns
        self._batches = batches
        self._planner = RetryPlanner(store, scope, queries, batches)

    async def retry(
        self,
        *,
        flow: str | None = None,
        since: timedelta | None = None,
        error: str | None = None,
        status: Literal["paused", "failed"] | None = None,
        concurrency: int | None = None,
        dry_run: bool = False,
    ) -> RetryRecord:
        """Resume each matching paused run or batch, rerun each matching failed run that has no rerun, and wait.

        The filters are those of `runs`. Runs start one at a time, and then up to `concurrency` at once while they
        succeed. The retry stops early if an error persists. With `dry_run`, only list what would be retried.
        """
        job = await self.create_job(RetryFilter(flow, since, error, status), concurrency)
        if not dry_run:
            await job.run()
        return job.build_record()

    async def create_job(
        self,
        retry_filter: RetryFilter,
        concurrency: int | None,
        *,
        claim_thread: ThreadClaimer | None = None,
        writes_results: bool = True,
    ) -> RetryJob:
        """Select what to retry, and return the job without starting it. `RetryExecutor` explains the keywords."""
        if concurrency is not None and not 1 <= concurrency <= MAX_CONCURRENCY:
            raise UsageError(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {concurrency}")
        if retry_filter.status not in (None, "paused", "failed"):
            raise UsageError(f"status must be 'paused' or 'failed', not {retry_filter.status!r}")
        for name, value in (("flow", retry_filter.flow), ("error", retry_filter.error)):
            # An unset shell variable must not select every run.
            if value == "":
                raise UsageError(f"{name} is empty; omit it to retry the runs of every {name}")
        candidates = await self._planner.select_candidates(retry_filter)
        executor = RetryExecutor(
            store=self._store,
            planner=self._planner,
            runs=self._runs,
            pauses=self._pauses,
            reruns=self._reruns,
            batches=self._batches,
            claim_thread=claim_thread,
            writes_results=writes_results,
        )
        messages = [] if candidates else [await self._planner.describe_empty_selection(retry_filter)]
        return RetryJob(candidates, executor, concurrency, messages)
