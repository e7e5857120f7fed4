"""Building the rows with which a rerun, or the retry of a batch's row, starts."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from perdure_activities.reuse import legacy
from perdure_activities.reuse.callbacks import CallbackInheritance
from perdure_activities.reuse.dependencies import StepGroup, StepSet, list_dependents
from perdure_activities.reuse.exclusions import discard_unusable_steps
from perdure_activities.reuse.flow_diff import FlowDiff, uses_any_input
from perdure_activities.reuse.invalidation import BEFORE_CHANGE_KINDS, get_step_kind
from perdure_activities.reuse.origin import UNDONE_STATUS, OriginRun, load_origin
from perdure_activities.reuse.paths import (
    PathLevel,
    find_next_turn_path,
    get_pattern,
    iter_node_paths,
    resolve_levels,
)
from perdure_activities.reuse.selection import Changes, Selection, select_steps
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.contracts.plan import RECOVERY_VERSION
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.json_values import is_json_equal
from perdure_store.database import Write
from perdure_store.repositories.reusable_steps import REUSED_RANK
from perdure_store.rows import ReusableStep


@dataclass(frozen=True)
class ReusePlan:
    settled_paths: set[str]
    """The nodes and map items that are copied into the new run's record."""
    writes: list[Write]


async def plan_reuse(
    services: Services,
    origin: OriginRun,
    run_id: str,
    compiled_flow: CompiledFlow,
    *,
    old_inputs: Mapping[str, Any] = {},
    new_inputs: Mapping[str, Any] = {},
    from_paths: Collection[str] = (),
    retries_handled_failures: bool = False,
) -> ReusePlan:
    """Return what the run `run_id` of `compiled_flow` takes from `origin`.

    The steps in `from_paths`, and their dependents, are not reused. Steps that are unusable are removed from `origin`.
    """
    flow_diff = FlowDiff(origin.compiled_flow, compiled_flow, services)

    def build_plan() -> ReusePlan:
        groups = {group for path in from_paths for group in (StepGroup(path), *list_dependents(compiled_flow, path))}
        input_names = frozenset(
            name for name in {*old_inputs, *new_inputs} if not is_json_equal(old_inputs.get(name), new_inputs.get(name))
        )
        same_indexes = {name: _find_same_indexes(old_inputs.get(name), new_inputs.get(name)) for name in input_names}
        changes = Changes(
            compiled_flow, flow_diff, input_names, same_indexes, from_paths, StepSet(groups), retries_handled_failures
        )
        discard_unusable_steps(services.store.database, origin, changes)
        selection = select_steps(services.store.database, origin, changes)
        callbacks = CallbackInheritance(origin, changes)
        if origin.callbacks and callbacks.replace_obsolete_urls({*selection.settled_paths, *selection.unchanged_paths}):
            selection = select_steps(services.store.database, origin, changes)
        writes = list(callbacks.iter_writes(services.store.callbacks, run_id))
        writes += _build_node_writes(services, origin, run_id, selection)
        writes += _build_step_writes(services, origin, run_id, changes, selection)
        return ReusePlan(set(selection.settled_paths), writes)

    return await asyncio.to_thread(build_plan)


async def prepare_retried_row(services: Services, run: RunInfo) -> None:
    """Give the run of a retried batch row the results of the row's last run that started, unless it has them."""
    store = services.store
    if await store.journal.has_nodes(run.id):
        return
    for retry_number in range(run.retry, 0, -1):
        origin_run = await store.runs.get(f"{run.id}~{retry_number}")
        if origin_run is not None and await store.journal.has_nodes(origin_run.id):
            origin = await load_origin(services, origin_run)
            compiled_flow = await services.get_compiled_flow(run.snapshot)
            # A row has no `--from` with which to retry a failure that `on_error` handled.
            plan = await plan_reuse(services, origin, run.id, compiled_flow, retries_handled_failures=True)
            if plan.writes:
                await store.database.write(plan.writes)
            return


def _find_same_indexes(old_value: Any, new_value: Any) -> set[int]:
    if not (isinstance(old_value, list) and isinstance(new_value, list)):
        return set()
    return {index for index, items in enumerate(zip(old_value, new_value, strict=False)) if is_json_equal(*items)}


def _build_node_writes(services: Services, origin: OriginRun, run_id: str, selection: Selection) -> list[Write]:
    """Return the writes that copy the settled nodes, and the claims of those that are uncertain."""
    store = services.store
    paths = list(selection.settled_paths)
    if abandoned_paths := set(selection.abandoned_paths):
        for path, row in origin.nodes.items():
            is_undone = row.status == "completed" and row.type != "item" and path not in origin.steps
            if path not in abandoned_paths and not is_undone and not abandoned_paths.isdisjoint(iter_node_paths(path)):
                paths.append(path)
    writes = []
    for path in paths:
        row = origin.nodes[path]
        writes.append(store.journal.build_node_copy_write(row, run_id, path, REUSED_RANK))
        if row.status in ("failed", "cancelled") and path in origin.claimed_calls:
            writes.append(store.effects.build_claim_copy_write(origin.claimed_calls[path], run_id, path, REUSED_RANK))
    return writes


def _build_step_writes(
    services: Services, origin: OriginRun, run_id: str, changes: Changes, selection: Selection
) -> list[Write]:
    """Return the writes that give the new run every result that it, or a rerun of it, may reuse."""
    compiled_flow = changes.compiled_flow
    settled_paths = set(selection.settled_paths)
    proven_paths = settled_paths.union(selection.unchanged_paths)
    find_levels = cache(partial(resolve_levels, compiled_flow))
    repository = services.store.reusable_steps
    writes = []
    undo_dependents: set[StepGroup] = set()
    for path, tombstone in origin.tombstones.items():
        levels = find_levels(pattern := get_pattern(path))
        if levels and levels[-1].site.node.kind == "effect":
            writes.append(repository.build_insert_write(run_id, replace(tombstone, source=run_id), pattern))
            if tombstone.status == UNDONE_STATUS:
                undo_dependents.update(list_dependents(compiled_flow, path))
    steps_after_undo = StepSet(undo_dependents)
    is_plain = changes.is_plain()
    for path, origin_step in origin.steps.items():
        pattern = get_pattern(path)
        levels = find_levels(pattern)
        if not levels or path in changes.forced_steps:
            continue
        site = levels[-1].site
        if path not in settled_paths and not _is_comparable(origin, origin_step, levels, changes):
            continue
        step = replace(origin_step, snapshot=compiled_flow.program.digest if path in proven_paths else None, kind=None)
        step.request_digest = legacy.select_digest(services.store.database, origin, changes, step, levels)
        if path not in settled_paths and step.status != "skipped":
            # An ancestor may have made a change, and ended before it reached the step.
            is_before_change = not is_plain or origin_step.kind in BEFORE_CHANGE_KINDS
            step.kind = get_step_kind(
                site, path, is_before_change=is_before_change, is_after_undo=path in steps_after_undo
            )
        writes.append(repository.build_insert_write(run_id, step, pattern))
    return writes


def _is_comparable(origin: OriginRun, step: ReusableStep, levels: list[PathLevel], changes: Changes) -> bool:
    """Return whether the step may be reused if its request is unchanged."""
    site = levels[-1].site
    if step.status == "failed":  # A tool call is tried again unless its model has seen the failure.
        return find_next_turn_path(step.path) in origin.steps
    if site.node.kind == "approval" or (site.node.kind == "wait" and step.path not in origin.callbacks):
        return not any(_may_change_body(origin, level.site, changes) for level in levels[:-1])
    return site.node.kind != "effect" or not _reads_changed_secret(site, changes)


def _may_change_body(origin: OriginRun, site: NodeSite, changes: Changes) -> bool:
    """Return whether an edit or an input may give the body of the node at `site` other values than it had.

    A map compares its items when it begins, if the origin has recorded them.
    """
    if site.node.kind == "map" and not site.node.vars:
        return origin.compiled_flow.program.version < RECOVERY_VERSION
    diff = changes.flow_diff.compare_node(site.planned_node.ref)
    return diff is None or not diff.has_same_request or uses_any_input(site.planned_node.uses, changes.input_names)


def _reads_changed_secret(site: NodeSite, changes: Changes) -> bool:
    """Return whether the node at `site` may read a secret input that has changed, which no digest covers."""
    names = changes.input_names.intersection(list_secret_names(site.program.flow.inputs))
    is_in_subflow = bool(names and site.module.key)
    return uses_any_input(
        site.planned_node.uses, list_secret_names(site.module.flow.inputs) if is_in_subflow else names
    )
