"""The context in which one node executes: its path, the values in its scope and its state."""

import asyncio
from collections import ChainMap
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from temporalio import workflow

from perdure_flow.contracts.ops import NoFields, Op, OpCall
from perdure_flow.contracts.payloads import Packed, PackedValues, StepInput, StepResult, ToolInvocation, select_fields
from perdure_flow.contracts.plan import ErrorPolicy, PlannedNode, UsedFields
from perdure_workflows.runtime.activity_invoker import allocate_sequence_number
from perdure_workflows.runtime.cancellation import CancellationToken, resolve_future
from perdure_workflows.runtime.item_slots import ItemSlot
from perdure_workflows.state import NodeFrame, NodeOutcome, UndoEntry
lazy from perdure_workflows.interpreter.run_executor import RunExecutor

OutcomeScope = ChainMap[str, NodeOutcome]
"""The names that a node can read, from the innermost body outwards."""


def select_values(scope: OutcomeScope, used_fields: UsedFields) -> PackedValues:
    return {name: select_fields(scope[name].value, fields) for name, fields in used_fields.items()}


@dataclass
class NodeContext:
    run: RunExecutor
    node: PlannedNode
    name: str
    path: str
    scope: OutcomeScope
    frame: NodeFrame
    token: CancellationToken
    is_compensation: bool = False
    """Whether the node is part of an undo, and so is never undone itself."""
    tool_invocation: ToolInvocation | None = None
    edits: Packed | None = None
    parent: NodeContext | None = None
    """The context of the enclosing map item, loop, subflow or model node."""
    flow_policy: ErrorPolicy | None = None
    """For a top-level node of a flow or a subflow: that flow's `on_error`."""
    slot: ItemSlot | None = None
    """The slot of the innermost map item that contains the node."""
    item_index: int | None = None
    """Set in the copy of a map's context that belongs to one item."""
    item_count: int = 0
    """The number of items of that map."""

    def set_parent(self, parent: NodeContext | None) -> NodeContext:
        """Nest this context in `parent`, and return it."""
        if parent is not None:
            self.parent = parent
            self.is_compensation = parent.is_compensation
            self.slot = parent.slot
        return self

    def iter_enclosing(self) -> Iterator[NodeContext]:
        """Yield this context, and then each enclosing one."""
        context: NodeContext | None = self
        while context is not None:
            yield context
            context = context.parent

    def hold_slot(self) -> AbstractAsyncContextManager[None]:
        """Return a context manager that waits for, and keeps, the slots of the enclosing map items."""
        return nullcontext() if self.slot is None else self.slot.hold(self.token)

    @property
    def child_path_prefix(self) -> str:
        """The start of its nested nodes' paths. It differs for each attempt, so that no call key is used twice."""
        return f"{self.path}~{self.frame.attempts + 1}" if self.frame.attempts else self.path

    def create_step_input(self, op_call: OpCall, *, values: PackedValues | None = None, turn: str = "") -> StepInput:
        """Return the input of a step. `values` defaults to the values that the node's templates read."""
        undo_entry = self.create_undo_entry()
        return StepInput(
            path=self.path,
            op=op_call.op_name,
            values=select_values(self.scope, self.node.uses) if values is None else values,
            extra=op_call.extra,
            ref=self.node.ref,
            run=self.run.state.info,
            turn=turn,
            redo=self.frame.work.redo,
            edits=self.edits,
            attempts=self.frame.attempts,
            seq=allocate_sequence_number(self.run.state),
            undo=None if undo_entry is None else undo_entry.model_dump(exclude_defaults=True),
            resumed_seq=self.frame.resumed_seq,
        )

    def create_undo_entry(self, output: Packed | None = None) -> UndoEntry | None:
        """Return the entry that compensates this node, or None if it is not compensated."""
        undo_node = self.node.undo
        if undo_node is None or self.is_compensation:
            return None
        scope = self.scope.new_child({self.name: NodeOutcome(value=output)})
        names = {name: scope[name] for name in ("inputs", *undo_node.waits)}
        return UndoEntry(path=self.path, ref=undo_node.ref, names=names, name=self.name)

    async def run_local_step(self, op_call: OpCall, *, values: PackedValues | None = None) -> StepResult:
        async with self.hold_slot():
            step_input = self.create_step_input(op_call, values=values)
            result = await self.run.invoker.execute_local_step(self.node, step_input, self.token)
        self.frame.work.is_reused = result.is_reused
        return result

    async def run_memoized_step(self, op: Op[NoFields, Any], memo: dict[str, StepResult]) -> StepResult:
        """Run a local step unless `memo` has its result, which is kept across continue-as-new."""
        if op.name not in memo:
            memo[op.name] = await self.run_local_step(op.create_call({}))
        return memo[op.name]

    def ensure_deadline(self, name: str, seconds: float) -> float:
        """Return the deadline called `name`, which is set to `seconds` from now if it does not exist."""
        return self.frame.deadlines.setdefault(name, workflow.time() + seconds)

    async def delay_until(self, deadline: float) -> None:
        """Sleep, as part of the run's work: unlike the deadline of a request, this keeps the run from being idle."""
        self.run.status.delay_count += 1
        try:
            await self.sleep_until(deadline)
        finally:
            self.run.status.delay_count -= 1

    async def sleep_until(self, deadline: float | None, wakeup: asyncio.Future[None] | None = None) -> None:
        """Wait until `deadline` has passed or `wakeup` is resolved. Raises ExecutionCancelled."""
        wakeup = wakeup or asyncio.Future()
        if deadline is None:
            await self.token.wait_for(wakeup)
            return
        remaining_seconds = deadline - workflow.time()
        if remaining_seconds > 0:
            timer = asyncio.get_running_loop().call_later(remaining_seconds, resolve_future, wakeup)
            try:
                await self.token.wait_for(wakeup)
            finally:
                timer.cancel()
