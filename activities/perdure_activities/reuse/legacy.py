"""Substitutes for the request digests that earlier releases did not record.

Each proves that a request is unchanged from what those releases did store, provided that the definitions are the same.
"""

from collections.abc import Iterable

from perdure_activities.reuse.digests import compute_canonical_digest
from perdure_activities.reuse.flow_diff import uses_any_input
from perdure_activities.reuse.paths import (
    PathLevel,
    format_turn_path,
    is_turn_path,
    remove_attempt_numbers,
    resolve_levels,
)
from perdure_activities.runtime.effect_claims import compute_fingerprint
from perdure_flow.contracts.payloads import Packed, select_fields
from perdure_flow.models.selection import iter_model_names
from perdure_flow.nodes import Llm
from perdure_flow.templates.template import is_template, iter_strings
from perdure_store.database import Database
from perdure_store.rows import ReusableStep
lazy from perdure_activities.reuse.origin import OriginRun
lazy from perdure_activities.reuse.selection import Changes
lazy from perdure_activities.runtime.step import Step

CONTEXT_DIGEST = "context"
"""For a model call: only its conversation, which is in its result, can have changed."""
FINGERPRINT_PREFIX = "fingerprint:"
"""Precedes the fingerprint of a side effect's claim."""
_VALUES_PREFIX = "values:"
"""Precedes a digest of the outputs that a side effect, and the nodes around it, read."""

type _ReadOutput = tuple[str, list[str] | None]
"""A node's path, and the outputs that are read, or None for all of them."""


def select_digest(
    database: Database, origin: OriginRun, changes: Changes, step: ReusableStep, levels: list[PathLevel]
) -> str | None:
    """Return the digest of `step` if it has one that is valid after `changes`, or else a substitute or None."""
    digest = step.request_digest
    if digest is None and step.path not in origin.current_paths:
        return None
    if is_turn_path(step.path) and digest in (None, CONTEXT_DIGEST):
        return CONTEXT_DIGEST if _has_constant_settings(levels[-1], changes) else None
    if levels[-1].site.node.kind != "effect" or not (digest is None or digest.startswith(_VALUES_PREFIX)):
        return digest
    may_be_edited = any(level.site.planned_node.approve for level in levels[:-1])
    if may_be_edited or not all(_is_definition_unchanged(level, changes) for level in levels):
        return None
    read_outputs = _list_read_outputs(resolve_levels(changes.compiled_flow, step.path))
    if digest is not None or read_outputs is None:
        return digest
    rows = (origin.nodes.get(path) for path, _ in read_outputs)
    return _compute_values_digest(read_outputs, (database.decode_json(row.output) if row else None for row in rows))


def is_substitute(digest: str) -> bool:
    return digest.startswith((FINGERPRINT_PREFIX, _VALUES_PREFIX))


async def matches_substitute(step: Step, digest: str) -> bool:
    """Return whether the side effect has the request for which `digest` is the substitute."""
    if digest.startswith(FINGERPRINT_PREFIX):
        return digest == FINGERPRINT_PREFIX + compute_fingerprint(step)
    levels = resolve_levels(step.compiled_flow, step.path)
    for level in levels:
        if level.site.node.kind == "model" and level.index is not None:
            # A tool call has the same arguments if the turn that requested it was reused.
            turn_path = format_turn_path(remove_attempt_numbers(level.prefix + level.name), level.index - 1)
            turn = await step.store.reusable_steps.get(step.run.id, turn_path)
            if turn is None or turn.snapshot != step.run.snapshot:
                return False
    read_outputs = _list_read_outputs(levels)
    if read_outputs is None:
        return False
    outputs = await step.store.journal.load_outputs(step.run.id, [path for path, _ in read_outputs])
    return digest == _compute_values_digest(read_outputs, outputs)


def _list_read_outputs(levels: list[PathLevel]) -> list[_ReadOutput] | None:
    """Return the outputs that the nodes of `levels` read, or None if one of them reads a loop's state."""
    read_outputs = []
    for depth, level in enumerate(levels, 1):
        site = level.site
        for name, fields in site.planned_node.uses.items() if site.node.kind != "model" else ():
            if site.is_node_name(name):
                owner = next(outer for outer in reversed(levels[:depth]) if outer.body and name in outer.body.nodes)
                read_outputs.append((owner.prefix + name, fields))
            elif name == "state":
                return None
    return read_outputs


def _compute_values_digest(read_outputs: list[_ReadOutput], outputs: Iterable[Packed | None]) -> str:
    values = [select_fields(output, fields) for (_, fields), output in zip(read_outputs, outputs, strict=True)]
    return _VALUES_PREFIX + compute_canonical_digest(values)


def _is_definition_unchanged(level: PathLevel, changes: Changes) -> bool:
    planned_node = level.site.planned_node
    diff = changes.flow_diff.compare_node(planned_node.ref)
    return diff is not None and diff.has_same_request and not uses_any_input(planned_node.uses, changes.input_names)


def _has_constant_settings(level: PathLevel, changes: Changes) -> bool:
    """Return whether the requests of a model node can differ from the origin's only in their messages."""
    site = level.site
    node = site.node
    diff = changes.flow_diff.compare_node(site.planned_node.ref)
    if not isinstance(node, Llm) or diff is None or not diff.has_same_request:
        return False
    sources = [node.system, node.tools, *iter_model_names(node.model, site.module.flow.models)]
    return not any(is_template(source) for _, source in iter_strings(sources))
