"""The request, response and error types of a model call."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from perdure_activities.runtime.environment import Environment
from perdure_flow.conversation.messages import File, Message, ModelToolCall
from perdure_flow.errors import StepError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider

JsonObject = dict[str, Any]
DeltaCallback = Callable[[str, str], None]
"""Called with a kind (`text`, `thought` or `tool_call`) and the text of that kind received since the previous call."""


class ModelUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    cost: float | None
    """In US dollars, or None if the price is unknown."""


@dataclass(kw_only=True)
class ModelRequest:
    config: ModelConfig
    """`config.model` has the form `provider/model`. `config.fallback` is ignored."""
    providers: Mapping[str, Provider]
    environment: Environment
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = ()
    """Tool definitions, with the keys `name`, `description` and `parameters`."""
    schema: JsonObject | None = None
    format: Literal["text", "markdown", "json"] | None = None
    allows_truncated_text: bool = False
    """Return plain text that the token limit truncated, with the `finish_reason` `length`, instead of failing."""
    default_timeout_seconds: float | None = None
    """The total timeout if `config` has none; the idle timeout then applies too. None leaves both to the caller."""
    read_file: Callable[[File], Awaitable[bytes]] | None = None
    fetch_url: Callable[[str], Awaitable[tuple[bytes, str]]] | None = None
    """Returns the content and media type of a URL that the provider cannot fetch itself."""
    serve_local_model: Callable[[str], Awaitable[tuple[str, str]]] | None = None
    """Returns the base URL of a server for a Hugging Face repository, and the model's name on that server."""
    on_cancel: Callable[[ModelUsage | None, JsonObject], None] | None = None
    """Called on cancellation with the values that `ModelError.usage` and `ModelError.request` would have."""

    @property
    def expects_json(self) -> bool:
        return self.schema is not None or self.format == "json" or bool(self.config.json_mode)


@dataclass(frozen=True)
class GeneratedFile:
    file: File
    """The reference to the file in `ModelResponse.messages`. The caller stores `data`."""
    data: bytes


@dataclass(kw_only=True)
class ModelResponse:
    text: str
    thought: str
    tool_calls: list[ModelToolCall]
    files: list[GeneratedFile]
    finish_reason: str
    """`stop`, `tool_calls` or `length`."""
    usage: ModelUsage
    messages: list[Message]
    """The assistant messages to append to the context."""
    request: JsonObject
    """The request body, with a placeholder for the content of each file."""


class ModelError(StepError):
    """A failed model call."""

    status: int | None = 200
    """The response's status, which is 200 for an error inside the response. It is None if no connection was made."""
    usage: ModelUsage | None = None
    """The reported or estimated usage up to the failure."""
    request: JsonObject | None = None
    """The request body, as in `ModelResponse.request`."""
    parameter: str | None = None
    """The request field that the provider rejected, if it named one."""
