"""Reusing the result of a node when the new run reaches it."""

import shlex
from typing import Any

from perdure_activities.reuse import legacy
from perdure_activities.reuse.dependencies import is_read_only
from perdure_activities.reuse.digests import compute_approval_digest, compute_effect_digest
from perdure_activities.reuse.invalidation import AFTER_UNDO_KINDS, APPROVAL_KIND, invalidate_dependents
from perdure_activities.reuse.outcomes import Outcome, get_outcome
from perdure_activities.reuse.paths import find_next_turn_path, get_pattern, remove_attempt_numbers
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Packed, StepResult
from perdure_flow.definition.approval_answers import validate_event
from perdure_flow.definition.node import Node
from perdure_flow.json_values import is_json_equal
from perdure_flow.nodes import Approval, Wait
from perdure_store.repositories.reusable_steps import REUSED_RANK
from perdure_store.rows import ReusableStep


async def reuse_node(node: Node, step: Step) -> StepResult:
    """Return the node's earlier outcome if it is settled, or if its request is unchanged."""
    repository = step.store.reusable_steps
    database = step.store.database
    earlier_step = await repository.get(step.run.id, remove_attempt_numbers(step.path))
    edited_arguments = _pack_edited_arguments(step, earlier_step)
    settled_row = await repository.get_reused_node(step.run.id, step.path)
    if settled_row is not None:
        return _create_result(get_outcome(database, step.site, settled_row), edited_arguments)
    if edited_arguments is None and _may_have_moved(step, earlier_step):
        earlier_step = await _find_tool_call(step)
    if earlier_step is None or not await _is_request_unchanged(step, earlier_step, edited_arguments):
        return StepResult()
    outcome = get_outcome(database, step.site, earlier_step)
    if outcome is not None:
        error = database.decode_json(earlier_step.error)
        step.writes += [
            step.create_status_write(earlier_step.status, rank=REUSED_RANK, output=outcome.value, error=error),
            repository.build_mark_reused_write(step.run.id, earlier_step.path, step.run.snapshot),
        ]
        step.needs_durable_commit = True
        if earlier_step.kind in AFTER_UNDO_KINDS:
            advice = f"to repeat it, rerun with --from {shlex.quote(earlier_step.path)}"
            step.emit("progress", text=f"{step.path} is reused, although a step before it was undone; {advice}")
        step.emit("node_finished", data={"status": earlier_step.status})
    return _create_result(outcome, edited_arguments)


async def mark_if_reused(step: Step, result: StepResult) -> None:
    """Mark a node that has just completed as reused if it executed no step of its own and has its earlier outputs.

    If its outputs are new, the approvals that depend on it are discarded.
    """
    if not step.run.has_origin or step.is_compensation:
        return
    repository = step.store.reusable_steps
    earlier_step = await repository.get(step.run.id, remove_attempt_numbers(step.path))
    if earlier_step is None or earlier_step.status != "completed" or step.node.kind == "approval":
        await invalidate_dependents(step, APPROVAL_KIND)
        return
    has_same_output = is_json_equal(step.store.database.decode_json(earlier_step.output), result.output)
    if not has_same_output:
        await invalidate_dependents(step, APPROVAL_KIND)
    if step.node.kind == "quick":
        result.is_reused = has_same_output
    elif step.node.kind != "wait" and (has_same_output or step.node.undo is not None):
        # The undo would compensate only the earlier run's steps.
        result.is_reused = not await repository.has_executed_steps(step.run.id, step.path)
    if result.is_reused:
        step.writes.append(step.create_status_write("completed", rank=REUSED_RANK, output=result.output))


def _may_have_moved(step: Step, earlier_step: ReusableStep | None) -> bool:
    """Return whether the step is a tool call with a side effect, which the model may have made at another position."""
    if step.node.kind != "effect" or is_read_only(step.site) or find_next_turn_path(step.path) is None:
        return False
    return earlier_step is None or earlier_step.snapshot is None


async def _find_tool_call(step: Step) -> ReusableStep | None:
    repository = step.store.reusable_steps
    path = remove_attempt_numbers(step.path)
    if digest := await compute_effect_digest(step, step.input.values):
        await repository.assign_tool_call(step.run.id, path, get_pattern(path), digest, step.run.snapshot)
    return await repository.get(step.run.id, path)


async def _is_request_unchanged(step: Step, earlier_step: ReusableStep, edited_arguments: Packed | None) -> bool:
    node = step.node
    digest = earlier_step.request_digest
    # A body is retried in order to get other results, so only its finished side effects are kept.
    is_retry = earlier_step.path != step.path
    if is_retry and (node.kind != "effect" or is_read_only(step.site) or earlier_step.status != "completed"):
        return False
    is_proven = earlier_step.snapshot == step.run.snapshot and not (is_retry and digest)
    if isinstance(node, Approval) and earlier_step.status == "completed":
        is_approved = step.store.database.decode_json(earlier_step.output)["approved"]
        is_same_question = is_proven or digest == compute_approval_digest(step.text("message"), node.schema_)
        return is_same_question and (is_approved or node.on_reject == "continue")
    if isinstance(node, Wait) and earlier_step.status == "completed":
        output = await step.store.blobs.unpack(step.store.database.decode_json(earlier_step.output))
        if output["timed_out"]:
            return node.on_timeout == "continue"
        return validate_event(node.schema_, output["data"]) is None
    if node.kind != "effect":
        return is_proven and (node.kind == "quick" or earlier_step.status != "completed")
    if is_proven or digest is None:
        return is_proven
    if legacy.is_substitute(digest):
        return await legacy.matches_substitute(step, digest)
    values = step.input.values
    if edited_arguments is not None:
        values = {**values, "args": edited_arguments}
    return digest == await compute_effect_digest(step, values)


def _pack_edited_arguments(step: Step, earlier_step: ReusableStep | None) -> Packed | None:
    """Return the arguments that a person gave the earlier tool call, if the model has proposed the same ones again."""
    if earlier_step is None or earlier_step.argument_edit is None:
        return None
    edit: dict[str, Any] = step.store.database.decode_json(earlier_step.argument_edit)
    if "args" in step.input.values and not is_json_equal(step.base_scope["args"], edit["original"]):
        return None
    return step.packer.pack_value(edit["edited"])


def _create_result(outcome: Outcome | None, edited_arguments: Packed | None) -> StepResult:
    if outcome is None or outcome.status == "skipped":
        return StepResult()
    control: ops.NodeReuseControl = {"status": outcome.status}
    if edited_arguments is not None:
        control["args"] = edited_arguments
    return ops.NODE_REUSE.create_result(control, outcome.value)
