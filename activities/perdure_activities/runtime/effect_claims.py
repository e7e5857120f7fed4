"""Claiming a side effect before it starts, so that it is never repeated or forgotten silently."""

from perdure_activities.reuse.digests import compute_canonical_digest
from perdure_activities.runtime.failures import is_timeout
from perdure_activities.runtime.step import Step
from perdure_flow.definition.approval_answers import get_displayed_fields
from perdure_flow.errors import PerdureError, StepError
from perdure_store.database import Write
from perdure_store.repositories.effects import Claim
from perdure_store.rows import StoredRunState

_UNLIMITED_APPROVALS = 2**31 - 1
_APPROVAL_INSTRUCTIONS = "Approve to run it again; reject to fail it."
_INTERRUPTED_MESSAGE = (
    f"This step was interrupted, and its side effect may or may not have happened. {_APPROVAL_INSTRUCTIONS}"
)
_RESTORED_MESSAGE = (
    "This run was restored from a backup, so this step and later ones may already have run."
    " Approve to run them; reject to fail this step."
)


async def claim_effect(step: Step, run_state: StoredRunState, *, can_repeat: bool) -> str | None:
    """Claim the step's side effect, or return the message of a request that a person must approve first."""
    fingerprint = compute_fingerprint(step)
    writes = [step.create_status_write("running")]
    step.is_claiming = not step.services.has_scripted_effects
    with step.suspend_timeout():
        if not (can_repeat or step.call.claims or step.input.redo):
            approval_message = await _inherit_claim(step, run_state, fingerprint, writes)
            if approval_message is not None:
                return approval_message
        if run_state.restored is not None and step.input.redo:
            writes.append(step.store.runs.build_clear_restored_write(step.run.id))
        approval_count = _UNLIMITED_APPROVALS if can_repeat else step.input.redo
        claim = Claim(step.call, fingerprint, step.idempotency_key, approval_count)
        if await step.store.effects.claim(claim, [*writes, *step.create_undo_writes()]):
            return None
    return _INTERRUPTED_MESSAGE if run_state.restored is None else _RESTORED_MESSAGE


def is_uncertain(step: Step, error: BaseException) -> bool:
    """Return whether the step's claimed side effect may have happened although the attempt ended with `error`."""
    if step.call.claimant is None or step.services.has_scripted_effects:
        return False
    if step.has_returned or is_timeout(step, error) or not isinstance(error, PerdureError):
        return True
    return isinstance(error, StepError) and error.uncertain


async def _inherit_claim(step: Step, run_state: StoredRunState, fingerprint: str, writes: list[Write]) -> str | None:
    """If a new call may already have been made elsewhere, record a claim as if it had been interrupted here.

    Returns the message of the request to approve, or None if the call cannot be a repeat.
    """
    effects = step.store.effects
    if run_state.restored is not None:
        claim = Claim(step.call, fingerprint, step.idempotency_key, approval_count=0)
        await effects.claim(claim, [*writes, *step.create_undo_writes()])
        return _RESTORED_MESSAGE
    # A model may reword a call when it retries, but each call of a built-in tool is a different command.
    predecessor = await effects.find_uncertain_predecessor(
        step.run, run_state.origin, step.path, fingerprint, requires_same_request=step.node.type == "tool"
    )
    if predecessor is None:
        return None
    is_same_request = predecessor.is_uncertain and predecessor.fingerprint == fingerprint
    idempotency_key = predecessor.idempotency_key if is_same_request else step.idempotency_key
    await effects.claim(Claim(step.call, fingerprint, idempotency_key, approval_count=0, is_inherited=True), writes)
    detail = "which may have taken effect" if predecessor.is_uncertain else "whose undo may not have taken effect"
    return f"This may repeat {predecessor.path} of run {predecessor.run}, {detail}. {_APPROVAL_INSTRUCTIONS}"


def compute_fingerprint(step: Step) -> str:
    """Return a digest of the step's definition and the values that it reads, whatever their position or key order."""
    values = {
        name: step.base_scope[name] if name in ("item", "args") else packed_value
        for name, packed_value in step.input.values.items()
    }
    node = step.site.node
    definition = node.model_dump(mode="json", include={*get_displayed_fields(node).values(), "vars"})
    return compute_canonical_digest([step.input.ref, definition, values, step.input.edits])
