"""Recording model calls in the worker's metrics and on the step's span."""

import sys
from collections.abc import Mapping
from typing import Protocol

from temporalio import activity

from perdure_activities.models import ModelUsage

_MICRODOLLARS_PER_DOLLAR = 1e6


class MetricRecorder(Protocol):
    def add(self, name: str, description: str, value: int, labels: Mapping[str, str]) -> None:
        """Increase a counter."""

    def observe(self, name: str, description: str, value: float, labels: Mapping[str, str]) -> None:
        """Add a value to a histogram."""


class _TemporalRecorder:
    """Records in the metrics of Temporal's SDK, which `worker --metrics` serves."""

    def add(self, name: str, description: str, value: int, labels: Mapping[str, str]) -> None:
        activity.metric_meter().create_counter(name, description).add(value, labels)

    def observe(self, name: str, description: str, value: float, labels: Mapping[str, str]) -> None:
        activity.metric_meter().create_histogram_float(name, description).record(value, labels)


_recorder: MetricRecorder = _TemporalRecorder()


def set_metric_recorder(recorder: MetricRecorder) -> None:
    """Record this process's metrics with `recorder`."""
    global _recorder
    _recorder = recorder


def record_model_call(model: str, outcome: str, usage: ModelUsage | None, duration_seconds: float) -> None:
    """Count one call. `outcome` is `ok`, `cancelled` or an error type."""
    labels = {"model": model}
    _recorder.add("perdure_model_calls", "Model calls, by outcome", 1, {**labels, "outcome": outcome})
    _recorder.observe("perdure_model_call_seconds", "How long model calls took", duration_seconds, labels)
    if usage is None:
        return
    for kind, count in (("prompt", usage["prompt_tokens"]), ("completion", usage["completion_tokens"])):
        _recorder.add("perdure_model_tokens", "Tokens that providers reported", max(count, 0), {**labels, "kind": kind})
    microdollars = max(round((usage["cost"] or 0) * _MICRODOLLARS_PER_DOLLAR), 0)
    _recorder.add("perdure_model_cost_microdollars", "The cost of calls whose price is known", microdollars, labels)
    if trace := sys.modules.get("opentelemetry.trace"):
        trace.get_current_span().set_attributes(
            {
                "gen_ai.request.model": model,
                "gen_ai.usage.input_tokens": usage["prompt_tokens"],
                "gen_ai.usage.output_tokens": usage["completion_tokens"],
            }
        )
