"""The times of a backfill."""

import math
import time
from datetime import date, datetime
from itertools import islice
lazy from zoneinfo import ZoneInfo

from perdure.schedules.policies import MAX_QUEUED_FIRINGS
from perdure_flow.errors import UsageError
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.schedules import StoredSchedule


def parse_time_range(start: date | str, end: date | str | None) -> tuple[datetime, datetime | None]:
    """Return the inclusive bounds of a range. A date includes its whole day."""
    return _parse_bound("start", start, "00:00:00"), None if end is None else _parse_bound("end", end, "23:59:59")


def list_backfill_times(schedule: StoredSchedule, start: datetime, end: datetime | None) -> list[int]:
    """Return the past times of `schedule` from `start` to `end`, inclusive."""
    timetable = schedule.definition.timetable
    zone = ZoneInfo(timetable.timezone)
    now = time.time()
    first_time, last_time = (
        now if bound is None else bound.replace(tzinfo=bound.tzinfo or zone).timestamp() for bound in (start, end)
    )
    if not 0 < first_time <= min(last_time, now):
        raise UsageError(f"the start {start.isoformat()} must be after 1970, and before both the end and the present")
    # An active schedule handles the times after its cursor itself, according to `catchup`.
    last_time = min(last_time, now, schedule.cursor if schedule.paused is None else now)
    times = list(islice(timetable.iter_range(math.ceil(first_time) - 1, last_time), MAX_QUEUED_FIRINGS + 1))
    if len(times) > MAX_QUEUED_FIRINGS:
        raise UsageError(
            f"the range has more than {MAX_QUEUED_FIRINGS:,} times; backfill it in parts, the first of which ends at"
            f" {timetable.to_datetime(times[-2]).isoformat()}"
        )
    return times


def _parse_bound(name: str, bound: date | str, default_time_of_day: str) -> datetime:
    if isinstance(bound, datetime):
        return bound
    text = str(bound)
    try:
        is_date = len(text) <= len("YYYY-MM-DD")
        return datetime.fromisoformat(f"{text}T{default_time_of_day}" if is_date else text)
    except ValueError:
        shown_text = truncate_for_message(text, MAX_IDENTIFIER_LENGTH)
        raise UsageError(f"the {name} must be like 2027-03-01 or 2027-03-01T14:30, not {shown_text!r}") from None
