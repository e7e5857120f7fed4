"""`ReusableStepRepository`: the results of earlier runs that a rerun, or a retried batch row, may reuse.

A run has its own copy of them, so it needs none of its ancestors.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, select, text

from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_store.database import Database, Write
from perdure_store.expressions import LAST_PATH_CHARACTER, has_direct_claim, has_prefix, is_inside
from perdure_store.rows import RecordedCall, ReusableStep, StoredNode, get_row_columns
from perdure_store.schema import build_upsert, calls, nodes, reusable_steps
from perdure_store.writer import execute_all

REUSED_RANK = -1
"""The rank of a node's row whose result comes from an earlier run. Records report any negative rank as `reused`."""

_SELECT_STEPS = select(*get_row_columns(ReusableStep, reusable_steps)).where(reusable_steps.c.run == bindparam("run"))
_SELECT_STEP = _SELECT_STEPS.where(reusable_steps.c.path == bindparam("path"))
_SELECT_ANY_OF_KIND = (
    select(reusable_steps.c.path)
    .where(reusable_steps.c.run == bindparam("run"), reusable_steps.c.kind == bindparam("kind"))
    .limit(1)
)
_SELECT_REUSED_NODE = select(*get_row_columns(StoredNode, nodes)).where(
    nodes.c.run == bindparam("run"), nodes.c.path == bindparam("path"), nodes.c.rank < 0
)
_SELECT_CALLS = select(
    *calls.c["key", "path", "result", "request_digest", "fingerprint", "idempotency_key"], has_direct_claim(calls)
).where(calls.c.run == bindparam("run"))
_MARK_REUSED = text("UPDATE reusable_steps SET kind = NULL, snapshot = :snapshot WHERE run = :run AND path = :path")
_DELETE_STEP = text("DELETE FROM reusable_steps WHERE run = :run AND path = :path")
_DELETE_RANGE = text(
    "DELETE FROM reusable_steps WHERE run = :run AND kind = :kind AND path >= :first_path AND path <= :last_path"
    " AND (:pattern = '' OR pattern = :pattern OR (pattern > :pattern || '.' AND pattern < :pattern || '/'))"
)


@dataclass(frozen=True, slots=True)
class PathRange:
    """The paths from `first_path` to `last_path`, inclusive and in byte order."""

    first_path: str
    last_path: str
    pattern: str = ""
    """If set, the range has only the steps of the node with this pattern, and those inside it."""

    @classmethod
    def from_prefix(cls, prefix: str, pattern: str = "") -> PathRange:
        return cls(prefix, prefix + LAST_PATH_CHARACTER, pattern)


@dataclass(frozen=True, slots=True)
class ItemMoves:
    """Where the steps of a map's items go, by the items' old indexes."""

    map_path: str
    new_indexes: Mapping[int, int]
    copy_indexes: Mapping[int, int]
    """The indexes that receive a copy of an item's steps, except those with one of `excluded_patterns`."""
    excluded_patterns: Set[str]


class ReusableStepRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, run_id: str, path: str) -> ReusableStep | None:
        row = await self._database.fetch_one(_SELECT_STEP, run=run_id, path=path)
        return None if row is None else ReusableStep(*row)

    async def list_for_run(self, run_id: str) -> list[ReusableStep]:
        return await self._database.fetch_all_as(ReusableStep, _SELECT_STEPS, run=run_id)

    async def has_kind(self, run_id: str, kind: str) -> bool:
        return await self._database.fetch_one(_SELECT_ANY_OF_KIND, run=run_id, kind=kind) is not None

    async def get_reused_node(self, run_id: str, path: str) -> StoredNode | None:
        row = await self._database.fetch_one(_SELECT_REUSED_NODE, run=run_id, path=path)
        return None if row is None else StoredNode(*row)

    async def list_reused_item_paths(self, run_id: str, path_prefix: str) -> list[str]:
        """Return the paths of the reused map items, at any depth, that start with `path_prefix`."""
        query = select(nodes.c.path).where(
            nodes.c.run == run_id, has_prefix(nodes.c.path, path_prefix), nodes.c.type == "item", nodes.c.rank < 0
        )
        return await self._database.fetch_scalars(query)

    async def has_executed_steps(self, run_id: str, path: str) -> bool:
        """Return whether the run itself has executed any step inside the node at `path`."""
        query = select(nodes.c.path).where(
            nodes.c.run == run_id,
            is_inside(nodes.c.path, path),
            nodes.c.rank >= 0,
            nodes.c.type != "item",
            nodes.c.status != "skipped",
        )
        return bool(await self._database.fetch_all(query.limit(1)))

    async def list_recorded_calls(self, run_id: str) -> list[RecordedCall]:
        return await self._database.fetch_all_as(RecordedCall, _SELECT_CALLS, run=run_id)

    async def list_undone_paths(self, run_id: str) -> list[str]:
        """Return the paths of the run's nodes whose undo has started, whether or not it succeeded."""
        query = select(nodes.c.path).where(
            nodes.c.run == run_id, nodes.c.path.like(f"%{UNDO_SUFFIX}"), nodes.c.status != "skipped"
        )
        return [path.removesuffix(UNDO_SUFFIX) for path in await self._database.fetch_scalars(query)]

    def build_insert_write(self, run_id: str, step: ReusableStep, pattern: str) -> Write:
        return build_upsert(reusable_steps), {**vars(step), "run": run_id, "pattern": pattern}

    def build_replace_write(self, run_id: str, step: ReusableStep, pattern: str) -> Write:
        """Return the write that inserts `step`, or else replaces the output of the step at its path."""
        return build_upsert(reusable_steps, "output"), {**vars(step), "run": run_id, "pattern": pattern}

    async def move_items(self, run_id: str, moves: ItemMoves, writes: Iterable[Write]) -> None:
        """Move the steps of a map's items, and then execute `writes`, in one transaction."""
        prefix = f"{moves.map_path}["
        query = select(reusable_steps).where(reusable_steps.c.run == run_id, has_prefix(reusable_steps.c.path, prefix))

        def move_steps(connection: Connection) -> None:
            deletions: list[Write] = []
            insertions: list[Write] = []
            for row in connection.execute(query).mappings().all():
                index_text, _, suffix = row["path"].removeprefix(prefix).partition("]")
                index = int(index_text or -1)
                if index not in moves.new_indexes:
                    continue
                deletions.append((_DELETE_STEP, {"run": run_id, "path": row["path"]}))
                target_indexes = [moves.new_indexes[index]]
                if index in moves.copy_indexes and row["pattern"] not in moves.excluded_patterns:
                    target_indexes.append(moves.copy_indexes[index])
                for target_index in target_indexes:
                    moved_row = {**row, "path": f"{prefix}{target_index}]{suffix}", "snapshot": None}
                    insertions.append((build_upsert(reusable_steps), moved_row))
            execute_all(connection, [*deletions, *insertions, *writes])

        await self._database.transact(move_steps)

    async def assign_tool_call(self, run_id: str, path: str, pattern: str, digest: str, snapshot: str) -> None:
        """Reserve for the tool call at `path` an unused call of the same agent and tool that has `digest`, if any.

        That call exchanges positions with the step at `path`, unless the latter has `digest` itself.
        """
        columns = reusable_steps.c
        steps_query = select(reusable_steps).where(columns.run == run_id)
        candidate_query = steps_query.where(
            has_prefix(columns.path, f"{path.rpartition('[')[0]}["),
            columns.pattern == pattern,
            columns.request_digest == digest,
            columns.status == "completed",
            columns.snapshot.is_(None),
            columns.argument_edit.is_(None),
        )

        def exchange_steps(connection: Connection) -> None:
            own_row = connection.execute(steps_query.where(columns.path == path)).mappings().first()
            if own_row is not None and own_row["request_digest"] == digest:
                row = own_row if own_row["status"] == "completed" else None
            else:
                row = connection.execute(candidate_query.order_by(columns.path).limit(1)).mappings().first()
            if row is None:
                return
            writes: list[Write] = [
                (_DELETE_STEP, {"run": run_id, "path": old_path}) for old_path in (path, row["path"])
            ]
            if own_row is not None:
                writes.append((build_upsert(reusable_steps), {**own_row, "path": row["path"], "snapshot": None}))
            writes.append((build_upsert(reusable_steps), {**row, "path": path, "snapshot": snapshot}))
            execute_all(connection, writes)

        await self._database.transact(exchange_steps)

    def build_mark_reused_write(self, run_id: str, path: str, snapshot: str) -> Write:
        """Return the write which records that the step was reused, so that it can no longer be invalidated."""
        return _MARK_REUSED, {"run": run_id, "path": path, "snapshot": snapshot}

    def build_delete_write(self, run_id: str, kind: str, paths: PathRange) -> Write:
        """Return the write that deletes the steps of `kind` in `paths`, except those that have been reused."""
        bounds = {"first_path": paths.first_path, "last_path": paths.last_path, "pattern": paths.pattern}
        return _DELETE_RANGE, {"run": run_id, "kind": kind, **bounds}
