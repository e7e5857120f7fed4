"""Detection of chat flows, and of their message input and reply output."""

from dataclasses import dataclass

from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import UsageError
from perdure_flow.nodes import Llm
from perdure_flow.templates.template import is_template, iter_strings, parse_template


@dataclass(frozen=True)
class Chat:
    """The interface of a chat flow."""

    message: str
    """The name of the input that receives the user's message."""
    reply: str
    """The name of the output that contains the reply."""
    speakers: tuple[str, ...]
    """The names of the `llm` nodes whose text the reply reads. These are the nodes to stream."""


def get_chat_interface(compiled_flow: CompiledFlow) -> Chat:
    """Return the interface of a chat flow. Raises UsageError with the unmet requirements for any other flow."""
    flow = compiled_flow.program.flow
    message_input = _find_message_input(flow)
    reply_output = "reply" if "reply" in flow.outputs else _get_single_name(list(flow.outputs))
    uses_history = any(
        isinstance(site.node, Llm) and site.node.history == "use" for site in compiled_flow.sites.values()
    )
    if uses_history and message_input is not None and reply_output is not None:
        return Chat(message_input, reply_output, _find_reply_nodes(flow, reply_output))
    requirements = []
    if not uses_history:
        requirements.append("an `llm` node with `history: use`")
    if message_input is None:
        requirements.append("a text input named `message`, or just one required input, of text")
    if reply_output is None:
        requirements.append("an output named `reply`, or just one output")
    raise UsageError(f"{flow.name} is not a chat flow. It needs {'; '.join(requirements)}")


def find_chat_interface(compiled_flow: CompiledFlow) -> Chat | None:
    """Return the interface of a chat flow, or None for any other flow."""
    try:
        return get_chat_interface(compiled_flow)
    except UsageError:
        return None


def _find_message_input(flow: Flow) -> str | None:
    required_names = [name for name, schema in flow.inputs.items() if "default" not in schema]
    name = "message" if "message" in flow.inputs else _get_single_name(required_names or list(flow.inputs))
    return name if name and flow.inputs[name].get("type", "string") == "string" else None


def _get_single_name(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _find_reply_nodes(flow: Flow, reply_output: str) -> tuple[str, ...]:
    names = []
    for _, source in iter_strings(flow.outputs[reply_output]):
        if not is_template(source):
            continue
        for (name, *keys), _ in parse_template(source).references:
            if keys in ([], ["text"]) and isinstance(flow.nodes.get(str(name)), Llm):
                names.append(str(name))
    return tuple(dict.fromkeys(names))
