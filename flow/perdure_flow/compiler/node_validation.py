"""Validation of the fields that every node has."""

from typing import get_args

from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.traversal import walk_nodes
from perdure_flow.definition.node import ANY_OUTPUT, Node, OnError, ValidationErrors
from perdure_flow.errors import ErrorType, format_suggestion
from perdure_flow.nodes import Fail
from perdure_flow.templates.template import validate_condition

_BUILTIN_ERROR_TYPES: tuple[str, ...] = get_args(ErrorType)
_KEYWORDS = ("true", "false", "none", "True", "False", "None", "and", "or", "not", "in", "is", "if", "else", "self")
RESERVED_NAMES = frozenset(("inputs", "run", "vars", *_KEYWORDS))
RESERVED_NAME_MESSAGE = "this name is reserved in templates; choose another"


def validate_common_fields(site: NodeSite) -> ValidationErrors:
    """Yield the errors in the node's `after`, `vars`, `when` and `on_error`."""
    node = site.node
    for index, name in enumerate(node.after):
        if not site.is_node_name(name):
            node_names = filter(site.is_node_name, site.symbols)
            yield ("after", index), f"unknown node '{name}'{format_suggestion(name, node_names)}"
    for name in node.vars:
        if name in RESERVED_NAMES:
            yield ("vars", name), RESERVED_NAME_MESSAGE
    if message := validate_condition(node.when):
        yield ("when",), message
    if isinstance(node.on_error, OnError):
        outputs = node.get_output_schemas(site)
        for name in node.on_error.output or ():
            if name not in outputs and ANY_OUTPUT not in outputs:
                yield ("on_error", "output", name), f"the node has no such output{format_suggestion(name, outputs)}"
        for index, error_type in enumerate(node.on_error.types or ()):
            if error_type not in _BUILTIN_ERROR_TYPES and error_type not in (known_types := _list_error_types(site)):
                suggestion = format_suggestion(error_type, known_types) or f"; choose from {', '.join(known_types)}"
                yield ("on_error", "types", index), f"unknown error type '{error_type}'{suggestion}"


def validate_standalone_node(node: Node, *, is_undo: bool = False) -> ValidationErrors:
    """Yield the errors of a tool's node or an undo node, neither of which has sibling nodes."""
    if isinstance(node.on_error, OnError) and node.on_error.run:
        yield ("on_error",), "a tool or an undo has no sibling node to run"
    if is_undo and node.on_error == "pause":
        yield ("on_error",), "an undo cannot pause; its failure is reported, and the other undos still run"
    if is_undo and node.undo is not None:
        yield ("undo",), "an undo cannot have an undo"


def _list_error_types(site: NodeSite) -> list[str]:
    """Return the built-in error types, and those of the program's `fail` nodes."""
    nodes = (node for module in site.program.modules.values() for _, node in walk_nodes(module.flow))
    return list(dict.fromkeys((*_BUILTIN_ERROR_TYPES, *(node.error_type for node in nodes if isinstance(node, Fail)))))
