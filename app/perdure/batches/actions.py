"""Recording who resumes, retries or cancels a batch. A call that would change nothing is not recorded."""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager, nullcontext

from perdure.access.actors import record_attempt
from perdure.executions.options import BudgetLimits
from perdure_store.rows import StoredBatch
from perdure_store.store import Store


@asynccontextmanager
async def record_resumption(
    store: Store,
    batch: StoredBatch,
    limits: BudgetLimits,
    *,
    retry_failed: bool,
    resumes_rows: bool = True,
    has_edited_flow: bool = False,
) -> AsyncGenerator[None]:
    """Record the block as a `retry` or a `resume`, unless it only attaches to the batch or takes it over."""
    has_effect = retry_failed or has_edited_flow or limits.is_set or batch.pause is not None
    if resumes_rows and not has_effect:
        has_effect = (await store.batch_rows.count_by_status(batch.id)).paused > 0
    attempt = record_attempt(
        store,
        "retry" if retry_failed else "resume",
        batch,
        max_cost=limits.max_cost,
        max_tokens=limits.max_tokens,
        edited_flow=has_edited_flow or None,
    )
    async with attempt if has_effect else nullcontext():
        yield


@asynccontextmanager
async def record_cancellation(store: Store, batch: StoredBatch) -> AsyncGenerator[None]:
    progress = await store.batch_rows.get_progress(batch.id)
    async with record_attempt(store, "cancel", batch) if progress.has_unfinished_rows else nullcontext():
        yield
