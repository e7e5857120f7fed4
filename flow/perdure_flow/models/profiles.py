"""The capabilities of each provider's models. Protocols branch on these, never on a provider's name."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

ProfileName = Literal[
    "compatible",
    "conservative",
    "no-finish-reason",
    "openai",
    "azure",
    "anthropic",
    "gemini",
    "openrouter",
    "deepseek",
    "minimax",
    "zhipu",
    "ollama",
]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
PENALTY_PARAMETERS = ("frequency_penalty", "presence_penalty")
SAMPLING_PARAMETERS = ("temperature", "top_p", *PENALTY_PARAMETERS)


@dataclass(frozen=True)
class ModelProfile:
    """The capabilities and protocol dialect of an endpoint and a model."""

    base_path: str = ""
    """The path to append to a base URL that has none."""
    key_header: str | None = None
    """The header for the API key, instead of the protocol's default."""
    price_list_id: str | None = None
    """The provider's id in genai-prices."""
    reports_cost: bool = False
    stream_usage: bool = True
    sends_finish_reason: bool = True
    """If False, a stream's terminal marker alone shows that the response is complete."""
    body: dict[str, Any] = field(default_factory=dict)
    """Fields to send in every Chat Completions request."""
    truncates_prompts: bool = False
    """Whether an overlong prompt is silently truncated, as it is by Ollama's compatible endpoints."""

    max_tokens_field: str = "max_tokens"
    default_max_tokens: int = 8192
    """The token limit to send if the protocol requires one and the config has none."""
    temperature_range: tuple[float, float] = (0, 2)
    unsupported_parameters: tuple[str, ...] = ()
    unsupported_while_reasoning: tuple[str, ...] = ()
    temperature_with_top_p: bool = True

    efforts: tuple[str, ...] = EFFORTS
    reasons_by_default: bool = False
    thinking: Literal["effort", "object", "switch", "switch+effort", "adaptive", "budget"] = "effort"
    """How a request encodes the reasoning effort."""
    reasoning_field: str | None = None
    """A field that every assistant turn must have when tools are offered."""
    echoes_tags: bool = False
    """Whether reasoning that arrived in tags inside the text is sent back in those tags."""
    binds_thinking: bool = False
    """Whether signed reasoning is valid only after an identical system prompt, tools and messages."""

    json: Literal["schema", "strict", "object", "prompt"] = "schema"
    """The strongest JSON mode: any schema as a grammar, the protocol's subset of JSON Schema, any object, or none."""
    json_with_tools: bool = False
    inlines_refs: bool = False
    """Whether the `$ref`s of a schema must be inlined."""
    plain_call_ids: bool = False
    """Whether the provider restricts the characters and length of tool call ids."""

    inputs: tuple[str, ...] = ("image", "audio", "video", "pdf")
    """The kinds of attachment that the model accepts."""
    urls: tuple[str, ...] = ("image", "video")
    """The kinds of attachment whose URL the provider fetches itself."""
    image_protocol: str | None = None
    """The protocol that generates images, if the provider has several protocols."""
    non_reasoning_protocol: str | None = None
    """The protocol for `reasoning_effort: none`. Chat Completions has the penalties, and every gateway serves it."""


_BASIC_EFFORTS = ("low", "medium", "high")
_EXTENDED_EFFORTS = (*_BASIC_EFFORTS, "xhigh", "max")
_OPENAI = ModelProfile(
    price_list_id="openai",
    max_tokens_field="max_completion_tokens",
    json="strict",
    json_with_tools=True,
    plain_call_ids=True,
    inputs=("image", "audio", "pdf"),
    urls=("image",),
    image_protocol="openai-responses",
)
PROFILES: dict[str, ModelProfile] = {
    "compatible": ModelProfile(),
    "conservative": ModelProfile(stream_usage=False, efforts=(), json="prompt", inputs=("image",)),
    "no-finish-reason": ModelProfile(sends_finish_reason=False),
    "openai": _OPENAI,
    "azure": replace(_OPENAI, price_list_id="azure", base_path="/openai/v1", key_header="api-key"),
    "anthropic": ModelProfile(
        price_list_id="anthropic",
        temperature_range=(0, 1),
        unsupported_while_reasoning=SAMPLING_PARAMETERS,
        thinking="budget",
        json="strict",
        json_with_tools=True,
        plain_call_ids=True,
        urls=("image", "pdf"),
    ),
    "gemini": ModelProfile(
        price_list_id="google",
        unsupported_parameters=PENALTY_PARAMETERS,
        efforts=("minimal", *_BASIC_EFFORTS),
        json="strict",
        json_with_tools=True,
        urls=(),
    ),
    "openrouter": ModelProfile(
        price_list_id="openrouter",
        reports_cost=True,
        # Without it a request may be routed to a host that ignores some of its settings.
        body={"provider": {"require_parameters": True}},
        efforts=EFFORTS[:-1],
        thinking="object",
        json="strict",
        urls=("image", "video", "pdf"),
    ),
    "deepseek": ModelProfile(
        price_list_id="deepseek",
        unsupported_while_reasoning=SAMPLING_PARAMETERS,
        efforts=("none", "low", "high", "max"),
        thinking="switch+effort",
        reasoning_field="reasoning_content",
        json="object",
        inputs=("image",),
    ),
    "minimax": ModelProfile(
        price_list_id="minimax",
        max_tokens_field="max_completion_tokens",
        temperature_range=(0.01, 1),
        unsupported_parameters=PENALTY_PARAMETERS,
        efforts=(),
        echoes_tags=True,
        json="prompt",
        inlines_refs=True,
        inputs=("image", "video"),
    ),
    "zhipu": ModelProfile(
        price_list_id="zai",
        temperature_range=(0, 1),
        unsupported_parameters=PENALTY_PARAMETERS,
        thinking="switch",
        json="object",
        inlines_refs=True,
        inputs=("image", "video"),
    ),
    "ollama": ModelProfile(
        base_path="/v1", truncates_prompts=True, efforts=("none", *_BASIC_EFFORTS), inputs=("image", "audio"), urls=()
    ),
}

_REASONING_MODEL = {"unsupported_while_reasoning": SAMPLING_PARAMETERS, "reasons_by_default": True}
_GPT_OVERRIDES: dict[str, dict[str, Any]] = {
    r"gpt-[34]|gpt-5-chat": {"efforts": ()},
    r"gpt-(3|4$|4-)": {"json": "object"},
    r"o\d": {**_REASONING_MODEL, "efforts": _BASIC_EFFORTS},
    r"gpt-5($|-(?!chat))": {**_REASONING_MODEL, "efforts": ("minimal", *_BASIC_EFFORTS)},
    r"gpt-5\.\d|gpt-[6-9]": {**_REASONING_MODEL, "efforts": ("none", *_BASIC_EFFORTS, "xhigh")},
    r"gpt-5\.[1-4]": {"reasons_by_default": False},
    r"gpt-5\.1": {"efforts": ("none", *_BASIC_EFFORTS)},
    r"gpt-5\.1-codex": {**_REASONING_MODEL, "efforts": _BASIC_EFFORTS},
    r"gpt-5\.\d-chat": {**_REASONING_MODEL, "efforts": ("medium",)},
    r"gpt-5-pro": {"efforts": ("high",)},
    r"gpt-5\.\d-pro": {**_REASONING_MODEL, "efforts": ("medium", "high", "xhigh")},
    r"gpt-6(\.\d)?-astra|gpt-6\.\d-sol": {"efforts": _EXTENDED_EFFORTS},
    r"gpt-6\.1-terra": {"non_reasoning_protocol": "openai-chat"},
}
# Overrides of a profile's fields, by a pattern of model names. Every matching pattern applies, in order.
MODEL_OVERRIDES: dict[str, dict[str, dict[str, Any]]] = {
    "openai": _GPT_OVERRIDES,
    "azure": _GPT_OVERRIDES,
    "anthropic": {
        r"claude-3|claude-(opus|sonnet)-4($|-0|-20)": {"json": "prompt"},
        r"claude-3-(opus|sonnet|haiku)": {"default_max_tokens": 4096},
        r"claude-[a-z]": {"default_max_tokens": 128_000},
        r"claude-3-7|claude-sonnet-4($|-0|-20)|claude-[a-z]+-4-5": {"default_max_tokens": 64_000},
        r"claude-opus-4($|-[01]|-20)": {"default_max_tokens": 32_000},
        r"claude-\w+-4-[56]": {"temperature_with_top_p": False},
        r"claude-\w+-4-6": {"thinking": "adaptive", "efforts": ("none", *_BASIC_EFFORTS, "max")},
        r"claude-[a-z]+-(4-[7-9]|[5-9])": {
            "thinking": "adaptive",
            "efforts": ("none", *_EXTENDED_EFFORTS),
            "unsupported_parameters": SAMPLING_PARAMETERS,
        },
        r"claude-[a-z]+-[5-9]": {"reasons_by_default": True},
        r"claude-(fable|mythos|(opus|sonnet)-5-[5-9])": {"efforts": _EXTENDED_EFFORTS},
        r"claude-(\w+-5-[5-9]|fable-5-[12]\b|mythos-5-2\b)": {"binds_thinking": True},
    },
    "gemini": {
        r"gemini-2": {"json_with_tools": False},
        r"gemini-2\.5": {"thinking": "budget", "efforts": EFFORTS, "reasons_by_default": True},
        r"gemini-2\.5-pro": {"efforts": EFFORTS[1:]},
        r"gemini-([3-9]|helium)": {"reasons_by_default": True},
        r"gemini-3(\.\d)?-pro|gemini-3\.[7-9]|gemini-4": {"efforts": _BASIC_EFFORTS},
        r"gemini-4-(hydrogen|neon)": {"efforts": (*_BASIC_EFFORTS, "xhigh")},
        r"gemini-helium": {"efforts": ("minimal", *_BASIC_EFFORTS, "xhigh")},
        r"gemini-nano-banana-3": {"efforts": ("minimal", "medium", "high")},
        r"gemini-3\.1-flash-lite-image|gemma-4": {"efforts": ("minimal", "high")},
        r"gemini-(3\.[5-9]-flash|4|helium)": {"unsupported_parameters": SAMPLING_PARAMETERS},
        r"gemini-2\.0|gemma-[1-3]|gemini-2.*-image|.*-tts": {"efforts": ()},
        r".*-(image|tts|banana|lite)": {"reasons_by_default": False},
        r"gemma": {"json": "prompt"},
    },
    "deepseek": {r"deepseek-(reasoner|flash|v[4-9])": {"reasons_by_default": True}},
    "zhipu": {
        r"glm-(5\.[2-9]|[6-9])": {"thinking": "switch+effort"},
        r"glm-5\.3": {"efforts": ("low", "high", "max")},
    },
}


@lru_cache(maxsize=1024)
def resolve_profile(name: str, model: str) -> ModelProfile:
    """Return the profile `name` with the overrides for `model` applied."""
    profile = PROFILES[name]
    for pattern, overrides in MODEL_OVERRIDES.get(name, {}).items():
        if re.match(pattern, model.lower()):
            profile = replace(profile, **overrides)
    return profile
