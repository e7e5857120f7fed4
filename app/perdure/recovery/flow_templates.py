"""The templates of a flow with their scopes, and which of its nodes are certain to run."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import find_body, find_named_site
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.node import BodyNode, TemplateSources
from perdure_flow.errors import format_key_path
from perdure_flow.templates.template import is_template, iter_strings, parse_template, wrap_expression

_COMMON_TEMPLATED_FIELDS = {"vars", "progress", "approve", "on_error"}


@dataclass(frozen=True)
class ScopedTemplate:
    source: str
    key_path: KeyPath
    scope_site: NodeSite
    """A site whose symbols the template can read."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The `vars` that the template can read, which hide the symbols of the same names."""
    is_body_template: bool = False
    """Whether it is rendered after the body that contains `scope_site`, as `outputs` are, and not for that node."""

    @property
    def location(self) -> str:
        """The ref of the node or the key of the module that has the template, followed by its key path."""
        site = self.scope_site
        owner = site.planned_node.ref.removesuffix(site.name) if self.is_body_template else f"{site.planned_node.ref}."
        return owner + format_key_path(self.key_path)

    def find_site(self, flow: CompiledFlow, name: str) -> NodeSite | None:
        """Return the site of the node that `name` refers to in the template, or None if it is a variable."""
        return None if name in self.variables else find_named_site(flow, self.scope_site, name)


def iter_templates(flow: CompiledFlow) -> Iterator[ScopedTemplate]:
    """Yield the templates of all nodes, and those of the outputs of all bodies and flows that have nodes."""
    for site in flow.sites.values():
        node = site.node
        sources = [*node.iter_templates(), *node.iter_shared_templates(site)]
        sources += iter_strings(node.model_dump(include=_COMMON_TEMPLATED_FIELDS))
        if node.when is not None:
            sources.append((("when",), wrap_expression(node.when)))
        yield from (ScopedTemplate(source, path, site, node.vars) for path, source in sources if is_template(source))
        if isinstance(node, BodyNode) and (body := find_body(flow, site.planned_node)):
            refs = [child.ref for child in body.nodes.values()]
            yield from _iter_body_templates(flow, refs, iter_strings(node.outputs, ("outputs",)))
            yield from _iter_body_templates(flow, refs, node.iter_body_templates())
    for module in flow.program.modules.values():
        refs = [module.get_node_ref(name) for name in module.flow.nodes]
        yield from _iter_body_templates(flow, refs, iter_strings(module.flow.outputs, ("outputs",)))


def iter_references(value: Any) -> Iterator[KeyPath]:
    """Yield each path that the templates in the JSON data `value` read."""
    for _, source in iter_strings(value):
        if is_template(source):
            yield from (path for path, _ in parse_template(source).references)


def list_read_names(value: Any, variables: Mapping[str, Any]) -> set[str]:
    """Return the names that the templates in `value` read, directly or through `variables`."""
    names: set[str] = set()
    pending_values = [value]
    while pending_values:
        new_names = {str(path[0]) for path in iter_references(pending_values.pop())} - names
        if "vars" in new_names:
            new_names |= variables.keys()
        names |= new_names
        pending_values += [variables[name] for name in new_names if name in variables]
    return names


def is_certain_to_run(
    flow: CompiledFlow,
    site: NodeSite,
    ran_refs: Collection[str],
    is_condition_true: Callable[[NodeSite], bool] = lambda site: site.node.when is None,
) -> bool:
    """Return whether no condition or exception flow can prevent the node at `site` from running with its body.

    `ran_refs` are the nodes that are known to have run.
    """
    pending_sites = [site]
    visited_refs = set(ran_refs)
    while pending_sites:
        current_site = pending_sites.pop()
        planned_node = current_site.planned_node
        if planned_node.ref in visited_refs:
            continue
        visited_refs.add(planned_node.ref)
        if planned_node.senders or planned_node.on_error == "run" or not is_condition_true(current_site):
            return False
        needed_sites = list_needed_sites(flow, current_site)
        has_any_run = any(needed_site.planned_node.ref in ran_refs for needed_site in needed_sites)
        if planned_node.join == "all" or (planned_node.join == "any" and not has_any_run):
            pending_sites += needed_sites
    return True


def list_needed_sites(flow: CompiledFlow, site: NodeSite) -> list[NodeSite]:
    """Return the sites of the nodes to which the `join` of the node at `site` applies."""
    return [needed_site for name in site.planned_node.needs if (needed_site := find_named_site(flow, site, name))]


def _iter_body_templates(flow: CompiledFlow, refs: Iterable[str], sources: TemplateSources) -> Iterator[ScopedTemplate]:
    """Yield the templates among `sources`, in the scope of the body whose nodes are `refs`."""
    if (ref := next(iter(refs), None)) is not None:
        for key_path, source in sources:
            if is_template(source):
                yield ScopedTemplate(source, key_path, flow.sites[ref], is_body_template=True)
