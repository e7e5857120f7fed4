"""`EventRepository`: live events. They are written in batches and never enter Temporal's history."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Connection, bindparam, func, select, text

from perdure_flow.surrogates import serialize_json
from perdure_store.database import Database, ResultRow, Write
from perdure_store.poller import Poller
from perdure_store.schema import events

type EventData = dict[str, Any]

STREAMED_EVENT_TYPES = frozenset(("text", "thought", "tool_call"))
EVENTS_PER_ROW = 1000
"""An event's id is its row's id times this, plus its index in the row."""
_MAX_BACKLOG_ROWS = 500
_POLL_INTERVAL_SECONDS = 0.025
_COMMIT_DELAY_SECONDS_PER_WATCHED_RUN = 0.002
_MAX_COMMIT_DELAY_SECONDS = 0.04

_INSERT_EVENTS = text("INSERT INTO events (run, body) VALUES (:run, :body)")
# Readers assume that ids become visible in order, which PostgreSQL guarantees only if writers are serialized.
_LOCK_EVENTS = text("SELECT pg_advisory_xact_lock(:lock)"), {"lock": 0x65766E74}
_SELECT_MAX_ID = select(func.coalesce(func.max(events.c.id), 0))
_SELECT_RANGE = (
    select(events).where(events.c.id > bindparam("after"), events.c.id <= bindparam("max_id")).order_by(events.c.id)
)
_SELECT_BACKLOG = _SELECT_RANGE.where(events.c.run == bindparam("run")).limit(_MAX_BACKLOG_ROWS)
# `|| ''` makes the query planner scan the few new ids, and not the index of each run's earlier events.
_SELECT_NEW_ROWS = _SELECT_RANGE.where((events.c.run + "").in_(bindparam("runs", expanding=True)))
_log = logging.getLogger("perdure")


@dataclass(eq=False)
class _Watcher:
    run_id: str
    cursor: int
    """The id of the last row that it has received."""
    is_caught_up: bool = False
    row_queue: asyncio.Queue[Sequence[ResultRow]] = field(default_factory=asyncio.Queue)


@dataclass
class _PollResult:
    max_id: int
    new_rows: Sequence[ResultRow]
    backlogs: list[Sequence[ResultRow]]


class EventRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._pending_events: dict[str, list[EventData]] = {}
        self._watchers: dict[str, list[_Watcher]] = {}
        self._has_watched_writes = False
        self.poller = Poller(self._poll_events, _POLL_INTERVAL_SECONDS)

    def emit(self, run_id: str, event_type: str, **fields: Any) -> None:
        """Buffer an event for the next commit. Consecutive streamed events of one node are merged."""
        pending_events = self._pending_events.setdefault(run_id, [])
        if pending_events and event_type in STREAMED_EVENT_TYPES:
            last_event = pending_events[-1]
            if last_event["type"] == event_type and last_event["node"] == fields["node"]:
                last_event["text"] += fields["text"]
                return
        pending_events.append({"type": event_type, "time": time.time(), **fields})
        # A commit's cost hardly depends on its size, so the delay grows with the number of streams.
        delay_seconds = _MAX_COMMIT_DELAY_SECONDS
        if run_id in self._watchers:
            delay_seconds = min(_COMMIT_DELAY_SECONDS_PER_WATCHED_RUN * len(self._watchers), delay_seconds)
        self._database.schedule_write(within_seconds=delay_seconds)

    async def watch(self, run_id: str, after: int = 0) -> AsyncGenerator[list[EventData]]:
        """Yield the run's events with an id above `after`, indefinitely. An empty list marks the end of the backlog."""
        watcher = _Watcher(run_id, max(after // EVENTS_PER_ROW - 1, 0))
        self._watchers.setdefault(run_id, []).append(watcher)
        try:
            while True:
                if not watcher.is_caught_up and watcher.row_queue.empty():
                    self.poller.poll_now()
                rows = await watcher.row_queue.get()
                new_events = [
                    {"id": event_id, **event}
                    for row in rows
                    for event_id, event in enumerate(self._database.decode_json(row.body), row.id * EVENTS_PER_ROW)
                    if event_id > after
                ]
                if new_events or not rows:
                    yield new_events
        finally:
            self._watchers[run_id].remove(watcher)
            if not self._watchers[run_id]:
                del self._watchers[run_id]

    def drain_writes(self) -> list[Write]:
        """Empty the buffer, and return the writes that store its events. The writer calls it before each commit."""
        pending_events = self._pending_events
        self._pending_events = {}
        self._has_watched_writes = any(run_id in self._watchers for run_id in pending_events)
        writes: list[Write] = [
            (_INSERT_EVENTS, {"run": run_id, "body": self._database.encrypt(_serialize_events(group))})
            for run_id, run_events in pending_events.items()
            for group in batched(run_events, EVENTS_PER_ROW, strict=False)
        ]
        return [_LOCK_EVENTS, *writes] if writes and not self._database.is_sqlite else writes

    def notify_watchers(self) -> None:
        """Poll immediately if the last commit had events of a watched run. The writer calls it after each commit."""
        if self._has_watched_writes:
            self.poller.poll_now()

    async def _poll_events(self) -> bool:
        watchers = [watcher for group in self._watchers.values() for watcher in group]
        for watcher in watchers:
            # A slow consumer catches up from the store later, so that its queue does not fill memory.
            if watcher.row_queue.qsize() >= _MAX_BACKLOG_ROWS:
                watcher.is_caught_up = False
        current_watchers = [watcher for watcher in watchers if watcher.is_caught_up]
        lagging_watchers = [watcher for watcher in watchers if not watcher.is_caught_up and watcher.row_queue.empty()]
        result = await self._database.read(
            lambda connection: _read_rows(connection, current_watchers, lagging_watchers)
        )

        rows_by_run: dict[str, list[ResultRow]] = {}
        for row in result.new_rows:
            rows_by_run.setdefault(row.run, []).append(row)
        for watcher in current_watchers:
            if rows := [row for row in rows_by_run.get(watcher.run_id, ()) if row.id > watcher.cursor]:
                watcher.row_queue.put_nowait(rows)
            watcher.cursor = result.max_id
        for watcher, backlog in zip(lagging_watchers, result.backlogs, strict=True):
            watcher.is_caught_up = len(backlog) < _MAX_BACKLOG_ROWS
            watcher.cursor = result.max_id if watcher.is_caught_up else backlog[-1].id
            if backlog:
                watcher.row_queue.put_nowait(backlog)
            if watcher.is_caught_up:
                watcher.row_queue.put_nowait([])
        return bool(self._watchers)


def _read_rows(
    connection: Connection, current_watchers: list[_Watcher], lagging_watchers: list[_Watcher]
) -> _PollResult:
    """Read the new rows for all `current_watchers` in one query, and a backlog for each of `lagging_watchers`."""
    max_id = connection.execute(_SELECT_MAX_ID).scalar_one()
    backlogs = [
        connection.execute(_SELECT_BACKLOG, {"run": watcher.run_id, "after": watcher.cursor, "max_id": max_id}).all()
        for watcher in lagging_watchers
    ]
    min_cursor = min((watcher.cursor for watcher in current_watchers), default=max_id)
    if min_cursor >= max_id:
        return _PollResult(max_id, [], backlogs)
    run_ids = list({watcher.run_id for watcher in current_watchers})
    new_rows = connection.execute(_SELECT_NEW_ROWS, {"runs": run_ids, "after": min_cursor, "max_id": max_id}).all()
    return _PollResult(max_id, new_rows, backlogs)


def _serialize_events(group: Sequence[EventData]) -> bytes:
    """Serialize `group`, omitting each field that cannot be written as JSON and parsed again."""
    try:
        return _serialize_and_verify(group)
    except ValueError:
        return serialize_json([_drop_invalid_fields(event) for event in group])


def _serialize_and_verify(group: Sequence[EventData]) -> bytes:
    data = serialize_json(list(group))
    from_json(data)  # The parser's limits on nesting and on integer length are lower than the serializer's.
    return data


def _drop_invalid_fields(event: EventData) -> EventData:
    valid_fields = {}
    for name, value in event.items():
        try:
            _serialize_and_verify([{name: value}])
        except ValueError as error:
            _log.warning("field %r of a %s event is not JSON data, and is not stored: %s", name, event["type"], error)
        else:
            valid_fields[name] = value
    return valid_fields
