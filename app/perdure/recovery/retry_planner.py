"""`RetryPlanner`: selects the runs and batches that a retry resumes, reruns, continues or skips."""

import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, get_args

from perdure.batches.service import BatchService
from perdure.records import BatchRecord, RowStatus, RunError, RunStatus, RunSummary
from perdure.recovery.retry_breaker import FailureGroup
from perdure.recovery.retry_ids import is_derived_rerun_id
from perdure.recovery.retry_records import RetryAction, RetryItem
from perdure.runs.queries import RunQueryService
from perdure.runs.scope import RunScope
from perdure_flow.errors import ErrorType, format_suggestion
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import StoredBatch, StoredRunSummary
from perdure_store.store import Store

_PAGE_SIZE = 5000


@dataclass(frozen=True)
class RetryFilter:
    flow: str | None = None
    since: timedelta | None = None
    error: str | None = None
    status: Literal["paused", "failed"] | None = None


@dataclass
class RetryCandidate:
    item: RetryItem
    stored: StoredRunSummary | StoredBatch
    """What to resume or rerun, as it was when it was selected."""
    group: FailureGroup


class RetryPlanner:
    def __init__(self, store: Store, scope: RunScope | None, queries: RunQueryService, batches: BatchService) -> None:
        self._store = store
        self._scope = scope
        self._queries = queries
        self._batches = batches

    async def select_candidates(self, retry_filter: RetryFilter) -> list[RetryCandidate]:
        """Return the matching runs and then the matching batches, in the order in which to start them."""
        resumed_ids = await self._store.retries.list_resumed_ids()
        # An interrupted run has no error any longer, so only the flow's name can select it.
        summaries = [
            summary
            for summary in await self._list_runs(RetryFilter(retry_filter.flow), "interrupted")
            if summary.id in resumed_ids or (summary.origin is not None and is_derived_rerun_id(summary.id))
        ]
        for status in ("paused", "failed"):
            if retry_filter.status in (None, status):
                summaries += await self._list_runs(retry_filter, status)
        summaries_by_id = {summary.id: summary for summary in summaries}
        runs = await self._store.retries.list_runs_without_rerun(list(summaries_by_id))
        # The runs that earlier retries could not recover come last, so that they do not keep stopping the others.
        runs.sort(key=lambda run: (summaries_by_id[run.id].status != "interrupted", run.epoch or 0, run.created))
        candidates = [await self._build_run_candidate(summaries_by_id[run.id], run) for run in runs]
        return candidates + await self._select_batches(retry_filter, resumed_ids)

    async def find_skip_reason(self, run: StoredRunSummary) -> str | None:
        """Return why a rerun of the failed `run` would repeat or disturb later work, or None if it would not."""
        if reruns := await self._store.retries.list_reruns(run.id, run.created):
            return f"it has been rerun as {reruns[0].id}"
        if run.thread is not None and await self._store.retries.has_later_turn(run.thread, run.created):
            return "its thread has a later turn; `perdure rerun` runs it anyway"
        if (later_id := await self._find_later_equivalent_rerun(run)) is not None:
            return f"{later_id} is a later rerun of the same work"
        return None

    async def describe_empty_selection(self, retry_filter: RetryFilter) -> str:
        """Return why nothing matches `retry_filter`, with the closest name if its flow or error type is unknown."""
        flow_names = await self._store.retries.list_flow_names(await self._build_snapshot_filter())
        if retry_filter.flow is not None and retry_filter.flow not in flow_names:
            quoted_name = repr(truncate_for_message(retry_filter.flow, MAX_IDENTIFIER_LENGTH))
            return f"No run has the flow name {quoted_name}{format_suggestion(retry_filter.flow, flow_names)}"
        if retry_filter.error is None:
            return "No paused run matches, and no failed run that has no rerun yet."
        candidates = await self.select_candidates(
            RetryFilter(retry_filter.flow, retry_filter.since, None, retry_filter.status)
        )
        error_types = sorted({candidate.group.error_type for candidate in candidates if candidate.group.error_type})
        message = f"No run to retry has the error type {truncate_for_message(retry_filter.error)!r}"
        if retry_filter.error in get_args(ErrorType):
            return f"{message}; the others have {', '.join(error_types)}" if error_types else message
        suggestion = format_suggestion(retry_filter.error, error_types)
        return message + (suggestion or format_suggestion(retry_filter.error, get_args(ErrorType)))

    async def _list_runs(self, retry_filter: RetryFilter, status: RunStatus) -> list[RunSummary]:
        summaries: list[RunSummary] = []
        while True:
            page = await self._queries.list_runs(
                flow=retry_filter.flow,
                status=status,
                since=retry_filter.since,
                error=retry_filter.error,
                limit=_PAGE_SIZE,
                before=summaries[-1].id if summaries else None,
            )
            summaries += page
            if len(page) < _PAGE_SIZE:
                return summaries

    async def _build_run_candidate(self, summary: RunSummary, run: StoredRunSummary) -> RetryCandidate:
        item = RetryItem(
            id=run.id, kind="run", flow=run.flow, action="resume", error=summary.error, message=summary.reason
        )
        if summary.status == "interrupted":
            item.action = "continue"
        elif summary.status == "failed":
            item.action = "rerun"
            if (reason := await self.find_skip_reason(run)) is not None:
                item.mark_skipped(reason)
        return RetryCandidate(item, run, FailureGroup(run.flow, summary.error.type if summary.error else None))

    async def _find_later_equivalent_rerun(self, run: StoredRunSummary) -> str | None:
        """Return the id of a later rerun of one of the ancestors of `run` that has the same inputs, if there is one."""
        if run.origin is None or (descendant := await self._store.runs.get(run.id)) is None:
            return None
        decode_json = self._store.database.decode_json
        inputs = decode_json(descendant.inputs)
        while descendant.origin is not None:
            ancestor = await self._store.runs.get(descendant.origin)
            if ancestor is not None and ancestor.created >= descendant.created:
                return None  # The ancestor was pruned, and another run has its id.
            for rerun in await self._store.retries.list_reruns(descendant.origin, run.created):
                if decode_json(rerun.inputs) == inputs:
                    return rerun.id
            if ancestor is None:
                return None
            descendant = ancestor
        return None

    async def _select_batches(self, retry_filter: RetryFilter, resumed_ids: set[str]) -> list[RetryCandidate]:
        snapshot_filter = await self._build_snapshot_filter()
        candidates = []
        for batch_id in await self._store.retries.list_incomplete_batch_ids(retry_filter.flow, snapshot_filter):
            batch = await self._store.batches.get(batch_id)
            if batch is None:
                continue
            record = await self._batches.get_record(batch_id)
            if record.status == "interrupted" and batch_id in resumed_ids:
                candidates.append(_build_batch_candidate(batch, "continue", None))
            elif candidate := await self._match_batch(batch, record, retry_filter):
                candidates.append(candidate)
        return candidates

    async def _match_batch(
        self, batch: StoredBatch, record: BatchRecord, retry_filter: RetryFilter
    ) -> RetryCandidate | None:
        if record.status not in ("paused", "failed") or retry_filter.status not in (None, record.status):
            return None
        pause = self._store.database.decode_json(batch.pause) or {}
        if retry_filter.since is not None:
            stop_time = max(pause.get("time", 0), await self._store.retries.get_last_row_time(batch.id))
            if stop_time < time.time() - retry_filter.since.total_seconds():
                return None
        errors = await self.list_batch_errors(batch, "paused" if record.status == "paused" else "failed")
        error = next((error for error in errors if retry_filter.error in (None, error.type)), None)
        if error is None and retry_filter.error is not None:
            return None
        candidate = _build_batch_candidate(batch, "resume", error)
        candidate.item.message = record.message
        if record.status == "failed":
            candidate.item.mark_skipped(f"it has failed rows; to run them: perdure resume {batch.id} --retry-failed")
        elif pause.get("kind") == "budget":
            candidate.item.mark_skipped(f"{record.message}; `perdure resume` can raise its budget")
        return candidate

    async def list_batch_errors(self, batch: StoredBatch, row_status: RowStatus) -> list[RunError]:
        """Return the error that has paused `batch`, if any, and those of its first rows that have `row_status`."""
        errors = [row.error for row in await self._batches.list_rows(batch.id, status=row_status) if row.error]
        pause = self._store.database.decode_json(batch.pause)
        if pause is not None and pause.get("type"):
            errors.insert(0, RunError(type=pause["type"], message=pause["message"], attempts=0))
        return errors

    async def _build_snapshot_filter(self) -> SnapshotFilter | None:
        return None if self._scope is None else await self._scope.build_snapshot_filter()


def _build_batch_candidate(batch: StoredBatch, action: RetryAction, error: RunError | None) -> RetryCandidate:
    item = RetryItem(id=batch.id, kind="batch", flow=batch.flow, action=action, error=error)
    return RetryCandidate(item, batch, FailureGroup(batch.flow, error.type if error else None))
