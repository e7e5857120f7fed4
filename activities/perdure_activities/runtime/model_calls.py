"""Making a step's model call, under its rate limits and its timeout, and with metrics."""

import asyncio
import math
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

from temporalio import activity

from perdure_activities.models import ModelError, ModelRequest, ModelResponse, send_model_request, timeouts
from perdure_activities.models.http_client import before_send_hook
from perdure_activities.models.types import DeltaCallback
from perdure_activities.runtime.metrics import record_model_call
from perdure_activities.runtime.rate_limits import reserve_capacity
from perdure_activities.runtime.step import Step
from perdure_flow.models.config import DEFAULT_MODEL

_ACTIVITY_TIMEOUT_MARGIN_SECONDS = 5
_MAX_CALL_STATE_AGE_SECONDS = 2
_MAX_CALL_STATE_READS = 3
"""The worker may also be frozen during a read, which makes its result stale again."""


async def call_model(step: Step, request: ModelRequest, on_delta: DeltaCallback) -> ModelResponse:
    """Send `request` once its rate limits allow. Without a `timeout` on the node, the model client's timeouts apply."""
    has_node_timeout = step.node.timeout is not None
    request.default_timeout_seconds = None if has_node_timeout else _get_default_timeout_seconds()
    async with reserve_capacity(step, request) as reservation:
        started_at = time.monotonic()
        outcome = "cancelled"
        hook_token = before_send_hook.set(partial(_abort_if_recorded, step))
        try:
            with nullcontext() if has_node_timeout else step.suspend_timeout():
                response = await send_model_request(request, on_delta)
            reservation.usage = response.usage
            outcome = "ok"
            return response
        except ModelError as error:
            reservation.usage = error.usage
            outcome = error.type
            raise
        finally:
            before_send_hook.reset(hook_token)
            if outcome == "cancelled" and not step.is_stopped and step.timeout and step.timeout.expired():
                outcome = "timeout"
            model = request.config.model or DEFAULT_MODEL
            record_model_call(model, outcome, reservation.usage, time.monotonic() - started_at)


def _get_default_timeout_seconds() -> float:
    """Return the total timeout of a call. The stored plan of a run in flight may give its activity less time."""
    activity_timeout = activity.info().start_to_close_timeout
    available_seconds = activity_timeout.total_seconds() if activity_timeout else math.inf
    return min(timeouts.TOTAL_TIMEOUT_SECONDS, available_seconds - _ACTIVITY_TIMEOUT_MARGIN_SECONDS)


async def _abort_if_recorded(step: Step) -> None:
    """Raise CancelledError if another attempt has recorded the call since this one started.

    Attempts overlap when Temporal times out the attempt of a frozen worker, which later continues.
    """
    info = activity.info()
    read_at = info.started_time.timestamp() if info.attempt == 1 else 0
    for _ in range(_MAX_CALL_STATE_READS):
        if time.time() - read_at <= _MAX_CALL_STATE_AGE_SECONDS:
            return
        read_at = time.time()
        if info.attempt > 1:  # Commits this attempt's rank, after which no earlier attempt can record a result.
            await step.store.database.write((), durable=False)
        latest_call = replace(step.call)
        await step.store.journal.load_call_state(latest_call)
        if latest_call.result is not None:
            raise asyncio.CancelledError  # If Temporal still waits for this attempt, the next one reads the result.
