"""`ScheduleReader`: finds schedules by name, and builds their records from the store."""

import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from perdure.executions.liveness import WorkerLiveness
from perdure.schedules.descriptions import describe_outcome, format_schedule_name
from perdure.schedules.policies import MAX_LATENESS_SECONDS, find_blocking_run
from perdure.schedules.records import FiringRecord, ScheduleRecord
from perdure.triggers.keys import TriggerKey
from perdure_flow.errors import NotFound, UsageError, format_suggestion
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.schedules import OpenRun, StoredFiring, StoredSchedule
from perdure_store.store import Store

_NEXT_TIME_COUNT = 3


class ScheduleReader:
    def __init__(self, store: Store, liveness: WorkerLiveness) -> None:
        self._store = store
        self._liveness = liveness
        self._repository = store.schedules

    async def list_schedules(self, scope: str | None = None) -> list[StoredSchedule]:
        """Return the schedules whose triggers exist, by name."""
        schedules = [schedule for schedule in await self._repository.list_all(scope) if schedule.removed is None]
        return sorted(schedules, key=lambda schedule: (format_schedule_name(schedule.key), schedule.key))

    async def get_schedule(self, name: str) -> StoredSchedule:
        """Return the schedule with the id `name`, or the only one that `FLOW/NAME`, `FLOW` or `NAME` matches."""
        schedule = await self._repository.get(name) if name.isprintable() else None
        if schedule is not None and schedule.removed is None:
            return schedule
        schedules = await self.list_schedules()
        names = [format_schedule_name(schedule.key) for schedule in schedules]
        matches = [
            (schedule, full_name)
            for schedule, full_name in zip(schedules, names, strict=True)
            if name in (full_name, *full_name.split("/"))
        ]
        if not matches:
            shown_name = truncate_for_message(name, MAX_IDENTIFIER_LENGTH)
            advice = format_suggestion(name, dict.fromkeys(names)) if names else "; `perdure serve` creates schedules"
            raise NotFound(f"there is no schedule {shown_name!r}{advice}")
        if len(matches) > 1:
            choices = [schedule.key if names.count(full_name) > 1 else full_name for schedule, full_name in matches]
            raise UsageError(f"{name!r} matches several schedules; choose from {', '.join(choices)}")
        return matches[0][0]

    async def build_record(self, schedule: StoredSchedule) -> ScheduleRecord:
        key = TriggerKey.parse(schedule.key)
        definition = schedule.definition
        deployment = await self._store.deployments.get(key.scope, key.flow)
        load = await self._repository.get_load(schedule.key)
        run = load.oldest_run
        if run is not None and run.status == "running" and run.host and not self._liveness.is_host_alive(run.host):
            load = replace(load, oldest_run=replace(run, status="interrupted"))
        firings = await self.build_firing_records(schedule, await self._repository.list_firings(schedule.key, 1))
        blocking_run = find_blocking_run(definition, load)
        now = time.time()
        status: Literal["active", "paused", "blocked", "overdue"] = "active"
        if schedule.paused is not None:
            status = "paused"
        elif schedule.next_time is not None and now > schedule.next_time + MAX_LATENESS_SECONDS:
            status = "overdue"
        elif blocking_run is not None:
            status = "blocked"
        record = ScheduleRecord(
            id=schedule.key,
            flow=key.flow,
            name=key.name,
            file=deployment and str(Path(deployment.directory, deployment.file)),
            **definition.model_dump(exclude={"inputs"}),
            status=status,
            paused=None if schedule.paused is None else datetime.fromtimestamp(schedule.paused, UTC),
            pause_reason=schedule.pause_reason,
            blocking_run=blocking_run and blocking_run.id,
            queued=sum(load.queued_counts.values()) + len(load.starting),
            next_times=[] if schedule.paused else definition.timetable.list_next_datetimes(now, _NEXT_TIME_COUNT),
            last_firing=firings[0] if firings else None,
            error=deployment and deployment.error,
            sync_error=schedule.sync_error,
            warnings=[],
        )
        record.warnings = _list_warnings(record, blocking_run)
        return record

    async def build_firing_records(
        self, schedule: StoredSchedule, firings: Sequence[StoredFiring]
    ) -> list[FiringRecord]:
        run_ids = {firing.id: firing.run_id for firing in firings if firing.run_id and firing.status == "started"}
        statuses = await self._repository.get_run_statuses(list(run_ids.values())) if run_ids else {}
        timetable = schedule.definition.timetable
        return [
            FiringRecord(
                time=timetable.to_datetime(int(firing.time)),
                last_time=timetable.to_datetime(int(firing.last_time)),
                count=firing.count,
                source=firing.source,
                status=firing.status,
                run=run_ids.get(firing.id),
                run_status=statuses.get(run_ids.get(firing.id, "")),
                reason=firing.reason,
                blocking_run=firing.run_id if firing.status == "skipped" else None,
                message=describe_outcome(firing),
            )
            for firing in firings
        ]


def _list_warnings(record: ScheduleRecord, blocking_run: OpenRun | None) -> list[str]:
    warnings = []
    if record.error is not None:
        warnings.append(f"Its file is invalid, so its last valid version keeps running: {record.error}")
    if record.status == "overdue":
        warnings.append("No server has handled its last time: `perdure serve` or Temporal is not running.")
    if blocking_run is not None:
        effect = "skipped" if record.overlap == "skip" else "queued"
        warnings.append(f"Its times are {effect} until the {blocking_run.status} run {blocking_run.id} finishes.")
    if record.last_firing is not None and record.last_firing.status in ("failed", "starting"):
        warnings += [f"Its last run could not start: {message}" for message in [record.last_firing.message] if message]
    if record.sync_error is not None:
        warnings.append(f"Its Temporal schedule could not be synchronised: {record.sync_error}")
    return warnings
