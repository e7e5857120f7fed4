"""Calculates the token usage and the cost of a model call."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

lazy import genai_prices

from perdure_activities.models.endpoint import Endpoint
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.types import ModelUsage
from perdure_activities.models.usage import RequestUsage
from perdure_flow.models.config import Price
from perdure_flow.models.providers import LOCAL_PROVIDER

CostFunction = Callable[[RequestUsage], float]
"""Returns the cost of one request in US dollars."""

_TOKENS_PER_PRICE_UNIT = 1_000_000
_lookups: dict[tuple[str | None, str, str], Future[CostFunction | None]] = {}
_lookup_executor = ThreadPoolExecutor(1, "perdure-prices")


async def calculate_usage(draft: ResponseDraft, endpoint: Endpoint) -> ModelUsage:
    """Return the total usage of the draft's requests. The cost is None if any request has no price."""
    requests = [*draft.earlier_usage, draft.get_request_usage()]
    prompt_tokens = sum(request.counts.get("input_tokens", 0) for request in requests)
    completion_tokens = sum(request.counts.get("output_tokens", 0) for request in requests)
    # Each request is priced separately, since a price can depend on the length of the prompt.
    costs = [await _get_cost(request, endpoint) for request in requests if request.counts or request.cost is not None]
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "cost": sum(filter(None, costs), 0.0) if costs and None not in costs else None,
    }


async def has_price(endpoint: Endpoint) -> bool:
    return endpoint.profile.reports_cost or await _get_cost_function(endpoint) is not None


def prefetch_prices(endpoint: Endpoint) -> Future[CostFunction | None] | None:
    """Start looking up the model in the price list, which is slow to load. Return None if the list does not apply."""
    # Every host in the price list uses HTTPS.
    if endpoint.price or not (endpoint.profile.price_list_id or endpoint.base_url.startswith("https:")):
        return None
    key = (endpoint.profile.price_list_id, endpoint.base_url, endpoint.model)
    if key not in _lookups:
        _lookups[key] = _lookup_executor.submit(_find_listed_price, *key)
    return _lookups[key]


async def _get_cost(usage: RequestUsage, endpoint: Endpoint) -> float | None:
    if usage.cost is not None and not endpoint.price:
        return usage.cost
    cost_function = await _get_cost_function(endpoint) if usage.counts else None
    if cost_function is not None:
        # Token counts that contradict each other have no price.
        with suppress(ValueError):
            return cost_function(usage)
    return None


async def _get_cost_function(endpoint: Endpoint) -> CostFunction | None:
    if endpoint.price:
        return partial(_calculate_configured_cost, endpoint.price)
    if endpoint.provider.use == LOCAL_PROVIDER:
        return lambda usage: 0.0
    lookup = prefetch_prices(endpoint)
    if lookup is None:
        return None
    return lookup.result() if lookup.done() else await asyncio.shield(asyncio.wrap_future(lookup))


def _calculate_configured_cost(price: Price, usage: RequestUsage) -> float:
    counts = usage.counts
    cached_tokens = counts.get("cache_read_tokens", 0) if price.cached_input is not None else 0
    uncached_tokens = counts.get("input_tokens", 0) - cached_tokens
    input_cost = uncached_tokens * price.input + cached_tokens * (price.cached_input or 0)
    return (input_cost + counts.get("output_tokens", 0) * price.output) / _TOKENS_PER_PRICE_UNIT


def _find_listed_price(provider_id: str | None, base_url: str, model: str) -> CostFunction | None:
    """Return the cost function for `model` from genai-prices, or None if the model is not listed."""
    url_parts = urlsplit(base_url)
    api_url = f"{url_parts.scheme}://{url_parts.hostname}{url_parts.path}"
    try:
        # A listed host has its own prices, whichever profile it uses.
        calculation = genai_prices.calc_price(genai_prices.Usage(), model, provider_api_url=api_url)
    except LookupError as error:
        is_host_listed = str(error).startswith("Unable to find model")
        if is_host_listed or provider_id is None:
            return None
        try:
            calculation = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider_id)
        except LookupError:
            return None
    return partial(_calculate_listed_cost, calculation.provider.id, model)


def _calculate_listed_cost(provider_id: str, model: str, usage: RequestUsage) -> float:
    counts = genai_prices.Usage(**usage.counts)
    calculation = genai_prices.calc_price(counts, model, provider_id=provider_id, price_context=usage.price_context)
    return float(calculation.total_price)
