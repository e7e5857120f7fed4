"""The metric of firings. Only a server imports this module."""

from prometheus_client import Counter

from perdure.triggers.keys import TriggerKey
from perdure_store.repositories.schedules import StoredFiring

_FIRINGS = Counter("perdure_schedule_firings", "Scheduled times, by their outcome.", ["flow", "trigger", "outcome"])


def count_outcome(firing: StoredFiring) -> None:
    """Count `firing` if it is started, skipped or failed."""
    if firing.status not in ("queued", "starting"):
        key = TriggerKey.parse(firing.schedule)
        _FIRINGS.labels(key.flow, key.name, firing.status).inc(firing.count)
