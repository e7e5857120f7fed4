"""The built-in providers and protocols, and resolution of the providers that a flow or a plugin declares."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from perdure_flow.definition.base import DefinitionModel, Secret
from perdure_flow.errors import UsageError, format_suggestion
from perdure_flow.models.config import DEFAULT_MODEL, Price
from perdure_flow.models.profiles import ProfileName
from perdure_flow.models.rate_limits import Limits
from perdure_flow.plugins import get_entry_points, load_plugin
from perdure_flow.truncation import truncate_for_message

LOCAL_PROVIDER = "local"
PROTOCOLS = {
    "openai-chat": "perdure_activities.models.openai_chat:OpenAIChat",
    "openai-responses": "perdure_activities.models.openai_responses:OpenAIResponses",
    "anthropic": "perdure_activities.models.anthropic:Anthropic",
    "gemini": "perdure_activities.models.gemini:Gemini",
}
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$")]


class Provider(DefinitionModel):
    """An API endpoint and its credentials. Set `protocol` and `base_url`, or inherit them with `use`."""

    use: str | None = None
    """The provider to inherit from, for example to use a second key or URL. A provider that has the name of a built-in
    one inherits from it."""
    protocol: str | None = None
    """`openai-chat` (the default), `openai-responses`, `anthropic` or `gemini`."""
    base_url: str | None = None
    """The URL to which the protocol's paths are appended, such as `http://127.0.0.1:8000/v1`."""
    base_url_env: str | None = None
    """The name of an environment variable that replaces `base_url` when it is set."""
    api_key_env: str | None = None
    """The name of the environment variable that contains the API key. Without it, no key is sent."""
    profile: ProfileName | None = None
    """The endpoint's dialect of the protocol."""
    headers: dict[HeaderName, str | Secret] = {}
    """Headers to send with every request. `{env: NAME}` is a secret."""
    price: Price | None = None
    """The price of the provider's models, unless a model's config sets its own."""
    routes: dict[str, str] = {}
    """The models that need another protocol, as a mapping from a glob of model names to that protocol."""
    limits: Limits | None = None
    """The rate limits that all the provider's models share."""

    @field_validator("protocol", "routes")
    @classmethod
    def _validate_protocols(cls, value: str | dict[str, str] | None) -> str | dict[str, str] | None:
        names = value.values() if isinstance(value, dict) else [value]
        for name in names:
            if name is not None and find_protocol_path(name) is None:
                raise ValueError(f"unknown protocol '{name}'{format_suggestion(name, PROTOCOLS)}")
        return value

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, value: str | None) -> str | None:
        url = urlsplit(value or "")
        if value is not None and (url.scheme not in ("http", "https") or not url.hostname):
            raise ValueError("must be a URL that starts with http:// or https://")
        if url.password:
            raise ValueError("would be stored with its password; name a variable in base_url_env instead")
        return value

    @field_validator("api_key_env", "base_url_env")
    @classmethod
    def _validate_variable_name(cls, value: str | None) -> str | None:
        if value is not None and not (value.isascii() and value.isidentifier()):
            raise ValueError("must be the name of an environment variable, not its value")
        return value


def _define_provider(profile: str, base_url: str | None, variable_prefix: str, **overrides: Any) -> dict[str, Any]:
    return {
        "protocol": "openai-chat",
        "profile": profile,
        "base_url": base_url,
        "api_key_env": f"{variable_prefix}_API_KEY",
        "base_url_env": f"{variable_prefix}_BASE_URL",
        **overrides,
    }


# Over Chat Completions, these models either accept no tools while they reason or are not available at all.
OPENAI_ROUTES = dict.fromkeys(("gpt-5.[4-9]*", "gpt-[6-9]*", "*codex*", "gpt-5*-pro*", "o?-pro*"), "openai-responses")

BUILTIN_PROVIDERS: dict[str, dict[str, Any]] = {
    "openai": _define_provider("openai", "https://api.openai.com/v1", "OPENAI", routes=OPENAI_ROUTES),
    "azure": _define_provider(
        "azure", None, "AZURE_OPENAI", base_url_env="AZURE_OPENAI_ENDPOINT", routes=OPENAI_ROUTES
    ),
    "anthropic": _define_provider("anthropic", "https://api.anthropic.com", "ANTHROPIC", protocol="anthropic"),
    "gemini": _define_provider("gemini", "https://generativelanguage.googleapis.com", "GEMINI", protocol="gemini"),
    "openrouter": _define_provider("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER"),
    "deepseek": _define_provider("deepseek", "https://api.deepseek.com", "DEEPSEEK"),
    "minimax": _define_provider("minimax", "https://api.minimax.io/v1", "MINIMAX"),
    "zhipu": _define_provider("zhipu", "https://api.z.ai/api/paas/v4", "ZHIPU"),
    "ollama": _define_provider(
        "ollama", "http://127.0.0.1:11434", "OLLAMA", base_url_env="OLLAMA_HOST", api_key_env=None
    ),
    LOCAL_PROVIDER: {"protocol": "openai-chat", "profile": "ollama", "use": LOCAL_PROVIDER},
}


def find_protocol_path(name: str) -> str | None:
    """Return the `module:attribute` of the class of the protocol `name`, or None if there is no such protocol."""
    if name in PROTOCOLS:
        return PROTOCOLS[name]
    entry_point = get_entry_points("perdure.protocols").get(name)
    return entry_point.value if entry_point else None


def resolve_provider(name: str, declared_providers: Mapping[str, Provider]) -> Provider:
    """Return the provider `name` with all its inherited fields. Raises UsageError if it is unknown or has no URL.

    The result's `use` is `LOCAL_PROVIDER` if Perdure serves the model itself, and otherwise None.
    """
    return _get_default_provider().model_copy(update=_resolve_fields(name, declared_providers))


def resolve_model(model: str, declared_providers: Mapping[str, Provider]) -> tuple[str, Provider, str]:
    """Split `provider/model` into the provider's name, the resolved provider, and the model's name."""
    provider_name, _, model_name = model.strip().partition("/")
    if not provider_name or not model_name:
        raise UsageError(
            f"the model '{truncate_for_message(model)}' must be written provider/model, such as {DEFAULT_MODEL}"
        )
    return provider_name, resolve_provider(provider_name, declared_providers), model_name


@cache
def _get_default_provider() -> Provider:
    """Return an instance to copy. Every model call resolves a provider, and copying is twice as fast as building."""
    return Provider.model_construct()


def _resolve_fields(name: str, declared_providers: Mapping[str, Provider]) -> dict[str, Any]:
    if name not in declared_providers:
        if name in BUILTIN_PROVIDERS:
            return BUILTIN_PROVIDERS[name]
        if entry_point := get_entry_points("perdure.providers").get(name):
            return _resolve_fields(name, {name: Provider.model_validate(load_plugin(entry_point))})
        suggestion = format_suggestion(name, {**declared_providers, **BUILTIN_PROVIDERS})
        raise UsageError(f"unknown provider '{truncate_for_message(name)}'{suggestion}")
    fields = {key: value for key, value in vars(declared_providers[name]).items() if value}
    is_complete = "protocol" in fields and "base_url" in fields
    parent_name = fields.pop("use", name if name in BUILTIN_PROVIDERS and not is_complete else None)
    if parent_name is None:
        if "base_url" not in fields and "base_url_env" not in fields:
            raise UsageError(f"the provider '{name}' needs a base_url, or `use` to inherit from another provider")
        return {"protocol": "openai-chat", **fields}
    other_providers = {key: provider for key, provider in declared_providers.items() if key != name}
    inherited_fields = dict(_resolve_fields(parent_name, other_providers))
    for key, superseded_key in (("base_url", "base_url_env"), ("base_url", "use"), ("protocol", "routes")):
        if key in fields:
            inherited_fields.pop(superseded_key, None)
    headers = {**inherited_fields.get("headers", {}), **fields.get("headers", {})}
    return {**inherited_fields, **fields, "headers": headers}
