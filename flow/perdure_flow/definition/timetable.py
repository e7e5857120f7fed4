"""`Timetable`: the times of a schedule. It is their only definition, for `check`, listings and firings alike.

Times are Unix timestamps in whole seconds.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count, islice, takewhile
lazy from zoneinfo import ZoneInfo

lazy from cronsim import CronSim

_CRON_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_DAY_SECONDS = 86_400
_MAX_SEARCH_YEARS = 50


def split_cron(cron: str) -> list[str]:
    """Return the fields of a cron expression or of an alias such as `@daily`."""
    return _CRON_ALIASES.get(cron.strip().lower(), cron).split()


@dataclass(frozen=True)
class Timetable:
    """Has either `cron`, which follows Debian's cron, or `interval_seconds`, which counts from the Unix epoch."""

    cron: str | None
    timezone: str
    interval_seconds: int | None

    def __str__(self) -> str:
        return f"every {self.interval_seconds} s" if self.cron is None else f"{self.cron} ({self.timezone})"

    def iter_times(self, after: float) -> Iterator[int]:
        """Yield the times that are later than `after`, in ascending order."""
        previous_time = int(after)
        if self.interval_seconds is not None:
            yield from count(
                (previous_time // self.interval_seconds + 1) * self.interval_seconds, self.interval_seconds
            )
            return
        for time in self._iter_cron_times(previous_time):
            if time > previous_time:
                yield time
                previous_time = time

    def iter_range(self, after: float, until: float) -> Iterator[int]:
        """Yield the times that are later than `after` and not later than `until`."""
        return takewhile(lambda time: time <= until, self.iter_times(after))

    def find_next_time(self, after: float) -> int | None:
        return next(self.iter_times(after), None)

    def list_next_datetimes(self, after: float, limit: int) -> list[datetime]:
        return [self.to_datetime(time) for time in islice(self.iter_times(after), limit)]

    def to_datetime(self, time: float) -> datetime:
        """Return `time` in the schedule's time zone."""
        return datetime.fromtimestamp(time, ZoneInfo(self.timezone))

    def parse_cron(self, start: datetime = datetime.min) -> CronSim:
        """Return the fields of `cron`, and an iterator over its naive times after `start`. Raises CronSimError."""
        assert self.cron is not None
        return CronSim(" ".join(split_cron(self.cron)), start)

    def _iter_cron_times(self, after: int) -> Iterator[int]:
        """Yield the times of `cron` in order, possibly with duplicates and with some that precede `after`.

        cronsim only matches naive times here: with a time zone, its results depend on where the iteration starts.
        """
        zone = ZoneInfo(self.timezone)
        # If clocks are about to go back, local times that precede `after` occur again.
        offset = min(self.to_datetime(time).utcoffset() or timedelta() for time in (after, after + _DAY_SECONDS))
        start = datetime(1970, 1, 1) + timedelta(seconds=after) + offset
        cron = self.parse_cron(start)
        _, minute_field, hour_field, *_ = cron.parts
        is_time_of_day = not minute_field.startswith("*") and not hour_field.startswith("*")
        repeated_times: deque[int] = deque()
        last_year = start.year
        for local_time in cron:
            time, second_time = (int(local_time.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
            if time > second_time:  # Clocks skip `local_time`.
                if is_time_of_day:
                    time = _find_end_of_gap(local_time, zone)
                elif local_time.year > last_year + _MAX_SEARCH_YEARS:
                    break
                else:
                    continue
            while repeated_times and repeated_times[0] < time:
                yield repeated_times.popleft()
            yield time
            last_year = local_time.year
            if second_time > time and not is_time_of_day:
                repeated_times.append(second_time)
        yield from repeated_times


def _find_end_of_gap(skipped_time: datetime, zone: ZoneInfo) -> int:
    """Return the time at which clocks in `zone` go forward over the naive `skipped_time`."""
    local_time = skipped_time.replace(tzinfo=zone)
    while local_time.timestamp() > local_time.replace(fold=1).timestamp():
        local_time += timedelta(minutes=1)
    return int(local_time.timestamp())
