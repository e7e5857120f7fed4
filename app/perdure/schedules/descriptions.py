"""The descriptions of schedules and firings, for records, logs and Temporal UI."""

from datetime import UTC, datetime

from perdure.triggers.keys import TriggerKey
lazy from perdure_store.repositories.schedules import StoredFiring


def describe_outcome(firing: StoredFiring) -> str | None:
    """Return why `firing` was skipped or could not start, or None if neither applies."""
    match firing.reason:
        case "overlap":
            return f"the run {firing.run_id} had not finished" if firing.run_id else "an earlier firing had not started"
        case "missed":
            return "missed while the server or Temporal was down"
        case "queue_full":
            return "the queue of firings was full"
        case "cancelled":
            return "removed from the queue"
        case None:
            return firing.error


def describe_firing(firing: StoredFiring) -> str:
    """Return the time and the status of `firing`, with the reason for a skip or else its source."""
    time = format_scheduled_time(datetime.fromtimestamp(firing.time, UTC))
    return f"{time} {firing.status}: {describe_outcome(firing) or firing.source}"


def format_schedule_name(key: str) -> str:
    """Return `FLOW/NAME`."""
    trigger_key = TriggerKey.parse(key)
    return f"{trigger_key.flow}/{trigger_key.name}"


def format_scheduled_time(time: datetime) -> str:
    """Format `time` in its own time zone, with seconds only if it has any."""
    return f"{time:%Y-%m-%d %H:%M:%S %Z}" if time.second else f"{time:%Y-%m-%d %H:%M %Z}"
