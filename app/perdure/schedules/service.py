"""`ScheduleService`: the client's operations on schedules. They change the store, and a server starts the runs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from perdure.access.actors import build_action_write, record_action
from perdure.executions.liveness import WorkerLiveness
from perdure.schedules.backfills import list_backfill_times, parse_time_range
from perdure.schedules.descriptions import format_schedule_name
from perdure.schedules.pauses import adopt_temporal_pause, request_pause, resume_schedule
from perdure.schedules.policies import MAX_QUEUED_FIRINGS, create_queued_firing, list_cancelled_firings
from perdure.schedules.reader import ScheduleReader
from perdure.schedules.records import BackfillRecord, FiringRecord, ScheduleRecord
from perdure.schedules.temporal_updates import update_temporal
from perdure.triggers.keys import TriggerKey
from perdure_flow.errors import Conflict, NotFound, SetupError, UsageError
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.schedules import StoredFiring, StoredSchedule
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure_worker.temporal.schedules import ScheduleGateway

type _Change = tuple[StoredSchedule, Sequence[StoredFiring]]
_MAX_ROW_COUNT = 10**9
_START_TIMEOUT_SECONDS = 5
_START_POLL_SECONDS = 0.05
_TEMPORAL_TIMEOUT_SECONDS = 5
_logger = logging.getLogger("perdure")


class ScheduleService:
    """A schedule's `name` is `FLOW/NAME`, either part alone if that is unambiguous, or its id."""

    def __init__(
        self,
        store: Store,
        gateway: WorkflowGateway,
        liveness: WorkerLiveness,
        get_schedule_gateway: Callable[[], ScheduleGateway],
    ) -> None:
        self._store = store
        self._repository = store.schedules
        self._gateway = gateway
        self._get_schedule_gateway = get_schedule_gateway
        self.reader = ScheduleReader(store, liveness)

    async def list_schedules(self, *, flow: str | None = None) -> list[ScheduleRecord]:
        """Return the schedules that `perdure serve` has created, or only those of the flow named `flow`."""
        schedules = await self.reader.list_schedules()
        return [
            await self.reader.build_record(schedule)
            for schedule in schedules
            if flow in (None, TriggerKey.parse(schedule.key).flow)
        ]

    async def get_schedule(self, name: str) -> ScheduleRecord:
        """Return the schedule `name`, which is `FLOW/NAME`, either part alone if that is unambiguous, or an id."""
        return await self.reader.build_record(await self.reader.get_schedule(name))

    async def list_firings(self, name: str, *, limit: int = 50, offset: int = 0) -> list[FiringRecord]:
        """Return what happened at the times of the schedule `name`, the most recently recorded first."""
        if not (1 <= limit <= _MAX_ROW_COUNT and 0 <= offset <= _MAX_ROW_COUNT):
            raise UsageError(f"limit must be from 1, and offset from 0, to {_MAX_ROW_COUNT:,}")
        schedule = await self.reader.get_schedule(name)
        firings = await self._repository.list_firings(schedule.key, limit, offset)
        return await self.reader.build_firing_records(schedule, firings)

    async def pause(self, name: str, *, reason: str | None = None) -> ScheduleRecord:
        """Stop the schedule `name` from starting runs, including its queued ones. Runs in progress continue."""
        return await self._change_pause(
            name, "pause_schedule", lambda schedule: request_pause(schedule, reason, time.time()), reason=reason
        )

    async def resume(self, name: str) -> ScheduleRecord:
        """Continue the schedule `name` from its next time. The times of the pause are not run."""
        return await self._change_pause(
            name,
            "resume_schedule",
            lambda schedule: schedule if schedule.paused is None else resume_schedule(schedule, time.time()),
        )

    async def trigger(self, name: str) -> FiringRecord:
        """Queue one run of the schedule `name`, even if it is paused, and wait a few seconds for a server to start it.

        Unless `overlap` is `allow`, the run starts after the schedule's unfinished runs. It is never skipped.
        """
        key = (await self.reader.get_schedule(name)).key
        now = time.time()
        firing = create_queued_firing(key, now, "manual", now)

        async def add_firing(schedule: StoredSchedule) -> _Change:
            if await self._repository.get_firing(key, firing.id):
                return schedule, []  # The commit succeeded, but its confirmation was lost.
            await self._check_capacity(key, 1)
            return schedule, [firing]

        schedule = await self._commit_change(key, "trigger_schedule", add_firing)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while firing.status in ("queued", "starting") and time.monotonic() < deadline:
            await asyncio.sleep(_START_POLL_SECONDS)
            firing = await self._repository.get_firing(key, firing.id) or firing
        (record,) = await self.reader.build_firing_records(schedule, [firing])
        return record

    async def backfill(
        self, name: str, start: date | str, end: date | str | None = None, *, dry_run: bool = False
    ) -> BackfillRecord:
        """Queue a run for each time of the schedule `name` from `start` to `end`, inclusive, that has not had one.

        Each bound is a datetime, a date, or either as ISO 8601 text. A naive one is in the schedule's time zone, and a
        date includes its whole day. `end` defaults to now. A server starts the runs in order.
        Raise UsageError if the range has more than 1,000 times. With `dry_run`, only return what would be queued.
        """
        schedule = await self.reader.get_schedule(name)
        key = schedule.key
        timetable = schedule.definition.timetable
        start_time, end_time = parse_time_range(start, end)
        times = list_backfill_times(schedule, start_time, end_time)
        new_times: list[int] = []

        async def add_firings(schedule: StoredSchedule) -> _Change:
            used_times = await self._repository.list_used_times(key, times[0], times[-1]) if times else set()
            new_times[:] = [time for time in times if time not in used_times]
            await self._check_capacity(key, len(new_times))
            now = time.time()
            return schedule, [create_queued_firing(key, new_time, "backfill", now) for new_time in new_times]

        if dry_run:
            await add_firings(schedule)
        else:
            details = {"start": start_time.isoformat(), "end": end_time and end_time.isoformat()}
            await self._commit_change(key, "backfill_schedule", add_firings, **details)
        return BackfillRecord(
            times=[timetable.to_datetime(time) for time in new_times],
            existing=len(times) - len(new_times),
            dry_run=dry_run,
        )

    async def clear(self, name: str) -> ScheduleRecord:
        """Skip every queued firing of the schedule `name`, such as the rest of a backfill."""
        key = (await self.reader.get_schedule(name)).key

        async def cancel_firings(schedule: StoredSchedule) -> _Change:
            return schedule, list_cancelled_firings(await self._repository.list_queued(key))

        await self._commit_change(key, "clear_schedule", cancel_firings)
        return await self.get_schedule(key)

    async def delete(self, flow: str) -> list[str]:
        """Delete the triggers of the flow named `flow`, whose file no longer exists. Return its schedules' ids.

        Raise Conflict if the file exists: a server deletes a schedule when its trigger is removed from the file.
        """
        return await self.delete_in_scope(flow, None)

    async def delete_in_scope(self, flow: str, scope: str | None) -> list[str]:
        """Like `delete`, for one scope. With None, it deletes the flow in each scope whose file is missing."""
        keys = [TriggerKey.parse(schedule.key) for schedule in await self._repository.list_all(scope)]
        keys = [key for key in keys if key.flow == flow]
        deployments = [item for item in await self._store.deployments.list_all(scope) if item.flow == flow]
        paths = {deployment.scope: Path(deployment.directory, deployment.file) for deployment in deployments}
        existing_paths = {scope: path for scope, path in paths.items() if await asyncio.to_thread(path.exists)}
        scopes = {*paths, *(key.scope for key in keys)}
        if not scopes:
            raise NotFound(f"there is no schedule of a flow {truncate_for_message(flow, MAX_IDENTIFIER_LENGTH)!r}")
        if not scopes.difference(existing_paths):
            raise Conflict(
                f"{next(iter(existing_paths.values()))} still exists, so `perdure serve` would create its schedules"
                " again; pause them, or remove them from the file"
            )
        deleted_keys = [str(key) for key in keys if key.scope not in existing_paths]
        for deleted_scope in scopes.difference(existing_paths):
            await self._store.deployments.delete(deleted_scope, flow)
        for key in deleted_keys:
            await self._get_schedule_gateway().delete(key)
            await self._repository.delete(key)
        await record_action(self._store, "delete_schedule", flow)
        return deleted_keys

    async def _commit_change(
        self, key: str, action_kind: str, change: Callable[[StoredSchedule], Awaitable[_Change]], **details: Any
    ) -> StoredSchedule:
        """Apply `change` to the current schedule, and commit the result with its action unless nothing changed."""
        trigger_key = TriggerKey.parse(key)
        while True:
            stored = await self.reader.get_schedule(key)
            schedule, firings = await change(stored)
            writes = []
            if firings or replace(schedule, is_pause_unsent=stored.is_pause_unsent) != stored:
                writes = [build_action_write(self._store, action_kind, trigger_key.flow, trigger_key.name, **details)]
            if (schedule == stored and not firings) or await self._repository.save(schedule, firings, writes):
                return schedule

    async def _check_capacity(self, key: str, new_count: int) -> None:
        queued_count = sum((await self._repository.get_load(key)).queued_counts.values())
        if new_count and queued_count + new_count > MAX_QUEUED_FIRINGS:
            raise Conflict(
                f"the schedule {format_schedule_name(key)} has {queued_count:,} queued firings, and {new_count:,} more"
                f" would exceed the limit of {MAX_QUEUED_FIRINGS:,}"
            )

    async def _change_pause(
        self, name: str, action_kind: str, change: Callable[[StoredSchedule], StoredSchedule], **details: Any
    ) -> ScheduleRecord:
        """Change the pause in the store, which takes effect at once, and then in Temporal if it is reachable."""
        key = (await self.reader.get_schedule(name)).key
        temporal = await self._call_temporal(lambda gateway: gateway.describe(key))

        async def change_schedule(schedule: StoredSchedule) -> _Change:
            return change(adopt_temporal_pause(schedule, temporal, time.time())), []

        schedule = await self._commit_change(key, action_kind, change_schedule, **details)
        if temporal is not None:
            await self._call_temporal(lambda gateway: update_temporal(gateway, self._store, schedule, temporal))
        return await self.get_schedule(key)

    async def _call_temporal[T](self, call: Callable[[ScheduleGateway], Awaitable[T]]) -> T | None:
        """Return the result of `call`, or None if Temporal is down. A server then updates Temporal later."""
        if not self._gateway.is_server_running():
            return None
        try:
            return await asyncio.wait_for(call(self._get_schedule_gateway()), _TEMPORAL_TIMEOUT_SECONDS)
        except (SetupError, TimeoutError) as error:
            _logger.warning("Temporal will show the change later: %s", str(error) or "it did not respond")
            return None
