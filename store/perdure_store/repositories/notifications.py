"""`NotificationRepository`: notifications, and their attempts. `notification_inserts` builds the writes of new ones."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, func, select, update

from perdure_store.database import Database, ResultRow, Write
from perdure_store.repositories.approval_requests import IS_WAIT_REQUEST
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import get_row_columns
from perdure_store.schema import batches, requests, runs
from perdure_store.schema.notifications import notifications

UNDELIVERED_RETENTION_SECONDS = 30 * 86_400
"""Pruning keeps a pending notification this long, since the process that has its URL may not have run yet."""


@dataclass(frozen=True)
class StoredNotification:
    id: str
    event: str
    flow: str
    snapshot: str
    subject_type: str
    subject: str
    source_run: str | None
    path: str | None
    request: str | None
    epoch: int | None
    topic: str | None
    route: str
    status: str
    attempts: int
    created: float
    first_attempted: float | None
    due: float
    finished: float | None
    error: str | None
    body: dict[str, Any]


class RouteBacklog(NamedTuple):
    """The unfinished notifications of one route that have one status, and when the first of them is due."""

    route: str
    status: str
    due: float


class OpenRequest(NamedTuple):
    run: str
    id: str
    path: str


_COLUMNS = get_row_columns(StoredNotification, notifications)
_SELECT_NOTIFICATIONS = select(*_COLUMNS)
_IS_UNFINISHED = notifications.c.finished.is_(None)
_IS_PENDING = _IS_UNFINISHED & (notifications.c.status == "pending")
_IS_HELD = _IS_UNFINISHED & (notifications.c.status == "held")
_SELECT_BACKLOGS = (
    select(notifications.c.route, notifications.c.status, func.min(notifications.c.due))
    .where(_IS_UNFINISHED)
    .group_by(notifications.c.route, notifications.c.status)
)


def delete_old_notifications(connection: Connection, before: float, flow: str | None) -> None:
    """Delete the notifications from before the time `before` whose run or batch has been pruned."""
    is_expired = notifications.c.created < time.time() - UNDELIVERED_RETENTION_SECONDS
    statement = delete(notifications).where(
        notifications.c.created < before,
        notifications.c.finished.is_not(None) | is_expired,
        ~exists().where(notifications.c.subject_type == "run", runs.c.id == notifications.c.subject),
        ~exists().where(notifications.c.subject_type == "batch", batches.c.id == notifications.c.subject),
    )
    connection.execute(statement if flow is None else statement.where(notifications.c.flow == flow))


class NotificationRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, notification_id: str) -> StoredNotification | None:
        found = await self._list_where(notifications.c.id == notification_id, limit=1)
        return found[0] if found else None

    async def list_newest(
        self,
        *,
        status: str | None,
        flow: str | None,
        subject: str | None,
        limit: int,
        offset: int,
        snapshot_filter: SnapshotFilter | None,
    ) -> list[StoredNotification]:
        """Return the matching notifications, newest first. Those that are held are omitted."""
        query = _SELECT_NOTIFICATIONS.where(notifications.c.status != "held")
        for name, value in (("status", status), ("flow", flow), ("subject", subject)):
            if value is not None:
                query = query.where(notifications.c[name] == value)
        if snapshot_filter is not None:
            query = query.where(snapshot_filter.build_condition(notifications.c.snapshot))
        query = query.order_by(notifications.c.created.desc(), notifications.c.id).limit(limit).offset(offset)
        return self._decode_rows(await self._database.fetch_all(query))

    async def list_backlogs(self) -> list[RouteBacklog]:
        return await self._database.fetch_all_as(RouteBacklog, _SELECT_BACKLOGS)

    async def list_pending(self, route: str, limit: int) -> list[StoredNotification]:
        return await self._list_where(_IS_PENDING & (notifications.c.route == route), limit=limit)

    async def list_held(self) -> list[StoredNotification]:
        return await self._list_where(_IS_HELD)

    async def list_open_requests(self, notification: StoredNotification) -> list[OpenRequest]:
        """Return the open requests of the notification's run or batch. Without a topic, consider only its own."""
        query = select(requests.c.run, requests.c.id, requests.c.path).where(requests.c.status == "open")
        if notification.subject_type == "batch":
            row_ids = select(runs.c.id).where(runs.c.batch == notification.subject, runs.c.finished.is_(None))
            query = query.where(requests.c.run.in_(row_ids))
        else:
            query = query.where(requests.c.run == notification.subject)
        if notification.topic is None:
            query = query.where(requests.c.id == notification.request)
        if notification.event == "waiting":
            query = query.where(~IS_WAIT_REQUEST)
        return await self._database.fetch_all_as(OpenRequest, query.order_by(requests.c.created))

    async def claim(self, route: str, limit: int, lease_seconds: float) -> list[StoredNotification]:
        """Start an attempt at up to `limit` due notifications of `route`, which no other process gets meanwhile."""

        def claim_rows(connection: Connection) -> Sequence[ResultRow]:
            now = time.time()
            is_due = _IS_PENDING & (notifications.c.route == route) & (notifications.c.due <= now)
            due_ids = select(notifications.c.id).where(is_due).order_by(notifications.c.due).limit(limit)
            ids = list(connection.scalars(due_ids.with_for_update(skip_locked=True)))
            statement = update(notifications).where(notifications.c.id.in_(ids))
            return connection.execute(statement.values(_start_attempt(lease_seconds)).returning(*_COLUMNS)).all()

        return self._decode_rows(await self._database.transact(claim_rows))

    async def reclaim(
        self, notification_id: str, route: str, body: dict[str, Any], lease_seconds: float
    ) -> StoredNotification | None:
        """Move a pending or failed notification to `route`, restart its day of retries, and start an attempt."""
        statement = update(notifications).where(
            notifications.c.id == notification_id, notifications.c.status.in_(("pending", "failed"))
        )
        values = {
            **_start_attempt(lease_seconds),
            "status": "pending",
            "first_attempted": time.time(),
            "finished": None,
            "route": route,
            "body": self._database.encode_json(body),
        }
        rows = await self._database.transact(
            lambda connection: connection.execute(statement.values(values).returning(*_COLUMNS)).all()
        )
        return next(iter(self._decode_rows(rows)), None)

    async def record_result(self, notification: StoredNotification, status: str, error: str | None = None) -> None:
        """Finish a claimed notification. Only a delivery overrides an attempt that another process began later."""
        statement = update(notifications).where(notifications.c.id == notification.id)
        if status != "delivered":
            statement = statement.where(_IS_PENDING, notifications.c.attempts == notification.attempts)
        values = {"status": status, "finished": time.time(), **self._encode_outcome(notification, error)}
        if status == "obsolete":
            values["attempts"] = notification.attempts - 1
        await self._database.write([(statement.values(values), {})])

    async def schedule_retry(self, notification: StoredNotification, error: str, due: float, not_before: float) -> None:
        statement = update(notifications).where(
            notifications.c.id == notification.id, _IS_PENDING, notifications.c.attempts == notification.attempts
        )
        values = {"due": due, "not_before": not_before, **self._encode_outcome(notification, error)}
        await self._database.write([(statement.values(values), {})])

    async def set_route_error(self, route: str, error: str) -> None:
        """Record why the pending notifications of `route` cannot be attempted, unless they have an error already."""
        statement = update(notifications).where(
            _IS_PENDING, notifications.c.route == route, notifications.c.error.is_(None)
        )
        await self._database.write([(statement.values(error=self._database.encode_json(error)), {})], durable=False)

    async def fail_unattempted(self, route: str, created_before: float) -> None:
        """Fail the notifications of `route` from before the time `created_before` that have never been attempted."""
        statement = update(notifications).where(
            _IS_PENDING,
            notifications.c.route == route,
            notifications.c.attempts == 0,
            notifications.c.created < created_before,
        )
        await self._database.write([(statement.values(status="failed", finished=time.time()), {})], durable=False)

    async def make_due(self, routes: Collection[str], max_attempts: int) -> None:
        """End the delay of the notifications of `routes` with at most `max_attempts`, unless a receiver set it."""
        now = time.time()
        statement = update(notifications).where(
            _IS_PENDING,
            notifications.c.route.in_(routes),
            notifications.c.attempts <= max_attempts,
            notifications.c.not_before <= now,
            notifications.c.due > now,
        )
        await self._database.write([(statement.values(due=now), {})], durable=False)

    async def replace_held(self, batch_id: str, ids: Collection[str], insert_writes: Iterable[Write]) -> None:
        """Commit `insert_writes`, and delete the batch's held notifications other than `ids`."""
        statement = delete(notifications).where(
            notifications.c.subject == batch_id, _IS_HELD, notifications.c.id.not_in(ids)
        )
        await self._database.write([(statement, {}), *insert_writes])

    async def release_held(self, notification_id: str, event: str, body: dict[str, Any]) -> None:
        now = time.time()
        values = {"event": event, "status": "pending", "created": now, "due": now}
        statement = update(notifications).where(notifications.c.id == notification_id, _IS_HELD)
        await self._database.write([(statement.values(**values, body=self._database.encode_json(body)), {})])

    async def delete_held(self, notification_id: str) -> None:
        await self._database.write([(delete(notifications).where(notifications.c.id == notification_id, _IS_HELD), {})])

    async def _list_where(self, condition: ColumnElement[bool], limit: int | None = None) -> list[StoredNotification]:
        return self._decode_rows(await self._database.fetch_all(_SELECT_NOTIFICATIONS.where(condition).limit(limit)))

    def _encode_outcome(self, notification: StoredNotification, error: str | None) -> dict[str, Any]:
        """Return the values that an attempt stores. It may have added to the notification's `body`."""
        return {"error": self._database.encode_json(error), "body": self._database.encode_json(notification.body)}

    def _decode_rows(self, rows: Iterable[ResultRow]) -> list[StoredNotification]:
        decode_json = self._database.decode_json
        return [
            StoredNotification(**{**row._asdict(), "error": decode_json(row.error), "body": decode_json(row.body)})
            for row in rows
        ]


def _start_attempt(lease_seconds: float) -> dict[str, Any]:
    """Return the values of a row whose attempt begins. If its process dies, it is due when the lease ends."""
    now = time.time()
    return {
        "attempts": notifications.c.attempts + 1,
        "first_attempted": func.coalesce(notifications.c.first_attempted, now),
        "due": now + lease_seconds,
        "not_before": now + lease_seconds,
    }
