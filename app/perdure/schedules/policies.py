"""The rules of `catchup` and `overlap`, as functions of a schedule's stored state."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from perdure_flow.definition.schedule_trigger import ScheduleTrigger
from perdure_flow.definition.timetable import Timetable
from perdure_store.repositories.schedules import (
    ALL_SOURCES,
    FiringSource,
    OpenRun,
    ScheduleLoad,
    SkipReason,
    StoredFiring,
    StoredSchedule,
)

MAX_LATENESS_SECONDS = 60
"""A time that is handled within this long is only late, as after a restart, and `catchup` does not apply to it."""
MAX_QUEUED_FIRINGS = 1000
MAX_BACKLOG_CONCURRENCY = 10
"""With `overlap: allow`, the runs of a catch-up or a backfill start only while fewer than this many are running."""


@dataclass(frozen=True)
class _DueTimes:
    first_time: int
    count: int
    latest_times: list[int]
    """The end of the range: one more time than can be queued."""


def create_queued_firing(key: str, time: float, source: FiringSource, now: float) -> StoredFiring:
    """Return a firing whose id depends only on its time, and on whether it is manual."""
    firing_id = f"manual-{time:.6f}" if source == "manual" else f"{time:.0f}"
    return StoredFiring(key, firing_id, source, "queued", time, time, 1, now)


def find_blocking_run(definition: ScheduleTrigger, load: ScheduleLoad) -> OpenRun | None:
    """Return the waiting or paused run that keeps the schedule's later runs from starting."""
    run = load.oldest_run
    return run if run is not None and run.status != "running" and definition.overlap != "allow" else None


def plan_firings(
    schedule: StoredSchedule, definition: ScheduleTrigger, load: ScheduleLoad, now: float
) -> list[StoredFiring]:
    """Return queued and skipped firings that together cover each time after the schedule's cursor, up to `now`.

    The times are those of the stored definition, and the policies those of `definition`, which may be newer.
    """
    due = _find_due_times(schedule.definition.timetable, schedule.cursor, now)
    if due is None:
        return []
    is_outage = now - due.first_time > MAX_LATENESS_SECONDS
    source: FiringSource = "catchup" if is_outage else "schedule"
    run_count = _count_times_to_run(definition, due, now) if is_outage else due.count
    missed_count = due.count - run_count
    times = due.latest_times[len(due.latest_times) - run_count :]

    def create_skip(reason: SkipReason, first_time: int, last_time: int, count: int) -> StoredFiring:
        run_id = load.oldest_run.id if load.oldest_run and reason != "missed" else None
        firing_id = f"skipped-{first_time}"
        return StoredFiring(
            schedule.key, firing_id, source, "skipped", first_time, last_time, count, now, run_id=run_id, reason=reason
        )

    firings = []
    if missed_count:
        firings.append(create_skip("missed", due.first_time, due.latest_times[-run_count - 1], missed_count))
    is_overlap = _is_overlap(definition, load, is_outage)
    capacity = 0 if is_overlap else max(MAX_QUEUED_FIRINGS - sum(load.queued_counts.values()), 0)
    firings += [create_queued_firing(schedule.key, time, source, now) for time in times[:capacity]]
    if excess_times := times[capacity:]:
        reason: SkipReason = "overlap" if is_overlap else "queue_full"
        firings.append(create_skip(reason, excess_times[0], excess_times[-1], len(excess_times)))
    return firings


def merge_skips(previous: StoredFiring | None, firings: Sequence[StoredFiring]) -> list[StoredFiring]:
    """Return `firings`, with the first merged into `previous` if both were skipped for the same reason."""
    if previous is None or not firings or previous.reason is None:
        return list(firings)
    first, *others = firings
    if (first.reason, first.run_id) != (previous.reason, previous.run_id):
        return list(firings)
    return [replace(previous, last_time=first.last_time, count=previous.count + first.count), *others]


def list_cancelled_firings(queued_firings: Sequence[StoredFiring]) -> list[StoredFiring]:
    return [replace(firing, status="skipped", reason="cancelled") for firing in queued_firings]


def list_blocked_firings(queued_firings: Sequence[StoredFiring], blocking_run: OpenRun) -> list[StoredFiring]:
    return [replace(firing, status="skipped", reason="overlap", run_id=blocking_run.id) for firing in queued_firings]


def list_startable_sources(schedule: StoredSchedule, load: ScheduleLoad) -> list[FiringSource]:
    """Return the sources of which a queued firing may start now."""
    sources: Sequence[FiringSource] = ALL_SOURCES
    if schedule.definition.overlap != "allow":
        if load.starting or load.oldest_run is not None:
            return []
    elif load.running_count + len(load.starting) >= MAX_BACKLOG_CONCURRENCY:
        sources = ("schedule", "manual")
    if schedule.paused is not None:
        sources = ("manual",)
    return [source for source in sources if source in load.queued_counts]


def _find_due_times(timetable: Timetable, after: float, until: float) -> _DueTimes | None:
    first_time = timetable.find_next_time(after)
    if first_time is None or first_time > until:
        return None
    if timetable.interval_seconds is not None:
        times = range(first_time, int(until) + 1, timetable.interval_seconds)
        return _DueTimes(first_time, len(times), list(times[-MAX_QUEUED_FIRINGS - 1 :]))
    numbered_times = deque(enumerate(timetable.iter_range(after, until), 1), maxlen=MAX_QUEUED_FIRINGS + 1)
    return _DueTimes(first_time, numbered_times[-1][0], [time for _, time in numbered_times])


def _count_times_to_run(definition: ScheduleTrigger, due: _DueTimes, now: float) -> int:
    """Return how many of the latest times of an outage are run."""
    if definition.catchup == "all":
        return min(due.count, MAX_QUEUED_FIRINGS)
    return int(definition.catchup == "last" or now - due.latest_times[-1] <= MAX_LATENESS_SECONDS)


def _is_overlap(definition: ScheduleTrigger, load: ScheduleLoad, is_outage: bool) -> bool:
    """Return whether `overlap: skip` skips the due times."""
    if definition.overlap != "skip":
        return False
    if find_blocking_run(definition, load) is not None:
        return True
    # A run that the outage interrupted must not cancel the catch-up, nor a backlog leave gaps among the later times.
    has_backlog = "backfill" in load.queued_counts or (definition.catchup == "all" and "catchup" in load.queued_counts)
    if is_outage or has_backlog:
        return False
    return load.oldest_run is not None or bool(load.starting or load.queued_counts)
