"""`ScheduleRepository`: schedules and their firings."""

import asyncio
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sqlalchemy import Connection, Executable, Text, bindparam, delete, exists, func, select, union, update

from perdure_flow.definition.schedule_trigger import ScheduleTrigger
from perdure_store.database import Database, ResultRow, Write
from perdure_store.rows import get_row_columns
from perdure_store.schema import build_upsert, runs
from perdure_store.schema.schedules import schedule_firings as firings
from perdure_store.schema.schedules import schedules
from perdure_store.writer import execute_all

type FiringSource = Literal["schedule", "catchup", "backfill", "manual"]
type FiringStatus = Literal["queued", "starting", "started", "skipped", "failed"]
type SkipReason = Literal["overlap", "missed", "queue_full", "cancelled"]

ALL_SOURCES: tuple[FiringSource, ...] = ("schedule", "catchup", "backfill", "manual")
MAX_HISTORY_LENGTH = 2000
"""The number of firings that a schedule keeps, besides its pending ones."""


@dataclass(frozen=True)
class StoredSchedule:
    key: str
    scope: str
    revision: int
    definition: ScheduleTrigger
    cursor: float
    next_time: float | None = None
    paused: float | None = None
    pause_reason: str | None = None
    is_pause_unsent: bool = False
    removed: float | None = None
    sync_error: str | None = None


@dataclass(frozen=True)
class StoredFiring:
    schedule: str
    id: str
    source: FiringSource
    status: FiringStatus
    time: float
    last_time: float
    count: int
    recorded: float
    claimed: float | None = None
    attempts: int = 0
    run_id: str | None = None
    reason: SkipReason | None = None
    error: str | None = None


@dataclass(frozen=True)
class OpenRun:
    id: str
    status: str
    created: float
    host: str | None = None


@dataclass(frozen=True)
class ScheduleLoad:
    """The unfinished work of a schedule."""

    starting: list[StoredFiring]
    queued_counts: dict[FiringSource, int]
    oldest_run: OpenRun | None
    running_count: int
    """The number of unfinished runs that are neither waiting nor paused."""


_KEY = bindparam("schedule_key", type_=Text)
_SELECT_SCHEDULES = select(*get_row_columns(StoredSchedule, schedules))
_SELECT_SCHEDULE = _SELECT_SCHEDULES.where(schedules.c.key == _KEY)
_SELECT_FIRINGS = select(*get_row_columns(StoredFiring, firings)).where(firings.c.schedule == _KEY)
_IS_PENDING = firings.c.status.in_(("queued", "starting"))
_NEWEST_FIRST = (firings.c.recorded.desc(), firings.c.time.desc(), firings.c.id)
_SELECT_STARTING = _SELECT_FIRINGS.where(firings.c.status == "starting").order_by(firings.c.time)
_COUNT_QUEUED = (
    select(firings.c.source, func.count().label("total"))
    .where(firings.c.status == "queued", firings.c.schedule == _KEY)
    .group_by(firings.c.source)
)
_IS_OPEN_RUN = (runs.c.trigger == _KEY) & runs.c.finished.is_(None)
_SELECT_OLDEST_RUN = select(*get_row_columns(OpenRun, runs)).where(_IS_OPEN_RUN).order_by(runs.c.created).limit(1)
_COUNT_RUNNING = select(func.count()).where(_IS_OPEN_RUN, runs.c.status == "running")
_IS_IN_SCOPE = (schedules.c.scope == bindparam("scope_key")) & schedules.c.removed.is_(None)
_SELECT_OVERDUE_KEYS = select(schedules.c.key).where(_IS_IN_SCOPE, schedules.c.next_time < bindparam("before"))
_SELECT_PENDING_KEYS = select(schedules.c.key).where(
    _IS_IN_SCOPE, exists().where(_IS_PENDING, firings.c.schedule == schedules.c.key)
)
_UPDATE_SCHEDULE = update(schedules).where(schedules.c.key == _KEY, schedules.c.revision == bindparam("old_revision"))
_UPSERT_FIRING = build_upsert(firings, *(column.name for column in firings.columns if not column.primary_key))
_HISTORY_START = (
    select(firings.c.recorded)
    .where(firings.c.schedule == _KEY)
    .order_by(firings.c.recorded.desc())
    .offset(bindparam("history_length"))
    .limit(1)
    .correlate(None)
    .scalar_subquery()
)
_TRIM_HISTORY = delete(firings).where(firings.c.schedule == _KEY, firings.c.recorded < _HISTORY_START, ~_IS_PENDING)
_TRIM_INTERVAL_REVISIONS = 50


class ScheduleRepository:
    """Servers agree by optimistic locking: read a schedule, then anything else, and `save` the decision."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.firings_saved = asyncio.Event()
        """Set when this process has saved firings."""

    async def get(self, key: str) -> StoredSchedule | None:
        row = await self._database.fetch_one(_SELECT_SCHEDULE, schedule_key=key)
        return None if row is None else self._decode_schedule(row)

    async def list_all(self, scope: str | None = None) -> list[StoredSchedule]:
        """Return the schedules of `scope`, or of every scope, including the removed ones."""
        query = _SELECT_SCHEDULES if scope is None else _SELECT_SCHEDULES.where(schedules.c.scope == scope)
        return [self._decode_schedule(row) for row in await self._database.fetch_all(query)]

    async def list_keys_with_work(self, scope: str, overdue_before: float) -> tuple[list[str], list[str]]:
        """Return the keys whose next time precedes `overdue_before`, and the keys that have pending firings."""

        def read_keys(connection: Connection) -> tuple[list[str], list[str]]:
            overdue_keys = connection.scalars(_SELECT_OVERDUE_KEYS, {"scope_key": scope, "before": overdue_before})
            return list(overdue_keys), list(connection.scalars(_SELECT_PENDING_KEYS, {"scope_key": scope}))

        return await self._database.read(read_keys)

    async def insert(self, schedule: StoredSchedule) -> None:
        """Insert `schedule`, unless its key exists."""
        await self._database.write([(build_upsert(schedules), self._encode_schedule(schedule))])

    async def save(
        self, schedule: StoredSchedule, changed_firings: Sequence[StoredFiring] = (), other_writes: Sequence[Write] = ()
    ) -> bool:
        """Commit the arguments together. Return False instead if the schedule has changed since it was read."""
        row = self._encode_schedule(replace(schedule, revision=schedule.revision + 1))
        writes: list[Write] = [
            (_UPSERT_FIRING, {**vars(firing), "error": self._database.encode_json(firing.error)})
            for firing in changed_firings
        ]
        writes += other_writes
        if schedule.revision % _TRIM_INTERVAL_REVISIONS == 0:
            writes.append((_TRIM_HISTORY, {"schedule_key": schedule.key, "history_length": MAX_HISTORY_LENGTH}))

        def save_if_current(connection: Connection) -> bool:
            parameters = {**row, "schedule_key": schedule.key, "old_revision": schedule.revision}
            is_current = bool(connection.execute(_UPDATE_SCHEDULE, parameters).rowcount)
            if is_current:
                execute_all(connection, writes)
            return is_current

        is_saved = await self._database.transact(save_if_current)
        if changed_firings:
            self.firings_saved.set()
        return is_saved

    async def delete(self, key: str) -> None:
        delete_schedule = delete(schedules).where(schedules.c.key == key)
        await self._database.write([(delete_schedule, {}), (delete(firings).where(firings.c.schedule == key), {})])

    async def get_load(self, key: str) -> ScheduleLoad:
        def read_load(connection: Connection) -> ScheduleLoad:
            parameters = {"schedule_key": key}
            starting = [self._decode_firing(row) for row in connection.execute(_SELECT_STARTING, parameters)]
            queued_counts = {row.source: row.total for row in connection.execute(_COUNT_QUEUED, parameters)}
            run = connection.execute(_SELECT_OLDEST_RUN, parameters).first()
            running_count = 0 if run is None else connection.execute(_COUNT_RUNNING, parameters).scalar_one()
            return ScheduleLoad(starting, queued_counts, None if run is None else OpenRun(*run), running_count)

        return await self._database.read(read_load)

    async def get_firing(self, key: str, firing_id: str) -> StoredFiring | None:
        found_firings = await self._fetch_firings(_SELECT_FIRINGS.where(firings.c.id == firing_id), key)
        return found_firings[0] if found_firings else None

    async def list_firings(self, key: str, limit: int, offset: int = 0) -> list[StoredFiring]:
        """Return the schedule's firings, the most recently recorded first."""
        return await self._fetch_firings(_SELECT_FIRINGS.order_by(*_NEWEST_FIRST).limit(limit).offset(offset), key)

    async def list_queued(
        self, key: str, sources: Collection[FiringSource] = ALL_SOURCES, limit: int | None = None
    ) -> list[StoredFiring]:
        """Return the queued firings that have one of `sources`, in the order of their times."""
        query = _SELECT_FIRINGS.where(firings.c.status == "queued", firings.c.source.in_(sources))
        return await self._fetch_firings(query.order_by(firings.c.time).limit(limit), key)

    async def list_used_times(self, key: str, first_time: float, last_time: float) -> set[float]:
        """Return the times in a range, inclusive, that have a run or a pending firing."""
        firing_times = select(firings.c.time).where(
            firings.c.schedule == key,
            firings.c.time.between(first_time, last_time),
            _IS_PENDING | (firings.c.status == "started"),
        )
        run_times = select(runs.c.triggered).where(
            runs.c.trigger == key, runs.c.triggered.between(first_time, last_time)
        )
        return set(await self._database.fetch_scalars(union(firing_times, run_times)))

    async def get_run_statuses(self, run_ids: Collection[str]) -> dict[str, str]:
        rows = await self._database.fetch_all(select(runs.c.id, runs.c.status).where(runs.c.id.in_(run_ids)))
        return {row.id: row.status for row in rows}

    async def _fetch_firings(self, query: Executable, key: str) -> list[StoredFiring]:
        return [self._decode_firing(row) for row in await self._database.fetch_all(query, schedule_key=key)]

    def _decode_firing(self, row: ResultRow) -> StoredFiring:
        return StoredFiring(**{**row._asdict(), "error": self._database.decode_json(row.error)})

    def _encode_schedule(self, schedule: StoredSchedule) -> dict[str, Any]:
        is_active = schedule.paused is None and schedule.removed is None
        return {
            **vars(schedule),
            "next_time": schedule.definition.timetable.find_next_time(schedule.cursor) if is_active else None,
            "definition": self._database.encode_json(schedule.definition.model_dump(exclude_defaults=True)),
            "pause_reason": self._database.encode_json(schedule.pause_reason),
            "sync_error": self._database.encode_json(schedule.sync_error),
        }

    def _decode_schedule(self, row: ResultRow) -> StoredSchedule:
        fields = row._asdict()
        for name in ("definition", "pause_reason", "sync_error"):
            fields[name] = self._database.decode_json(fields[name])
        return StoredSchedule(**{**fields, "definition": ScheduleTrigger(**fields["definition"])})
