"""Lists the models that a user's API keys can access."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from perdure_activities.models.endpoint import resolve_endpoint
from perdure_activities.models.response_reader import fetch_json
from perdure_activities.runtime.environment import Environment
from perdure_flow.errors import StepError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider, resolve_provider
from perdure_flow.truncation import truncate_for_message

_TIMEOUT_SECONDS = 15
_MAX_ERROR_LENGTH = 300


@dataclass
class ModelList:
    """The result for one provider. `perdure models --json` prints these fields."""

    provider: str
    models: list[str] = field(default_factory=list)
    """Names in the form `provider/model`."""
    missing: str | None = None
    """The environment variable that must be set before this provider can be queried."""
    error: str | None = None


async def list_models(name: str, providers: Mapping[str, Provider], environment: Environment) -> ModelList:
    """Query the provider `name` for its models. A failed request is reported in the result, not raised."""
    provider = resolve_provider(name, providers)
    required_variables = [provider.api_key_env]
    if not provider.base_url:
        required_variables.append(provider.base_url_env)
    for variable in required_variables:
        if variable and not environment.get(variable):
            return ModelList(name, missing=variable)
    try:
        endpoint = resolve_endpoint(ModelConfig(model=f"{name}/-"), providers, environment)
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            body = await fetch_json(endpoint.build_url(endpoint.protocol.listing_path), endpoint.headers)
        return ModelList(name, sorted(f"{name}/{model}" for model in endpoint.protocol.parse_model_names(body)))
    except StepError as error:
        return ModelList(name, error=truncate_for_message(environment.redact(error.message), _MAX_ERROR_LENGTH))
    except TimeoutError:
        return ModelList(name, error=f"did not respond within {_TIMEOUT_SECONDS} s")
    except AttributeError, LookupError, TypeError:
        return ModelList(name, error="returned a response that is not a list of models")
