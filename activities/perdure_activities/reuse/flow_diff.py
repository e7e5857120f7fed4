"""Comparing the definitions of a node in two flows."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache

from perdure_activities.reuse.digests import describe_model
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import find_body
from perdure_flow.contracts.plan import UsedFields
from perdure_flow.definition.node import Body, Node
from perdure_flow.errors import StepError
from perdure_flow.models.selection import UnrenderedModelError
from perdure_flow.nodes import Approval, Http, Llm, Map, Shell, Subflow, Wait
from perdure_flow.nodes.requests import RequestNode
lazy from perdure_activities.runners.llm.config import list_candidate_configs

_CONDITION_FIELDS = {"when", "vars", "join", "after"}
_ERROR_POLICY_FIELDS = {"timeout", "retries", "retry_interval", "retry_backoff", "on_error", "idempotent"}
_IGNORED_FIELDS_BY_CLASS: dict[type, set[str]] = {
    Node: {*Node.model_fields} - {"type", "vars"},
    Map: {"concurrency"},
    Body: {"nodes"},
    Llm: {"model"},
    RequestNode: {"reminder_interval"},
}
"""Fields that do not affect a node's requests, or that are compared separately."""
_RESULT_FIELDS_BY_CLASS: dict[type, set[str]] = {
    Map: {"outputs", "max_failures"},
    Llm: {"max_turns", "on_length", "dangerously_allow_all"},
    Http: {"ok_status"},
    Shell: {"ok_exit_codes"},
    Approval: {"on_reject"},
    Wait: {"on_timeout"},
}
"""Fields that affect what a node makes of its responses or of its body's results, but not its requests."""
_COMPARED_TOOL_FIELDS = {"description", "parameters", "python", "mcp"}


@dataclass(frozen=True, slots=True)
class NodeDiff:
    """What a node's definitions in two flows have in common, apart from the nodes inside it."""

    has_same_condition: bool
    has_same_request: bool
    """For a node with a body: whether the body receives the same values."""
    has_same_result: bool
    """Whether the request is the same, and the node makes the same outputs of the same responses."""
    has_same_body_outputs: bool
    has_same_error_policy: bool


class FlowDiff:
    """Compares the nodes of `new_flow` with those of `old_flow` that have the same ref.

    Only the constructor uses `services`, so the methods may run on another thread.
    """

    def __init__(self, old_flow: CompiledFlow, new_flow: CompiledFlow, services: Services) -> None:
        self._old_flow = old_flow
        self._new_flow = new_flow
        self._environments = {
            (program.digest, module.key): services.get_environment(program, module)
            for program in (old_flow.program, new_flow.program)
            for module in program.modules.values()
        }
        self.compare_node = cache(self._compare_node)
        self.is_closure_unchanged = cache(self._is_closure_unchanged)

    def has_changed_requests(self) -> bool:
        """Return whether an edit can change which requests the flow makes."""
        diffs = map(self.compare_node, self._new_flow.sites)
        return not all(diff and diff.has_same_condition and diff.has_same_result for diff in diffs)

    def _compare_node(self, ref: str) -> NodeDiff | None:
        """Return None if the old flow has no node of the same type with this ref."""
        old_site = self._old_flow.sites.get(ref)
        new_site = self._new_flow.sites[ref]
        if old_site is None or old_site.node.type != new_site.node.type:
            return None

        def is_same(describe: Callable[[NodeSite], object]) -> bool:
            return old_site is new_site or describe(old_site) == describe(new_site)

        has_same_request = is_same(self._describe_request)
        return NodeDiff(
            has_same_condition=is_same(_describe_condition),
            has_same_request=has_same_request,
            has_same_result=has_same_request and is_same(_describe_result),
            has_same_body_outputs=is_same(lambda site: site.node.model_dump_json(include={"outputs"})),
            has_same_error_policy=is_same(lambda site: site.node.model_dump_json(include=_ERROR_POLICY_FIELDS)),
        )

    def _is_closure_unchanged(self, ref: str) -> bool:
        """Return whether the node, and every node that it transitively uses, has the same definition."""
        refs = list_closure_refs(self._new_flow, ref)
        if ref not in self._old_flow.sites or set(refs) != set(list_closure_refs(self._old_flow, ref)):
            return False
        diffs = map(self.compare_node, refs)
        return all(
            diff and diff.has_same_condition and diff.has_same_result and diff.has_same_error_policy for diff in diffs
        )

    def _describe_request(self, site: NodeSite) -> list[object]:
        node = site.node
        ignored_fields = _select_fields(node, _IGNORED_FIELDS_BY_CLASS) | _get_result_fields(node)
        # The fields are compared as JSON, in which 1 does not equal true.
        parts: list[object] = [node.model_dump_json(exclude=ignored_fields, exclude_defaults=True)]
        if isinstance(node, Subflow) and (subflow := site.find_subflow(node.file)):
            parts.append(subflow.flow.inputs)
        if isinstance(node, Llm):
            parts += [node.get_templated_field("prompt"), node.get_response_schema(site)]
            parts += [self._describe_models(node, site), _describe_tools(node, site)]
        return parts

    def _describe_models(self, node: Llm, site: NodeSite) -> object:
        flow = site.module.flow
        try:
            configs = list_candidate_configs(node, site, self._environments[site.program.digest, site.module.key])
        except UnrenderedModelError, StepError:
            return node.model, flow.models, flow.providers, site.program.model
        return [describe_model(config, flow.providers) for config in configs]


def _get_result_fields(node: Node) -> set[str]:
    return _select_fields(node, _RESULT_FIELDS_BY_CLASS)


def list_closure_refs(compiled_flow: CompiledFlow, ref: str) -> list[str]:
    """Return `ref` and the refs of all that the node transitively uses: its body, subflows and tools."""
    refs = [ref]
    known_refs = {ref}
    for known_ref in refs:  # The list grows during the iteration.
        for child_ref in _iter_child_refs(compiled_flow, compiled_flow.sites[known_ref]):
            if child_ref not in known_refs and child_ref in compiled_flow.sites:
                known_refs.add(child_ref)
                refs.append(child_ref)
    return refs


def uses_any_input(used_fields: UsedFields, input_names: Collection[str]) -> bool:
    if not input_names or "inputs" not in used_fields:
        return False
    used_names = used_fields["inputs"]  # None means all of them.
    return used_names is None or any(name in input_names for name in used_names)


def _iter_child_refs(compiled_flow: CompiledFlow, site: NodeSite) -> Iterator[str]:
    if body := find_body(compiled_flow, site.planned_node):
        yield from (node.ref for node in body.nodes.values())
    if isinstance(site.node, Llm):
        yield from map(site.module.get_tool_ref, site.node.iter_tool_names(site.module.flow))


def _select_fields(node: Node, fields_by_class: dict[type, set[str]]) -> set[str]:
    return {name for node_class, names in fields_by_class.items() if isinstance(node, node_class) for name in names}


def _describe_condition(site: NodeSite) -> object:
    planned_node = site.planned_node
    return site.node.model_dump(include=_CONDITION_FIELDS), set(planned_node.needs), set(planned_node.senders)


def _describe_result(site: NodeSite) -> object:
    node = site.node
    subflow = site.find_subflow(node.file) if isinstance(node, Subflow) else None
    return node.model_dump_json(include=_get_result_fields(node)), subflow and subflow.flow.model_dump_json(
        include={"outputs"}
    )


def _describe_tools(node: Llm, site: NodeSite) -> list[object]:
    """Return the tool definitions that the model receives. The nodes that implement the tools are compared as sites."""
    flow = site.module.flow
    tools = (flow.tools.get(name) for name in node.iter_tool_names(flow))
    return [tool.model_dump(include=_COMPARED_TOOL_FIELDS) if tool else flow.workspace for tool in tools]
