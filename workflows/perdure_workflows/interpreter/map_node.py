"""Executing a map: its concurrency, the items that it reuses, and the failures that it tolerates."""

from dataclasses import replace

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import ITEM_INDEX_KEY, VALUE_KEY, Failure, Packed, StepResult
from perdure_flow.contracts.plan import RECOVERY_VERSION
from perdure_workflows.interpreter.composite_nodes import run_iteration
from perdure_workflows.interpreter.error_policy import tolerate_item_failure
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.interpreter.step_pauses import run_pausable_item_outputs
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.runtime.item_slots import ItemSlot, SlotPool
from perdure_workflows.runtime.task_group import TaskGroup
from perdure_workflows.state import BodyState

MAX_OPEN_REQUESTS = 10_000
"""While a run has this many open requests, its maps start no new items. Each waiting item is in the run's state."""


async def run_map_node(context: NodeContext) -> Packed:
    """Run the body for each item, with at most `concurrency` items that are not waiting for a person.

    Each item's outputs are saved in the store when it finishes, so the workflow's state has only the items in progress.
    """
    attempt = context.frame.work
    begin_result = await context.run_memoized_step(ops.MAP_BEGIN, attempt.memo)
    reused_ranges = await _reuse_items(context, begin_result)
    with context.token.create_child() as token:
        await _MapExecution(replace(context, token=token), begin_result).run_items(reused_ranges)
    extra: ops.MapCloseExtra = {"at": context.child_path_prefix, "count": attempt.count}
    if attempt.failed_indexes:
        extra["failed"] = sorted(attempt.failed_indexes)
    result = await context.run_local_step(ops.MAP_CLOSE.create_call(extra), values={})
    return result.output


class _MapExecution:
    def __init__(self, context: NodeContext, begin_result: StepResult) -> None:
        self._context = context
        self._attempt = context.frame.work
        self._items = begin_result.output
        self._control = ops.MAP_BEGIN.get_control(begin_result)
        self._tasks = TaskGroup(context.token, self._attempt)
        self._pool = SlotPool(context.node.concurrency or self._control["concurrency"], self._tasks.wake)
        self._releases_slots = context.run.plan.version >= RECOVERY_VERSION

    async def run_items(self, reused_ranges: dict[int, int]) -> None:
        """Run the items in progress and then the others. `reused_ranges` has the end of each range by its start."""
        attempt = self._attempt
        for index in list(attempt.bodies):
            self._start_item(index)
        while attempt.count < self._control["count"] and not self._context.token.is_cancelled:
            if attempt.count in reused_ranges:
                attempt.count = reused_ranges[attempt.count]
            elif self._can_start_item():
                attempt.bodies[attempt.count] = BodyState()
                self._start_item(attempt.count)
                attempt.count += 1
            else:
                await self._tasks.wait_for_any()
        await self._tasks.wait_for_all()

    def _can_start_item(self) -> bool:
        run = self._context.run
        if self._tasks and len(run.state.requests) >= MAX_OPEN_REQUESTS:
            return False
        return self._pool.has_free_slot and not (self._pool.held_count and run.scheduler.is_congested)

    def _start_item(self, index: int) -> None:
        slot = ItemSlot(self._pool, self._context.slot, self._attempt.bodies[index])
        context = replace(
            self._context,
            slot=slot if self._releases_slots else None,
            item_index=index,
            item_count=self._control["count"],
        )
        self._tasks.start_task(self._run_item(context, index, slot))

    async def _run_item(self, context: NodeContext, index: int, slot: ItemSlot) -> None:
        item_path = f"{context.child_path_prefix}[{index}]"
        item_state = self._attempt.bodies[index]
        try:
            await self._run_item_body(context, index, item_path)
            self._attempt.tolerated_count -= item_state.is_tolerated
        except ExecutionFailed as error:
            if not tolerate_item_failure(context):
                raise ExecutionFailed(self._mention_max_failures(error.failure)) from None
            item_state.failure = error.failure
            await self._record_item_failure(context, item_path, error.failure)
            self._attempt.failed_indexes.append(index)
        finally:
            slot.release()
        del self._attempt.bodies[index]

    async def _run_item_body(self, context: NodeContext, index: int, item_path: str) -> None:
        items = self._items
        item = {VALUE_KEY: items[VALUE_KEY][index]} if VALUE_KEY in items else {**items, ITEM_INDEX_KEY: index}
        values = await run_iteration(context, index, {**self._control.get("vars", {}), "item": item})

        async def save_outputs(skip_output: Packed | None) -> None:
            extra: ops.MapItemExtra = {"at": item_path}
            if skip_output is not None:
                extra["output"] = skip_output
            await context.run_local_step(ops.MAP_ITEM.create_call(extra), values=values)

        await run_pausable_item_outputs(context, item_path, save_outputs)

    async def _record_item_failure(self, context: NodeContext, item_path: str, failure: Failure) -> None:
        """Undo the item's finished steps, and save its error."""
        compensations = context.run.compensations
        compensations.add_pending_undos(await context.run.invoker.record_progress(sweep=item_path))
        await compensations.compensate_subtree(item_path, context.token)
        extra: ops.MapItemExtra = {"at": item_path, "error": failure.to_node_error(context.path)}
        await context.run_local_step(ops.MAP_ITEM.create_call(extra), values={})

    def _mention_max_failures(self, failure: Failure) -> Failure:
        max_failures = self._context.node.max_failures
        if max_failures is None:
            return failure
        message = f"{failure.message} (more items of {self._context.path} failed than its max_failures, {max_failures})"
        return failure.model_copy(update={"message": message})


async def _reuse_items(context: NodeContext, begin_result: StepResult) -> dict[int, int]:
    """Copy the reusable items of the run's origin, and return the end of each of their ranges by its start."""
    if not context.run.state.info.has_origin:
        return {}
    memo = context.frame.work.memo
    if ops.MAP_REUSE.name not in memo:
        item_count = ops.MAP_BEGIN.get_control(begin_result)["count"]
        op_call = ops.MAP_REUSE.create_call({"at": context.child_path_prefix, "count": item_count})
        memo[ops.MAP_REUSE.name] = await context.run_local_step(op_call, values={})
    return dict(ops.MAP_REUSE.get_control(memo[ops.MAP_REUSE.name])["ranges"])
