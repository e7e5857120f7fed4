"""Resolving a model node's configs, and checking before a run that they are usable."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from perdure_activities.models import validate_model_config
from perdure_activities.models.endpoint import resolve_endpoint
from perdure_activities.models.prices import has_price
from perdure_activities.runtime.environment import Environment
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.errors import UsageError
from perdure_flow.models.config import DEFAULT_MODEL, ModelConfig
from perdure_flow.models.providers import LOCAL_PROVIDER, resolve_model
from perdure_flow.models.selection import ModelSelector, UnrenderedModelError, iter_model_names
from perdure_flow.nodes import Llm
from perdure_flow.templates.template import is_template


def list_candidate_configs(
    node: Llm, site: NodeSite, environment: Environment, render: Callable[[str], Any] | None = None
) -> list[ModelConfig]:
    """Return the configs of the node's model and its fallbacks, each with `model` as `provider/model`.

    Without `render`, a templated model name raises UnrenderedModelError.
    """
    named_models = site.module.flow.models
    default_model = environment.get("PERDURE_MODEL") or None
    cache_key = ("candidates", default_model)
    is_unedited = node is site.node
    if is_unedited and cache_key in site.cache:
        return list(site.cache[cache_key])
    selector = ModelSelector(named_models, site.program.model, default_model)
    if render is not None:
        selector = replace(selector, render=render)
    configs = [_apply_default_model(config) for config in selector.list_candidates(node.model)]
    if is_unedited and not any(map(is_template, iter_model_names(node.model, named_models))):
        site.cache[cache_key] = configs
    return configs


async def prepare_models(compiled_flow: CompiledFlow, services: Services, *, requires_prices: bool = False) -> None:
    """Check the flow's models before a run starts, and serve its local models.

    Raises UsageError if a node has no usable model or, with `requires_prices`, if a usable model has no known price.
    """
    checked_models = set()
    for site in compiled_flow.sites.values():
        if not isinstance(site.node, Llm):
            continue
        model_key = (site.module.key, repr(site.node.model))
        if model_key in checked_models:
            continue
        checked_models.add(model_key)
        environment = services.get_environment(compiled_flow.program, site.module)
        try:
            configs = _select_usable_configs(list_candidate_configs(site.node, site, environment), site, environment)
        except UnrenderedModelError:
            continue
        if requires_prices:
            await _require_prices(configs, site, environment)
        _, provider, repository = resolve_model(configs[0].model or DEFAULT_MODEL, site.module.flow.providers)
        if provider.use == LOCAL_PROVIDER:
            await services.ensure_local_model(repository)


def _apply_default_model(config: ModelConfig) -> ModelConfig:
    """Fill in `DEFAULT_MODEL` if `config` names no model. That model reasons only if `reasoning_effort` is set."""
    if config.model is not None:
        return config
    return config.model_copy(update={"model": DEFAULT_MODEL, "reasoning_effort": config.reasoning_effort or "none"})


def _select_usable_configs(configs: list[ModelConfig], site: NodeSite, environment: Environment) -> list[ModelConfig]:
    """Return the `configs` that have an API key. Raises UsageError if none has, or if any has an invalid setting.

    A missing key is a reason to fall back, but a setting that a model rejects is an error in the flow.
    """
    usable_configs = []
    missing_key_errors = []
    for config in configs:
        try:
            validate_model_config(config, site.module.flow.providers, environment)
            usable_configs.append(config)
        except UsageError as error:
            if getattr(error.__cause__, "type", None) != "auth":
                raise
            missing_key_errors.append(error)
    if not usable_configs:
        raise missing_key_errors[0]
    return usable_configs


async def _require_prices(configs: list[ModelConfig], site: NodeSite, environment: Environment) -> None:
    for config in configs:
        if not await has_price(resolve_endpoint(config, site.module.flow.providers, environment)):
            advice = "set its `price: {input, output}` per million tokens, or use max_tokens"
            raise UsageError(f"cannot enforce max_cost: the price of {config.model} is not known; {advice}")
