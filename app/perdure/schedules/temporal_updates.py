"""Copying a stored schedule to Temporal."""

from dataclasses import replace

from perdure_store.repositories.schedules import StoredSchedule
from perdure_store.store import Store
lazy from perdure_worker.temporal.schedules import ScheduleGateway, TemporalSchedule


async def update_temporal(
    gateway: ScheduleGateway, store: Store, schedule: StoredSchedule, temporal: TemporalSchedule | None
) -> None:
    """Make `temporal` match `schedule`, or create it if it is None, and record in the store that it matches."""
    timetable = schedule.definition.timetable
    await gateway.apply(schedule.key, schedule.scope, timetable, temporal, is_paused=schedule.paused is not None)
    while schedule.is_pause_unsent or schedule.sync_error is not None:
        current = await store.schedules.get(schedule.key)
        if current is None or current.paused != schedule.paused:
            return
        if await store.schedules.save(replace(current, is_pause_unsent=False, sync_error=None)):
            return
