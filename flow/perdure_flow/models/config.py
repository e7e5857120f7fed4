"""The configuration of a model call: the model, its sampling parameters, its price and its fallbacks."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from perdure_flow.definition.base import DefinitionModel, Seconds
from perdure_flow.models.profiles import ProfileName
from perdure_flow.models.rate_limits import Limits

DEFAULT_MODEL = "openai/gpt-6.1-terra"
"""This model can run without reasoning, which sampling parameters and a small `max_tokens` require."""
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Dollars = Annotated[float, Field(ge=0, le=1_000_000, strict=True)]
Penalty = Annotated[float, Field(ge=-2, le=2, strict=True)]


class Price(DefinitionModel):
    """A model's price, in US dollars per million tokens."""

    input: Dollars
    """The price of prompt tokens."""
    output: Dollars
    """The price of response tokens."""
    cached_input: Dollars | None = None
    """The price of prompt tokens that the provider read from its cache. The default is `input`."""


class ModelConfig(DefinitionModel):
    """A model and its parameters. Only the parameters that are set here are sent."""

    model: Annotated[str, Field(min_length=1)] | None = None
    """`provider/model`, a name from `models`, or a template that evaluates to one of these or to a complete config."""
    temperature: Annotated[float, Field(ge=0, le=2, strict=True)] | None = None
    """The sampling temperature, from 0 to 2. Higher values make responses vary more."""
    top_p: Annotated[float, Field(ge=0, le=1, strict=True)] | None = None
    """The probability mass to sample from, from 0 to 1."""
    max_tokens: Annotated[int, Field(ge=1, le=100_000_000, strict=True)] | None = None
    """The maximum number of response tokens, including reasoning. The node's `on_length` decides what happens when it
    is reached."""
    frequency_penalty: Penalty | None = None
    """From -2 to 2. Higher values discourage frequent repetition of a token."""
    presence_penalty: Penalty | None = None
    """From -2 to 2. Higher values discourage any repetition of a token."""
    reasoning_effort: Effort | None = None
    """How much the model reasons. It is mapped to the closest level that the model supports."""
    stream: bool | None = None
    """Whether to stream the response. The default is true."""
    json_mode: bool | None = None
    """Request a JSON object, without a schema."""
    timeout: Seconds | None = None
    """Seconds per attempt; 0 disables the timeout. By default, a stream may be idle for 300 s and may last an hour."""
    modalities: Annotated[list[Literal["text", "image", "audio"]], Field(min_length=1)] | None = None
    """The kinds of output to generate. Images and audio are returned in `files`."""
    voice: str | None = None
    """The provider's name for the voice of generated audio."""
    profile: ProfileName | None = None
    """The protocol dialect to use instead of the provider's."""
    extra_body: dict[str, JsonValue] | None = None
    """Fields that are merged into the request body unchanged, for provider-specific options."""
    limits: Limits | None = None
    """The rate limits of this model. The provider's limits also apply."""
    price: Price | None = None
    """The model's price, if it is missing from the price list or is wrong there."""
    fallback: list[str | ModelConfig] = []
    """The models to try, in order, when this one fails: a name or a config, or a list of them."""

    @field_validator("fallback", mode="before", json_schema_input_type=Any)
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        if value is None:
            return []
        return value if isinstance(value, list | tuple) else [value]
