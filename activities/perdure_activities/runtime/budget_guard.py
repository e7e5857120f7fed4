"""Pausing calls when a budget is exhausted, a batch's provider has an outage, or a batch's rows keep failing."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from cachetools import LRUCache

from perdure_activities.runtime import outage_detector
from perdure_activities.runtime.outage_detector import OutageDetector
from perdure_activities.runtime.row_streak_detector import RowStreakDetector, get_row_number
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, RunInfo
from perdure_flow.errors import StepError
from perdure_store.rows import StoredBudget
lazy from perdure_activities.models import ModelRequest, ModelUsage
lazy from perdure_activities.models.endpoint import resolve_endpoint
lazy from perdure_activities.models.prices import has_price
lazy from perdure_activities.runtime.step import Step

_BUDGET_TTL_SECONDS = 0.25
"""How long a worker may use a budget that it has read from the store."""
_MAX_TRACKED_BUDGETS = 4096


class CallPaused(Exception):
    """The call was not made, or does not count. It is made again when its run or batch is resumed."""

    def __init__(self, kind: ops.RequestKind, message: str, epoch: int) -> None:
        self.question: ops.Question = {"kind": kind, "message": message, "epoch": epoch}


@dataclass
class _BudgetTracker:
    """This worker's view of the budget and the failures of one run or batch."""

    budget_id: str
    """The id of the run or the batch."""
    row_streak_detector: RowStreakDetector
    outage_detector: OutageDetector = field(default_factory=OutageDetector)
    budget: StoredBudget | None = None
    budget_read_at: float = 0
    admission_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    in_flight_count: int = 0
    unaccounted_count: int = 0
    """The number of calls whose cost `budget` may not include yet."""
    call_completed: asyncio.Event = field(default_factory=asyncio.Event)
    streak_checked_at: float = 0
    """When a side effect last found that the batch was not paused."""

    def release_call(self) -> None:
        self.in_flight_count -= 1
        self.call_completed.set()


class BudgetGuard:
    def __init__(self) -> None:
        self._trackers: LRUCache[str, _BudgetTracker] = LRUCache(_MAX_TRACKED_BUDGETS)

    @asynccontextmanager
    async def guard_model_call(self, step: Step, request: ModelRequest) -> AsyncIterator[None]:
        """Wait until the budget admits a model call, and charge it the usage that the block adds to `step.call.usage`.

        Raises CallPaused if the call may not be made.
        """
        step.model_request = request
        if step.run.batch is None and not step.run.budgeted:
            yield
            return
        tracker = self._get_tracker(step.run.batch or step.run.id)
        with step.suspend_timeout():
            budget = await _admit_call(step, tracker, request)
        usage_before = replace(step.call.usage)
        started_at = time.time()
        if step.run.batch is not None:
            tracker.outage_detector.record_start(step, started_at)
            step.on_last_failure = lambda failure: _pause_if_outage(step, tracker, request, failure, budget.epoch)
        try:
            yield
            tracker.outage_detector.record_success(step, request, started_at)
        finally:
            if step.call.usage == usage_before:
                tracker.release_call()
            else:
                spend_write = step.store.budgets.build_spend_write(tracker.budget_id, step.call.usage - usage_before)
                step.accounting_writes.append(spend_write)
                # The call is in flight until its usage is committed, which is the last action of the activity's task.
                activity_task = asyncio.current_task()
                assert activity_task is not None
                activity_task.add_done_callback(lambda _: tracker.release_call())

    def record_failed_run(self, run: RunInfo, failure: Failure) -> None:
        """Count the failure of a batch's row towards a streak."""
        if run.batch is not None and (row_number := get_row_number(run.id)) is not None:
            tracker = self._get_tracker(run.batch)
            if not tracker.outage_detector.is_row_specific(failure):
                tracker.row_streak_detector.record_failure(row_number, run.retry, failure)

    def has_batch_spent(self, step: Step) -> bool:
        """Return whether the step is a model call of a batch that has already paid for a call."""
        if step.run.batch is None or step.model_request is None:
            return False
        tracker = self._get_tracker(step.run.batch)
        return tracker.outage_detector.has_succeeded(step.model_request) or bool(
            tracker.budget and tracker.budget.calls
        )

    async def check_batch_pause(self, step: Step) -> None:
        """Raise CallPaused before a call if a person, or a streak of failed rows, has paused the step's batch."""
        if step.run.batch is None or step.is_compensation:
            return
        tracker = self._get_tracker(step.run.batch)
        failure = tracker.row_streak_detector.pop_streak(step.run.retry)
        # `guard_model_call` checks a model call for every kind of pause.
        is_checked = step.node.kind == "model" or time.monotonic() < tracker.streak_checked_at + _BUDGET_TTL_SECONDS
        if failure is None and is_checked:
            return
        budget = await _load_budget(step, tracker)
        if failure is not None:
            # After a resume, the error that caused the pause only fails its rows.
            was_accepted = budget.epoch and await tracker.row_streak_detector.has_failed_earlier(step.store, failure)
            if not was_accepted:
                row_count = outage_detector.MAX_IDENTICAL_FAILURES
                message = f"{row_count} consecutive rows failed with the same error: {failure.message}"
                raise await _record_pause(step, tracker, "streak", message, budget.epoch, failure.type)
        if (pause := _find_pause(step, budget)) and pause.question["kind"] in ("streak", "manual"):
            raise pause
        tracker.streak_checked_at = time.monotonic()

    def _get_tracker(self, budget_id: str) -> _BudgetTracker:
        tracker = self._trackers.get(budget_id)
        if tracker is None:
            tracker = self._trackers[budget_id] = _BudgetTracker(budget_id, RowStreakDetector(budget_id))
        return tracker


async def _admit_call(step: Step, tracker: _BudgetTracker, request: ModelRequest) -> StoredBudget:
    """Wait until the budget can cover one more call, and return it. Raises CallPaused if it is paused or exhausted."""
    async with tracker.admission_lock:
        while True:
            is_stale = time.monotonic() > tracker.budget_read_at + _BUDGET_TTL_SECONDS
            if tracker.budget is None or step.input.redo or is_stale:
                tracker.call_completed.clear()
                tracker.budget_read_at = time.monotonic()
                tracker.unaccounted_count = tracker.in_flight_count
                tracker.budget = await _load_budget(step, tracker)
            budget = tracker.budget
            if pause := _find_pause(step, budget):
                raise pause
            if message := _describe_exhausted_limit(budget):
                raise await _record_pause(step, tracker, "budget", message, budget.epoch)
            if budget.max_cost is not None:
                await _require_price(request)
            if not _can_exhaust_budget(budget, tracker.unaccounted_count):
                tracker.in_flight_count += 1
                tracker.unaccounted_count += 1
                return budget
            if tracker.in_flight_count:
                await tracker.call_completed.wait()
            tracker.budget_read_at = 0


def _find_pause(step: Step, budget: StoredBudget) -> CallPaused | None:
    pause = step.store.database.decode_json(budget.pause)
    return None if pause is None else CallPaused(pause["kind"], pause["message"], budget.epoch)


async def _load_budget(step: Step, tracker: _BudgetTracker) -> StoredBudget:
    budget = await step.store.budgets.get(tracker.budget_id)
    assert budget is not None
    return budget


async def _pause_if_outage(
    step: Step, tracker: _BudgetTracker, request: ModelRequest, failure: Failure, epoch: int
) -> None:
    """Raise CallPaused unless `failure` is specific to the step's row."""
    detector = tracker.outage_detector
    if reason := await detector.find_pause_reason(step, request, failure, lambda usage: add_probe_usage(step, usage)):
        raise await _record_pause(step, tracker, "outage", reason, epoch, failure.type)


def add_probe_usage(step: Step, usage: ModelUsage) -> None:
    """Charge a probe to the step's call, and to the budget of its run or batch."""
    usage_before = replace(step.call.usage)
    step.call.usage.add_call(usage["prompt_tokens"], usage["completion_tokens"], usage["cost"])
    budget_id = step.run.batch or step.run.id
    step.accounting_writes.append(step.store.budgets.build_spend_write(budget_id, step.call.usage - usage_before))


async def _record_pause(
    step: Step, tracker: _BudgetTracker, kind: ops.RequestKind, message: str, epoch: int, error_type: str | None = None
) -> CallPaused:
    """Pause the step's batch, if it has one, and return the exception to raise."""
    if step.run.batch is not None:
        notifier = step.services.notifier
        writes = await notifier.build_batch_pause_writes(step.run.batch, epoch, kind, message, error_type)
        await step.store.budgets.pause(step.run.batch, epoch, kind, message, error_type, writes)
        tracker.budget_read_at = 0
        tracker.streak_checked_at = 0
    return CallPaused(kind, message, epoch)


async def _require_price(request: ModelRequest) -> None:
    if not await has_price(resolve_endpoint(request.config, request.providers, request.environment)):
        message = f"cannot enforce max_cost: the price of {request.config.model} is not known; use max_tokens"
        raise StepError("limit", message)


def _can_exhaust_budget(budget: StoredBudget, unaccounted_count: int) -> bool:
    """Return whether the calls that `budget` does not include yet may exhaust it.

    They are expected to cost the average of the earlier calls, so that concurrent calls do not overrun the budget.
    """
    if not unaccounted_count or (budget.max_cost is None and budget.max_tokens is None):
        return False
    return not budget.calls or _describe_exhausted_limit(budget, unaccounted_count) is not None


def _describe_exhausted_limit(budget: StoredBudget, extra_call_count: int = 0) -> str | None:
    """Return a message about the limit that is reached after `extra_call_count` more average calls, if any is."""
    growth_factor = 1 + extra_call_count / max(budget.calls, 1)
    token_count = budget.prompt_tokens + budget.completion_tokens
    if budget.max_cost is not None and budget.cost * growth_factor >= budget.max_cost:
        return f"the budget of ${budget.max_cost:g} is spent (${budget.cost:.4f}); resume with a higher max_cost"
    if budget.max_tokens is not None and token_count * growth_factor >= budget.max_tokens:
        return f"the budget of {budget.max_tokens:,} tokens is spent ({token_count:,}); resume with a higher max_tokens"
    return None
