"""The request and response models of the OpenAI-compatible endpoint. Class names are OpenAPI schema names."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictBool, field_validator

from perdure.records import Record
from perdure.web.schemas import Id, Name, NewId


class ImageUrl(BaseModel):
    url: str


class FileData(BaseModel):
    file_data: str
    filename: Annotated[str, Field(max_length=255)] | None = None


class ContentPart(BaseModel):
    type: Literal["text", "refusal", "image_url", "file"]
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | None = None
    file: FileData | None = None


class FunctionCall(BaseModel):
    name: Name
    arguments: str | dict[str, Any] | None = None


class CustomToolCall(BaseModel):
    name: Name
    input: str = ""


class ToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomToolCall | None = None


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[ContentPart] = []
    refusal: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=1000)] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

    @field_validator("content", mode="before", json_schema_input_type=list[ContentPart] | str | None)
    @classmethod
    def _normalize_content(cls, content: Any) -> Any:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return [] if content is None else content


class StreamOptions(BaseModel):
    include_usage: StrictBool = False


class ResponseFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel, use_attribute_docstrings=True):
    """Parameters such as `temperature` and `tools` are accepted and ignored, because the flow determines them."""

    model: Name
    """The name of a chat flow."""
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=10_000)]
    stream: StrictBool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: ResponseFormat | None = None
    inputs: dict[str, Any] = {}
    """The flow's other inputs."""
    thread: Id | None = None
    """A stored thread to use instead of the earlier messages."""
    id: NewId = None


class Model(Record):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "perdure"


class Models(Record):
    object: Literal["list"] = "list"
    data: list[Model]


class Said(Record):
    """The assistant's message in a completion."""

    role: Literal["assistant"] = "assistant"
    content: str


class Choice(Record):
    index: int = 0
    message: Said
    finish_reason: Literal["stop", "length"]


class Tokens(Record):
    """The token usage of a completion."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(Record):
    id: str
    """The run id."""
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str
    choices: list[Choice]
    usage: Tokens
    """The total of all the run's model calls."""
