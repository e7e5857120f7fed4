"""Following the values that templates read, through nodes and into bodies."""

from collections.abc import Iterator, Set

from perdure_activities.reuse.dependencies import get_body_variables, get_read_names, get_sorted_names, is_read_only
from perdure_activities.reuse.paths import PathLevel
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import find_body
from perdure_flow.nodes import Llm


def iter_data_sources(compiled_flow: CompiledFlow, levels: list[PathLevel]) -> Iterator[tuple[str, NodeSite]]:
    """Yield the path and site of the last node of `levels`, and of each node whose outputs reach it.

    The list of an enclosing map is not followed, because all its items share it.
    """
    names: set[str] = set()
    for level in reversed(levels):
        site = level.site
        if level is levels[-1] or (site.node.kind == "loop" and "state" in names):
            yield level.prefix + level.name, site
            names |= get_read_names(compiled_flow, site)
        elif site.planned_node.body is not None:
            names -= get_body_variables(site)
        else:
            names = set(site.planned_node.uses) if "inputs" in names else set()
        if level.body is None:
            continue
        for name in reversed(get_sorted_names(compiled_flow, level.body)):
            if name in names and name != level.name:
                source_site = compiled_flow.sites[level.body.nodes[name].ref]
                yield level.prefix + name, source_site
                names |= get_read_names(compiled_flow, source_site)
        names -= level.body.nodes.keys()


def iter_independent_effects(
    compiled_flow: CompiledFlow, site: NodeSite, pattern: str, names: Set[str]
) -> Iterator[str]:
    """Yield the patterns of the side effects in the body of the node at `site` that no value of `names` reaches."""
    body = find_body(compiled_flow, site.planned_node)
    assert body is not None
    dependent_names = set(names) - body.nodes.keys()
    for name in get_sorted_names(compiled_flow, body):
        inner_site = compiled_flow.sites[body.nodes[name].ref]
        node = inner_site.node
        is_dependent = not dependent_names.isdisjoint(inner_site.planned_node.uses)
        if node.kind == "flow":
            inner_names = {"inputs"} if is_dependent else set()
            yield from iter_independent_effects(compiled_flow, inner_site, f"{pattern}.{name}", inner_names)
        elif inner_site.planned_node.body is not None:
            variables = get_body_variables(inner_site)
            inner_names = dependent_names - variables | (variables - {"index"} if is_dependent else set())
            yield from iter_independent_effects(compiled_flow, inner_site, f"{pattern}.{name}", inner_names)
        elif isinstance(node, Llm) and not is_dependent:
            yield from (f"{pattern}.{name}.{tool}" for tool in node.iter_tool_names(inner_site.module.flow))
        elif node.kind == "effect" and not is_dependent and not is_read_only(inner_site):
            yield f"{pattern}.{name}"
        if not dependent_names.isdisjoint(get_read_names(compiled_flow, inner_site)):
            dependent_names.add(name)
