"""The counter of webhook requests and their outcomes."""

from prometheus_client import Counter

from perdure.triggers.keys import TriggerKey

_DELIVERIES = Counter(
    "perdure_webhook_deliveries",
    "Webhook requests by outcome. One that is `pending` is counted again when it has a final outcome.",
    ["flow", "trigger", "outcome"],
)


def count_outcome(key: TriggerKey, outcome: str) -> None:
    _DELIVERIES.labels(key.flow, key.name, outcome).inc()
