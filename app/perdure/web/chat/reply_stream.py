"""Selects the text of a chat flow's reply that can be streamed before the run finishes.

Sent text cannot be retracted, so only text that will be part of the final reply is sent early.
"""

import re

from perdure.records import Event
from perdure_flow.conversation.chat_interface import Chat
from perdure_flow.definition.flow import Flow
from perdure_flow.nodes import Llm

_VERBATIM_REPLY_TEMPLATE = re.compile(r"\s*\{\{\s*\w+\.text(\s+or\s+\w+\.text)*\s*\}\}\s*")


def get_streamable_nodes(flow: Flow, interface: Chat) -> list[str]:
    """Return the names of the nodes whose text is the reply verbatim. The first of them that runs provides it.

    A reply that is computed from a node's text, for example by a filter or a condition, is sent when the run finishes.
    So is the text of a node with tools or a schema, which may precede a tool call or fail validation.
    """
    template = flow.outputs[interface.reply]
    if not isinstance(template, str) or not _VERBATIM_REPLY_TEMPLATE.fullmatch(template):
        return []
    node_names = []
    for name in re.findall(r"(\w+)\.text", template):
        node = flow.nodes.get(name)
        if not isinstance(node, Llm) or node.tools or node.schema_ or node.schema_from or node.format == "json":
            break
        node_names.append(name)
    return node_names


class ReplyStream:
    """Tracks the text of the first of `node_names` that is not skipped, and how much of it has been sent."""

    def __init__(self, node_names: list[str]) -> None:
        self._unsent_chunks: dict[str, list[str]] = {name: [] for name in node_names}
        """The unsent text of each node's current attempt."""
        self._sent_chunks: list[str] = []
        self._has_restarted = False
        """Whether an attempt was discarded after some of its text had been sent."""

    @property
    def current_node(self) -> str | None:
        return next(iter(self._unsent_chunks), None)

    def consume_event(self, event: Event) -> str:
        """Process `event`, and return the text that can be sent now."""
        if event.node not in self._unsent_chunks:
            return ""
        status = event.data.get("status")
        if event.type == "text":
            self._unsent_chunks[event.node].append(event.text)
        elif event.type == "restart" or (event.type == "node_finished" and status != "completed"):
            if self._sent_chunks and event.node == self.current_node:
                self._has_restarted = True
            self._unsent_chunks[event.node].clear()
            if status == "skipped":
                del self._unsent_chunks[event.node]
        node_name = self.current_node
        if self._has_restarted or node_name is None:
            return ""
        chunks = self._unsent_chunks[node_name]
        self._unsent_chunks[node_name] = []
        self._sent_chunks += chunks
        return "".join(chunks)

    def get_remainder(self, reply: str) -> str | None:
        """Return the unsent part of the final `reply`, or None if it does not start with the text that was sent."""
        sent_text = "".join(self._sent_chunks)
        if reply.startswith(sent_text):
            return reply.removeprefix(sent_text)
        return "" if reply.strip() == sent_text.strip() else None
