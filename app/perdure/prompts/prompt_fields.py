"""Finding the fields of a flow that contain prompts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from perdure_flow.compiler.compiler import FlowSource
from perdure_flow.compiler.traversal import walk_nodes
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import FlowError, NotFound, UsageError, format_suggestion
from perdure_flow.loader.flow_loader import read_flow
from perdure_flow.loader.prompt_files import PROMPT_FIELDS, DocumentWithPrompts, PromptFile
from perdure_flow.nodes import Llm
from perdure_flow.truncation import truncate_for_message


@dataclass
class PromptField:
    """The `prompt` or `system` field of an `llm` node."""

    flow: Flow
    key_path: KeyPath
    """The field's location in the flow's document."""
    node: Llm
    node_ref: str
    """The node's reference in the flow's plan."""

    @property
    def key(self) -> str:
        """Either `prompt` or `system`."""
        return str(self.key_path[-1])

    @property
    def name(self) -> str:
        return f"{self.node_ref}.{self.key}"

    @property
    def text(self) -> str | None:
        text: str | None = getattr(self.node, self.key)
        return text

    @property
    def prompt_file(self) -> PromptFile | None:
        """The file that the prompt is read from, unless it is written in the flow itself."""
        document = self.flow.document
        return document.prompts.get(self.key_path) if isinstance(document, DocumentWithPrompts) else None

    def require_text(self) -> str:
        """Return the prompt's text. Raise NotFound if it is missing or empty."""
        if not self.text:
            raise NotFound(f"{self.node_ref} has no `{self.key}` yet")
        return self.text


def get_flow_path(flow: Flow) -> Path | None:
    """Return the path of the file that `flow` was read from, or None if it was built in Python."""
    if not flow.document.file or not flow.document.lines:
        return None
    return flow.directory / Path(flow.document.file).name


def reload_flow(source: FlowSource) -> Flow:
    """Read the current content of a flow's file. The flow may have validation errors, if every node can be parsed."""
    if isinstance(source, Flow):
        path = get_flow_path(source)
        return source if path is None else reload_flow(path)
    flow = read_flow(Path(source))
    if flow.document.errors:
        raise FlowError(flow.document.errors)
    return flow


def iter_prompt_fields(flow: Flow) -> Iterator[PromptField]:
    """Yield both fields of every `llm` node. A prompt that is a list of parts is omitted: it has no single text."""
    for node_key_path, node in walk_nodes(flow):
        if isinstance(node, Llm):
            for key in PROMPT_FIELDS:
                if not isinstance(getattr(node, key), list):
                    yield PromptField(flow, (*node_key_path, key), node, _build_node_ref(node_key_path))


def find_prompt_field(source: FlowSource, name: str) -> PromptField:
    """Reload the flow and return its prompt `name`: a node's path, optionally followed by `.prompt` or `.system`."""
    flow = reload_flow(source)
    fields_by_name = {field.name: field for field in iter_prompt_fields(flow)}
    field = fields_by_name.get(name) or fields_by_name.get(f"{name}.prompt")
    if field is not None:
        return field
    node_ref = name.removesuffix(".prompt")
    if f"{node_ref}.system" in fields_by_name:
        raise UsageError(f"the prompt of {node_ref} is a list of parts, and has no single text")
    short_names = [field_name.removesuffix(".prompt") for field_name in fields_by_name]
    raise NotFound(f"{flow.name} has no prompt {truncate_for_message(name)!r}{format_suggestion(name, short_names)}")


def _build_node_ref(node_key_path: KeyPath) -> str:
    """Convert a key path such as `("nodes", "each", "nodes", "draft", "undo")` to `each.draft~undo`."""
    ref = ""
    keys = iter(node_key_path)
    for key in keys:
        if key == "nodes":
            ref += f".{next(keys)}"
        elif key == "tools":
            ref += f"tool:{next(keys)}"
        elif key == "undo":
            ref += UNDO_SUFFIX
    return ref.removeprefix(".")
