"""Reserving capacity for a model call under the rate limits of its provider and its model."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import lru_cache
from threading import Lock
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json
from temporalio import activity

from perdure_activities.models import ModelRequest, ModelUsage
from perdure_activities.models.endpoint import resolve_endpoint
from perdure_activities.runtime.step import Step
from perdure_flow.errors import UsageError
from perdure_flow.models.config import DEFAULT_MODEL
from perdure_flow.models.providers import resolve_model
from perdure_flow.models.rate_limits import Limits
from perdure_flow.token_estimates import estimate_tokens
from perdure_store.database import Database
from perdure_store.rate_limiter.client import RateLimiterClient
from perdure_store.rate_limiter.queue import RateLimit

_DEFAULT_EXTRA_TOKENS = 1000
_HISTORY_WEIGHT = 0.8
_LATEST_CALL_WEIGHT = 0.2
_PROGRESS_DELAY_SECONDS = 2
_LIMIT_KEY_LENGTH = 16
_MAX_TRACKED_NODES = 1024
_MAX_CACHED_CLIENTS = 16

_NodeKey = tuple[str, str]
"""A snapshot's digest and a node's ref."""
_average_extra_tokens: LRUCache[_NodeKey, float] = LRUCache(_MAX_TRACKED_NODES)
"""The moving average of the tokens that each node's calls have used beyond the estimate of their prompts."""
_average_extra_tokens_lock = Lock()  # Each blocking client has a separate thread.


@dataclass
class Reservation:
    usage: ModelUsage | None = None
    """Set by the caller to the call's usage. Without it, the call is charged the estimate of its prompt."""


@asynccontextmanager
async def reserve_capacity(step: Step, request: ModelRequest) -> AsyncIterator[Reservation]:
    """Wait until `request` may be sent, and keep its capacity until the block ends. The wait is not timed."""
    reservation = Reservation()
    rate_limits = _list_rate_limits(request)
    if not rate_limits:
        yield reservation
        return
    token_rates = [limit.tokens_per_minute for limit in rate_limits if limit.tokens_per_minute]
    prompt_tokens = _estimate_prompt_tokens(request) if token_rates else 0
    node_key = (step.run.snapshot, step.input.ref)
    with _average_extra_tokens_lock:
        extra_tokens = _average_extra_tokens.get(node_key)
    is_initial_estimate = extra_tokens is None
    if extra_tokens is None:
        extra_tokens = request.config.max_tokens or _DEFAULT_EXTRA_TOKENS
    limiter = _get_rate_limiter(step.store.database)
    ticket, start_time = limiter.acquire_ticket(
        rate_limits, step.run.batch or step.run.id, max(round(prompt_tokens + extra_tokens), 1), node_key
    )
    reserved_tokens = ticket.tokens
    started_at = None
    try:
        with step.suspend_timeout():
            await _wait_for_start(step, start_time, request)
        started_at = time.monotonic()
        yield reservation
    finally:
        reported_tokens = reservation.usage["total_tokens"] if reservation.usage else 0
        charged_tokens = 0
        if started_at is not None:
            charged_tokens = reported_tokens or prompt_tokens
            if token_rates and is_initial_estimate and ticket.tokens == reserved_tokens:
                # Do not refund the elapsed part of an initial estimate: the refund would exceed `tokens_per_minute`.
                tokens_per_second = min(token_rates) / 60
                elapsed_tokens = round((time.monotonic() - started_at) * tokens_per_second)
                charged_tokens = max(charged_tokens, min(reserved_tokens, elapsed_tokens))
        limiter.release_ticket(ticket, max(charged_tokens, 0))
        if token_rates and reported_tokens:
            actual_extra_tokens = reported_tokens - prompt_tokens
            is_first_observation = _update_average_extra_tokens(node_key, actual_extra_tokens)
            if is_first_observation:
                # Queued calls with initial estimates would start slowly, and then burst as their refunds arrive.
                limiter.adjust_estimates(node_key, round(actual_extra_tokens - extra_tokens))


def _estimate_prompt_tokens(request: ModelRequest) -> int:
    return estimate_tokens(len(to_json([request.messages, request.tools, request.schema])))


def _update_average_extra_tokens(node_key: _NodeKey, extra_tokens: int) -> bool:
    """Add one call to the node's moving average, and return whether it is the first."""
    with _average_extra_tokens_lock:
        is_first_observation = node_key not in _average_extra_tokens
        average = _average_extra_tokens.get(node_key, extra_tokens)
        _average_extra_tokens[node_key] = _HISTORY_WEIGHT * average + _LATEST_CALL_WEIGHT * extra_tokens
    return is_first_observation


async def _wait_for_start(step: Step, start_time: asyncio.Future[float], request: ModelRequest) -> None:
    """Wait until the monotonic time in `start_time`. Raises CancelledError if the worker shuts down in the queue."""
    text = f"waiting for the rate limits of {request.config.model}"
    loop = asyncio.get_running_loop()
    progress_timer = loop.call_later(_PROGRESS_DELAY_SECONDS, lambda: step.emit("progress", text=text))
    shutdown: asyncio.Future[Any] = asyncio.create_task(activity.wait_for_worker_shutdown())
    try:
        await asyncio.wait([start_time, shutdown], return_when=asyncio.FIRST_COMPLETED)
        if shutdown.done():
            # A call that started now could be interrupted and paid for twice. Another worker retries it instead.
            raise asyncio.CancelledError
        await asyncio.sleep(start_time.result() - time.monotonic())
    finally:
        progress_timer.cancel()
        shutdown.cancel()


def _list_rate_limits(request: ModelRequest) -> list[RateLimit]:
    """Return the limits of the request's provider and model.

    They belong to an account, which is a base URL and an API key's variable, whatever a flow names the provider.
    """
    try:
        _, provider, model = resolve_model(request.config.model or DEFAULT_MODEL, request.providers)
    except UsageError:
        return []  # The call reports this error.
    limits_by_scope: dict[str, Limits | None] = {"": provider.limits, model: request.config.limits}
    active_limits = {
        scope: limits for scope, limits in limits_by_scope.items() if limits and any(dict(limits).values())
    }
    if not active_limits:
        return []
    base_url = resolve_endpoint(request.config, request.providers, request.environment).base_url.rstrip("/")
    return [
        RateLimit(
            hashlib.sha256(to_json([base_url, provider.api_key_env, scope])).hexdigest()[:_LIMIT_KEY_LENGTH],
            limits.requests_per_minute,
            limits.tokens_per_minute,
            limits.concurrency,
        )
        for scope, limits in active_limits.items()
    ]


@lru_cache(_MAX_CACHED_CLIENTS)
def _get_rate_limiter(database: Database) -> RateLimiterClient:
    return RateLimiterClient(database)
