"""Resolves a model name to its base URL, credentials, protocol and profile."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from pkgutil import resolve_name
from urllib.parse import urlsplit

from perdure_activities.models.generation_settings import resolve_settings
from perdure_activities.models.protocol import Protocol
from perdure_activities.models.types import ModelError
from perdure_activities.runtime.environment import Environment
from perdure_flow.errors import StepError, UsageError
from perdure_flow.models.config import DEFAULT_MODEL, ModelConfig, Price
from perdure_flow.models.profiles import ModelProfile, resolve_profile
from perdure_flow.models.providers import LOCAL_PROVIDER, OPENAI_ROUTES, Provider, find_protocol_path, resolve_model

KEYLESS_MODEL = "local/HuggingFaceTB/SmolLM2-360M-Instruct"
"""The model that error messages suggest to a user who has no API key."""


@dataclass
class Endpoint:
    name: str
    """The provider's name."""
    provider: Provider
    model: str
    protocol: type[Protocol]
    profile: ModelProfile
    base_url: str
    headers: dict[str, str]
    price: Price | None

    def build_url(self, path: str) -> str:
        """Return the URL of `path` under `base_url`, with the query parameters of both."""
        return _build_url(self.base_url, self.profile.base_path, self.protocol.version_path, path)


@lru_cache(maxsize=256)
def _build_url(base_url: str, default_base_path: str, version_path: str, path_and_query: str) -> str:
    url_parts = urlsplit(base_url)
    path, _, query = path_and_query.partition("?")
    base_path = url_parts.path.rstrip("/") or default_base_path
    if not re.search(r"/v\d\w*$", base_path):
        base_path += version_path
    query = "&".join(filter(None, (url_parts.query, query)))
    return url_parts._replace(path=base_path + path, query=query).geturl()


def resolve_endpoint(config: ModelConfig, providers: Mapping[str, Provider], environment: Environment) -> Endpoint:
    """Return the endpoint of `config.model`. Raise ModelError if its provider, API key or base URL is invalid."""
    try:
        name, provider, model = resolve_model(config.model or DEFAULT_MODEL, providers)
    except UsageError as error:
        raise ModelError("invalid_input", str(error)) from error
    routed_protocols = (protocol for pattern, protocol in provider.routes.items() if fnmatchcase(model, pattern))
    protocol = _load_protocol(next(routed_protocols, provider.protocol))
    profile = resolve_profile(config.profile or provider.profile or protocol.default_profile, model)
    if profile.non_reasoning_protocol and config.reasoning_effort == "none" and provider.routes == OPENAI_ROUTES:
        protocol = _load_protocol(profile.non_reasoning_protocol)
    if provider.routes and profile.image_protocol and "image" in (config.modalities or ()):
        protocol = _load_protocol(profile.image_protocol)
    headers = {"content-type": "application/json", "user-agent": "perdure", **protocol.get_fixed_headers(profile)}
    if provider.api_key_env:
        api_key = _read_secret(name, provider.api_key_env, environment)
        header = profile.key_header or protocol.key_header
        headers[header] = f"Bearer {api_key}" if header == "authorization" else api_key
    for header, value in provider.headers.items():
        text = value if isinstance(value, str) else _read_secret(name, value.env, environment)
        headers[header.lower()] = _validate_header_value(text, f"the header {header} of the provider '{name}'")
    base_url = "" if provider.use == LOCAL_PROVIDER else _resolve_base_url(name, provider, environment)
    return Endpoint(name, provider, model, protocol, profile, base_url, headers, config.price or provider.price)


def validate_model_config(config: ModelConfig, providers: Mapping[str, Provider], environment: Environment) -> None:
    """Raise UsageError if every call with `config` would fail, because of a missing key or an unsupported setting."""
    try:
        endpoint = resolve_endpoint(config, providers, environment)
        resolve_settings(config, endpoint.profile, endpoint.protocol.lacks)
    except StepError as error:
        raise UsageError(error.message) from error


@cache
def _load_protocol(name: str) -> type[Protocol]:
    protocol: type[Protocol] = resolve_name(find_protocol_path(name) or name)
    return protocol


def _read_secret(provider_name: str, variable: str, environment: Environment) -> str:
    if not (environment.get(variable) or "").strip():
        raise ModelError(
            "auth",
            f"the provider '{provider_name}' needs an API key: set {variable}, or put it in a .env file beside the "
            f"flow. To start a run with no key, add --model {KEYLESS_MODEL}",
        )
    return _validate_header_value(environment.get_secret(variable), variable)


def _validate_header_value(value: str, source: str) -> str:
    """Return `value` without surrounding whitespace. An error names only `source`, since `value` may be a secret."""
    value = value.strip()
    if not (value.isascii() and value.isprintable()):
        message = f"{source} contains a line break or another character that is not valid in an HTTP header"
        raise ModelError("invalid_input", message)
    return value


def _resolve_base_url(provider_name: str, provider: Provider, environment: Environment) -> str:
    variable = provider.base_url_env
    override = (environment.get(variable) or "").strip() if variable else ""
    if not override:
        if not provider.base_url:
            raise ModelError("invalid_input", f"the provider '{provider_name}' needs a base URL: set {variable}")
        return provider.base_url
    with suppress(ValueError):
        # OLLAMA_HOST is often a bare host, which gets the scheme and port of the default base URL.
        url_parts = urlsplit(override if "://" in override else f"//{override}")
        default_parts = urlsplit(provider.base_url or "https:")
        if url_parts.port is None and default_parts.port and not url_parts.scheme:
            url_parts = url_parts._replace(netloc=f"{url_parts.netloc}:{default_parts.port}")
        url_parts = url_parts._replace(scheme=url_parts.scheme or default_parts.scheme)
        if url_parts.scheme in ("http", "https") and url_parts.hostname:
            return url_parts.geturl()
    raise ModelError("invalid_input", f"{variable} must be a URL that starts with http:// or https://")
