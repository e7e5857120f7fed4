"""What a set of paused runs has done with each node of their flow."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Literal

from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import resolve_site, strip_indexes
from perdure_flow.contracts import ops
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.nodes import Llm
from perdure_store.repositories.progress import REPLACED_STATUS
from perdure_store.rows import OPEN_NODE_STATUSES, StoredRunSummary
from perdure_store.store import Store

type Fact = Literal[
    "finished",  # It completed, or it failed and a policy or a person provided its outcome.
    "handled",  # It failed, and a policy provided its outcome.
    "skipped",  # Its condition or its dependencies prevented it from running.
    "kept",  # It finished or was skipped in a body that is still in progress, so other nodes will read its outcome.
    "undoable",  # It completed, or its side effect may have happened.
    "failed",  # It is a failed step of the pause, or it failed inside one.
    "failed_to_begin",  # It is a failed step of the pause, and has evaluated nothing that it keeps.
    "encloses_failure",  # A failed step is nested in it.
    "open",  # It is running or waiting.
    "begun",  # It is unfinished, and keeps what it has evaluated: its items, state, inputs, deadline or conversation.
    "requested",  # A person has been asked about it, and it has not run since.
    "has_turns",  # It is a failed model node, and a response is recorded under one of its keys.
    "called",  # It is a tool, and a call to it has not finished.
    "item_finished",  # It is a map, and one of its items has finished.
    "pass_finished",  # It is a loop, and one of its passes has finished.
]

_REQUEST_KINDS_WITH_ARGUMENTS = ("approval", "wait", "node", "tool", "uncertain", "undo")
_KINDS_WITH_BEGIN_OP = ("map", "loop", "flow", "sleep")
_LAST_INDEXES = re.compile(r"(~\d+)?(\[[\d:]+\])?$")


class FlowProgress:
    """The facts about the executions of each node, by its ref. Each fact has the path of one such execution."""

    def __init__(self) -> None:
        self._paths: defaultdict[str, dict[Fact, str]] = defaultdict(dict)
        self.removed_node_paths: dict[str, str] = {}
        """A path of each finished node that an earlier edit removed, by that path without its indexes."""
        self.completed_names: set[str] | None = None
        """The top-level nodes that have completed in all the runs that have started, or None if none has started."""
        self.repairable_refs: set[str] = set()

    def add_fact(self, ref: str, fact: Fact, path: str) -> None:
        self._paths[ref].setdefault(fact, path)

    def find_path(self, ref: str, *facts: Fact) -> str | None:
        """Return the path of an execution of the node `ref` for which any of `facts` is true, or None."""
        paths = self._paths.get(ref, {})
        return next((paths[fact] for fact in facts if fact in paths), None)

    def find_any_path(self, refs: Iterable[str], *facts: Fact) -> str | None:
        return next(filter(None, (self.find_path(ref, *facts) for ref in refs)), None)

    def is_repairable(self, ref: str) -> bool:
        """Return whether the node `ref` may be edited although it has finished in other items, rows or calls."""
        return ref in self.repairable_refs


async def load_flow_progress(store: Store, flow: CompiledFlow, runs: Sequence[StoredRunSummary]) -> FlowProgress:
    """Return the progress of `runs`, which use `flow`. A fact about any of the runs is a fact about the set."""
    run_ids = [run.id for run in runs]
    pauses = (store.database.decode_json(run.pause) or {} for run in runs)
    failed_paths = {path for pause in pauses for path in pause.get("paths", ())}
    requested_paths = {
        path
        async for path, body in store.progress.iter_open_node_requests(run_ids)
        if body["kind"] in _REQUEST_KINDS_WITH_ARGUMENTS
    }
    last_tool_calls, responded_paths = await _load_turns(store, run_ids)
    collector = _FactCollector(flow, failed_paths, requested_paths, last_tool_calls)
    for path in responded_paths & failed_paths:
        collector.add_fact(path, "has_turns")
    for path in await store.progress.list_uncertain_paths(run_ids):
        collector.add_fact(path, "undoable")
    async for statuses in store.progress.iter_node_statuses(run_ids):
        await asyncio.to_thread(collector.add_run, statuses)
    progress = collector.progress
    progress.repairable_refs = _find_repairable_refs(flow, progress)
    return progress


def _find_repairable_refs(flow: CompiledFlow, progress: FlowProgress) -> set[str]:
    """Return the failed nodes, the nodes that wait for a failure, and the tools of the unfinished model nodes.

    A fix often has to change the readers of the failed node too, and they have not run where it failed.
    """
    refs = {ref for ref in flow.sites if progress.find_path(ref, "failed")}
    bodies = [flow.plan.root, *flow.plan.subflows.values(), *(site.planned_node.body for site in flow.sites.values())]
    pending_refs = []
    for body in filter(None, bodies):
        blocked_names: set[str] = set()
        for name in TopologicalSorter({name: node.waits for name, node in body.nodes.items()}).static_order():
            node = body.nodes[name]
            if not blocked_names.isdisjoint(node.waits):
                pending_refs.append(node.ref)
                blocked_names.add(name)
            elif progress.find_path(node.ref, "failed", "encloses_failure"):
                blocked_names.add(name)
    for ref, site in flow.sites.items():
        if isinstance(site.node, Llm) and progress.find_path(ref, "failed", "begun"):
            pending_refs += map(site.module.get_tool_ref, site.node.iter_tool_names(site.module.flow))
    while pending_refs:
        ref = pending_refs.pop()
        refs.add(ref)
        if ref in flow.sites and (nested_body := flow.sites[ref].planned_node.body):
            pending_refs += [node.ref for node in nested_body.nodes.values()]
    return refs


async def _load_turns(store: Store, run_ids: Sequence[str]) -> tuple[dict[str, set[str]], set[str]]:
    """Read the recorded turns of the open and the failed model nodes.

    Return the paths of the calls in each node's last tool turn, and the paths of the nodes that have any turn.
    """
    responded_paths = set()
    last_turns: dict[tuple[str, str], list[str]] = {}
    async for run_id, path, key, result in store.progress.iter_turn_results(run_ids):
        responded_paths.add(path)
        if calls := ops.RUN.get_control(result).get("calls"):
            turn_number = int(key.partition("#")[2].partition(".")[0] or 0) + 1
            last_turns[run_id, path] = [
                f"{path}[{turn_number}:{index}].{call['name']}" for index, call in enumerate(calls) if call
            ]
    call_paths: dict[str, set[str]] = {}
    for (_, path), paths in last_turns.items():
        call_paths.setdefault(path, set()).update(paths)
    return call_paths, responded_paths


@dataclass
class _RunPaths:
    """The node statuses of one run, and what follows from the nesting of their paths."""

    statuses: Mapping[str, str]
    owner_paths: set[str]
    """The paths of the nodes in which another node has started."""
    last_pass_indexes: dict[str, int]
    """The index of the last pass that has started, by the prefix of a loop's passes."""


class _FactCollector:
    def __init__(
        self,
        flow: CompiledFlow,
        failed_paths: Collection[str],
        requested_paths: Collection[str],
        last_tool_calls: Mapping[str, Collection[str]],
    ) -> None:
        self.progress = FlowProgress()
        self._flow = flow
        self._failed_paths = failed_paths
        self._requested_paths = requested_paths
        self._last_tool_calls = last_tool_calls
        self._sites: dict[str, NodeSite | None] = {}
        self._enclosing_paths = {owner for path in failed_paths for owner in _iter_owner_paths(path)}
        for path in failed_paths:
            self.add_fact(path, "encloses_failure" if path.endswith("]") else "failed")
        for path in self._enclosing_paths:
            self.add_fact(path, "encloses_failure")

    def add_fact(self, path: str, fact: Fact) -> None:
        if site := self._find_site(path):
            self.progress.add_fact(site.planned_node.ref, fact, path)

    def add_run(self, statuses: Mapping[str, str]) -> None:
        run = _RunPaths(statuses, set(), {})
        for body_path in {path if path.endswith("]") else path.rpartition(".")[0] for path in statuses} - {""}:
            run.owner_paths.add(_get_owner_path(body_path))
            if self._get_kind(body_path) == "loop":
                prefix, index = _split_index(body_path)
                run.last_pass_indexes[prefix] = max(index, run.last_pass_indexes.get(prefix, 0))
                if index:
                    self.add_fact(f"{prefix}[{index - 1}]", "pass_finished")
        for path in run.owner_paths - statuses.keys():  # A rerun has copied steps into a node that it has not reached.
            self.add_fact(path, "begun")
        for path, status in statuses.items():
            if site := self._find_site(path):
                for fact in self._iter_facts(run, site, path, status):
                    self.progress.add_fact(site.planned_node.ref, fact, path)
            elif status in ("completed", "skipped", REPLACED_STATUS):
                self.progress.removed_node_paths.setdefault(strip_indexes(path), path)
        for agent_path, call_paths in self._last_tool_calls.items():
            if self._is_unfinished(run, agent_path):
                for path in call_paths:
                    if path not in statuses or self._is_unfinished(run, path):
                        self.add_fact(path, "called")
        completed_names = {name for name in self._flow.plan.root.nodes if statuses.get(name) == "completed"}
        if self.progress.completed_names is not None:
            completed_names &= self.progress.completed_names
        self.progress.completed_names = completed_names

    def _iter_facts(self, run: _RunPaths, site: NodeSite, path: str, status: str) -> Iterator[Fact]:
        if path.endswith("]"):
            if status in ("completed", REPLACED_STATUS):
                yield "item_finished"
        elif self._is_unfinished(run, path):
            is_open = status in OPEN_NODE_STATUSES
            has_begun = path in run.owner_paths or path in self._last_tool_calls
            if is_open:
                yield "open"
            elif not has_begun:
                yield "failed_to_begin"
            if has_begun or (status == "running" and site.node.kind in _KINDS_WITH_BEGIN_OP):
                yield "begun"
            if is_open and not has_begun and path in self._requested_paths:
                yield "requested"
        elif status != "cancelled" and UNDO_SUFFIX not in path:
            if status == "failed" and any(owner in self._failed_paths for owner in _iter_owner_paths(path)):
                yield "failed"
                return
            yield "skipped" if status == "skipped" else "finished"
            if status == "completed":
                yield "undoable"
            elif status == "failed":
                yield "handled"
            if self._is_body_open(run, path.rpartition(".")[0]):
                yield "kept"

    def _is_unfinished(self, run: _RunPaths, path: str) -> bool:
        status = run.statuses.get(path)
        is_paused = path in self._failed_paths or path in self._enclosing_paths
        return status in OPEN_NODE_STATUSES or (status == "failed" and is_paused)

    def _is_body_open(self, run: _RunPaths, body_path: str) -> bool:
        """Return whether the item, pass or subflow at `body_path` is in progress. An empty path is the flow."""
        if not body_path:
            return True
        owner_path = _get_owner_path(body_path)
        if owner_path in run.statuses and not self._is_unfinished(run, owner_path):
            return False
        kind = self._get_kind(body_path)
        if kind == "loop":
            prefix, index = _split_index(body_path)
            return index == run.last_pass_indexes[prefix]
        return kind != "map" or body_path not in run.statuses or self._is_unfinished(run, body_path)

    def _get_kind(self, path: str) -> str | None:
        site = self._find_site(path)
        return site.node.kind if site else None

    def _find_site(self, path: str) -> NodeSite | None:
        key = strip_indexes(path)
        if key not in self._sites:
            try:
                self._sites[key] = resolve_site(self._flow, key)
            except ValueError:  # The path is that of the flow's outputs, or of a node that an earlier edit removed.
                self._sites[key] = None
        return self._sites[key]


def _get_owner_path(body_path: str) -> str:
    """Return the path of the node to which an item, a pass, an attempt or a tool call belongs."""
    return _LAST_INDEXES.sub("", body_path, count=1)


def _iter_owner_paths(path: str) -> Iterator[str]:
    """Yield the paths of the nodes in which `path` is nested, innermost first."""
    body_path = path if path.endswith("]") else path.rpartition(".")[0]
    while body_path:
        owner_path = _get_owner_path(body_path)
        yield owner_path
        body_path = owner_path.rpartition(".")[0]


def _split_index(pass_path: str) -> tuple[str, int]:
    prefix, _, index = pass_path.removesuffix("]").rpartition("[")
    return prefix, int(index)
