"""`OutageConditions`: the time, the randomness and the evidence on which the handling of an outage depends."""

import random
import time

from perdure_flow.contracts.payloads import OutageState
lazy from perdure_activities.runtime.budget_guard import add_probe_usage
lazy from perdure_activities.runtime.step import Step


def get_provider_key(step: Step) -> tuple[str, str]:
    request = step.model_request
    return step.run.snapshot, step.input.ref if request is None else f"model {request.config.model}"


class OutageConditions:
    """The real conditions. Flow tests pass a subclass that simulates them."""

    def measure_attempt_seconds(self, step: Step) -> float:
        return time.time() - step.started_at

    def schedule_wait(
        self, step: Step, outage: OutageState, *, backoff_seconds: float, min_seconds: float, max_seconds: float
    ) -> None:
        """Set the delay of `outage` to a random value in the upper half of `backoff_seconds`, within the limits."""
        outage.delay_seconds = min(max(backoff_seconds * random.uniform(0.5, 1), min_seconds), max_seconds)

    async def is_provider_healthy(self, step: Step, outage: OutageState) -> bool:
        """Return whether other requests succeed. Only a model can be sent a probe."""
        health = step.services.provider_health
        key = get_provider_key(step)
        if step.model_request is None:
            return health.has_succeeded_since(key, outage.first_failed_at)
        if await health.wait_for_success(key):
            return True
        error_type = await health.send_probe(key, step.model_request, lambda usage: add_probe_usage(step, usage))
        return error_type is None

    def is_provider_unstable(self, step: Step) -> bool:
        return step.services.provider_health.is_unstable(get_provider_key(step))
