"""Executing the nodes of a flow or a body in dependency order."""

from collections import deque

from perdure_flow.contracts.payloads import NodeStatusUpdate, has_named_fields
from perdure_flow.contracts.plan import FieldCondition, PlannedBody, PlannedNode
from perdure_workflows.interpreter.node_context import NodeContext, OutcomeScope
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.task_group import TaskGroup
from perdure_workflows.state import BodyState, NodeFrame, NodeOutcome
lazy from perdure_workflows.interpreter.run_executor import RunExecutor


async def execute_body(
    run: RunExecutor,
    body: PlannedBody,
    state: BodyState,
    path_prefix: str,
    outer_scope: OutcomeScope,
    parent_token: CancellationToken,
    parent: NodeContext | None = None,
) -> OutcomeScope:
    """Execute or skip each node of `body` that has no outcome in `state`, and return the scope of the body's outputs.

    `parent` is the context of the node that contains `body`. Raises ExecutionFailed or ExecutionCancelled
    once every node in progress has stopped.
    """
    for name in [name for name in state.outcomes if name not in body.nodes]:
        del state.outcomes[name]  # An edit of the flow has removed the node, whose outcome could hide an outer name.
    scope = outer_scope.new_child(state.outcomes)
    unfinished_nodes = {name: node for name, node in body.nodes.items() if name not in state.outcomes}
    queue = _DependencyQueue(unfinished_nodes)

    def record_outcome(name: str, outcome: NodeOutcome) -> None:
        state.outcomes[name] = outcome
        state.frames.pop(name, None)
        queue.mark_finished(name)

    async def run_node(context: NodeContext) -> None:
        record_outcome(context.name, await run.execute_node(context))

    with parent_token.create_child() as token:
        tasks = TaskGroup(token, state)
        while not token.is_cancelled and (queue.ready or tasks):
            skipped_nodes = []
            while queue.ready:
                name = queue.ready.popleft()
                node = body.nodes[name]
                path = path_prefix + name
                if _is_join_satisfied(node, scope) and evaluate_inline_condition(node, scope) is not False:
                    frame = state.frames.setdefault(name, NodeFrame())
                    context = NodeContext(run, node, name, path, scope, frame, token, flow_policy=body.on_error)
                    tasks.start_task(run_node(context.set_parent(parent)))
                else:
                    record_outcome(name, NodeOutcome(status="skipped"))
                    skipped_nodes.append(NodeStatusUpdate(path=path, type=node.type, status="skipped"))
            if skipped_nodes:
                tasks.start_task(run.invoker.record_progress(nodes=skipped_nodes))
            await tasks.wait_for_any()
        await tasks.wait_for_all()
    return scope


def evaluate_inline_condition(node: PlannedNode, scope: OutcomeScope) -> bool | None:
    """Return the value of the node's `when`, or None if an activity must evaluate it."""
    condition = node.when
    if not isinstance(condition, FieldCondition):
        return None if condition else True
    value = scope[condition.name].value or {}
    if not has_named_fields(value) or f"@{condition.field}" in value:
        return None
    return bool(value.get(condition.field)) == condition.expected


def _is_join_satisfied(node: PlannedNode, scope: OutcomeScope) -> bool:
    if node.senders and not any(scope[name].status == "diverted" for name in node.senders):
        return False
    if node.join == "always" or not node.needs:
        return True
    has_run = (scope[name].status == "ran" for name in node.needs)
    return all(has_run) if node.join == "all" else any(has_run)


class _DependencyQueue:
    """Adds each of `nodes` to `ready` once all those that it waits for have finished."""

    def __init__(self, nodes: dict[str, PlannedNode]) -> None:
        self._blocker_counts = {name: sum(other in nodes for other in node.waits) for name, node in nodes.items()}
        self._dependents: dict[str, list[str]] = {}
        for name, node in nodes.items():
            for dependency in node.waits:
                self._dependents.setdefault(dependency, []).append(name)
        self.ready = deque(name for name, count in self._blocker_counts.items() if not count)

    def mark_finished(self, name: str) -> None:
        for dependent in self._dependents.get(name, ()):
            self._blocker_counts[dependent] -= 1
            if not self._blocker_counts[dependent]:
                self.ready.append(dependent)
