"""The nodes that only transform values: `set` and `merge`."""

from typing import Literal

from pydantic import JsonValue

from perdure_flow.definition.base import Schema
from perdure_flow.definition.node import Node, register
from perdure_flow.schemas.validation import build_record_schema
lazy from perdure_flow.compiler.program import NodeSite


@register
class Set(Node):
    """Computes a value."""

    kind = "quick"
    runner = "perdure_activities.runners.set"
    templated = ("value",)
    gives = ("value",)

    type: Literal["set"] = "set"
    value: JsonValue
    """Any JSON value. Its strings are templates."""

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {"value": build_record_schema(*self.value) if isinstance(self.value, dict) else {}}


@register
class Merge(Node):
    """Merges the conversations, intents and data of several paths."""

    kind = "quick"
    runner = "perdure_activities.runners.merge"
    templated = ("contexts", "intents", "data", "separator", "system", "session_id")
    gives = ("context", "reply", "formatted", "data", "stats")
    default_join = "any"

    type: Literal["merge"] = "merge"
    contexts: list[JsonValue] | str = []
    """The conversations to merge, in order. A prefix of messages that they share is included once."""
    intents: list[JsonValue] | str = []
    """Texts that are joined into one new user message."""
    data: dict[str, JsonValue] | list[JsonValue] | str | None = None
    """Values to pass through with the conversation, as a list or a mapping."""
    separator: str = "\n\n"
    """The text between two intents."""
    system: str | None = None
    """A system message to add."""
    session_id: str | None = None
    """A label for the conversation, which is returned in `stats`."""

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        stats_schema = build_record_schema("contexts", "messages", "shared", "intents", "data", "session_id")
        return {**super().get_output_schemas(site), "stats": stats_schema}
