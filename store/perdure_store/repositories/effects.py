"""`EffectRepository`: the claim that precedes each side effect, uncertain side effects, and pending undos.

A claim is released when its side effect is known to have failed. So a node that has ended without completing, and whose
call still has a claim, is uncertain.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Executable, FromClause, bindparam, exists, or_, select, text, update

from perdure_flow.contracts.node_paths import UNDO_SUFFIX, get_effect_identity, is_in_tool_call
from perdure_flow.contracts.payloads import RunInfo
from perdure_store.database import Database, Write
from perdure_store.expressions import INHERITED_CLAIMANT, has_direct_claim, is_inside
from perdure_store.repositories.journal import CallState
from perdure_store.rows import OPEN_NODE_STATUSES, RecordedCall, UncertainCall
from perdure_store.schema import batch_rows, build_upsert, calls, nodes, reusable_steps, runs, undos

INCOMPLETE_STATUSES = ("failed", "cancelled")

_INSERT_CLAIM = text(
    'INSERT INTO calls (run, "key", path, rank, failures, restarts, claims, claimant, effect, fingerprint,'
    " idempotency_key) VALUES (:run, :key, :path, :rank, 0, 0, 1, :claimant, :effect, :fingerprint, :idempotency_key)"
    ' ON CONFLICT (run, "key") DO UPDATE SET claims = calls.claims + 1, claimant = :claimant, rank = :rank,'
    " effect = :effect, fingerprint = :fingerprint, idempotency_key = :idempotency_key"
    " WHERE calls.claims <= :approval_count AND calls.result IS NULL AND calls.rank <= :rank"
)
_SELECT_CLAIMANT = select(calls.c.claimant).where(calls.c.run == bindparam("run"), calls.c.key == bindparam("key"))
_RELEASE_CLAIM = (
    update(calls)
    .where(
        calls.c.run == bindparam("run_id"),
        calls.c.key == bindparam("call_key"),
        calls.c.claimant == bindparam("expected_claimant"),
    )
    .values(claims=calls.c.claims - 1, claimant=None)
)
_SELECT_PARENT = select(runs.c.origin, runs.c.batch).where(runs.c.id == bindparam("run"))

_undo_nodes = nodes.alias("undo_nodes")
_undo_calls = calls.alias("undo_calls")


def _has_undo_node(*conditions: ColumnElement[bool]) -> ColumnElement[bool]:
    return exists().where(
        _undo_nodes.c.run == nodes.c.run, _undo_nodes.c.path == nodes.c.path + UNDO_SUFFIX, *conditions
    )


_SELECT_CLAIMED_CALLS = (
    select(calls.c.path)
    .join_from(calls, nodes, (nodes.c.run == calls.c.run) & (nodes.c.path == calls.c.path))
    .where(calls.c.effect.is_not(None), has_direct_claim(calls))
)
_IS_UNCERTAIN = nodes.c.status.in_(INCOMPLETE_STATUSES) & ~_has_undo_node(_undo_nodes.c.status == "completed")
_HAS_UNCERTAIN_UNDO = _has_undo_node(
    _undo_nodes.c.status.in_(INCOMPLETE_STATUSES),
    _undo_calls.c.run == _undo_nodes.c.run,
    _undo_calls.c.key == _undo_nodes.c.path,
    has_direct_claim(_undo_calls),
)
_SELECT_UNCERTAIN_PATHS = _SELECT_CLAIMED_CALLS.where(calls.c.run == bindparam("run"), _IS_UNCERTAIN).order_by(
    calls.c.rank
)
_SELECT_LATEST_CALL = (
    _SELECT_CLAIMED_CALLS.add_columns(*calls.c["run", "fingerprint", "idempotency_key"])
    .add_columns(_IS_UNCERTAIN.label("is_uncertain"), _HAS_UNCERTAIN_UNDO.label("has_uncertain_undo"))
    .join(runs, runs.c.id == calls.c.run)
    .where(nodes.c.status.not_in(OPEN_NODE_STATUSES))
    .order_by(runs.c.created.desc(), calls.c.rank.desc())
    .limit(1)
)
# The key of a side effect's call is its path.
_IS_CLAIMED = exists().where(calls.c.run == nodes.c.run, calls.c.key == nodes.c.path, has_direct_claim(calls))
_SELECT_ALL_PENDING_UNDOS = (
    select(undos.c.path, undos.c.body, nodes.c.status, nodes.c.output)
    .join_from(undos, nodes, (nodes.c.run == undos.c.run) & (nodes.c.path == undos.c.path))
    .where(
        or_(nodes.c.status == "completed", _IS_CLAIMED),
        nodes.c.rank >= 0,  # A reused node is not this run's work.
        ~_has_undo_node(_undo_nodes.c.status.not_in((*OPEN_NODE_STATUSES, "cancelled"))),
    )
)
_SELECT_PENDING_UNDOS = _SELECT_ALL_PENDING_UNDOS.where(undos.c.run == bindparam("run")).order_by(
    nodes.c.status != "completed", undos.c.rank.desc()
)


@dataclass(frozen=True)
class Claim:
    call: CallState
    fingerprint: str
    idempotency_key: str
    approval_count: int
    """The claim is rejected if the call already has more claims than this."""
    is_inherited: bool = False


class EffectRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def claim(self, claim: Claim, writes: Sequence[Write]) -> bool:
        """Atomically claim a side effect, and commit `writes` with it. Return False if it may not start."""
        call = claim.call
        row = {
            "run": call.run,
            "key": call.key,
            "path": call.path,
            "rank": call.rank,
            "claimant": INHERITED_CLAIMANT if claim.is_inherited else uuid.uuid4().hex,
            "effect": get_effect_identity(call.path),
            "fingerprint": claim.fingerprint,
            "idempotency_key": claim.idempotency_key,
            "approval_count": claim.approval_count,
        }
        claimant = await self._database.transact(
            lambda connection: connection.scalar(_SELECT_CLAIMANT, row), [(_INSERT_CLAIM, row), *writes]
        )
        if claimant != row["claimant"]:
            return False
        call.claimant = claimant
        return True

    def build_claim_copy_write(self, call: RecordedCall, run_id: str, path: str, rank: int) -> Write:
        """Return the write that copies the claim of `call`, so that its step is uncertain in the run `run_id` too."""
        return _INSERT_CLAIM, {
            "run": run_id,
            "key": path,
            "path": path,
            "rank": rank,
            "claimant": uuid.uuid4().hex,
            "effect": get_effect_identity(path),
            "fingerprint": call.fingerprint,
            "idempotency_key": call.idempotency_key,
            "approval_count": 0,
        }

    def build_release_write(self, call: CallState) -> Write:
        """Return the write which records that the side effect did not happen, so that a retry needs no approval."""
        return _RELEASE_CLAIM, {"run_id": call.run, "call_key": call.key, "expected_claimant": call.claimant}

    def build_undo_write(self, call: CallState, undo: dict[str, Any]) -> Write:
        row = {"run": call.run, "path": call.path, "rank": call.rank, "body": self._database.encode_json(undo)}
        return build_upsert(undos, "rank", "body"), row

    async def find_uncertain_predecessor(
        self, run: RunInfo, origin: str | None, path: str, fingerprint: str, *, requires_same_request: bool
    ) -> UncertainCall | None:
        """Return the call that the side effect at `path` would repeat, if that call or its undo is uncertain.

        That is the latest call with the same request, or else of the same step: in this run, in the runs that it
        repeats, and for a tool in the other turns of its thread. An undo compensates new work, and repeats nothing.
        """
        effect = get_effect_identity(path)
        if UNDO_SUFFIX in path or (effect == path and origin is None and not run.retry):
            return None
        is_same_step = calls.c.effect == effect
        is_same_request = calls.c.fingerprint == fingerprint
        # Other items of this run's map may send the same request on purpose.
        conditions: list[ColumnElement[bool]] = [
            is_same_request & is_same_step,
            is_same_request & (calls.c.run != run.id),
        ]
        if not requires_same_request:
            conditions.append(is_same_step)

        def find_call(connection: Connection) -> UncertainCall | None:
            is_in_scope = runs.c.id.in_(_list_lineage(connection, run.id))
            if run.thread is not None and is_in_tool_call(path):
                related_runs = select(runs.c.id).where(is_in_scope | (runs.c.thread == run.thread))
                is_in_scope = runs.c.id.in_(related_runs.correlate(None))
            for condition in conditions:
                if latest_call := connection.execute(_SELECT_LATEST_CALL.where(is_in_scope, condition)).first():
                    if latest_call.is_uncertain or latest_call.has_uncertain_undo:
                        return UncertainCall(*latest_call)
                    if not is_in_tool_call(path):
                        break
            return None

        return await self._database.read(find_call)

    async def list_uncertain_paths(self, run_id: str) -> list[str]:
        """Return the paths of the run's uncertain side effects that have not been undone."""
        return await self._database.fetch_scalars(_SELECT_UNCERTAIN_PATHS, run=run_id)

    async def list_pending_undo_paths(self, run_id: str) -> list[str]:
        return await self._database.fetch_scalars(_SELECT_PENDING_UNDOS.with_only_columns(undos.c.path), run=run_id)

    async def list_pending_undos(self, run_id: str, limit: int) -> list[dict[str, Any]]:
        """Return the undos that have not run: those of completed steps in reverse order, then of uncertain steps."""
        return await self._load_undos(_SELECT_PENDING_UNDOS.limit(limit), run_id)

    async def list_uncertain_undos(self, run_id: str, path: str) -> list[dict[str, Any]]:
        """Return the pending undos of the uncertain steps inside the node at `path`."""
        query = _SELECT_PENDING_UNDOS.where(nodes.c.status != "completed", is_inside(undos.c.path, path))
        return await self._load_undos(query, run_id)

    async def find_dependent_rerun(self, run_id: str) -> str | None:
        """Return the id of a completed or unfinished run that descends from `run_id`, or may reuse its work."""
        return await self._database.read(lambda connection: _find_dependent_rerun(connection, run_id))

    async def _load_undos(self, query: Executable, run_id: str) -> list[dict[str, Any]]:
        """Return each undo in the form in which the workflow's state records it."""
        entries = []
        for row in await self._database.fetch_all(query, run=run_id):
            entry = self._database.decode_json(row.body)
            if row.status == "completed":
                entry["names"][entry["name"]] = {"value": self._database.decode_json(row.output)}
            else:
                entry["is_uncertain"] = True
            entries.append(entry)
        return entries


def has_pending_undos(run_table: FromClause) -> ColumnElement[bool]:
    """Return the condition that a row of `run_table` has failed or been cancelled, and has undos that did not run."""
    pending_undos = _SELECT_ALL_PENDING_UNDOS.where(undos.c.run == run_table.c.id)
    return run_table.c.status.in_(INCOMPLETE_STATUSES) & pending_undos.exists()


def has_uncertain_effects(run_table: FromClause) -> ColumnElement[bool]:
    """Return the condition that a row of `run_table` has an uncertain side effect that has not been undone."""
    return _SELECT_CLAIMED_CALLS.where(calls.c.run == run_table.c.id, _IS_UNCERTAIN).exists()


def _find_dependent_rerun(connection: Connection, run_id: str) -> str | None:
    reusing_runs = select(runs.c.id).join(reusable_steps, reusable_steps.c.run == runs.c.id)
    reusing_runs = reusing_runs.where(reusable_steps.c.source == run_id, runs.c.status.not_in(INCOMPLETE_STATUSES))
    created = select(runs.c.created).where(runs.c.id == run_id).correlate(None).scalar_subquery()
    if reusing_run_id := connection.scalar(reusing_runs.where(runs.c.created > created).limit(1)):
        return str(reusing_run_id)
    origin_ids = [run_id]
    visited_ids = {run_id}
    while origin_ids:
        reruns = connection.execute(select(runs.c.id, runs.c.status).where(runs.c.origin.in_(origin_ids))).all()
        for rerun in reruns:
            if rerun.status not in INCOMPLETE_STATUSES:
                return str(rerun.id)
        origin_ids = [rerun.id for rerun in reruns if rerun.id not in visited_ids]
        visited_ids.update(origin_ids)
    return None


def _list_lineage(connection: Connection, run_id: str) -> list[str]:
    """Return `run_id` and the runs that it repeats, newest first: a rerun's origin, or a row's superseded runs."""
    lineage: list[str] = []
    current_id: str | None = run_id
    while current_id is not None and current_id not in lineage:
        row = connection.execute(_SELECT_PARENT, {"run": current_id}).first()
        if row is None:
            break
        lineage.append(current_id)
        if row.batch is not None:
            lineage += reversed(_list_superseded_run_ids(connection, current_id))
        current_id = row.origin
    return lineage


def _list_superseded_run_ids(connection: Connection, run_id: str) -> list[str]:
    """Return the ids of a batch row's superseded runs, oldest first."""
    batch_id, _, row_number = run_id.partition("~")[0].rpartition(":")
    is_row = (batch_rows.c.batch == batch_id) & (batch_rows.c.row == int(row_number))
    retry_count = connection.scalar(select(batch_rows.c.retries).where(is_row)) or 0
    # A row that was cancelled before it started leaves a number unused.
    return [f"{run_id}~{number}" for number in range(1, retry_count + 1)]
