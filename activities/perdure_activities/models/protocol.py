"""The base class of provider protocols, and helpers for building request bodies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from perdure_activities.models.conversation import PromptTurn
from perdure_activities.models.generation_settings import GenerationSettings
from perdure_activities.models.json_modes import JsonMode
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.schema_conversion import SchemaSubset
from perdure_activities.models.types import JsonObject
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.profiles import ModelProfile


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """A model request, adapted to the model's profile and ready for a protocol to encode."""

    model: str
    config: ModelConfig
    profile: ModelProfile
    settings: GenerationSettings
    system: str
    turns: list[PromptTurn]
    tools: list[JsonObject]
    json: JsonMode
    stream: bool


class Protocol(ABC):
    """A provider's API format. An instance encodes one `prompt` and reads the response into `draft`."""

    default_profile: ClassVar[str] = "compatible"
    key_header: ClassVar[str] = "authorization"
    """The header that contains the API key."""
    version_path: ClassVar[str] = ""
    """Appended to a base URL that does not end in a version."""
    listing_path: ClassVar[str] = "/models"
    """The path of the endpoint that lists models."""
    lacks: ClassVar[tuple[str, ...]] = ()
    """The settings and output modalities that the protocol does not support."""
    media: ClassVar[tuple[str, ...]] = ()
    """Glob patterns of the media types that a request may contain."""
    subset: ClassVar[SchemaSubset] = SchemaSubset()
    """The JSON Schema features that the structured output mode supports."""
    has_finish_reason: ClassVar[bool] = False
    """A complete stream has a finish reason, so its terminal marker alone does not complete it."""

    def __init__(self, prompt: Prompt, draft: ResponseDraft) -> None:
        self.prompt = prompt
        self.draft = draft

    @classmethod
    def get_fixed_headers(cls, profile: ModelProfile) -> dict[str, str]:
        """Return the headers that every request needs, apart from the API key."""
        return {}

    @classmethod
    def parse_model_names(cls, body: JsonObject) -> Iterable[str]:
        """Return the model names in the `body` of a response from `listing_path`."""
        return (model["id"] for model in body["data"] or ())

    @abstractmethod
    def path(self) -> str:
        """Return the request's path and query, relative to the base URL."""

    @abstractmethod
    def body(self) -> JsonObject:
        """Return the request body."""

    def encode_turns[T](self, encode: Callable[[PromptTurn], T], merged_roles: tuple[str, ...] = ()) -> list[T]:
        """Return `encode(turn)` for each turn. The results are cached for later requests, so do not modify them.

        Adjacent turns with the same one of `merged_roles` are merged, since some servers require alternating roles.
        """
        turns = _merge_adjacent_turns(self.prompt.turns, merged_roles) if merged_roles else self.prompt.turns
        for turn in turns:
            if turn.encoded is None:
                turn.encoded = encode(turn)
        return [turn.encoded for turn in turns]

    def read_headers(self, headers: Mapping[str, str]) -> None:  # noqa: B027
        """Read the headers of a response, before its body."""

    def read_reported_cost(self, usage: JsonObject) -> None:
        """Set the draft's cost from the response's `usage` object, if the provider reports costs."""
        if not self.prompt.profile.reports_cost or usage.get("cost") is None:
            return
        # With the user's own upstream key, `cost` is only OpenRouter's fee.
        upstream_cost = (usage.get("cost_details") or {}).get("upstream_inference_cost") if usage.get("is_byok") else 0
        self.draft.cost = None if upstream_cost is None else float(usage["cost"]) + float(upstream_cost)

    def build_continuation(self, body: JsonObject) -> JsonObject | None:
        """Return the request that continues an unfinished response, if it has one. `body` is the first request."""
        return None

    @staticmethod
    def parse_text_delta(data: bytes) -> str | None:
        """Return the text of an event that contains only text, or None to have it passed to `read_event`.

        This is a fast path: most events in a stream contain only text.
        """
        return None

    @abstractmethod
    def read_event(self, event: JsonObject) -> None:
        """Add one event of a streamed response to the draft."""

    @abstractmethod
    def read_whole(self, answer: JsonObject) -> None:
        """Add `answer`, the body of a non-streamed response, to the draft."""

    @abstractmethod
    def conclude(self) -> None:
        """Finalize the draft after the complete response has been read."""


def _merge_adjacent_turns(turns: list[PromptTurn], roles: tuple[str, ...]) -> list[PromptTurn]:
    merged_turns: list[PromptTurn] = []
    for turn in turns:
        if merged_turns and merged_turns[-1].role == turn.role and turn.role in roles:
            parts = [part for part in (*merged_turns[-1].parts, *turn.parts) if part]
            # A new object, because the prefix cache shares turns between requests.
            merged_turns[-1] = PromptTurn(turn.role, parts, turn.calls, turn.native)
        else:
            merged_turns.append(turn)
    return merged_turns


def omit_empty_fields(**fields: Any) -> JsonObject:
    """Return `fields` without those that are None or empty. Zero and False are kept."""
    return {name: value for name, value in fields.items() if value or value == 0}


def merge_adjacent_messages(messages: Iterable[JsonObject], content_key: str) -> list[JsonObject]:
    """Make roles alternate: drop empty messages, and concatenate the `content_key` lists of adjacent ones by role."""
    merged_messages: list[JsonObject] = []
    for message in messages:
        if merged_messages and merged_messages[-1]["role"] == message["role"]:
            merged_messages[-1][content_key] += message[content_key]
        elif message[content_key]:
            merged_messages.append({**message, content_key: list(message[content_key])})
    return merged_messages
