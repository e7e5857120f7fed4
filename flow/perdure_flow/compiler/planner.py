"""Construction of a program's plan. The same traversal validates its nodes, templates and dependencies."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from perdure_flow.compiler.callback_references import CALLBACK_URLS_FIELD
from perdure_flow.compiler.dependency_validation import validate_dependencies
from perdure_flow.compiler.node_validation import (
    RESERVED_NAME_MESSAGE,
    RESERVED_NAMES,
    validate_common_fields,
    validate_standalone_node,
)
from perdure_flow.compiler.plan_fields import get_plan_fields
from perdure_flow.compiler.program import FlowModule, NodeSite, Program, Symbol
from perdure_flow.compiler.reference_resolver import RUN_FIELDS, ReferenceResolver, SymbolTable
from perdure_flow.compiler.secret_validation import validate_flow_secrets, validate_node_secrets
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.plan import (
    Plan,
    PlannedBody,
    PlannedNode,
)
from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.definition.inputs import expand_file_types, validate_input_declaration
from perdure_flow.definition.node import (
    ANY_OUTPUT,
    ERROR_SCHEMA,
    Body,
    BodyNode,
    Node,
    OnError,
)
from perdure_flow.definition.tools import TOOL_VARIABLES, build_tool_nodes, to_source_path
from perdure_flow.errors import Fault, format_suggestion
from perdure_flow.schemas.validation import build_record_schema
from perdure_flow.templates.template import iter_strings

_BODY_VARIABLES = ("item", "index", "state")


@dataclass
class CompiledFlow:
    program: Program
    plan: Plan = field(default_factory=lambda: Plan(root=PlannedBody()))
    sites: dict[str, NodeSite] = field(default_factory=dict)
    """The site of every node, by its ref."""
    run_fields: set[str] = field(default_factory=set)
    """The fields of `run` that any template reads."""
    callback_references: dict[str, dict[str, int]] = field(default_factory=dict)
    """The `wait` nodes whose URLs a node reads, by its ref, or that a body's outputs read, by its nodes' ref prefix.

    Each name has the number of bodies that enclose the reader and not the wait.
    """
    errors: list[Fault] = field(default_factory=list)


@dataclass
class _Dependencies:
    """The names that a node or a body reads. The dicts are ordered sets."""

    required: dict[str, None] = field(default_factory=dict)
    """The names that are waited for and that `join` counts."""
    undo_only: dict[str, None] = field(default_factory=dict)
    """The names that an undo reads. They are waited for, but `join` does not count them."""

    def list_names(self) -> list[str]:
        return list(self.required | self.undo_only)

    def update(self, other: _Dependencies, exclude: Iterable[str] = ()) -> None:
        excluded_names = set(exclude)
        self.required.update((name, None) for name in other.required if name not in excluded_names)
        self.undo_only.update((name, None) for name in other.undo_only if name not in excluded_names)


def plan_program(program: Program) -> CompiledFlow:
    """Build the plan of `program`. Validation errors are returned in the result's `errors`, not raised."""
    compiled_flow = CompiledFlow(program)
    compiled_flow.plan.version = program.version
    for module in program.modules.values():
        _Planner(compiled_flow, module).plan_flow()
    return compiled_flow


class _Planner:
    """Adds the plan, the sites and the validation errors of one module to a `CompiledFlow`."""

    def __init__(self, compiled_flow: CompiledFlow, module: FlowModule) -> None:
        self._compiled_flow = compiled_flow
        self._module = module
        self._resolver = ReferenceResolver(compiled_flow, module, self._add_error)

    def plan_flow(self) -> None:
        flow = self._module.flow
        plan = self._compiled_flow.plan
        self._compiled_flow.errors += flow.document.errors
        for name, schema in flow.inputs.items():
            self._add_errors(("inputs", name), validate_input_declaration(schema))
        self._add_errors((), validate_flow_secrets(flow))
        for name, trigger in flow.triggers.items():
            self._add_errors(("triggers", name), trigger.iter_validation_errors(flow))
        for index, notification in enumerate(flow.notifications):
            self._add_errors(("notifications", index), notification.iter_validation_errors())
        input_schemas = {name: expand_file_types(schema) for name, schema in flow.inputs.items()}
        symbols = {
            "inputs": Symbol(build_record_schema(**input_schemas)),
            "run": Symbol(build_record_schema(*RUN_FIELDS, CALLBACK_URLS_FIELD)),
        }
        planned_body, _ = self._plan_body(flow, self._module.get_node_ref(""), (), symbols)
        planned_body.on_error = flow.on_error
        if self._module.key:
            plan.subflows[self._module.key] = planned_body
        else:
            planned_body.on_error = self._compiled_flow.program.on_error or flow.on_error
            plan.root = planned_body
        self._plan_tools(symbols)

    def _plan_tools(self, flow_symbols: SymbolTable) -> None:
        flow = self._module.flow
        for name, tool in flow.tools.items():
            self._add_errors(("tools", name), tool.iter_validation_errors())
        for name, (node, parameters) in build_tool_nodes(flow).items():
            ref = self._module.get_tool_ref(name)
            key_path = ("tools", name, "run")
            symbols = flow_symbols | {variable: Symbol() for variable in TOOL_VARIABLES} | {"args": Symbol(parameters)}
            planned_node, _ = self._plan_node(self._create_site(name, node, symbols), ref, key_path)
            self._compiled_flow.plan.tools[ref] = planned_node
            self._add_errors(key_path, validate_standalone_node(node))

    def _plan_body(
        self, body: Body, ref_prefix: str, key_path: KeyPath, outer_symbols: SymbolTable
    ) -> tuple[PlannedBody, _Dependencies]:
        """Return the plan of `body`, and the names outside it that it reads."""
        depth = self._module.get_depth(ref_prefix)
        symbols = outer_symbols | {name: Symbol(node=node, depth=depth) for name, node in body.nodes.items()}
        sites = {name: self._create_site(name, node, symbols) for name, node in body.nodes.items()}
        for name, site in sites.items():
            symbols[name].schema = _build_output_schema(site)
            hides_variable = name in _BODY_VARIABLES and name in outer_symbols and not outer_symbols[name].node
            if name in RESERVED_NAMES or hides_variable:
                self._add_error((*key_path, "nodes", name), RESERVED_NAME_MESSAGE)
        planned_body = PlannedBody()
        outer_dependencies = _Dependencies()
        for name, site in sites.items():
            planned_node, dependencies = self._plan_node(site, ref_prefix + name, (*key_path, "nodes", name))
            planned_node.waits = [dependency for dependency in dependencies.list_names() if dependency in sites]
            planned_body.nodes[name] = planned_node
            outer_dependencies.update(dependencies, exclude=planned_node.waits)
        self._link_error_handlers(body, planned_body, key_path)
        self._add_errors((*key_path, "nodes"), validate_dependencies(body, planned_body))
        templates = list(iter_strings(body.outputs, ("outputs",)))
        if isinstance(body, BodyNode):
            templates += body.iter_body_templates()
        planned_body.uses = self._resolver.resolve_references(ref_prefix, key_path, symbols, templates, {})
        outer_dependencies.update(_Dependencies(dict.fromkeys(planned_body.uses)), exclude=sites)
        return planned_body, outer_dependencies

    def _link_error_handlers(self, body: Body, planned_body: PlannedBody, key_path: KeyPath) -> None:
        """Make each node that an `on_error: {run: NODE}` names wait for the nodes whose failure it handles."""
        for name, node in body.nodes.items():
            if not isinstance(node.on_error, OnError) or node.on_error.run is None:
                continue
            handler_name = node.on_error.run
            handler = planned_body.nodes.get(handler_name)
            if handler is None:
                message = f"there is no sibling node '{handler_name}'{format_suggestion(handler_name, body.nodes)}"
                self._add_error((*key_path, "nodes", name, "on_error", "run"), message)
                continue
            handler.senders.append(name)
            handler.needs = [dependency for dependency in handler.needs if dependency != name]
            handler.waits = list(dict.fromkeys((*handler.waits, name)))

    def _plan_node(self, site: NodeSite, ref: str, key_path: KeyPath) -> tuple[PlannedNode, _Dependencies]:
        """Return the plan of the node at `site`, and the names that it, its body and its undo read."""
        node = site.node
        self._compiled_flow.sites[ref] = site
        self._add_errors(key_path, node.faults(site))
        self._add_errors(key_path, validate_common_fields(site))
        self._add_errors(key_path, validate_node_secrets(site))
        uses, variables = self._resolver.resolve_node_references(site, ref, key_path)
        after = [name for name in node.after if site.is_node_name(name)]
        dependencies = _Dependencies(dict.fromkeys((*after, *uses)))
        planned_node = PlannedNode(ref=ref, uses=uses, **get_plan_fields(site))
        site.planned_node = planned_node
        if isinstance(node, BodyNode):
            variables.pop("vars", None)
            variables |= {name: Symbol(schema) for name, schema in node.get_body_variables(site).items()}
            planned_node.body, body_dependencies = self._plan_body(node, f"{ref}.", key_path, site.symbols | variables)
            dependencies.update(body_dependencies, exclude=variables)
        if planned_node.join == "any" and after:
            planned_node.needs = after
        else:
            planned_node.needs = [name for name in dependencies.required if site.is_node_name(name)]
        if node.undo is not None:
            planned_node.undo = self._plan_undo(site, node.undo, ref, key_path)
            dependencies.update(_Dependencies(undo_only=dict.fromkeys(planned_node.undo.waits)), exclude=[site.name])
        return planned_node, dependencies

    def _plan_undo(self, site: NodeSite, undo: Node, ref: str, key_path: KeyPath) -> PlannedNode:
        """Return the plan of `undo`, which compensates for the node at `site`."""
        symbols = site.symbols | {site.name: Symbol(_build_output_schema(site))}
        undo_site = self._create_site(site.name + UNDO_SUFFIX, undo, symbols)
        planned_undo, dependencies = self._plan_node(undo_site, ref + UNDO_SUFFIX, (*key_path, "undo"))
        planned_undo.waits = dependencies.list_names()
        self._add_errors((*key_path, "undo"), validate_standalone_node(undo, is_undo=True))
        return planned_undo

    def _create_site(self, name: str, node: Node, symbols: SymbolTable) -> NodeSite:
        return NodeSite(self._compiled_flow.program, self._module, name, node, symbols)

    def _add_error(self, key_path: KeyPath, message: str) -> None:
        flow = self._module.flow
        self._compiled_flow.errors.append(flow.document.create_error(to_source_path(flow, key_path), message))

    def _add_errors(self, key_path: KeyPath, errors: Iterable[tuple[KeyPath, str]]) -> None:
        """Add `errors`, whose paths are relative to `key_path`."""
        for relative_path, message in errors:
            self._add_error((*key_path, *relative_path), message)


def _build_output_schema(site: NodeSite) -> Schema:
    schemas = site.node.get_output_schemas(site)
    return {} if ANY_OUTPUT in schemas else {"properties": {**schemas, "error": ERROR_SCHEMA}}
