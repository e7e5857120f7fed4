"""`DeliveryRepository`: received webhooks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from sqlalchemy import ColumnElement, Connection, bindparam, delete, func, select, update

from perdure_store.database import Database, ResultRow, Write
from perdure_store.rows import get_row_columns
from perdure_store.schema import build_upsert, runs
from perdure_store.schema.deliveries import deliveries, delivery_keys
from perdure_store.writer import execute_all

DeliveryStatus = Literal["pending", "started", "filtered", "invalid", "held", "handshake", "rejected"]


class StoredWebhookRequest(TypedDict):
    headers: dict[str, str]
    query: dict[str, Any]
    body_digest: str


@dataclass(frozen=True)
class StoredDelivery:
    id: str
    scope: str
    flow: str
    trigger: str
    status: DeliveryStatus
    received: float
    last_received: float
    duplicate_count: int = 0
    key: str | None = None
    run: str | None = None
    replay_of: str | None = None
    replayed_by: str | None = None
    event_id: str | None = None
    reason: str | None = None
    request: StoredWebhookRequest | None = None


@dataclass(frozen=True)
class DeliveryFilter:
    """Selects deliveries. A field that is None selects all."""

    scope: str | None = None
    flows: Collection[str] | None = None
    trigger: str | None = None
    status: str | None = None

    def build_conditions(self) -> list[ColumnElement[bool]]:
        values = {"scope": self.scope, "trigger": self.trigger, "status": self.status}
        conditions = [_columns[name] == value for name, value in values.items() if value is not None]
        return conditions if self.flows is None else [*conditions, _columns.flow.in_(self.flows)]


_ENCODED_COLUMNS = ("event_id", "reason", "request")
_columns = deliveries.c
_HAS_ID = _columns.id == bindparam("delivery_id")
_IS_PENDING = _columns.status == "pending"
_AWAITS_RUN = _IS_PENDING & _columns.run.is_(None)
_SELECT_DELIVERIES = select(*get_row_columns(StoredDelivery, deliveries))
_SELECT_DELIVERY = _SELECT_DELIVERIES.where(_HAS_ID)
_SELECT_KEY_OWNER = select(delivery_keys.c.delivery).where(delivery_keys.c.digest == bindparam("key"))
_ADD_DUPLICATES = (
    update(deliveries).where(_HAS_ID).values(duplicate_count=_columns.duplicate_count + bindparam("count"))
)
_COUNT_PENDING = (
    select(_columns.flow, _columns.trigger, func.count())
    .where(_IS_PENDING, _columns.scope == bindparam("scope_key"))
    .group_by(_columns.flow, _columns.trigger)
)
# Writes that share a statement object are executed together, so each set of columns needs its own object.
_SET_RUN = update(deliveries).where(_HAS_ID)
_SET_REPLAYED_BY = update(deliveries).where(_HAS_ID)
_MARK_STARTED = update(deliveries).where(_HAS_ID).values(status="started", reason=None)


def delete_unstarted_deliveries(connection: Connection, before: float, flow: str | None) -> None:
    """Prune the deliveries that are not pending and have no run. The others are pruned with their runs."""
    conditions = [~_IS_PENDING, _columns.run.is_(None), _columns.last_received < before]
    if flow is not None:
        conditions.append(_columns.flow == flow)
    # A held delivery may have started a run that the store no longer has, so its key stays.
    key_owners = select(_columns.id).where(*conditions, _columns.status != "held")
    connection.execute(delete(delivery_keys).where(delivery_keys.c.delivery.in_(key_owners)))
    connection.execute(delete(deliveries).where(*conditions))


def hold_pending_deliveries(connection: Connection) -> None:
    """Keep the pending deliveries of a restored store from running, since they may have run after its backup."""
    connection.execute(update(deliveries).where(_AWAITS_RUN).values(status="held", reason=None))


class DeliveryRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, delivery_id: str) -> StoredDelivery | None:
        row = await self._database.fetch_one(_SELECT_DELIVERY, delivery_id=delivery_id)
        return None if row is None else self._decode_row(row)

    async def list_page(
        self, delivery_filter: DeliveryFilter, limit: int, before: StoredDelivery | None
    ) -> list[StoredDelivery]:
        """Return the matching deliveries that are older than `before`, newest first."""
        query = _SELECT_DELIVERIES.where(*delivery_filter.build_conditions())
        if before is not None:
            is_older = (_columns.received < before.received) | (_columns.id < before.id)
            query = query.where(_columns.received <= before.received, is_older)
        query = query.order_by(_columns.received.desc(), _columns.id.desc()).limit(limit)
        return [self._decode_row(row) for row in await self._database.fetch_all(query)]

    async def list_pending_ids(self, trigger_filter: DeliveryFilter, limit: int) -> list[str]:
        """Return the ids of a trigger's pending deliveries, oldest first."""
        query = select(_columns.id).where(_IS_PENDING, *trigger_filter.build_conditions())
        return await self._database.fetch_scalars(query.order_by(_columns.received).limit(limit))

    async def count_pending(self, scope: str) -> dict[tuple[str, str], int]:
        """Return the number of pending deliveries, by flow and trigger, of each trigger that has any."""
        rows = await self._database.fetch_all(_COUNT_PENDING, scope_key=scope)
        return {(flow, trigger): count for flow, trigger, count in rows}

    async def list_executing_runs(self, trigger_key: str) -> list[str]:
        """Return the ids of the trigger's runs that are neither finished, waiting nor paused.

        It omits those whose deliveries are pending, because their workflows may not have started.
        """
        has_pending_delivery = select(_columns.id).where(_columns.run == runs.c.id, _IS_PENDING).exists()
        query = select(runs.c.id).where(
            runs.c.batch.is_(None), runs.c.finished.is_(None), runs.c.trigger == trigger_key, runs.c.status == "running"
        )
        return await self._database.fetch_scalars(query.where(~has_pending_delivery))

    async def insert_unless_duplicate(self, delivery: StoredDelivery, blob_writes: Sequence[Write]) -> str:
        """Commit `delivery`, or count it as a duplicate of the one that has its key. Return the stored id."""
        insert_write = self._build_insert_write(delivery)

        def insert_or_count(connection: Connection) -> str:
            owner_id: str = delivery.id
            if delivery.key and not connection.execute(*self._build_key_write(delivery.key, delivery.id)).rowcount:
                owner_id = connection.execute(_SELECT_KEY_OWNER, {"key": delivery.key}).scalar_one()
            if owner_id == delivery.id:
                execute_all(connection, [*blob_writes, insert_write])
            else:
                execute_all(connection, [self._build_duplicates_write(owner_id, 1, delivery.received)])
            return owner_id

        return await self._database.transact_urgently(insert_or_count)

    async def insert_replay(self, replay: StoredDelivery, writes: Sequence[Write] = ()) -> None:
        """Commit `replay`, link the delivery that it repeats to it, and commit `writes`."""
        link_write = _SET_REPLAYED_BY, {"delivery_id": replay.replay_of, "replayed_by": replay.id}
        await self._database.write([self._build_insert_write(replay), link_write, *writes])

    async def add_rejections(self, rejection: StoredDelivery) -> None:
        """Insert `rejection`. If its id exists, add it and its duplicates to the duplicates of that row."""
        insert_statement, row = self._build_insert_write(rejection)
        count_write = self._build_duplicates_write(rejection.id, rejection.duplicate_count + 1, rejection.last_received)

        def insert_or_count(connection: Connection) -> None:
            if not connection.execute(insert_statement, row).rowcount:
                execute_all(connection, [count_write])

        await self._database.transact(insert_or_count)

    def build_run_writes(self, delivery_id: str, run_id: str, event_id: str | None, key: str | None) -> list[Write]:
        """Return the writes to commit with the row of the delivery's run. They claim `key` unless it is taken."""
        row = {"delivery_id": delivery_id, "run": run_id, "event_id": self._database.encode_json(event_id)}
        return [(_SET_RUN, row)] if key is None else [(_SET_RUN, row), self._build_key_write(key, delivery_id)]

    async def mark_started(self, delivery_id: str) -> None:
        await self._database.write([(_MARK_STARTED, {"delivery_id": delivery_id})], durable=False)

    async def finish_without_run(self, delivery: StoredDelivery, status: DeliveryStatus, reason: str | None) -> None:
        """Set the outcome of a pending delivery, unless it has a run. Its event id is released unless it is held."""
        statement = update(deliveries).where(_columns.id == delivery.id, _AWAITS_RUN)
        values = {"status": status, "reason": self._database.encode_json(reason)}
        owns_key = (delivery_keys.c.digest == delivery.key) & (delivery_keys.c.delivery == delivery.id)

        def finish(connection: Connection) -> None:
            if connection.execute(statement.values(values)).rowcount and status != "held":
                connection.execute(delete(delivery_keys).where(owns_key))

        await self._database.transact(finish)

    async def set_pending_reason(self, trigger_filter: DeliveryFilter, reason: str, *, overwrite: bool) -> None:
        """Record why a trigger's deliveries are still pending. Without `overwrite`, only for those with no reason."""
        statement = update(deliveries).where(_IS_PENDING, *trigger_filter.build_conditions())
        if not overwrite:
            statement = statement.where(_columns.reason.is_(None))
        await self._database.write([(statement.values(reason=self._database.encode_json(reason)), {})], durable=False)

    def _build_insert_write(self, delivery: StoredDelivery) -> Write:
        encoded_values = {name: self._database.encode_json(getattr(delivery, name)) for name in _ENCODED_COLUMNS}
        return build_upsert(deliveries), {**vars(delivery), **encoded_values}

    def _build_key_write(self, key: str, delivery_id: str) -> Write:
        return build_upsert(delivery_keys), {"digest": key, "delivery": delivery_id}

    def _build_duplicates_write(self, delivery_id: str, count: int, received: float) -> Write:
        return _ADD_DUPLICATES, {"delivery_id": delivery_id, "count": count, "last_received": received}

    def _decode_row(self, row: ResultRow) -> StoredDelivery:
        values = row._asdict()
        return StoredDelivery(**values | {name: self._database.decode_json(values[name]) for name in _ENCODED_COLUMNS})
