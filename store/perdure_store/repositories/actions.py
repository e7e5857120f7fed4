"""`ActionRepository`: the record of who did what."""

import hashlib
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, and_, bindparam, delete, exists, or_, select, tuple_, update

from perdure_flow.surrogates import replace_surrogates, serialize_json
from perdure_flow.truncation import truncate_for_message
from perdure_store.database import Database, Write
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import StoredExecution, StoredRunSummary, get_row_columns
from perdure_store.schema import batches, build_upsert, runs
from perdure_store.schema.actions import actions

type ActionSubject = StoredExecution | str | None
"""A run, a batch, the name of a flow, or None for an action that concerns no flow."""

TEMPORAL_ACTOR = "temporal"
"""The actor of a signal that was sent to a workflow directly. Temporal does not authenticate its sender."""
RESTORE_ACTOR = "restore"
"""The actor that revokes the tokens of a restored backup."""
CANCEL_KEY = "cancel"
MAX_DETAIL_LENGTH = 2000
_ID_BYTES = 12


@dataclass(frozen=True)
class StoredAction:
    id: str
    created: float
    actor: str
    kind: str
    flow: str | None
    run: str | None
    batch: str | None
    target: str | None
    details: bytes | None
    confirmed: bool


@dataclass(frozen=True)
class ActionVisibility:
    """Restricts a listing to the actions on the runs and batches in `snapshots`, and on the flows in `flows`."""

    snapshots: SnapshotFilter
    flows: Collection[str]
    includes_global: bool
    """Whether to list the actions that concern no flow, such as those on tokens."""

    def build_condition(self) -> ColumnElement[bool]:
        has_visible_flow: ColumnElement[bool] = actions.c.flow.in_(self.flows)
        if self.includes_global:
            has_visible_flow |= actions.c.flow.is_(None)
        return or_(
            exists().where(runs.c.id == actions.c.run, self.snapshots.build_condition(runs.c.snapshot)),
            exists().where(batches.c.id == actions.c.batch, self.snapshots.build_condition(batches.c.snapshot)),
            and_(actions.c.run.is_(None), actions.c.batch.is_(None), has_visible_flow),
        )


_SELECT_ACTIONS = select(*get_row_columns(StoredAction, actions))
_SELECT_RUN = select(*get_row_columns(StoredRunSummary, runs)).where(runs.c.id == bindparam("run_id"))
_SELECT_ANY_OF_RUN = select(actions.c.id).where(actions.c.run == bindparam("run_id")).limit(1)
_SELECT_ACTOR = select(actions.c.actor).where(actions.c.run == bindparam("run_id"), actions.c.key == bindparam("key"))


class ActionRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def build_insert_write(
        self,
        actor: str,
        kind: str,
        subject: ActionSubject,
        target: str | None = None,
        *,
        key: str | None = None,
        details: Mapping[str, Any] | None = None,
        confirmed: bool = True,
    ) -> Write:
        """Return the write that inserts an action, unless `actor` already has one with this `key` on `subject`."""
        flow, run_id, batch_id = _get_subject_columns(subject)
        identity = os.urandom(_ID_BYTES) if key is None else serialize_json([actor, flow, run_id, batch_id, key])
        stored_details = {name: _truncate_detail(value) for name, value in (details or {}).items() if value is not None}
        row = {
            "id": hashlib.sha256(identity).digest()[:_ID_BYTES].hex(),
            "created": time.time(),
            "actor": actor,
            "kind": kind,
            "flow": flow,
            "run": run_id,
            "batch": batch_id,
            "target": target and replace_surrogates(target),
            "key": key,
            "details": self._database.encode_json(stored_details or None),
            "confirmed": confirmed,
        }
        return build_upsert(actions), row

    def build_confirmation_write(self, insert_write: Write) -> Write:
        """Return the write that confirms the action of `insert_write`, or an earlier one with the same key."""
        _, row = insert_write
        return update(actions).where(actions.c.id == row["id"]).values(confirmed=True), {}

    def build_retraction_write(self, insert_write: Write) -> Write:
        """Return the write that deletes the action of `insert_write`, but not an earlier one with the same key."""
        _, row = insert_write
        return delete(actions).where(actions.c.id == row["id"], actions.c.created == row["created"]), {}

    async def build_direct_signal_writes(
        self, run_id: str, kind: str, target: str | None = None, *, key: str, details: Mapping[str, Any] | None = None
    ) -> list[Write]:
        """Return the write that attributes an action on a run to Temporal, or none if the run is not stored."""
        row = await self._database.fetch_one(_SELECT_RUN, run_id=run_id)
        if row is None:
            return []
        return [self.build_insert_write(TEMPORAL_ACTOR, kind, StoredRunSummary(*row), target, key=key, details=details)]

    async def find_actor(self, run_id: str, key: str) -> str | None:
        """Return the actor of the run's first action with `key`, or None if there is none."""
        row = await self._database.fetch_one(_SELECT_ACTOR.order_by(actions.c.created), run_id=run_id, key=key)
        return None if row is None else str(row.actor)

    async def has_run_actions(self, run_id: str) -> bool:
        """Return whether the run has an action. Most have none, and this lookup is much faster than a listing."""
        return await self._database.fetch_one(_SELECT_ANY_OF_RUN, run_id=run_id) is not None

    async def list_newest(
        self,
        limit: int,
        column_values: Mapping[str, str],
        *,
        since_timestamp: float | None = None,
        before: StoredAction | None = None,
        visibility: ActionVisibility | None = None,
    ) -> list[StoredAction]:
        """Return the actions that have all of `column_values`, newest first."""
        conditions = [actions.c[name] == value for name, value in column_values.items()]
        if since_timestamp is not None:
            conditions.append(actions.c.created >= since_timestamp)
        if before is not None:
            conditions.append(tuple_(actions.c.created, actions.c.id) < (before.created, before.id))
        if visibility is not None:
            conditions.append(visibility.build_condition())
        query = _SELECT_ACTIONS.where(*conditions).order_by(actions.c.created.desc(), actions.c.id.desc()).limit(limit)
        return await self._database.fetch_all_as(StoredAction, query)


def record_restore_revocation(connection: Connection, token_name: str) -> None:
    row = {"id": os.urandom(_ID_BYTES).hex(), "created": time.time(), "actor": RESTORE_ACTOR, "confirmed": True}
    connection.execute(actions.insert().values(**row, kind="revoke_token", target=token_name))


def format_answer_key(request_id: str) -> str:
    """Return the key of the action that answered a request."""
    return f"answer {request_id}"


def _get_subject_columns(subject: ActionSubject) -> tuple[str | None, str | None, str | None]:
    """Return the values of the columns `flow`, `run` and `batch`."""
    if isinstance(subject, StoredRunSummary):
        return subject.flow, subject.id, subject.batch
    if isinstance(subject, StoredExecution):
        return subject.flow, None, subject.id
    return subject, None, None


def _truncate_detail(value: Any) -> Any:
    """Return `value`, or the start of its text if that is long, because every record of a run includes its actions."""
    text = value if isinstance(value, str) else serialize_json(value).decode()
    return value if len(text) <= MAX_DETAIL_LENGTH else truncate_for_message(text, MAX_DETAIL_LENGTH)
