"""`ApprovalRequestRepository`: requests for a person's approval or for an event, and their answers."""

import time
from collections.abc import Iterable, Sequence
from itertools import batched
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, exists, select, update

from perdure_flow.contracts.payloads import Packed
from perdure_store.database import MAX_IN_LIST_LENGTH, Database, Write
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import StoredRequest, UndeliveredAnswer, get_row_columns
from perdure_store.schema import build_upsert, requests, runs
from perdure_store.schema.callbacks import callbacks
from perdure_store.writer import execute_all

_HAS_KEY = (requests.c.run == bindparam("run_id"), requests.c.id == bindparam("request_id"))
_SELECT_REQUESTS = select(*get_row_columns(StoredRequest, requests))
_SELECT_REQUEST = _SELECT_REQUESTS.where(*_HAS_KEY)
_SELECT_UNSETTLED = _SELECT_REQUESTS.where(requests.c.status.in_(("open", "answered"))).order_by(requests.c.created)
_SELECT_RUN_UNSETTLED = _SELECT_UNSETTLED.where(requests.c.run == bindparam("run_id"))
_UPDATE_REQUEST = update(requests).where(*_HAS_KEY)
IS_WAIT_REQUEST = exists().where(
    callbacks.c.run == requests.c.run, callbacks.c.path == requests.c.path, callbacks.c.request == requests.c.id
)
"""The condition that an unsettled request is for an event, and not for a person."""
_SELECT_ANSWERED = (
    select(*get_row_columns(UndeliveredAnswer, requests, runs))
    .join_from(requests, runs, requests.c.run == runs.c.id)
    .where(requests.c.status == "answered")
)


def read_unsettled_requests(connection: Connection, run_id: str) -> list[StoredRequest]:
    return [StoredRequest(*row) for row in connection.execute(_SELECT_RUN_UNSETTLED, {"run_id": run_id})]


def _has_kind(*, is_wait: bool) -> ColumnElement[bool]:
    return IS_WAIT_REQUEST if is_wait else ~IS_WAIT_REQUEST


class ApprovalRequestRepository:
    """A request is unsettled while it is open, or answered but not yet closed by its workflow."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, run_id: str, request_id: str) -> StoredRequest | None:
        rows = await self._database.fetch_all_as(StoredRequest, _SELECT_REQUEST, run_id=run_id, request_id=request_id)
        return rows[0] if rows else None

    async def list_for_run(self, run_id: str) -> list[StoredRequest]:
        """Return all requests of the run, oldest first."""
        query = _SELECT_REQUESTS.where(requests.c.run == run_id).order_by(requests.c.created)
        return await self._database.fetch_all_as(StoredRequest, query)

    async def list_unsettled(self, run_id: str, *, is_wait: bool) -> list[StoredRequest]:
        """Return the run's unsettled requests for an event, or else those for a person, oldest first."""
        query = _SELECT_RUN_UNSETTLED.where(_has_kind(is_wait=is_wait))
        return await self._database.fetch_all_as(StoredRequest, query, run_id=run_id)

    async def get_unsettled_statuses(self, run_ids: Iterable[str]) -> dict[str, set[str]]:
        """Return the statuses of the unsettled requests of each of `run_ids` that has any."""
        statuses: dict[str, set[str]] = {}
        for group in batched(run_ids, MAX_IN_LIST_LENGTH, strict=False):
            query = select(requests.c.run, requests.c.status).where(
                requests.c.run.in_(group), requests.c.status != "closed"
            )
            for run_id, status in await self._database.fetch_all(query.distinct()):
                statuses.setdefault(run_id, set()).add(status)
        return statuses

    async def list_open(
        self, limit: int, snapshot_filter: SnapshotFilter | None = None, *, is_wait: bool = False
    ) -> list[StoredRequest]:
        """Return the open requests for an event, or else for a person, that pass `snapshot_filter`, oldest first."""
        query = _SELECT_REQUESTS.join_from(requests, runs, runs.c.id == requests.c.run)
        query = query.where(requests.c.status == "open", _has_kind(is_wait=is_wait))
        if snapshot_filter is not None:
            query = query.where(snapshot_filter.build_condition(runs.c.snapshot))
        return await self._database.fetch_all_as(StoredRequest, query.order_by(requests.c.created).limit(limit))

    async def list_undelivered(
        self, *, run_id: str | None = None, batch_id: str | None = None
    ) -> list[UndeliveredAnswer]:
        """Return the answered requests of a run, or else of a batch's rows."""
        is_selected_run = runs.c.id == run_id if run_id else runs.c.batch == batch_id
        return await self._database.fetch_all_as(UndeliveredAnswer, _SELECT_ANSWERED.where(is_selected_run))

    async def list_undelivered_events(self) -> list[UndeliveredAnswer]:
        """Return the answered requests of the `wait` nodes of all unfinished runs."""
        query = _SELECT_ANSWERED.where(IS_WAIT_REQUEST, runs.c.finished.is_(None))
        return await self._database.fetch_all_as(UndeliveredAnswer, query)

    def build_insert_write(self, run_id: str, request_id: str, path: str, body: Packed) -> Write:
        """Return the write that inserts an open request, unless it exists."""
        row = {
            "run": run_id,
            "id": request_id,
            "path": path,
            "status": "open",
            "created": time.time(),
            "body": self._database.encode_json(body),
            "answer": None,
        }
        return build_upsert(requests), row

    def build_status_write(self, run_id: str, request_id: str, status: str, answer: dict[str, Any] | None) -> Write:
        encoded_answer = self._database.encode_json(answer)
        return _UPDATE_REQUEST, {"run_id": run_id, "request_id": request_id, "status": status, "answer": encoded_answer}

    async def record_answer(
        self, run_id: str, request_id: str, answer: dict[str, Any], writes_if_first: Sequence[Write] = ()
    ) -> StoredRequest:
        """Commit `answer` and `writes_if_first` if the request is open. Return the request with its first answer."""
        _, parameters = self.build_status_write(run_id, request_id, "answered", answer)

        def answer_if_open(connection: Connection) -> StoredRequest:
            if connection.execute(_UPDATE_REQUEST.where(requests.c.status == "open"), parameters).rowcount:
                execute_all(connection, writes_if_first)
            return StoredRequest(*connection.execute(_SELECT_REQUEST, parameters).one())

        return await self._database.transact(answer_if_open)
