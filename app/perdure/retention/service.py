"""`RetentionService`: deletes old runs and batches."""

import asyncio
import time
from datetime import timedelta

from perdure.records import Record
from perdure_flow.errors import UsageError
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure_store.pruner import GRACE_PERIOD_SECONDS, PruneCandidates, Pruner


class Pruned(Record):
    """The counts of what `prune` deleted, or would delete."""

    runs: int
    """The number of runs, excluding the rows of batches."""
    batches: int
    values: int
    """The number of large values and files."""
    value_bytes: int


class RetentionService:
    def __init__(self, store: Store, gateway: WorkflowGateway) -> None:
        self._store = store
        self._gateway = gateway

    async def prune(self, older_than: timedelta, *, flow: str | None = None, dry_run: bool = False) -> Pruned:
        """Delete the runs and batches that finished more than `older_than` ago, and the values that only they used.

        Threads, prompts and unfinished work are kept. With `dry_run`, only count what would be deleted.
        """
        if older_than < timedelta(0):
            raise UsageError(f"older_than cannot be negative: {older_than}")
        now = time.time()
        finished_before = now - older_than.total_seconds()
        pruner = Pruner(self._store.database, finished_before, flow)
        candidates = await asyncio.to_thread(pruner.find_candidates)
        referenced_digests, missing_history_since = await self._scan_live_histories(pruner, now)
        if not dry_run:
            if candidates.workflows:
                await self._gateway.delete_histories(candidates.workflows, finished_before)
            await asyncio.to_thread(pruner.delete_candidates, candidates)

        touched_before = min(finished_before, missing_history_since - GRACE_PERIOD_SECONDS)
        # In a dry run the candidates are still stored, so their references must be ignored.
        ignored = candidates if dry_run else PruneCandidates([], [], [])
        blob_sizes = await asyncio.to_thread(
            pruner.find_unreferenced_blobs, touched_before, referenced_digests, ignored
        )
        if not dry_run:
            await asyncio.to_thread(pruner.delete_unreferenced, list(blob_sizes), touched_before)
            await asyncio.to_thread(pruner.vacuum)
        return Pruned(
            runs=len(candidates.runs),
            batches=len(candidates.batches),
            values=len(blob_sizes),
            value_bytes=sum(blob_sizes.values()),
        )

    async def _scan_live_histories(self, pruner: Pruner, now: float) -> tuple[set[str], float]:
        """Return the blob digests in the histories of live workflows, which the store may not otherwise reference.

        Also return the creation time of the oldest live workflow whose history is missing, or `now` if there is none.
        """
        referenced_digests: set[str] = set()
        missing_history_since = now
        for workflow_id, created in await asyncio.to_thread(pruner.list_live_workflows, now):
            digests = await self._gateway.find_referenced_digests(workflow_id, self._store.database)
            if digests is None:
                missing_history_since = min(missing_history_since, created)
            else:
                referenced_digests |= digests
        return referenced_digests, missing_history_since
