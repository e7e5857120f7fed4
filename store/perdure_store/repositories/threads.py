"""`ThreadRepository`: the lock of each thread, and the messages of its turns.

A turn is one run, with one exchange for each node that saved messages. An exchange's `position` is null (staged) while
its run is in progress, and positive (committed) once the run completes. It is negative if the run failed or a rerun
replaced it: such a turn is not part of the thread, and is kept for reruns.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from sqlalchemy import Connection, Executable, and_, delete, func, or_, select, update

from perdure_flow.contracts.node_paths import get_child_path_prefixes
from perdure_flow.contracts.payloads import Packed
from perdure_flow.conversation.messages import Message
from perdure_flow.conversation.turns import merge_exchanges
from perdure_store.database import Database, ResultRow, Write
from perdure_store.repositories.blobs import BlobRepository
from perdure_store.rows import StoredExchange, get_row_columns
from perdure_store.schema import build_upsert, runs, threads, turns
from perdure_store.schema.tokens import pruned_thread_flows

PRIVATE_THREAD_PREFIX = "~"
"""Starts the id of a thread that contains only the history that was passed to one run."""
_IS_COMMITTED = turns.c.position > 0
_SELECT_EXCHANGES = select(*get_row_columns(StoredExchange, turns))


@dataclass(frozen=True)
class StoredTurn:
    last_exchange: StoredExchange
    messages: list[Message]


@dataclass(frozen=True)
class StoredThread:
    committed_exchanges: list[StoredExchange]
    """Oldest first."""
    unfinished_run_ids: list[str]


@dataclass(frozen=True)
class StoredThreadSummary:
    id: str
    turn_count: int
    created: float
    updated: float
    flow: str | None
    """The flow of its latest run, unless all its runs have been pruned."""
    first_turn_messages: list[Message]


@dataclass(frozen=True)
class ThreadDeletion:
    is_deleted: bool
    unfinished_run_ids: list[str]
    """The runs that prevented the deletion."""


class ThreadRepository:
    def __init__(self, database: Database, blobs: BlobRepository) -> None:
        self._database = database
        self._blobs = blobs

    async def acquire_lock(self, thread_id: str, run_id: str) -> str | None:
        """Lock the thread for `run_id` and return None, or return the id of the unfinished run that precedes it."""
        return await self._database.transact(lambda connection: _acquire_lock(connection, thread_id, run_id))

    def build_exchange_write(
        self, thread_id: str, run_id: str, path: str, exchange: Packed, position: int | None = None
    ) -> Write:
        """Return the write that saves `exchange`, which has `messages` and a `rank` within its turn.

        Without a `position` the exchange is staged, and is committed when its run completes.
        """
        row = {
            "thread": thread_id,
            "run": run_id,
            "path": path,
            "saved": time.time(),
            "position": position,
            "messages": self._database.encode_json(exchange),
        }
        return build_upsert(turns, "messages"), row

    def build_copy_write(self, exchange: StoredExchange, thread_id: str) -> Write:
        """Return the write that copies `exchange` into the thread `thread_id`."""
        return build_upsert(turns), {**vars(exchange), "thread": thread_id}

    async def get(self, thread_id: str) -> StoredThread | None:
        """Return the thread, or None if no turn has begun on it since it was last deleted."""

        def read_thread(connection: Connection) -> StoredThread | None:
            exchanges = _read_committed_exchanges(connection, thread_id)
            unfinished_run_ids = _read_unfinished_run_ids(connection, thread_id)
            is_empty = not exchanges and not unfinished_run_ids
            if is_empty and connection.scalar(select(threads.c.id).where(threads.c.id == thread_id)) is None:
                return None
            return StoredThread(exchanges, unfinished_run_ids)

        return await self._database.read(read_thread)

    async def list_committed_exchanges(self, thread_id: str, *, before_run: str | None = None) -> list[StoredExchange]:
        """Return the committed exchanges, oldest first: all, or those before the turn of the run `before_run`."""
        return await self._database.read(
            lambda connection: _read_committed_exchanges(connection, thread_id, before_run)
        )

    async def list_run_exchanges(self, thread_id: str, run_id: str) -> list[StoredExchange]:
        query = _SELECT_EXCHANGES.where(turns.c.thread == thread_id, turns.c.run == run_id)
        return await self._database.fetch_all_as(StoredExchange, query)

    async def load_turns(self, exchanges: Iterable[StoredExchange]) -> list[StoredTurn]:
        """Load the messages of `exchanges`, and merge the adjacent exchanges of each turn."""
        exchanges = list(exchanges)
        bodies = await self._blobs.unpack_all(self._database.decode_json(exchange.messages) for exchange in exchanges)
        pairs: Iterable[tuple[StoredExchange, Any]] = zip(exchanges, bodies, strict=True)
        loaded_turns = []
        for _, group in groupby(pairs, lambda pair: (pair[0].thread, pair[0].position)):
            ranked_pairs = sorted(group, key=lambda pair: pair[1]["rank"])
            last_exchange, _ = ranked_pairs[-1]
            messages = merge_exchanges(body["messages"] for _, body in ranked_pairs)
            loaded_turns.append(StoredTurn(last_exchange, messages))
        return loaded_turns

    async def list_summaries(self, *, flow: str | None, limit: int, offset: int) -> list[StoredThreadSummary]:
        """Return the threads that have a committed turn, most recently used first, optionally only those of `flow`."""

        def read_rows(connection: Connection) -> tuple[Sequence[ResultRow], list[StoredExchange]]:
            rows = connection.execute(_build_summary_query(flow, limit, offset)).all()
            return rows, _read_first_exchanges(connection, [row.id for row in rows])

        rows, first_exchanges = await self._database.read(read_rows)
        first_messages = {turn.last_exchange.thread: turn.messages for turn in await self.load_turns(first_exchanges)}
        return [
            StoredThreadSummary(
                row.id, row.turn_count, row.created, row.updated, row.flow, first_messages.get(row.id, [])
            )
            for row in rows
        ]

    async def delete(self, thread_id: str) -> ThreadDeletion:
        """Delete the thread and its turns, unless it has unfinished runs or does not exist."""

        def delete_thread(connection: Connection) -> ThreadDeletion:
            if unfinished_run_ids := _read_unfinished_run_ids(connection, thread_id):
                return ThreadDeletion(is_deleted=False, unfinished_run_ids=unfinished_run_ids)
            row_count = connection.execute(delete(turns).where(turns.c.thread == thread_id)).rowcount
            row_count += connection.execute(delete(threads).where(threads.c.id == thread_id)).rowcount
            connection.execute(delete(pruned_thread_flows).where(pruned_thread_flows.c.thread == thread_id))
            return ThreadDeletion(is_deleted=row_count > 0, unfinished_run_ids=[])

        return await self._database.transact(delete_thread)


def end_turn(connection: Connection, thread_id: str, run_id: str, *, is_completed: bool) -> None:
    """Give the run's staged exchanges their position: positive if the run completed, and otherwise negative."""
    is_in_thread = turns.c.thread == thread_id
    is_staged = and_(is_in_thread, turns.c.run == run_id, turns.c.position.is_(None))
    if connection.scalar(select(turns.c.path).where(is_staged).limit(1)) is None:
        return
    position = _get_turn_position(connection, thread_id, run_id)
    if is_completed:
        connection.execute(update(turns).where(is_in_thread, turns.c.position == position).values(position=-position))
    connection.execute(update(turns).where(is_staged).values(position=position if is_completed else -position))


def delete_staged_exchanges(connection: Connection, run_id: str, path: str) -> None:
    """Delete the exchanges that were saved inside the failed node at `path`."""
    thread_id = select(runs.c.thread).where(runs.c.id == run_id).scalar_subquery()
    is_inside_node = or_(
        *(turns.c.path.startswith(prefix, autoescape=True) for prefix in get_child_path_prefixes(path))
    )
    connection.execute(delete(turns).where(turns.c.thread == thread_id, turns.c.run == run_id, is_inside_node))


def delete_run_exchanges(connection: Connection, run_ids: Sequence[str]) -> None:
    """Delete the private threads of these runs, and their exchanges that are kept only for reruns.

    Call it before the runs are deleted.
    """
    private_thread_ids = [PRIVATE_THREAD_PREFIX + run_id for run_id in run_ids]
    is_in_run_threads = turns.c.thread.in_(select(runs.c.thread).where(runs.c.id.in_(run_ids)))
    is_kept_for_reruns = and_(is_in_run_threads, turns.c.run.in_(run_ids), turns.c.position < 0)
    connection.execute(delete(turns).where(or_(is_kept_for_reruns, turns.c.thread.in_(private_thread_ids))))
    connection.execute(delete(threads).where(threads.c.id.in_(private_thread_ids)))


def _acquire_lock(connection: Connection, thread_id: str, run_id: str) -> str | None:
    connection.execute(build_upsert(threads), {"id": thread_id, "holder": None})
    holder = connection.scalar(select(threads.c.holder).where(threads.c.id == thread_id).with_for_update())
    unfinished_run_ids = _read_unfinished_run_ids(connection, thread_id)
    next_run_id = holder if holder in unfinished_run_ids else next(iter(unfinished_run_ids), run_id)
    if next_run_id != run_id:
        return str(next_run_id)
    connection.execute(update(threads).where(threads.c.id == thread_id).values(holder=run_id))
    return None


def _get_turn_position(connection: Connection, thread_id: str, run_id: str) -> int:
    """Return the position of a run's turn: that of the turn that it reruns if none has followed, or else the next."""
    is_in_thread = turns.c.thread == thread_id
    origin = select(runs.c.origin).where(runs.c.id == run_id).scalar_subquery()
    absolute_position = func.abs(turns.c.position)
    origin_position = connection.scalar(select(absolute_position).where(is_in_thread, turns.c.run == origin).limit(1))
    last_positions = select(func.max(turns.c.position), func.max(absolute_position)).where(is_in_thread)
    last_committed_position, last_position = connection.execute(last_positions).one()
    if origin_position and origin_position >= last_committed_position:
        return int(origin_position)
    return int(last_position or 0) + 1


def _read_unfinished_run_ids(connection: Connection, thread_id: str) -> list[str]:
    query = select(runs.c.id).where(runs.c.thread == thread_id, runs.c.finished.is_(None))
    return list(connection.scalars(query.order_by(runs.c.created, runs.c.id)))


def _read_committed_exchanges(
    connection: Connection, thread_id: str, before_run: str | None = None
) -> list[StoredExchange]:
    query = _SELECT_EXCHANGES.where(turns.c.thread == thread_id, _IS_COMMITTED).order_by(turns.c.position)
    if before_run is not None:
        query = query.where(turns.c.position < _get_turn_position(connection, thread_id, before_run))
    return [StoredExchange(*row) for row in connection.execute(query)]


def _read_first_exchanges(connection: Connection, thread_ids: Sequence[str]) -> list[StoredExchange]:
    first_turns = (
        select(turns.c.thread, func.min(turns.c.position).label("position"))
        .where(turns.c.thread.in_(thread_ids), _IS_COMMITTED)
        .group_by(turns.c.thread)
        .subquery()
    )
    is_first_turn = and_(turns.c.thread == first_turns.c.thread, turns.c.position == first_turns.c.position)
    query = _SELECT_EXCHANGES.join_from(turns, first_turns, is_first_turn).order_by(turns.c.thread)
    return [StoredExchange(*row) for row in connection.execute(query)]


def _build_summary_query(flow: str | None, limit: int, offset: int) -> Executable:
    summaries = (
        select(
            turns.c.thread.label("id"),
            func.count(turns.c.position.distinct()).label("turn_count"),
            func.min(turns.c.saved).label("created"),
            func.max(turns.c.saved).label("updated"),
        )
        .where(_IS_COMMITTED, ~turns.c.thread.startswith(PRIVATE_THREAD_PREFIX))
        .group_by(turns.c.thread)
        .subquery()
    )
    run_flows = select(runs.c.flow).where(runs.c.thread == summaries.c.id)
    latest_flow = run_flows.order_by(runs.c.created.desc()).limit(1).scalar_subquery()
    query = select(summaries, latest_flow.label("flow"))
    if flow is not None:
        query = query.where(run_flows.where(runs.c.flow == flow).exists())
    return query.order_by(summaries.c.updated.desc(), summaries.c.id).limit(limit).offset(offset)
