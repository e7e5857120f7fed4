"""Pausing and resuming a stored schedule, at the request of a client or after the same change in Temporal."""

from dataclasses import replace

from perdure_flow.truncation import truncate_for_message
from perdure_store.repositories.schedules import StoredSchedule
lazy from perdure_worker.temporal.schedules import TemporalSchedule

MAX_REASON_LENGTH = 1000


def pause_schedule(schedule: StoredSchedule, reason: str | None, now: float) -> StoredSchedule:
    """Return `schedule` paused. If it already is, only a new `reason` changes it."""
    reason = truncate_for_message(reason, MAX_REASON_LENGTH) if reason else schedule.pause_reason
    return replace(schedule, paused=schedule.paused or now, pause_reason=reason)


def request_pause(schedule: StoredSchedule, reason: str | None, now: float) -> StoredSchedule:
    """Return `schedule` paused by a client, so that an earlier resumption in Temporal cannot undo the pause."""
    return replace(pause_schedule(schedule, reason, now), is_pause_unsent=True)


def resume_schedule(schedule: StoredSchedule, resume_time: float) -> StoredSchedule:
    """Return `schedule` active, with no time up to `resume_time` left to run."""
    cursor = max(schedule.cursor, resume_time)
    return replace(schedule, paused=None, pause_reason=None, is_pause_unsent=False, cursor=cursor)


def adopt_temporal_pause(schedule: StoredSchedule, temporal: TemporalSchedule | None, now: float) -> StoredSchedule:
    """Return `schedule` with the last pause or resumption that a person made in Temporal, if there is a new one."""
    if temporal is None or temporal.external_note is None or schedule.is_pause_unsent:
        return schedule
    if temporal.is_paused:
        return pause_schedule(schedule, temporal.external_note, now)
    # Temporal does not record when it was resumed, but it started no launcher for the paused times.
    launcher_time = temporal.find_launcher_time(max(schedule.cursor, schedule.paused or 0))
    return resume_schedule(schedule, now if launcher_time is None else min(now, launcher_time - 1))
