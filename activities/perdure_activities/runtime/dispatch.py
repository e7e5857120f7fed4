"""Finding the function that performs an op on a node.

`Node.runner` names a module, which may define:

- `run(node, step)`, the handler of the op `run`. A pure step or a side effect needs nothing else.
- `OP_HANDLERS`, the handlers of its other ops, by op name.
- `is_call_idempotent(node, step)`, which decides for each call whether its side effect may be repeated.
"""

from collections.abc import Awaitable, Callable
from importlib import import_module
from typing import Any

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.definition.node import Node
lazy from perdure_activities.reuse.nodes import reuse_node
lazy from perdure_activities.runners import approval, common_ops
lazy from perdure_activities.runtime.step import Step

OpHandler = Callable[[Any, "Step"], Awaitable[dict[str, Any] | StepResult]]
"""Returns the node's outputs, or a StepResult if the node has not finished."""


def find_op_handler(node: Node, op_name: str) -> OpHandler:
    if op_name in (ops.WHEN.name, ops.RECOVER.name, ops.SKIP.name, ops.RECALL.name):
        return common_ops.OP_HANDLERS[op_name]
    if op_name == ops.NODE_REUSE.name:
        return reuse_node
    if op_name in (ops.ASK.name, ops.REMIND.name, ops.SETTLE.name):
        return approval.OP_HANDLERS[op_name]
    runner = import_module(node.runner)
    handler: OpHandler = runner.run if op_name == ops.RUN.name else runner.OP_HANDLERS[op_name]
    return handler


async def is_repeatable(step: Step) -> bool:
    """Return whether the step may run again without approval, according to its node or its runner."""
    is_call_idempotent = getattr(import_module(step.node.runner), "is_call_idempotent", None)
    return step.node.is_idempotent or (is_call_idempotent is not None and await is_call_idempotent(step.node, step))
