"""Finding what a step's failure leads to. The nearest policy decides, from the step outwards to the flow."""

from perdure_flow.contracts.payloads import RUN_ENDED, Failure
from perdure_workflows.interpreter.node_context import NodeContext

COMPOSITE_KINDS = ("map", "loop", "flow", "sleep")
"""The kinds of node whose timeout and retries the workflow applies."""


def should_pause(context: NodeContext, failure: Failure) -> bool:
    """Return whether `failure`, which originates at `context`, pauses the run instead of failing the node.

    The decision is made where the failure originates, because its propagation would cancel the nodes in progress.
    """
    if context.is_compensation or context.token.is_cancelled or failure.type == RUN_ENDED:
        return False
    if failure.pauses:
        return True
    is_interrupting = False
    for enclosing in context.iter_enclosing():
        node_policy = enclosing.node.on_error if enclosing.node.has_policy_for(failure.type) else None
        if tolerate_item_failure(enclosing) or can_retry_body(enclosing, failure) or node_policy in ("output", "run"):
            return False
        policy = node_policy or enclosing.flow_policy
        if policy == "pause" and not is_interrupting:
            return True
        if enclosing.tool_invocation is not None:
            return False
        is_interrupting = is_interrupting or policy == "interrupt"
    # Nothing may be undone during a pause, so a step that was in progress and then fails joins the pause.
    return context.run.pause_gate.is_paused or context.run.state.pause.batch_pause == "manual"


def list_handled_error_types(context: NodeContext) -> list[str] | None:
    """Return the error types of the step whose nearest policy is not `pause`, or None if that is all of them."""
    if context.is_compensation:
        return None
    handled_types: list[str] = []
    for enclosing in context.iter_enclosing():
        node = enclosing.node
        handled_types += node.error_types or ()
        policy = (None if node.error_types else node.on_error) or enclosing.flow_policy
        if policy is not None:
            return handled_types if policy == "pause" else None
        # A model is told that its tool has failed, and may try another. That is no remedy for a failed model call.
        if enclosing.tool_invocation is not None and context.node.kind != "model":
            return None
    return handled_types


def is_delayed_by_outage(context: NodeContext) -> bool:
    """Return whether the node's timeout must pause the run, because a step inside it is waiting out an outage."""
    handled_types = list_handled_error_types(context)
    if handled_types is None or "timeout" in handled_types or context.run.state.info.thread is not None:
        return False
    return any(frame.work.outage_failure is not None for frame in context.frame.iter_subtree())


def can_retry_body(context: NodeContext, failure: Failure) -> bool:
    return context.node.kind in COMPOSITE_KINDS and failure.curable and context.frame.attempts < context.node.retries


def tolerate_item_failure(context: NodeContext) -> bool:
    """Count the map item of `context` towards `max_failures`. Return False if it is no item, or is one too many."""
    if context.item_index is None or context.node.max_failures is None:
        return False
    attempt = context.frame.work
    item_state = attempt.bodies[context.item_index]
    if not item_state.is_tolerated and attempt.tolerated_count < context.node.compute_max_failures(context.item_count):
        attempt.tolerated_count += 1
        item_state.is_tolerated = True
    return item_state.is_tolerated
