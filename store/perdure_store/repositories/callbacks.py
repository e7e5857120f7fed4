"""`CallbackRepository`: the URL and the event of each execution of a `wait` node.

A transaction that depends on both a callback and its request first locks the callback's row. An event therefore either
answers the open request, or is found by the transaction that opens it.
"""

import asyncio
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import Connection, bindparam, delete, func, select, text, update

from perdure_flow.callback_tokens import format_token, generate_token_part
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.payloads import Packed
from perdure_store.database import Database, Write
from perdure_store.expressions import has_prefix
from perdure_store.rows import OPEN_NODE_STATUSES, get_row_columns
from perdure_store.schema import build_upsert, nodes, requests, runs
from perdure_store.schema.callbacks import callback_recipients, callbacks
from perdure_store.writer import execute_all

type EventOutcome = Literal["accepted", "duplicate", "late"]

EVENT_ANSWER = {"approved": True}
"""The answer of a request whose event is in its callback's row. The event itself never passes through a signal."""


@dataclass(frozen=True)
class StoredCallback:
    run: str
    path: str
    created: float
    key: str | None
    secret: bytes | None
    request: str | None
    expires: float | None
    event: bytes | None
    is_late: bool


@dataclass(frozen=True)
class CallbackRecipient:
    run: str
    key: str
    path: str
    idempotency_key: str
    is_completed: bool


_SELECT_CALLBACKS = select(*get_row_columns(StoredCallback, callbacks))
_HAS_PATH = (callbacks.c.run == bindparam("run_id"), callbacks.c.path == bindparam("wait_path"))
_SELECT_CALLBACK = _SELECT_CALLBACKS.where(*_HAS_PATH)
_SELECT_BY_KEY = _SELECT_CALLBACKS.where(callbacks.c.key == bindparam("key"))
_SELECT_BY_RUN_AND_KEY = _SELECT_BY_KEY.where(callbacks.c.run == bindparam("run_id"))
_UPDATE_CALLBACK = update(callbacks).where(*_HAS_PATH)
_UPDATE_REQUEST = update(requests).where(
    requests.c.run == bindparam("run_id"), requests.c.id == bindparam("request_id")
)
_SELECT_RECIPIENTS = select(*get_row_columns(CallbackRecipient, callback_recipients))
_LOCK_CALLBACK = text("UPDATE callbacks SET path = path WHERE run = :origin_run AND path = :origin_path")
_COPY_CALLBACK = text(
    'INSERT INTO callbacks (run, path, created, "key", secret, event, is_late)'
    ' SELECT :run, :path, created, "key", secret, CASE WHEN :keeps_event THEN event END, is_late'
    " FROM callbacks WHERE run = :origin_run AND path = :origin_path ON CONFLICT DO NOTHING"
)
_MOVE_MARKER = "#"
_ATTEMPT_AND_INDEX = re.compile(r"(~\d+)?(\[[\d:]*\])?$")


class CallbackRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.request_answered = asyncio.Event()
        """Set when an event that this process received needs to be sent to its workflow."""

    async def get(self, run_id: str, path: str) -> StoredCallback | None:
        row = await self._database.fetch_one(_SELECT_CALLBACK, run_id=run_id, wait_path=path)
        return None if row is None else StoredCallback(*row)

    async def find_by_key(self, run_id: str, key: str) -> StoredCallback | None:
        row = await self._database.fetch_one(_SELECT_BY_RUN_AND_KEY, run_id=run_id, key=key)
        return None if row is None else StoredCallback(*row)

    async def list_by_key(self, key: str) -> list[StoredCallback]:
        """Return the callback with `key` in each run that has one: the run that issued it, and its reruns."""
        return await self._database.fetch_all_as(StoredCallback, _SELECT_BY_KEY, key=key)

    async def list_for_run(self, run_id: str) -> list[StoredCallback]:
        """Return the callbacks of the run, oldest first."""
        query = _SELECT_CALLBACKS.where(callbacks.c.run == run_id).order_by(callbacks.c.created)
        return await self._database.fetch_all_as(StoredCallback, query)

    async def list_recipients(self, run_id: str) -> list[CallbackRecipient]:
        query = _SELECT_RECIPIENTS.where(callback_recipients.c.run == run_id)
        return await self._database.fetch_all_as(CallbackRecipient, query)

    async def list_node_paths(self, run_id: str, prefix: str) -> list[str]:
        """Return the paths that start with `prefix` among the run's nodes, by which a signal finds a body's attempt."""
        query = select(nodes.c.path).where(nodes.c.run == run_id, has_prefix(nodes.c.path, prefix))
        return await self._database.fetch_scalars(query)

    def get_token(self, callback: StoredCallback) -> str:
        assert callback.key is not None
        return format_token(callback.key, self._database.decode_json(callback.secret))

    async def ensure_token(self, run_id: str, path: str) -> str:
        """Return the token of the wait at `path`. A new one is durable before any step can send it."""
        callback = await self.get(run_id, path)
        if callback is None or callback.key is None:
            row = self._build_row(run_id, path) | {"key": generate_token_part(), "secret": self._generate_secret()}
            await self._database.write(
                [(build_upsert(callbacks, "key", "secret", where='callbacks."key" IS NULL'), row)]
            )
            callback = await self.get(run_id, path)
            assert callback is not None
        return self.get_token(callback)

    async def open_request(
        self, run_id: str, path: str, request_id: str, expires: float | None, writes: Iterable[Write]
    ) -> bool:
        """Commit `writes`, which open the wait's request. If it has an early event, answer it and return True."""
        row = self._build_row(run_id, path) | {"request": request_id, "expires": expires}
        upsert = build_upsert(callbacks, "request", "expires", "is_late")

        def open_and_answer(connection: Connection) -> bool:
            execute_all(connection, [(upsert, row), *writes])
            callback = _lock_callback(connection, run_id, path)
            has_event = callback is not None and callback.event is not None
            if has_event:
                self._answer_request(connection, run_id, request_id)
            return has_event

        return await self._database.transact(open_and_answer)

    async def record_event(
        self,
        run_id: str,
        path: str,
        event: Packed,
        *,
        secret: bytes | None,
        blob_writes: Iterable[Write],
        writes_if_accepted: Iterable[Write],
    ) -> EventOutcome:
        """Store `event` if it is the wait's first, and answer the wait's request if that is open.

        `secret` is the stored secret that a URL was compared with, or None for a signal. A URL's late event is stored
        too, because its sender will not repeat it for a resume or a rerun.
        """
        encoded_event = self._database.encode_json(event)
        received_at = time.time()

        def store_event(connection: Connection) -> EventOutcome:
            if secret is None:
                execute_all(connection, [(build_upsert(callbacks), self._build_row(run_id, path))])
            callback = _lock_callback(connection, run_id, path)
            if callback is None or secret not in (None, callback.secret):
                return "late"
            if callback.event is not None:
                return "late" if callback.is_late else "duplicate"
            is_in_time = callback.request is not None and received_at <= (callback.expires or received_at)
            is_answered = is_in_time and self._answer_request(connection, run_id, callback.request or "")
            is_accepted = is_answered or _will_open(connection, callback)
            if is_accepted or secret is not None:
                values = {"event": encoded_event, "is_late": not is_accepted}
                connection.execute(_UPDATE_CALLBACK, {"run_id": run_id, "wait_path": path, **values})
                execute_all(connection, [*blob_writes, *(writes_if_accepted if is_accepted else ())])
            return "accepted" if is_accepted else "late"

        outcome = await self._database.transact(store_event)
        if outcome == "accepted":
            self.request_answered.set()
        return outcome

    async def discard_event(self, run_id: str, path: str, request_id: str, event: bytes | None) -> None:
        """Delete the wait's `event`, and open again the request that it answered, unless another has arrived since."""
        callback_key = {"run_id": run_id, "wait_path": path}
        request_row = {"run_id": run_id, "request_id": request_id, "status": "open", "answer": None}

        def discard_if_unchanged(connection: Connection) -> None:
            callback = connection.execute(_SELECT_CALLBACK.with_for_update(), callback_key).first()
            if callback is None or callback.event == event:
                execute_all(connection, [(_UPDATE_CALLBACK, {**callback_key, "event": None})])
                execute_all(connection, [(_UPDATE_REQUEST, request_row)])

        await self._database.transact(discard_if_unchanged)

    async def add_recipient(self, recipient: CallbackRecipient, *, precedes_wait: bool) -> list[str]:
        """Record that a side effect is about to send a URL. If it starts a new job, replace the URL.

        It does if it has sent the URL under another idempotency key, unless another step's job may be the one that the
        wait is for. The old URL's event is deleted. Return the paths of the recipients of the replaced URL, if any.
        """
        is_callback = (callbacks.c.run == recipient.run) & (callbacks.c.key == recipient.key)
        columns = callback_recipients.c
        is_recipient = (columns.run == recipient.run) & (columns.key == recipient.key)
        other_recipient = select(columns.path).where(is_recipient, columns.path != recipient.path).limit(1)
        delete_recipients = delete(callback_recipients).where(is_recipient).returning(columns.path)

        def add_and_replace(connection: Connection) -> list[str]:
            connection.execute(select(callbacks.c.path).where(is_callback).with_for_update())
            earlier = connection.execute(_SELECT_RECIPIENTS.where(is_recipient, columns.path == recipient.path)).first()
            is_new_job = (
                earlier is not None
                and earlier.idempotency_key != recipient.idempotency_key
                and ((earlier.is_completed and precedes_wait) or connection.scalar(other_recipient) is None)
            )
            old_paths: list[str] = []
            if is_new_job:
                values = {"secret": self._generate_secret(), "event": None}
                connection.execute(update(callbacks).where(is_callback).values(values))
                old_paths += connection.scalars(delete_recipients)
            execute_all(connection, [self.build_recipient_write(recipient)])
            return old_paths

        return await self._database.transact(add_and_replace)

    def build_recipient_write(self, recipient: CallbackRecipient) -> Write:
        return build_upsert(callback_recipients, "idempotency_key", "is_completed"), vars(recipient)

    def build_copy_writes(self, callback: StoredCallback, run_id: str, path: str, *, keeps_event: bool) -> list[Write]:
        """Return the writes that give a rerun the URL of `callback`.

        They lock its row and read it again, so that an event which arrives while the rerun is planned is not missed.
        """
        origin = {"origin_run": callback.run, "origin_path": callback.path}
        copy = {**origin, "run": run_id, "path": path, "keeps_event": keeps_event}
        return [(_LOCK_CALLBACK, origin), (_COPY_CALLBACK, copy)]

    def build_replacement_write(self, callback: StoredCallback, run_id: str, path: str) -> Write:
        """Return the write that replaces the URL of `callback` with a new one for a rerun."""
        row = self._build_row(run_id, path) | {"key": callback.key, "secret": self._generate_secret()}
        return build_upsert(callbacks), row

    async def build_move_writes(self, run_id: str, map_path: str, new_indexes: Mapping[int, int]) -> list[Write]:
        """Return the writes that move the callbacks of a map's items to `new_indexes`, which are by old index."""
        prefix = f"{map_path}["
        is_in_run = callbacks.c.run == run_id
        paths = select(callbacks.c.path).where(is_in_run, callbacks.c.path.startswith(prefix, autoescape=True))
        # The marker keeps the paths unique while items exchange positions.
        mark = update(callbacks).where(*_HAS_PATH).values(path=bindparam("marked_path"))
        writes: list[Write] = []
        for path in await self._database.fetch_scalars(paths):
            index_text, _, suffix = path.removeprefix(prefix).partition("]")
            if (new_index := new_indexes.get(int(index_text))) is not None:
                marked_path = f"{_MOVE_MARKER}{prefix}{new_index}]{suffix}"
                writes.append((mark, {"run_id": run_id, "wait_path": path, "marked_path": marked_path}))
        if not writes:
            return []
        is_marked = is_in_run & callbacks.c.path.startswith(_MOVE_MARKER)
        unmarked_path = func.substr(callbacks.c.path, len(_MOVE_MARKER) + 1)
        target_paths = select(unmarked_path).where(is_marked).correlate(None)
        return [
            *writes,
            (delete(callbacks).where(is_in_run, callbacks.c.path.in_(target_paths)), {}),
            (update(callbacks).where(is_marked).values(path=unmarked_path), {}),
        ]

    def _build_row(self, run_id: str, path: str) -> dict[str, object]:
        null_row = dict.fromkeys(column.name for column in callbacks.columns)
        return {**null_row, "run": run_id, "path": path, "created": time.time(), "is_late": False}

    def _generate_secret(self) -> bytes | None:
        return self._database.encode_json(generate_token_part())

    def _answer_request(self, connection: Connection, run_id: str, request_id: str) -> bool:
        """Answer the request if it is open, and return whether it was."""
        answer = self._database.encode_json(EVENT_ANSWER)
        row = {"run_id": run_id, "request_id": request_id, "status": "answered", "answer": answer}
        return bool(connection.execute(_UPDATE_REQUEST.where(requests.c.status == "open"), row).rowcount)


def _lock_callback(connection: Connection, run_id: str, path: str) -> StoredCallback | None:
    row = connection.execute(_SELECT_CALLBACK.with_for_update(), {"run_id": run_id, "wait_path": path}).first()
    return None if row is None else StoredCallback(*row)


def _will_open(connection: Connection, callback: StoredCallback) -> bool:
    """Return whether the wait can yet start, or has failed and will start again when its run is resumed."""
    run = connection.execute(select(runs.c.status, runs.c.finished).where(runs.c.id == callback.run)).first()
    if run is None or run.finished is not None:
        return False
    paths = [callback.path, *_iter_enclosing_paths(callback.path)]
    query = select(nodes.c.status).where(nodes.c.run == callback.run, nodes.c.path.in_(paths))
    final_statuses = set(connection.scalars(query)).difference(OPEN_NODE_STATUSES)
    if "failed" in final_statuses:
        return bool(run.status == "paused" and final_statuses <= {"failed", "cancelled"})
    return callback.request is None and not final_statuses


def _iter_enclosing_paths(path: str) -> Iterator[str]:
    """Yield the paths of the nodes and map items that contain `path`. Those around an undo have already finished."""
    while not path.endswith(UNDO_SUFFIX) and (body_path := path.rpartition(".")[0]):
        path = _ATTEMPT_AND_INDEX.sub("", body_path)
        yield from (body_path, path)
