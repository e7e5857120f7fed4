"""`ScheduleSynchronizer`: brings a schedule's row and its Temporal schedule up to date, and records its due times."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from perdure.client.components import Components
from perdure.schedules.counters import count_outcome
from perdure.schedules.definitions import get_schedule_triggers, remove_inputs
from perdure.schedules.descriptions import format_schedule_name
from perdure.schedules.pauses import adopt_temporal_pause
from perdure.schedules.policies import (
    MAX_LATENESS_SECONDS,
    create_queued_firing,
    find_blocking_run,
    list_blocked_firings,
    list_cancelled_firings,
    merge_skips,
    plan_firings,
)
from perdure.schedules.temporal_updates import update_temporal
from perdure.triggers.deployments import DeploymentWatcher
from perdure.triggers.keys import TriggerKey
from perdure_flow.definition.schedule_trigger import ScheduleTrigger
from perdure_flow.errors import Conflict, SetupError
from perdure_store.repositories.actions import TEMPORAL_ACTOR
from perdure_store.repositories.schedules import ScheduleLoad, StoredFiring, StoredSchedule
from perdure_worker.temporal.schedules import TemporalSchedule

UNRESPONSIVE_TIMEOUT_SECONDS = 120
"""A Temporal schedule that cannot be described for this long, although Temporal works, is replaced."""
_REMOVED_RETENTION_SECONDS = 30 * 86_400
_MIN_RECONCILED_RUN_AGE_SECONDS = 10
_logger = logging.getLogger("perdure")


class ScheduleSynchronizer:
    """Any number of servers may synchronize a schedule at any time: its cursor passes each time in one transaction."""

    def __init__(self, components: Components, deployments: DeploymentWatcher) -> None:
        self._components = components
        self._deployments = deployments
        self._store = components.store
        self._repository = components.store.schedules
        self._gateway = components.schedule_gateway
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._failing_since: dict[str, float] = {}
        self._blocking_run_ids: dict[str, str] = {}

    async def synchronize(self, key: str, launcher_time: float | None = None) -> list[StoredFiring]:
        """Synchronize the schedule `key`, and return its new firings. Raise SetupError if Temporal cannot be used."""
        async with self._locks[key]:
            try:
                while (firings := await self._try_synchronize(key, launcher_time)) is None:
                    pass
            except SetupError as error:
                await self._set_sync_error(key, str(error))
                raise
            return firings

    async def _try_synchronize(self, key: str, launcher_time: float | None) -> list[StoredFiring] | None:
        """Return None if the schedule changed meanwhile. Its row is read first, so that nothing else is older."""
        stored = await self._repository.get(key)
        trigger_key = TriggerKey.parse(key)
        trigger = get_schedule_triggers(await self._deployments.get(trigger_key.flow)).get(key)
        if trigger is None:
            return [] if await self._remove(key, stored) else None
        definition = remove_inputs(trigger)
        if stored is None:
            await self._repository.insert(StoredSchedule(key, trigger_key.scope, 1, definition, time.time()))
            return None
        if stored.removed is not None:
            await self._restore(stored)
            return None

        temporal = await self._describe(key)
        now = max(time.time(), launcher_time or 0)  # Temporal's clock may be ahead.
        schedule = adopt_temporal_pause(stored, temporal, now)
        firings = await self._plan_due_firings(schedule, definition, now)
        if firings or definition != schedule.definition:
            schedule = replace(schedule, definition=definition, cursor=max(schedule.cursor, now))
        manual_firings = await self._plan_manual_firings(key, temporal, launcher_time, now)
        if schedule != stored or manual_firings:
            previous = await self._repository.list_firings(key, 1) if firings and firings[0].reason else []
            rows = [*merge_skips(previous[0] if previous else None, firings), *manual_firings]
            action_kinds = ["trigger_schedule"] if manual_firings else []
            if (schedule.paused is None) != (stored.paused is None):
                action_kinds.append("resume_schedule" if schedule.paused is None else "pause_schedule")
            writes = [
                self._store.actions.build_insert_write(TEMPORAL_ACTOR, kind, trigger_key.flow, trigger_key.name)
                for kind in action_kinds
            ]
            if not await self._repository.save(schedule, rows, writes):
                return None
        for firing in firings:
            count_outcome(firing)

        await update_temporal(self._gateway, self._store, schedule, temporal)
        return [*firings, *manual_firings]

    async def _plan_due_firings(
        self, schedule: StoredSchedule, definition: ScheduleTrigger, now: float
    ) -> list[StoredFiring]:
        next_time = schedule.definition.timetable.find_next_time(schedule.cursor)
        if schedule.paused is not None or next_time is None or next_time > now:
            return []
        load = await self._get_reconciled_load(schedule.key, definition)
        run = find_blocking_run(definition, load)
        if run is not None and self._blocking_run_ids.get(schedule.key) != run.id:
            self._blocking_run_ids[schedule.key] = run.id
            name = format_schedule_name(schedule.key)
            _logger.warning("the schedule %s starts no run until its %s run %s finishes", name, run.status, run.id)
        # Counting the times of a long outage can take seconds.
        firings = await asyncio.to_thread(plan_firings, schedule, definition, load, now)
        if run is not None and definition.overlap == "skip" and "schedule" in load.queued_counts:
            # These times became due together with that of `run`, or during a backlog.
            firings += list_blocked_firings(await self._repository.list_queued(schedule.key, ["schedule"]), run)
        return firings

    async def _get_reconciled_load(self, key: str, definition: ScheduleTrigger) -> ScheduleLoad:
        """Return the schedule's unfinished work, without a run whose workflow was terminated in Temporal."""
        load = await self._repository.get_load(key)
        run = load.oldest_run
        if definition.overlap == "allow" or run is None or time.time() < run.created + _MIN_RECONCILED_RUN_AGE_SECONDS:
            return load
        with suppress(Conflict):
            await self._components.trigger_launcher.ensure_started(run.id)
        return await self._repository.get_load(key)

    async def _plan_manual_firings(
        self, key: str, temporal: TemporalSchedule | None, launcher_time: float | None, now: float
    ) -> list[StoredFiring]:
        """Return a firing if a person started this launcher in Temporal, unless an earlier attempt has recorded it."""
        manual_time = None if temporal is None or launcher_time is None else temporal.find_manual_time(launcher_time)
        if manual_time is None:
            return []
        firing = create_queued_firing(key, manual_time, "manual", now)
        return [] if await self._repository.get_firing(key, firing.id) else [firing]

    async def _describe(self, key: str) -> TemporalSchedule | None:
        """Return the Temporal schedule, or None if there is none or it was unresponsive and has been deleted.

        Temporal examines every missed time in one workflow task, which after a long outage may never complete.
        """
        try:
            temporal = await self._gateway.describe(key)
        except SetupError:
            failing_since = self._failing_since.pop(key, time.monotonic())
            await self._components.gateway.describe(key)  # It raises if Temporal is down, which resets the timeout.
            if time.monotonic() < failing_since + UNRESPONSIVE_TIMEOUT_SECONDS:
                self._failing_since[key] = failing_since
                raise
            _logger.warning("replacing the unresponsive Temporal schedule of %s", format_schedule_name(key))
            await self._gateway.delete(key)
            return None
        self._failing_since.pop(key, None)
        return temporal

    async def _remove(self, key: str, stored: StoredSchedule | None) -> bool:
        """Stop a schedule whose trigger no longer exists. Return False if its row changed meanwhile."""
        now = time.time()
        if stored is not None and stored.removed is None:
            schedule = adopt_temporal_pause(stored, await self._describe(key), now)
            if not await self._repository.save(replace(schedule, removed=now)):
                return False
        elif stored is not None and stored.paused is None and now > (stored.removed or 0) + _REMOVED_RETENTION_SECONDS:
            await self._repository.delete(key)
        await self._gateway.delete(key)
        return True

    async def _restore(self, stored: StoredSchedule) -> None:
        """Reactivate a schedule whose trigger has returned. Unless it was only briefly absent, it starts from now."""
        now = time.time()
        if now < (stored.removed or 0) + MAX_LATENESS_SECONDS:
            await self._repository.save(replace(stored, removed=None))
        else:
            cancelled_firings = list_cancelled_firings(await self._repository.list_queued(stored.key))
            await self._repository.save(replace(stored, removed=None, cursor=now), cancelled_firings)

    async def _set_sync_error(self, key: str, message: str) -> None:
        schedule = await self._repository.get(key)
        if schedule is not None and schedule.sync_error != message:
            await self._repository.save(replace(schedule, sync_error=message))
