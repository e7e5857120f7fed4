"""Proving, before a run starts, which of its origin's steps it would repeat unchanged.

A step is *unchanged* if it has the same definition and reads only settled values. It is *settled* if it is unchanged,
has an outcome that was not undone, and follows only settled steps, so that the new run is certain to reach it.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field, replace

from perdure_activities.reuse.dependencies import (
    StepSet,
    get_body_variables,
    get_iterated_path,
    get_outer_names,
    get_predecessors,
    get_sorted_names,
)
from perdure_activities.reuse.flow_diff import FlowDiff, NodeDiff, list_closure_refs, uses_any_input
from perdure_activities.reuse.origin import OriginRun
from perdure_activities.reuse.outcomes import get_outcome
from perdure_activities.reuse.paths import SEGMENT, find_next_turn_path, format_turn_path, iter_node_paths
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import find_body
from perdure_flow.contracts.plan import FieldCondition, PlannedBody, UsedFields
from perdure_flow.nodes import Llm
from perdure_store.database import Database


@dataclass(frozen=True)
class Changes:
    """How a new run differs from its origin."""

    compiled_flow: CompiledFlow
    flow_diff: FlowDiff
    input_names: frozenset[str] = frozenset()
    """The inputs whose values differ."""
    same_indexes: Mapping[str, Set[int]] = field(default_factory=dict)
    """For each of those inputs that is a list: the indexes at which its items have not changed."""
    from_paths: Collection[str] = ()
    """The steps that a person has selected to run again."""
    forced_steps: StepSet = field(default_factory=StepSet)
    """The steps in `from_paths`, and their dependents."""
    retries_handled_failures: bool = False

    def is_plain(self) -> bool:
        """Return whether the inputs, and the requests that the flow defines, are those of the origin."""
        return not self.input_names and not self.flow_diff.has_changed_requests()


@dataclass
class Selection:
    settled_paths: list[str] = field(default_factory=list)
    unchanged_paths: list[str] = field(default_factory=list)
    """Includes the turns of model nodes."""
    abandoned_paths: list[str] = field(default_factory=list)
    """The settled nodes that failed, or that a person skipped. The steps inside them are not visited."""


@dataclass(frozen=True, slots=True)
class _Scope:
    changed_names: frozenset[str]
    """The nodes that are not settled, and the variables that may differ."""
    changed_inputs: frozenset[str]
    is_reached: bool
    """Whether the new run is certain to enter this body, and only after settled steps."""

    def reads_change(self, used_fields: UsedFields) -> bool:
        return not self.changed_names.isdisjoint(used_fields) or uses_any_input(used_fields, self.changed_inputs)


def select_steps(database: Database, origin: OriginRun, changes: Changes) -> Selection:
    selector = _Selector(database, origin, changes)
    scope = _Scope(frozenset(), changes.input_names, is_reached=True)
    selector.visit_body(changes.compiled_flow.plan.root, "", scope)
    return selector.selection


class _Selector:
    """Each `visit` method adds to `selection`, and returns whether all that it visited is settled."""

    def __init__(self, database: Database, origin: OriginRun, changes: Changes) -> None:
        self.selection = Selection()
        self._database = database
        self._origin = origin
        self._changes = changes
        self._flow = changes.compiled_flow
        self._paths_around_from = {node_path for path in changes.from_paths for node_path in iter_node_paths(path)}
        self._children: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        """The indexes of each node's items, passes or turns, with the paths of the nodes that are directly inside."""
        for path in origin.nodes.keys() | origin.current_paths:
            self._index_path(path)

    def visit_body(self, body: PlannedBody, prefix: str, scope: _Scope) -> bool:
        if not scope.changed_names.isdisjoint(body.nodes):
            scope = replace(scope, changed_names=scope.changed_names.difference(body.nodes))
        is_settled = scope.is_reached
        for name in get_sorted_names(self._flow, body):
            if not self._visit_node(body.nodes[name].ref, prefix + name, scope):
                is_settled = False
                scope = _Scope(scope.changed_names | {name}, scope.changed_inputs, scope.is_reached)
        return is_settled and not scope.reads_change(body.uses)

    def _index_path(self, path: str) -> None:
        siblings = None
        for segment in SEGMENT.finditer(path):
            node_path = path[: segment.end("name")]
            if siblings is not None:
                siblings.add(node_path)
            siblings = None if segment["index"] is None else self._children[node_path][int(segment["index"])]

    def _visit_node(self, ref: str, path: str, scope: _Scope) -> bool:
        site = self._flow.sites[ref]
        diff = self._changes.flow_diff.compare_node(ref)
        if diff is None or path in self._changes.forced_steps:
            return False
        is_reached = (
            scope.is_reached and diff.has_same_condition and scope.changed_names.isdisjoint(get_predecessors(site))
        )
        row = self._origin.nodes.get(path)
        is_settled = False
        if row is not None and row.status == "skipped" and row.output is None:
            is_settled = is_reached and self._is_condition_unchanged(site, scope)
        elif row is not None and row.status in ("failed", "skipped"):
            is_settled = self._visit_abandoned_node(site, path, scope, is_reached=is_reached)
        is_settled = is_settled or self._visit_work(site, path, diff, scope, is_reached=is_reached)
        if is_settled:
            self.selection.settled_paths.append(path)
        return is_settled

    def _is_condition_unchanged(self, site: NodeSite, scope: _Scope) -> bool:
        if not scope.changed_names.isdisjoint(get_outer_names(self._flow, site)):
            return False
        condition = site.planned_node.when
        if isinstance(condition, FieldCondition):
            return not (condition.name == "inputs" and condition.field in scope.changed_inputs)
        return not (condition and scope.reads_change(site.planned_node.uses))

    def _visit_abandoned_node(self, site: NodeSite, path: str, scope: _Scope, *, is_reached: bool) -> bool:
        """Visit a node that failed or that a person skipped. Its outcome is kept only if nothing about it differs."""
        origin = self._origin
        ref = site.planned_node.ref
        row = origin.nodes[path]
        if row.status == "failed" and not self._is_failure_final(path):
            return False
        if path in self._paths_around_from or not self._changes.flow_diff.is_closure_unchanged(ref):
            return False
        read_names = get_outer_names(self._flow, site) - get_predecessors(site) | site.planned_node.uses.keys()
        if not scope.changed_names.isdisjoint(read_names) or self._does_closure_read_inputs(site, scope.changed_inputs):
            return False
        if get_outcome(self._database, site, row) is None or (row.status == "skipped" and path not in origin.steps):
            return False
        if path in origin.steps and origin.steps[path].status == row.status:
            self.selection.unchanged_paths.append(path)
        if is_reached:
            self.selection.abandoned_paths.append(path)
        return is_reached

    def _is_failure_final(self, path: str) -> bool:
        """Return whether a handled failure is kept. That of a tool call is kept if its model has seen it."""
        next_turn_path = find_next_turn_path(path)
        if next_turn_path is None:
            return not self._changes.retries_handled_failures
        agent_row = self._origin.nodes.get(path.rpartition("[")[0])
        return next_turn_path in self._origin.current_paths or (
            agent_row is not None and agent_row.status == "completed"
        )

    def _does_closure_read_inputs(self, site: NodeSite, input_names: Collection[str]) -> bool:
        for ref in list_closure_refs(self._flow, site.planned_node.ref) if input_names else ():
            inner_site = self._flow.sites[ref]
            node = inner_site.planned_node
            reads_input = uses_any_input(node.uses, input_names) or (
                node.body and uses_any_input(node.body.uses, input_names)
            )
            if reads_input and inner_site.module is site.module:  # In a subflow, `inputs` are the subflow's.
                return True
        return False

    def _visit_work(self, site: NodeSite, path: str, diff: NodeDiff, scope: _Scope, *, is_reached: bool) -> bool:
        """Visit the node's request, or the steps inside it."""
        origin = self._origin
        selection = self.selection
        is_unchanged = diff.has_same_request and not scope.reads_change(site.planned_node.uses)
        same_indexes = self._find_same_indexes(site, scope) if is_reached and diff.has_same_request else set()
        is_reached = is_reached and is_unchanged
        step = origin.steps.get(path) if path in origin.current_paths else None
        has_result = step is not None and step.status == "completed"
        row = origin.nodes.get(path)
        is_settled = is_reached and has_result and row is not None and row.status == "completed"
        if site.node.kind not in ("model", "map", "loop", "flow"):
            if is_unchanged and has_result:
                selection.unchanged_paths.append(path)
            return is_settled and (diff.has_same_result or site.node.kind == "effect")

        lengths = [len(paths) for paths in vars(selection).values()]
        inner_scope = _Scope(scope.changed_names, scope.changed_inputs, is_reached)
        if isinstance(site.node, Llm):
            is_inside_settled = self._visit_turns(site.node, site, path, inner_scope, is_unchanged=is_unchanged)
        elif same_indexes:
            is_inside_settled = False
            self._visit_bodies(site, path, diff, scope, is_unchanged=True, indexes=same_indexes)
        else:
            is_inside_settled = self._visit_bodies(site, path, diff, inner_scope, is_unchanged=is_unchanged)
        is_settled = is_settled and is_inside_settled and diff.has_same_result
        if not is_settled and site.planned_node.approve:
            # The node's approval is requested again, and the approver may edit its fields.
            for paths, length in zip(vars(selection).values(), lengths, strict=True):
                del paths[length:]
        return is_settled

    def _find_same_indexes(self, site: NodeSite, scope: _Scope) -> Set[int]:
        """Return the indexes of the unchanged items, if the node at `site` is a map over an input that has changed."""
        match get_iterated_path(site):
            case ("inputs", str(name)) if name in scope.changed_inputs and site.planned_node.uses == {"inputs": [name]}:
                return set() if site.node.vars else self._changes.same_indexes.get(name, set())
        return set()

    def _visit_bodies(
        self,
        site: NodeSite,
        path: str,
        diff: NodeDiff,
        scope: _Scope,
        *,
        is_unchanged: bool,
        indexes: Set[int] | None = None,
    ) -> bool:
        """Visit the body of a subflow, or the items or passes with `indexes`, which defaults to all of them."""
        body = find_body(self._flow, site.planned_node)
        assert body is not None
        if site.planned_node.subflow is not None:
            subflow_scope = _Scope(frozenset(), frozenset(), scope.is_reached)
            if not is_unchanged:
                subflow = site.program.modules[site.planned_node.subflow]
                subflow_scope = _Scope(frozenset({"inputs"}), frozenset(subflow.flow.inputs), is_reached=False)
            return self.visit_body(body, f"{path}.", subflow_scope)
        variables = get_body_variables(site)
        changed_names = scope.changed_names - variables if is_unchanged else scope.changed_names | variables
        scope = replace(scope, changed_names=changed_names - {"index"})
        is_settled = True
        for index in sorted(self._children.get(path, ()) if indexes is None else indexes):
            is_body_settled = self.visit_body(body, f"{path}[{index}].", scope)
            if site.node.kind == "map":
                is_body_settled = (
                    is_body_settled and diff.has_same_body_outputs and self._visit_item(f"{path}[{index}]")
                )
            elif not is_body_settled:
                scope = _Scope(scope.changed_names | {"state"}, scope.changed_inputs, is_reached=False)
            is_settled = is_settled and is_body_settled
        return is_settled

    def _visit_item(self, path: str) -> bool:
        row = self._origin.nodes.get(path)
        if row is None or row.status != "completed" or path in self._changes.forced_steps:
            return False
        self.selection.settled_paths.append(path)
        return True

    def _visit_turns(self, node: Llm, site: NodeSite, path: str, scope: _Scope, *, is_unchanged: bool) -> bool:
        """Visit the turns and the tool calls of a model node, up to the first that is not settled."""
        origin = self._origin
        has_thread = origin.run.thread is not None
        # A run without exchanges has no position in its thread, so its rerun may have another history.
        if not is_unchanged or (has_thread and node.history == "use" and not origin.exchanges):
            return False
        is_completed = path in origin.nodes and origin.nodes[path].status == "completed"
        tool_scope = _Scope(frozenset(), scope.changed_inputs, scope.is_reached)
        for turn_number, tool_paths in sorted(self._children.get(path, {}).items()):
            turn_path = format_turn_path(path, turn_number - 1)
            if turn_path in origin.current_paths and turn_path in origin.steps:
                self.selection.unchanged_paths.append(turn_path)
            elif turn_path in self._changes.forced_steps or not is_completed:
                return False
            tool_refs = {tool_path: site.module.get_tool_ref(tool_path.rpartition(".")[2]) for tool_path in tool_paths}
            results = [
                ref in self._flow.sites and self._visit_node(ref, tool_path, tool_scope)
                for tool_path, ref in tool_refs.items()
            ]
            if not all(results):
                return False
        return not has_thread or node.history == "none" or path in origin.exchanges
