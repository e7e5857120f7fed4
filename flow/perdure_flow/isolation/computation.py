"""Cost accounting and isolation, which keep templates, schemas and regular expressions from blocking the event loop.

Work whose cost is known to be small runs inline. All other work runs in a helper process, through `run_isolated`.
Its callers are synchronous, so under `run_suspendable` it suspends their entire stack while the event loop continues.

Cost is counted in units of about 5 ns: one for a character, and `ITEM_COST` for an item of a list or an object.
"""

from collections.abc import Awaitable, Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
lazy import asyncio

lazy import greenback

from perdure_flow.errors import StepError
lazy from perdure_flow.isolation.helper_process import HelperJob

ITEM_COST = 200
MAX_INLINE_COST = 4_000_000
MAX_CPU_SECONDS = 10
MAX_STEP_COST = 2_000_000_000
# A computation times out this long before its step, but may always use this fraction of the remaining time.
_TIMEOUT_MARGIN_SECONDS = 1
_MIN_TIMEOUT_FRACTION = 0.8

_COLLECTIONS: tuple[Any, ...] = (list, dict, tuple, set, range, type({}.keys()), type({}.values()), type({}.items()))


@dataclass
class _Budget:
    get_remaining_seconds: Callable[[], float | None]
    total_cost: int = 0
    cost_since_yield: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


async def run_suspendable[T](work: Awaitable[T], get_remaining_seconds: Callable[[], float | None] | None = None) -> T:
    """Await `work`, whose calls of `run_isolated` then let the event loop continue. Each new task needs its own call.

    A computation fails with `limit` shortly before `get_remaining_seconds()` reaches 0, so that it is not retried.
    """

    async def await_work() -> T:
        return await work

    inherited_budget = _budget.get() if get_remaining_seconds is None else None
    token = _budget.set(inherited_budget or _Budget(get_remaining_seconds or (lambda: None)))
    try:
        return await greenback.with_portal_run(await_work)
    finally:
        _budget.reset(token)


async def call_suspendable[T](function: Callable[..., T], *arguments: Any) -> T:
    """Call a synchronous function that renders or validates, as `run_suspendable` awaits a coroutine."""

    async def call_function() -> T:
        return function(*arguments)

    return await run_suspendable(call_function())


def run_isolated[T](
    function: Callable[..., T], *arguments: Any, key: Hashable, subject: str, cpu_seconds: float = MAX_CPU_SECONDS
) -> T:
    """Return `function(*arguments)` from a helper process. Raises StepError, of type `limit` if a limit is exceeded.

    `key` identifies the template, schema or pattern, and `subject` names the work in error messages.
    """
    budget = _budget.get()
    timeout_seconds = budget.get_remaining_seconds() if budget else None
    if timeout_seconds is not None:
        timeout_seconds = max(timeout_seconds * _MIN_TIMEOUT_FRACTION, timeout_seconds - _TIMEOUT_MARGIN_SECONDS)
    job = HelperJob(function, arguments, key, subject, cpu_seconds)
    try:
        result: T
        if budget and greenback.has_portal():
            result = greenback.await_(asyncio.wait_for(asyncio.wrap_future(job.future), timeout_seconds))
        else:
            result = job.future.result(timeout_seconds)
    except TimeoutError:
        raise StepError("limit", f"{subject} cannot finish within the step's timeout") from None
    finally:
        job.cancel()
    record_cost(job.result_byte_count)
    return result


def record_cost(cost: int) -> None:
    """Add one computation's `cost` to its step's, and yield to the event loop whenever many small ones add up."""
    if (budget := _budget.get()) is None:
        return
    budget.total_cost += cost
    if budget.total_cost > MAX_STEP_COST:
        raise StepError("limit", f"the step's templates and schemas exceeded the limit of {MAX_STEP_COST // 10**9} GB")
    budget.cost_since_yield += cost
    if budget.cost_since_yield > MAX_INLINE_COST and greenback.has_portal():
        budget.cost_since_yield = 0
        greenback.await_(asyncio.sleep(0))


def measure_cost(value: Any, max_cost: int = MAX_INLINE_COST) -> int:
    """Return the cost of one pass over `value`. Counting stops once it exceeds `max_cost`."""
    cost = 0
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            cost += len(item)
        elif isinstance(item, int):
            cost += item.bit_length()
        elif isinstance(item, _COLLECTIONS):
            cost += len(item) * ITEM_COST
            if cost > max_cost:
                break
            pending += item
            if isinstance(item, dict):
                pending += item.values()
    return cost
