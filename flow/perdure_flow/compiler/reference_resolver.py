"""`ReferenceResolver`: validates the names that templates read, and reports them to the planner."""

from collections.abc import Callable, Iterable
from functools import partial

from perdure_flow.compiler.callback_references import CALLBACK_URLS_FIELD, resolve_wait_names
from perdure_flow.compiler.program import FlowModule, NodeSite, Symbol
from perdure_flow.contracts.plan import UsedFields
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.node import ERROR_SCHEMA, Approve, Node, OnError, TemplateSources
from perdure_flow.errors import format_suggestion
from perdure_flow.schemas.validation import build_record_schema, validate_path
from perdure_flow.templates.jinja_environment import jinja_environment
from perdure_flow.templates.template import is_template, iter_strings, parse_template, wrap_expression
lazy from perdure_flow.compiler.planner import CompiledFlow

SymbolTable = dict[str, Symbol]
RUN_FIELDS = ("id", "idempotency_key", "started_at", "scheduled_at", "url", "previous")
"""The fields of `run` in templates."""


class ReferenceResolver:
    """Resolves the templates of one module, and adds the fields of `run` that they read to a `CompiledFlow`."""

    def __init__(
        self, compiled_flow: CompiledFlow, module: FlowModule, add_error: Callable[[KeyPath, str], None]
    ) -> None:
        self._compiled_flow = compiled_flow
        self._module = module
        self._add_error = add_error

    def resolve_node_references(self, site: NodeSite, ref: str, key_path: KeyPath) -> tuple[UsedFields, SymbolTable]:
        """Return what the templates of the node at `site` read, and the symbols that its `vars` define."""
        node = site.node
        uses: UsedFields = {}
        variables: SymbolTable = {}
        resolve_references = partial(self.resolve_references, ref, key_path, site.symbols)
        for name, value in node.vars.items():
            variable_templates = iter_strings(value, ("vars", name))
            _merge_uses(uses, resolve_references(variable_templates, variables))
            variables[name] = Symbol(site.infer_template_schema(value) if isinstance(value, str) else {})
            variables["vars"] = Symbol(build_record_schema(*variables))
        templates = dict.fromkeys(
            (*node.iter_templates(), *node.iter_shared_templates(site), *_iter_common_templates(node))
        )
        _merge_uses(uses, resolve_references(templates, variables))
        if isinstance(node.on_error, OnError):
            error_templates = iter_strings(node.on_error.output, ("on_error", "output"))
            error_symbols = {site.name: Symbol(build_record_schema(error=ERROR_SCHEMA)), **variables}
            _merge_uses(uses, resolve_references(error_templates, error_symbols))
        return uses, variables

    def resolve_references(
        self,
        ref: str,
        key_path: KeyPath,
        symbols: SymbolTable,
        templates: Iterable[tuple[KeyPath, str]],
        local_symbols: SymbolTable,
    ) -> UsedFields:
        """Validate the references in `templates`. Return those to `symbols`, but not those to `local_symbols`."""
        uses: UsedFields = {}
        for relative_path, source in templates:
            template_path = (*key_path, *relative_path)
            try:
                references = parse_template(source).references if is_template(source) else []
            except ValueError as error:
                self._add_error(template_path, str(error))
                continue
            for (root_key, *keys), is_required in references:
                name = str(root_key)
                symbol = local_symbols.get(name) or symbols.get(name)
                if symbol is None:
                    if is_required and name not in jinja_environment.globals:
                        self._add_error(template_path, _describe_unknown_name(name, symbols | local_symbols))
                    continue
                if is_required and (message := validate_path(symbol.schema, name, tuple(keys))):
                    self._add_error(template_path, message)
                if name == "run" and keys[:1] == [CALLBACK_URLS_FIELD]:
                    self._add_callback_reference(ref, template_path, symbols, keys[1:])
                elif name == "run":
                    self._compiled_flow.run_fields.update([str(keys[0])] if keys else RUN_FIELDS)
                elif name not in local_symbols:
                    _merge_uses(uses, {name: [str(keys[0])] if keys else None})
        return uses

    def _add_callback_reference(self, ref: str, key_path: KeyPath, symbols: SymbolTable, keys: list[str | int]) -> None:
        """Record whose URLs the reader `ref` gets from `run.callback_urls` and `keys`. That is not a dependency."""
        try:
            names = resolve_wait_names(keys, symbols)
        except ValueError as error:
            self._add_error(key_path, str(error))
            return
        references = self._compiled_flow.callback_references.setdefault(ref, {})
        references |= {name: self._module.get_depth(ref) - symbols[name].depth for name in names}


def _describe_unknown_name(name: str, symbols: SymbolTable) -> str:
    if "inputs" in symbols and name in symbols["inputs"].schema["properties"]:
        return f"unknown name '{name}'; did you mean 'inputs.{name}'?"
    return f"unknown name '{name}'{format_suggestion(name, symbols)}"


def _merge_uses(uses: UsedFields, additional_uses: UsedFields) -> None:
    for name, fields in additional_uses.items():
        existing_fields = uses.get(name, [])
        if existing_fields is None or fields is None:
            uses[name] = None
        else:
            uses[name] = list(dict.fromkeys((*existing_fields, *fields)))


def _iter_common_templates(node: Node) -> TemplateSources:
    if node.when is not None:
        yield ("when",), wrap_expression(node.when)
    yield from iter_strings(node.progress, ("progress",))
    if isinstance(node.approve, Approve):
        yield from iter_strings(dict(node.approve), ("approve",))
