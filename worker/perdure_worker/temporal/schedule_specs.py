"""Conversion of a `Timetable` to the specification of a Temporal schedule."""

from collections.abc import Collection, Iterable
from itertools import groupby

from cronsim import CronSim
from google.protobuf.duration_pb2 import Duration
from temporalio.api.schedule.v1 import IntervalSpec, Range, ScheduleSpec, StructuredCalendarSpec

from perdure_flow.definition.timetable import Timetable

_ALL_DAYS = range(1, 32)
_ALL_WEEKDAYS = range(7)
_POSSIBLE_DAYS = {CronSim.LAST: range(28, 32), CronSim.LAST_WEEKDAY: range(26, 32)}


def build_schedule_spec(timetable: Timetable) -> ScheduleSpec:
    """Return a specification that matches the times of `timetable`, in the form in which Temporal stores it.

    Temporal's cron dialect differs, so the fields are listed explicitly. It has no `L` or `#`, for which every
    possible day is listed; a launcher on another day starts nothing.
    """
    if timetable.interval_seconds is not None:
        return ScheduleSpec(interval=[IntervalSpec(interval=Duration(seconds=timetable.interval_seconds))])
    cron = timetable.parse_cron()
    days = {day for item in cron.days for day in _POSSIBLE_DAYS.get(item, [item])}
    weekdays = {(item[0] if isinstance(item, tuple) else item) % 7 for item in cron.weekdays}
    # A calendar needs both of its day fields to match, so either of the two takes two calendars.
    day_fields: list[tuple[Collection[int], Collection[int]]] = [(days, weekdays)]
    if not cron.day_and:
        day_fields = [(days, _ALL_WEEKDAYS), (_ALL_DAYS, weekdays)]
    calendars = [
        StructuredCalendarSpec(
            second=_build_ranges([0]),
            minute=_build_ranges(cron.minutes),
            hour=_build_ranges(cron.hours),
            day_of_month=_build_ranges(days_of_month),
            month=_build_ranges(cron.months),
            day_of_week=_build_ranges(days_of_week),
        )
        for days_of_month, days_of_week in day_fields
    ]
    return ScheduleSpec(structured_calendar=calendars, timezone_name=timetable.timezone)


def _build_ranges(values: Iterable[int]) -> list[Range]:
    """Return one range for each sequence of consecutive `values`."""
    groups = groupby(enumerate(sorted(values)), key=lambda pair: pair[1] - pair[0])
    sequences = [[value for _, value in group] for _, group in groups]
    return [Range(start=sequence[0], end=sequence[-1], step=1) for sequence in sequences]
