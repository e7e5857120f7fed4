"""The Markdown reference of flow files, generated from their JSON Schema."""

import json
import re
from collections.abc import Collection, Iterator

from perdure_flow.compiler.program import FlowModule, NodeSite, Program
from perdure_flow.compiler.snapshot import ROOT_MODULE_KEY
from perdure_flow.definition.base import Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import ANY_OUTPUT, Node, get_node_types
from perdure_flow.schemas.editor_schema import build_flow_schema, get_definition_name, resolve_definition

_INTRODUCTION = """# Node reference

This page lists every key of a flow file. It is the output of `perdure schema --markdown`, which also covers the node
types of installed plugins."""
_ERROR_OUTPUT = "Every node also has the output `error`: null, or the `type`, `message` and `attempts` of its failure."
_TYPE_NAMES = {
    "string": "string",
    "integer": "integer",
    "number": "number",
    "boolean": "boolean",
    "object": "mapping",
    "array": "list",
}
_DEFINITION_TYPE_NAMES = {"AnyNode": "node", "JsonValue": "any"}
_DEFINITION_LINK = re.compile(r"\[(\w+)\]\(#")


def build_markdown_reference() -> str:
    flow_schema = build_flow_schema()
    definitions = flow_schema["$defs"]
    node_schemas = {
        rule["if"]["properties"]["type"]["const"]: resolve_definition(definitions, rule["then"])
        for rule in definitions["AnyNode"]["allOf"]
    }
    common_fields = {key: field for key, field in node_schemas["set"]["properties"].items() if key in Node.model_fields}
    blocks = [_INTRODUCTION, "## Flow", _format_table(flow_schema)]
    blocks += ["## Every node", _format_table({"properties": common_fields}, excluded_keys=("type",)), _ERROR_OUTPUT]
    for name, node_type in sorted(get_node_types().items()):
        schema = node_schemas[name]
        blocks += [f"## {name}", _format_summary(schema), _format_table(schema, excluded_keys=common_fields)]
        blocks.append(_format_outputs(node_type))
    linked_names = _find_linked_definitions("\n".join(blocks), definitions)
    blocks.append("## Nested types")
    for name in sorted(linked_names):
        blocks += [f"### {name}", _format_summary(definitions[name]), _format_table(definitions[name])]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _find_linked_definitions(markdown: str, definitions: dict[str, Schema]) -> set[str]:
    """Return the names of the definitions that `markdown` links to, directly or through their tables."""
    names: set[str] = set()
    pending = _DEFINITION_LINK.findall(markdown)
    while pending:
        name = pending.pop()
        if name not in names:
            names.add(name)
            pending += _DEFINITION_LINK.findall(_format_table(definitions[name]))
    return names


def _format_summary(schema: Schema) -> str:
    first_paragraph = schema.get("description", "").partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def _format_table(schema: Schema, excluded_keys: Collection[str] = ()) -> str:
    rows = [("key", "type", "default", "description"), ("---", "---", "---", "---")]
    for key, field in schema["properties"].items():
        if key not in excluded_keys:
            default = "required" if key in schema.get("required", ()) else _format_default(field.get("default"))
            type_names = " or ".join(dict.fromkeys(_iter_type_names(field)))
            rows.append((f"`{key}`", type_names, default, _format_summary(field)))
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)


def _format_default(default: object) -> str:
    return "" if default in (None, [], {}, "") else _format_literal(default)


def _format_literal(value: object) -> str:
    text = value if isinstance(value, str) and value.isprintable() else json.dumps(value)
    return f"`{text}`"


def _iter_type_names(schema: Schema) -> Iterator[str]:
    """Yield a description of each type that `schema` accepts, other than null."""
    if "$ref" in schema:
        name = get_definition_name(schema)
        yield _DEFINITION_TYPE_NAMES.get(name, f"[{name}](#{name.lower()})")
    elif schema.get("enum"):
        yield ", ".join(map(_format_literal, schema["enum"]))
    elif "const" in schema:
        yield _format_literal(schema["const"])
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from _iter_type_names(member)
    elif "else" in schema:
        yield from _iter_type_names(schema["else"])
    elif list(schema.get("properties", ())) == ["file"]:
        yield "`{file: PATH}`"
    elif schema.get("type") != "null":
        yield _TYPE_NAMES.get(schema.get("type", ""), "any") + _format_item_types(schema)


def _format_item_types(schema: Schema) -> str:
    """Return a suffix such as " of string" if `schema` restricts the items of a list or a mapping."""
    item_schema = schema.get("items") or schema.get("additionalProperties")
    if not isinstance(item_schema, dict):
        return ""
    names = list(dict.fromkeys(_iter_type_names(item_schema)))
    if "any" in names:
        return ""
    return f" of {names[0]}" if len(names) == 1 else f" of ({' or '.join(names)})"


def _format_outputs(node_type: type[Node]) -> str:
    """Return the sentence that lists the outputs. It uses an empty node, because some types compute their outputs."""
    module = FlowModule(ROOT_MODULE_KEY, Flow(name="reference", nodes={}))
    required_fields: Schema = {name: "" for name, field in node_type.model_fields.items() if field.is_required()}
    node = node_type.model_construct(None, **required_fields)
    site = NodeSite(Program({module.key: module}), module, "node", node, {})
    names = [f"`{name}`" for name in node.get_output_schemas(site) if name != ANY_OUTPUT]
    return f"Outputs: {', '.join(names)}." if names else ""
