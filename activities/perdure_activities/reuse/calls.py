"""Recording the request of a side effect that is about to be performed."""

from perdure_activities.reuse.dependencies import is_read_only
from perdure_activities.reuse.digests import compute_effect_digest
from perdure_activities.reuse.invalidation import (
    APPROVAL_KIND,
    READ_KIND,
    invalidate_dependents,
    invalidate_ordered_effects,
)
from perdure_activities.runtime.step import Step


async def record_effect_request(step: Step) -> None:
    """Save the digest of the step's request, and add the writes that discard the results which it makes obsolete."""
    if step.is_compensation:
        return
    step.call.request_digest = await compute_effect_digest(step, step.input.values)
    if not step.run.has_origin:
        return
    await invalidate_dependents(step, APPROVAL_KIND)
    if not is_read_only(step.site):
        await invalidate_dependents(step, READ_KIND)
        await invalidate_ordered_effects(step)
