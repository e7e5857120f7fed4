"""Checking that paused runs can continue on an edited flow."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from perdure.recovery.edit_rules import NodeRules, format_keys
from perdure.recovery.flow_progress import FlowProgress, load_flow_progress
from perdure.recovery.kept_outputs import iter_missing_outputs
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import resolve_site
from perdure_flow.definition.base import Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import Body, BodyNode
from perdure_flow.errors import Conflict
from perdure_flow.json_values import is_json_equal
from perdure_store.rows import StoredRunSummary
from perdure_store.store import Store

type _Conflicts = Iterator[tuple[str, str]]
"""The subject and the message of each conflict."""

_FIXED_INPUT_KEYWORDS = ("type", "default", "secret")


async def check_flow_edit(
    store: Store,
    services: Services,
    old_flow: CompiledFlow,
    new_flow: CompiledFlow,
    runs: Sequence[StoredRunSummary],
    *,
    is_batch: bool = False,
) -> None:
    """Raise Conflict, which names each offending edit, unless `runs` can continue on `new_flow`.

    `runs` is one paused run or, with `is_batch`, the unfinished rows of a paused batch. They all use `old_flow`.
    """
    is_batch = is_batch or any(run.batch is not None for run in runs)
    progress = await load_flow_progress(store, old_flow, runs)
    conflicts = [
        *_check_interface(old_flow.program.flow, new_flow.program.flow, is_batch=is_batch),
        *_check_directory(old_flow, new_flow),
        *_check_nodes(services, old_flow, new_flow, progress),
        *_check_subflows(old_flow, new_flow, progress),
        *_check_reused_names(new_flow, progress),
        *iter_missing_outputs(old_flow, new_flow, progress),
    ]
    if not conflicts:
        return
    if is_batch:
        subject = "the batch"
        alternative = "start a new batch"
    else:
        subject = f"run {runs[0].id}"
        command = f"perdure rerun {shlex.quote(runs[0].id)} --flow FILE"
        alternative = f"cancel the run, which undoes its work, and use `{command}`"
    lines = [
        f"{subject} cannot continue on the edited flow, and is still paused:",
        *(f"  {name}: {message}" for name, message in dict.fromkeys(conflicts)),
        f"Revert these edits and resume again. To apply them to finished work, {alternative}.",
    ]
    raise Conflict("\n".join(lines))


def _check_interface(old_flow: Flow, new_flow: Flow, *, is_batch: bool) -> _Conflicts:
    if new_flow.name != old_flow.name:
        yield "name", f"it changed from '{old_flow.name}' to '{new_flow.name}', but it identifies the flow's runs"
    for name, change in _iter_input_changes(old_flow.inputs, new_flow.inputs):
        yield f"inputs.{name}", f"{change}, but the inputs were stored at the start"
    if is_batch:
        for name in sorted(old_flow.outputs.keys() ^ new_flow.outputs.keys()):
            change = "added" if name in new_flow.outputs else "removed"
            yield f"outputs.{name}", f"it was {change}, but all the rows of a batch have the same output columns"


def _check_directory(old_flow: CompiledFlow, new_flow: CompiledFlow) -> _Conflicts:
    """Reject a copy in another directory if steps work in the flow's directory, unless that has been moved."""
    directory = old_flow.program.flow.directory
    uses_directory = any(site.node.kind == "effect" and site.node.type != "http" for site in old_flow.sites.values())
    if uses_directory and new_flow.program.flow.directory != directory and directory.is_dir():
        yield "file", f"it is not in {directory}, where the commands, functions and undos of the run have their files"


def _iter_input_changes(old_inputs: Mapping[str, Schema], new_inputs: Mapping[str, Schema]) -> _Conflicts:
    """Yield the name and the change of each input whose stored value may not be what `new_inputs` would give."""
    for name in {**old_inputs, **new_inputs}:
        if name not in old_inputs or name not in new_inputs:
            yield name, "it was added" if name in new_inputs else "it was removed"
            continue
        old_schema = {"secret": False, **old_inputs[name]}
        new_schema = {"secret": False, **new_inputs[name]}
        if keys := [
            key for key in _FIXED_INPUT_KEYWORDS if not is_json_equal(old_schema.get(key), new_schema.get(key))
        ]:
            yield name, f"{format_keys(keys)} changed"


def _check_nodes(
    services: Services, old_flow: CompiledFlow, new_flow: CompiledFlow, progress: FlowProgress
) -> _Conflicts:
    rules = NodeRules(services, old_flow, new_flow, progress)
    for ref, old_site in old_flow.sites.items():
        yield from ((ref, message) for message in rules.iter_conflicts(ref))
        old_node = old_site.node
        new_node = new_flow.sites[ref].node if ref in new_flow.sites else None
        if isinstance(old_node, BodyNode) and isinstance(new_node, BodyNode):
            yield from ((ref, message) for message in _check_body(old_node, new_node, [ref], progress))


def _check_subflows(old_flow: CompiledFlow, new_flow: CompiledFlow, progress: FlowProgress) -> _Conflicts:
    callers: dict[str, list[NodeSite]] = {}
    for site in old_flow.sites.values():
        if (key := site.planned_node.subflow) and key in new_flow.program.modules:
            callers.setdefault(key, []).append(site)
    for key, sites in callers.items():
        refs = [site.planned_node.ref for site in sites]
        old_subflow = old_flow.program.modules[key].flow
        new_subflow = new_flow.program.modules[key].flow
        yield from ((key, message) for message in _check_body(old_subflow, new_subflow, refs, progress))
        begun_path = progress.find_any_path(refs, "begun")
        is_repair = progress.find_any_path(refs, "failed_to_begin") is not None
        for name, change in _iter_input_changes(old_subflow.inputs, new_subflow.inputs):
            if begun_path and (name not in old_subflow.inputs or not is_repair):
                yield f"{key}#inputs.{name}", f"{change}, but {begun_path} has begun with the previous inputs"
            elif not is_repair and (path := progress.find_any_path(refs, "finished")):
                yield f"{key}#inputs.{name}", f"{change}, but {path} has finished"


def _check_body(old_body: Body, new_body: Body, owner_refs: list[str], progress: FlowProgress) -> Iterator[str]:
    """Yield the conflicts of the outputs and the added nodes of a body, which the nodes `owner_refs` run."""
    new_output_names = [name for name in new_body.outputs if name not in old_body.outputs]
    item_path = progress.find_any_path(owner_refs, "item_finished")
    if new_output_names and item_path:
        yield f"`outputs` gained {format_keys(new_output_names)}, which the finished item {item_path} does not have"
    if progress.find_any_path(owner_refs, "encloses_failure") or any(map(progress.is_repairable, owner_refs)):
        return
    path = progress.find_any_path(owner_refs, "finished", "item_finished", "pass_finished")
    if path is None:
        return
    if not (new_output_names and item_path) and not is_json_equal(old_body.outputs, new_body.outputs):
        yield f"`outputs` changed, but {path} has finished"
    if new_names := [name for name in new_body.nodes if name not in old_body.nodes]:
        yield f"`nodes` gained {format_keys(new_names)}, but {path} has finished"


def _check_reused_names(new_flow: CompiledFlow, progress: FlowProgress) -> _Conflicts:
    """A new node at the path of a removed one would receive the recorded results of that node."""
    for path in progress.removed_node_paths.values():
        with suppress(ValueError):
            ref = resolve_site(new_flow, path).planned_node.ref
            yield ref, f"it was added, but a removed node of that name has finished at {path}; choose another name"
