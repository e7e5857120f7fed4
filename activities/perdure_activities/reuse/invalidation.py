"""Discarding the reusable results that are out of date because a step before them has run again.

A request does not show all that a step depends on: a command may read a file that an earlier command wrote, and a
person may have approved a draft that the question does not quote.
"""

from collections.abc import Iterable, Iterator

from perdure_activities.reuse.dependencies import StepGroup, is_read_only, list_dependents, list_ordered_dependents
from perdure_activities.reuse.paths import remove_attempt_numbers
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.node_paths import is_in_tool_call
from perdure_store.expressions import LAST_PATH_CHARACTER
from perdure_store.repositories.reusable_steps import PathRange
lazy from perdure_activities.runtime.step import Step

APPROVAL_KIND = "approval"
"""Of an `approval` or a `wait`. Invalidated by any new result."""
READ_KIND = "read"
"""Invalidated by any side effect that is performed."""
_EFFECT_KINDS = {
    (False, False): None,
    (False, True): "after_undo",
    (True, False): "effect",
    (True, True): "effect_after_undo",
}
"""The kinds of other side effects, by whether they precede a change and whether they follow an undone step."""
BEFORE_CHANGE_KINDS = (_EFFECT_KINDS[True, False], _EFFECT_KINDS[True, True])
"""Performed before the flow or the inputs changed. Invalidated by a predecessor whose request is new."""
AFTER_UNDO_KINDS = (_EFFECT_KINDS[False, True], _EFFECT_KINDS[True, True])
"""Reported when they are reused, since the undo of an earlier step may have removed their work."""


def get_step_kind(site: NodeSite, path: str, *, is_before_change: bool, is_after_undo: bool) -> str | None:
    """Return the kind of the step at `path`, or None if only a change of its request makes it run again."""
    if site.node.kind in ("approval", "wait"):
        return APPROVAL_KIND
    if site.node.kind != "effect":
        return None
    # Another response to a tool call would change the requests of all later turns.
    if is_read_only(site) and not is_in_tool_call(path):
        return READ_KIND
    return _EFFECT_KINDS[is_before_change, is_after_undo and not is_read_only(site)]


async def invalidate_dependents(step: Step, *kinds: str, path: str | None = None) -> None:
    """Add the writes that discard the results of `kinds` that depend on `path`, which defaults to the step's path."""
    if stored_kinds := await _select_stored_kinds(step, kinds):
        _add_deletions(
            step, stored_kinds, list_dependents(step.compiled_flow, remove_attempt_numbers(path or step.path))
        )


async def invalidate_ordered_effects(step: Step) -> None:
    """If the step's request is new, add the writes that discard the side effects which are ordered after it."""
    stored_kinds = await _select_stored_kinds(step, BEFORE_CHANGE_KINDS)
    if not stored_kinds:
        return
    path = remove_attempt_numbers(step.path)
    earlier_step = await step.store.reusable_steps.get(step.run.id, path)
    if earlier_step is None or earlier_step.request_digest != step.call.request_digest:
        _add_deletions(step, stored_kinds, list_ordered_dependents(step.compiled_flow, path))


async def _select_stored_kinds(step: Step, kinds: Iterable[str | None]) -> list[str]:
    return [kind for kind in kinds if kind and await step.store.reusable_steps.has_kind(step.run.id, kind)]


def _add_deletions(step: Step, kinds: list[str], groups: list[StepGroup]) -> None:
    repository = step.store.reusable_steps
    for group in groups:
        for path_range in _iter_path_ranges(group):
            step.writes += [repository.build_delete_write(step.run.id, kind, path_range) for kind in kinds]


def _iter_path_ranges(group: StepGroup) -> Iterator[PathRange]:
    if group.after_index is None:
        yield PathRange(group.path, group.path, group.pattern)
        yield PathRange.from_prefix(f"{group.path}.", group.pattern)
        yield PathRange.from_prefix(f"{group.path}[", group.pattern)
        return
    # Indexes do not sort as numbers, so these ranges have every index but `after_index`. The results that the earlier
    # passes or turns have reused are never deleted.
    turn_prefix = f"{group.path}[{group.after_index}:"
    pass_prefix = f"{group.path}[{group.after_index}]"
    yield PathRange(f"{group.path}[", turn_prefix)
    yield PathRange(pass_prefix + LAST_PATH_CHARACTER, f"{group.path}[{LAST_PATH_CHARACTER}")
