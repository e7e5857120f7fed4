"""Finding the steps that depend on a step, at any depth."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from graphlib import TopologicalSorter

from perdure_activities.reuse.paths import SEGMENT, PathLevel, get_pattern, resolve_levels
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.plan import PlannedBody
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.tools import BuiltinCall
from perdure_flow.nodes import Http, Map
from perdure_flow.templates.template import is_template, parse_template


@dataclass(frozen=True, slots=True)
class StepGroup:
    """The node or the map item at `path`, with the steps inside it."""

    path: str
    pattern: str = ""
    """If set, only the node with this pattern is included, and the steps inside that."""
    after_index: int | None = None
    """If set, only the passes or turns with a higher index are included."""


class StepSet:
    """The union of several groups of steps."""

    def __init__(self, groups: Iterable[StepGroup] = ()) -> None:
        self._groups_by_path: dict[str, set[StepGroup]] = defaultdict(set)
        for group in groups:
            self._groups_by_path[group.path].add(group)

    def __contains__(self, path: str) -> bool:
        if not self._groups_by_path:
            return False
        for segment in SEGMENT.finditer(path):
            if segment["index"] is not None and path[: segment.end()] in self._groups_by_path:
                return True
            for group in self._groups_by_path.get(path[: segment.end("name")], ()):
                is_later = group.after_index is None or int(segment["index"] or -1) > group.after_index
                if is_later and (not group.pattern or f"{get_pattern(path)}.".startswith(f"{group.pattern}.")):
                    return True
        return False


def get_sorted_names(compiled_flow: CompiledFlow, body: PlannedBody) -> list[str]:
    """Return the names of the nodes in `body`, each after those that it waits for."""
    if not body.nodes:
        return []
    cache = compiled_flow.sites[next(iter(body.nodes.values())).ref].cache
    if "sorted_siblings" not in cache:
        dependencies = {name: node.waits for name, node in body.nodes.items()}
        cache["sorted_siblings"] = list(TopologicalSorter(dependencies).static_order())
    names: list[str] = cache["sorted_siblings"]
    return names


def get_predecessors(site: NodeSite) -> set[str]:
    """Return the nodes that the node at `site` is ordered after, whether or not it reads them."""
    return {*site.node.after, *site.planned_node.senders}


def get_body_variables(site: NodeSite) -> set[str]:
    """Return the names that the map or loop at `site` defines for its body."""
    return {*site.node.vars, "index", "item" if site.node.kind == "map" else "state"}


def get_outer_names(compiled_flow: CompiledFlow, site: NodeSite) -> frozenset[str]:
    """Return the names outside the node at `site` on which it, or any node in its body, depends."""
    return _collect_names(compiled_flow, site, with_predecessors=True)


def get_read_names(compiled_flow: CompiledFlow, site: NodeSite) -> frozenset[str]:
    """Return the names outside the node at `site` whose values it, or any node in its body, reads."""
    return _collect_names(compiled_flow, site, with_predecessors=False)


def _collect_names(compiled_flow: CompiledFlow, site: NodeSite, *, with_predecessors: bool) -> frozenset[str]:
    cache_key = "outer_names" if with_predecessors else "read_names"
    if cache_key not in site.cache:
        names = set(site.planned_node.uses)
        if with_predecessors:
            names.update(get_predecessors(site))
        body = site.planned_node.body
        if body is not None:
            inner_names = set(body.uses)
            for node in body.nodes.values():
                inner_site = compiled_flow.sites[node.ref]
                inner_names |= _collect_names(compiled_flow, inner_site, with_predecessors=with_predecessors)
            names |= inner_names - body.nodes.keys() - get_body_variables(site)
        site.cache[cache_key] = frozenset(names)
    cached_names: frozenset[str] = site.cache[cache_key]
    return cached_names


def list_dependents(compiled_flow: CompiledFlow, path: str) -> list[StepGroup]:
    """Return the steps that depend on the step, item, pass or turn at `path`, directly or not.

    They include the later passes of an enclosing loop and the later turns of an enclosing agent, but no other item of
    an enclosing map.
    """
    return _collect_dependents(compiled_flow, path, _iter_sibling_dependents)


def list_ordered_dependents(compiled_flow: CompiledFlow, path: str) -> list[StepGroup]:
    """Return those dependents of the step at `path` that follow a node without reading it.

    A side effect that reads its predecessor is excluded, and so are the steps that depend on `path` only through it.
    """
    return _collect_dependents(compiled_flow, path, _iter_ordered_siblings)


def _collect_dependents(
    compiled_flow: CompiledFlow, path: str, iter_siblings: Callable[..., Iterator[StepGroup]]
) -> list[StepGroup]:
    groups: list[StepGroup] = []
    is_in_item = False
    for level in reversed(resolve_levels(compiled_flow, path)):
        if level.index is not None and level.site.node.kind == "map":
            is_in_item = True
        elif level.index is not None:
            groups.append(StepGroup(level.prefix + level.name, after_index=level.index))
        if level.body is not None:
            groups += iter_siblings(compiled_flow, level, level.body, is_in_item=is_in_item)
    return groups


def _iter_sibling_dependents(
    compiled_flow: CompiledFlow, level: PathLevel, body: PlannedBody, *, is_in_item: bool
) -> Iterator[StepGroup]:
    """Yield the steps in `body` that depend on the node of `level`.

    With `is_in_item`, only one item of a map is the cause. A later map over that map's list or results then
    depends on it in the same item only. The items of any other list are left to the comparison of their requests,
    unless their map is ordered after it.
    """
    affected_names = {level.name}
    aligned_names = {level.name} if level.site.node.kind == "map" and level.index is not None else set()
    for name in get_sorted_names(compiled_flow, body):
        site = compiled_flow.sites[body.nodes[name].ref]
        if name == level.name or affected_names.isdisjoint(get_outer_names(compiled_flow, site)):
            continue
        path = level.prefix + name
        predecessors = affected_names & get_predecessors(site)
        is_aligned = get_iterated_path(site) in {(aligned_name, "results") for aligned_name in aligned_names} or (
            bool(predecessors) and has_same_list(site, level.site)
        )
        if is_aligned and predecessors <= aligned_names:
            aligned_names.add(name)
            yield StepGroup(f"{path}[{level.index}]")
        elif _is_wholly_affected(site, affected_names) and (predecessors or not is_in_item or site.node.kind != "map"):
            yield StepGroup(path)
            affected_names.add(name)
            continue
        for pattern in _iter_affected_patterns(compiled_flow, site, get_pattern(path), affected_names):
            yield StepGroup(path, pattern)
        affected_names.add(name)


def _iter_ordered_siblings(
    compiled_flow: CompiledFlow, level: PathLevel, body: PlannedBody, *, is_in_item: bool
) -> Iterator[StepGroup]:
    """Yield the steps in `body` that are ordered after the node of `level`."""
    aligned_names = {level.name} if is_in_item and level.index is not None else set()
    for site, inner_pattern, predecessors in _iter_ordered_nodes(compiled_flow, body, {level.name}):
        path = level.prefix + site.name
        if inner_pattern:
            yield StepGroup(path, get_pattern(path) + inner_pattern)
        elif predecessors <= aligned_names and has_same_list(site, level.site):
            aligned_names.add(site.name)
            yield StepGroup(f"{path}[{level.index}]")
        else:
            yield StepGroup(path)


def _iter_ordered_nodes(
    compiled_flow: CompiledFlow, body: PlannedBody, source_names: Set[str]
) -> Iterator[tuple[NodeSite, str, set[str]]]:
    """Yield each node of `body` that is ordered after `source_names`, with the predecessors that make it so.

    The second value is empty, or the rest of the pattern of an inner node if only that is ordered after them.
    """
    affected_names = set(source_names)
    for name in get_sorted_names(compiled_flow, body):
        site = compiled_flow.sites[body.nodes[name].ref]
        if name in affected_names or affected_names.isdisjoint(get_outer_names(compiled_flow, site)):
            continue
        inner_body = site.planned_node.body
        if predecessors := affected_names & get_predecessors(site) - site.planned_node.uses.keys():
            yield site, "", predecessors
            affected_names.add(name)
        elif inner_body is not None:
            outer_names = affected_names - inner_body.nodes.keys()
            for inner_site, pattern, predecessors in _iter_ordered_nodes(compiled_flow, inner_body, outer_names):
                yield site, f".{inner_site.name}{pattern}", predecessors
                affected_names.add(name)
        elif site.node.kind != "flow" and (site.node.kind != "effect" or is_read_only(site)):
            affected_names.add(name)


def _iter_affected_patterns(
    compiled_flow: CompiledFlow, map_site: NodeSite, map_pattern: str, outer_names: Set[str]
) -> Iterator[str]:
    """Yield the patterns of the nodes in a map's body that depend on `outer_names`."""
    body = map_site.planned_node.body
    assert body is not None
    affected_names = set(outer_names) - body.nodes.keys() - get_body_variables(map_site)
    for name in get_sorted_names(compiled_flow, body):
        site = compiled_flow.sites[body.nodes[name].ref]
        if affected_names.isdisjoint(get_outer_names(compiled_flow, site)):
            continue
        if _is_wholly_affected(site, affected_names):
            yield f"{map_pattern}.{name}"
        else:
            yield from _iter_affected_patterns(compiled_flow, site, f"{map_pattern}.{name}", affected_names)
        affected_names.add(name)


def _is_wholly_affected(site: NodeSite, affected_names: Set[str]) -> bool:
    """Return False if the dependent node at `site` is a map that depends on `affected_names` only in its body."""
    return site.node.kind != "map" or not affected_names.isdisjoint({*get_predecessors(site), *site.planned_node.uses})


def is_read_only(site: NodeSite) -> bool:
    node = site.node
    is_safe_request = isinstance(node, Http) and node.method in ("GET", "HEAD", "OPTIONS")
    return (is_safe_request or isinstance(node, BuiltinCall)) and node.is_idempotent and node.undo is None


def has_same_list(site: NodeSite, sibling_site: NodeSite) -> bool:
    """Return whether two nodes of one body are maps over the same list."""
    node, sibling = site.node, sibling_site.node
    return isinstance(node, Map) and isinstance(sibling, Map) and (node.over, node.vars) == (sibling.over, sibling.vars)


def get_iterated_path(site: NodeSite) -> KeyPath | None:
    """Return `(a, b)` if the node at `site` is a map whose `over` is `{{ a.b }}`."""
    node = site.node
    if not isinstance(node, Map) or not isinstance(node.over, str) or not is_template(node.over):
        return None
    key_path, is_positive = parse_template(node.over).path or (None, False)
    return key_path if is_positive else None
