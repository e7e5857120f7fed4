"""Prompts the user at the terminal to answer a run's request."""

from typing import Any

from perdure.cli.inputs import parse_value
from perdure.cli.output import format_json, format_line, print_message
from perdure.cli.terminal_input import discard_pending_input, read_line
from perdure.cli.views.run_summary import format_request
from perdure_flow.errors import Conflict, UsageError
from perdure_flow.loader.document import load_json
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import Request

_MAX_CURRENT_VALUE_WIDTH = 60
_MAX_HINT_WIDTH = 80


async def prompt_for_answer(client: AsyncClient, request: Request) -> None:
    """Prompt until `request` has a valid answer. Raise EOFError on Ctrl-D."""
    discard_pending_input()  # Keys typed before the prompt must not answer it.
    heading, *lines = format_request(request)
    print_message(f"? {heading}", "bold yellow")
    for line in lines:
        print_message(line)
    while True:
        try:
            answer = await _read_answer(request)
            await client.answer(request.run, request.id, **answer)
        except Conflict as error:
            print_message(str(error), "yellow")
        except UsageError as error:
            print_message(str(error), "red")
            continue
        return


async def _read_answer(request: Request) -> dict[str, Any]:
    """Return the keyword arguments for `AsyncClient.answer`."""
    is_editable = bool(request.arguments) and request.kind in ("tool", "node")
    choices = "[y]es, [n]o, [e]dit" if is_editable else "[y]es, [n]o"
    while True:
        line = await read_line(f"Approve? {choices}: ")
        choice = line.strip().lower()
        if choice in ("n", "no"):
            reason = await read_line("Reason (optional): ")
            return {"approved": False, "comment": reason.strip() or None}
        if choice in ("y", "yes"):
            return {"approved": True, "data": await _read_data(request)}
        if choice in ("e", "edit") and is_editable:
            print_message("Type a new value, or press Enter to keep the current one.", "dim")
            arguments = await _edit_arguments(request.arguments or {}, request.schema_ or {})
            return {"approved": True, "arguments": arguments}


async def _edit_arguments(arguments: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    edited_arguments = dict(arguments)
    for name, value in arguments.items():
        current_value = format_line(format_json(value, indent=None), _MAX_CURRENT_VALUE_WIDTH)
        if text := await read_line(f"  {format_line(name)} [{current_value}]: "):
            inferred_schema = {"type": "string"} if isinstance(value, str) else {"not": {"type": "string"}}
            edited_arguments[name] = parse_value(_get_property_schema(schema, name) or inferred_schema, text)
    return edited_arguments


async def _read_data(request: Request) -> Any:
    """Read the data that `request` asks for, or return None if it asks for none."""
    if request.schema_ and request.kind == "approval":
        return await _read_approval_data(request.schema_)
    if request.schema_ and request.kind == "undo":
        return await _read_undo_outputs(request.schema_)
    return None


async def _read_approval_data(schema: dict[str, Any]) -> Any:
    if not schema.get("properties"):
        return parse_value(schema, await read_line(f"  Answer{_format_hint(schema)}: "))
    data = {}
    for name in schema["properties"]:
        property_schema = _get_property_schema(schema, name)
        optional_label = "" if name in schema.get("required", ()) else ", optional"
        if text := await read_line(f"  {format_line(name)}{_format_hint(property_schema)}{optional_label}: "):
            data[name] = parse_value(property_schema, text)
    return data


async def _read_undo_outputs(schema: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Read the outputs that an undo needs. Their types are unknown, so text that is valid JSON is parsed."""
    outputs: dict[str, Any] = {}
    for name, property_schema in schema["properties"].items():
        if property_schema.get("properties"):
            outputs[name] = await _read_undo_outputs(property_schema, f"{prefix}{name}.")
        elif text := await read_line(f"  {format_line(prefix + name)} (JSON or text): "):
            try:
                outputs[name] = load_json(text)
            except ValueError, RecursionError:
                outputs[name] = text
    return outputs


def _get_property_schema(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """Return the schema of the property `name`, with the definitions that it may refer to."""
    property_schema = schema.get("properties", {}).get(name)
    definitions: dict[str, Any] = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    return {**definitions, **property_schema} if isinstance(property_schema, dict) else {}


def _format_hint(schema: dict[str, Any]) -> str:
    hint = " | ".join(map(str, schema.get("enum", ()))) or schema.get("description") or schema.get("type")
    return f" ({format_line(str(hint), _MAX_HINT_WIDTH)})" if hint else ""
