"""Validation, rewriting and analysis of the syntax tree of a template."""

from collections.abc import Iterator
from typing import Any

from jinja2 import meta, nodes
from jinja2.visitor import NodeTransformer

from perdure_flow.errors import format_suggestion
from perdure_flow.templates.jinja_environment import GET_METHOD_FILTER, MAIN_FIELDS, jinja_environment
from perdure_flow.templates.metering import apply_filter
lazy from perdure_flow.definition.base import KeyPath

_CASE_FILTERS = ("upper", "lower", "capitalize", "title")
_TEXT_FILTERS = (*_CASE_FILTERS, "trim", "truncate", "replace", "indent", "wordwrap", "striptags", "e", "escape")


def find_single_expression(tree: nodes.Template) -> nodes.Node | None:
    """Return the expression of a template that consists of one `{{ ... }}` and optional whitespace, or else None."""
    if len(tree.body) != 1 or not isinstance(tree.body[0], nodes.Output):
        return None
    parts = [part for part in tree.body[0].nodes if not (isinstance(part, nodes.TemplateData) and part.data.isspace())]
    return parts[0] if len(parts) == 1 and not isinstance(parts[0], nodes.TemplateData) else None


def prepare_tree(tree: nodes.Template) -> None:
    """Rewrite `tree` so that `to_text` converts its values, not `str`. Raises ValueError if it is unsupported."""
    is_expression = find_single_expression(tree) is not None
    for node in list(tree.find_all(nodes.Node)):
        _validate_node(node)
        if isinstance(node, nodes.Concat | nodes.Output) and not (is_expression and node is tree.body[0]):
            for part in node.nodes:
                _add_empty_else(part)
        if isinstance(node, nodes.Concat):
            node.nodes = [_wrap_in_string_filter(part) for part in node.nodes]
        elif isinstance(node, nodes.Filter) and node.name in _TEXT_FILTERS and node.node is not None:
            node.node = _wrap_in_string_filter(node.node)


def mark_method_calls(tree: nodes.Template) -> None:
    """Rewrite `tree` so that `order.items()` calls the method even if `order` has a key named `items`."""
    for call in list(tree.find_all(nodes.Call)):
        callee = call.node
        if isinstance(callee, nodes.Getattr) and hasattr(dict, callee.attr):
            call.node = apply_filter(GET_METHOD_FILTER, callee.node, nodes.Const(callee.attr))


def iter_references(tree: nodes.Template, source: str) -> Iterator[tuple[KeyPath, bool]]:
    """Yield each path that `tree`, which was parsed from `source`, reads from its scope, and whether it must exist."""
    if all(isinstance(node, nodes.Output) for node in tree.body):
        yield from _iter_access_paths(tree)
        return
    tree_without_literals = _LiteralRemover().visit(jinja_environment.parse(source))
    # The code generator counts Jinja's globals as declared, but a node may have the same name as one.
    scope_names = meta.find_undeclared_variables(tree_without_literals) | set(jinja_environment.globals)
    assigned_names = {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"} | {"loop"}
    for path, is_required in _iter_access_paths(tree):
        if path[0] in scope_names:
            yield (path[:1] if path[0] in assigned_names else path), is_required


def get_access_path(node: nodes.Node | None) -> KeyPath | None:
    """Return the path of an expression such as `a.b[0]`, or None if `node` is any other expression."""
    if isinstance(node, nodes.Name) and node.ctx == "load":
        return (node.name,)
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    else:
        return None
    parent_path = get_access_path(node.node)
    return (*parent_path, key) if parent_path else None


def _validate_node(node: nodes.Node) -> None:
    if isinstance(node, nodes.Include | nodes.Import | nodes.FromImport | nodes.Extends):
        raise ValueError("bad template: it cannot include other files")
    # Jinja would evaluate any other expression here at compile time.
    if isinstance(node, nodes.EvalContextModifier) and not isinstance(node.options[0].value, nodes.Const):
        raise ValueError("bad template: `autoescape` must be true or false")
    if isinstance(node, nodes.Filter) and node.name not in jinja_environment.filters:
        raise ValueError(f"unknown filter '{node.name}'{format_suggestion(node.name, jinja_environment.filters)}")
    if isinstance(node, nodes.Test) and node.name not in jinja_environment.tests:
        raise ValueError(f"unknown test '{node.name}'{format_suggestion(node.name, jinja_environment.tests)}")


def _add_empty_else(node: nodes.Node) -> None:
    """Make `A if B` render as empty text when B is false, as in Jinja. As a value, it remains null."""
    while isinstance(node, nodes.CondExpr):
        node.expr2 = node.expr2 or nodes.Const("", lineno=node.lineno, environment=jinja_environment)
        node = node.expr2


def _wrap_in_string_filter(node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, "string", [], [], None, None, lineno=node.lineno, environment=jinja_environment)


def _iter_access_paths(node: nodes.Node) -> Iterator[tuple[KeyPath, bool]]:
    if path := get_access_path(node):
        yield path, True
    elif isinstance(node, nodes.Filter) and node.name == "main_text" and (path := get_access_path(node.node)):
        for field in MAIN_FIELDS:
            yield (*path, field), False
    else:
        # In `a.b()`, the name `b` is a method, so the path is only `a`.
        method = node.node if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr) else None
        for child in node.iter_child_nodes():
            yield from _iter_access_paths(method.node if method is not None and child is method else child)


class _LiteralRemover(NodeTransformer):
    """Replaces literals with a name, because Jinja's search for variables evaluates constant expressions unmetered."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        is_empty = isinstance(node, nodes.List | nodes.Tuple | nodes.Dict) and not node.items
        if isinstance(node, nodes.Const) or is_empty:
            return nodes.Name("(literal)", "load", lineno=node.lineno, environment=jinja_environment)
        return super().generic_visit(node, *args, **kwargs)
