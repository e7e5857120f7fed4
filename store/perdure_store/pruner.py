"""`Pruner`: deletes old runs and batches, and then the blobs that are no longer referenced."""

import re
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    LargeBinary,
    Select,
    Table,
    delete,
    exists,
    func,
    null,
    or_,
    select,
    union,
)
from sqlalchemy.exc import DBAPIError

from perdure_flow.errors import SetupError
from perdure_store.database import Database, ResultRow
from perdure_store.engine import connect_for_maintenance
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.repositories.blobs import STORED_DIGEST_TTL_SECONDS
from perdure_store.repositories.deliveries import delete_unstarted_deliveries
from perdure_store.repositories.effects import INCOMPLETE_STATUSES, has_pending_undos, has_uncertain_effects
from perdure_store.repositories.notifications import delete_old_notifications
from perdure_store.repositories.retries import mark_superseded_origins
from perdure_store.repositories.run_contexts import order_by_trigger_time
from perdure_store.repositories.served_directories import record_pruned_thread_flows
from perdure_store.repositories.threads import delete_run_exchanges
from perdure_store.schema import batch_rows, batches, blobs, budgets, metadata, retry_marks, runs, snapshots, turns
from perdure_store.schema.actions import actions
from perdure_store.schema.deployments import deployments
from perdure_store.schema.tokens import flow_files

GRACE_PERIOD_SECONDS = STORED_DIGEST_TTL_SECONDS + 300
"""A process may rely on a blob that it wrote this recently, although no row references it yet."""
_DIGEST_PATTERN = re.compile(rb"[0-9a-f]{64}")
_WORKFLOW_CLOSE_DELAY_SECONDS = 10
"""Temporal learns that a run has ended up to this long after the store does."""
_ROW_BATCH_SIZE = 500
_BLOB_READ_BATCH_SIZE = 4
_BLOB_DELETE_BATCH_SIZE = 100
_VACUUM_BATCH_PAGES = 2000

_reruns = runs.alias()
_row_runs = runs.alias()
_IS_ROW_COMPLETED = exists().where(
    batch_rows.c.batch == _row_runs.c.batch, batch_rows.c.row == _row_runs.c.row, batch_rows.c.status == "completed"
)
"""A retry of the row has completed, and so has kept the work that the earlier runs did not undo."""
_IS_UNFINISHED_BATCH = or_(
    HAS_UNFINISHED_ROWS, exists().where(_row_runs.c.batch == batches.c.id, _row_runs.c.finished.is_(None))
)
_trigger_runs = runs.alias()
_LATEST_TRIGGER_RUN = (
    select(_trigger_runs.c.id)
    .where(_trigger_runs.c.trigger == runs.c.trigger, _trigger_runs.c.status == "completed")
    .order_by(*order_by_trigger_time(_trigger_runs))
    .limit(1)
    .scalar_subquery()
)
"""Its outputs are the `run.previous` of the trigger's next run."""


@dataclass
class PruneCandidates:
    """The ids of the runs and batches to delete, and of their workflows."""

    runs: list[str]
    batches: list[str]
    workflows: list[str]


class Pruner:
    """Prunes the runs and batches that finished before the time `before`, optionally of one `flow`.

    Its methods block, and raise SetupError if the database fails. They use separate connections and short
    transactions, so that runs continue meanwhile.
    """

    def __init__(self, database: Database, before: float, flow: str | None) -> None:
        self._database = database
        self._cutoff_time = before
        self._flow = flow
        origins = select(_reruns.c.origin)
        self._run_conditions = [
            runs.c.batch.is_(None),
            runs.c.finished < before,
            runs.c.trigger.is_(None) | runs.c.id.is_distinct_from(_LATEST_TRIGGER_RUN),
            ~has_pending_undos(runs) | runs.c.id.in_(origins.where(_reruns.c.status == "completed")),
            runs.c.id.not_in(origins.where(_reruns.c.origin.is_not(None), _reruns.c.finished.is_(None))),
        ]
        self._batch_conditions = [
            batches.c.created < before,
            ~_IS_UNFINISHED_BATCH,
            ~exists().where(_row_runs.c.batch == batches.c.id, has_pending_undos(_row_runs), ~_IS_ROW_COMPLETED),
            ~exists().where(_row_runs.c.batch == batches.c.id, _row_runs.c.finished >= before),
        ]
        if flow is not None:
            self._run_conditions.append(runs.c.flow == flow)
            self._batch_conditions.append(batches.c.flow == flow)

    def find_candidates(self) -> PruneCandidates:
        batch_query = select(batches.c.id).where(*self._batch_conditions)
        chunk_workflows = select(runs.c.workflow).where(runs.c.batch.in_(batch_query))
        run_query = select(runs.c.id, runs.c.workflow).where(*self._run_conditions)
        with self._connect() as connection:
            workflows_by_run = {row.id: row.workflow for row in connection.execute(run_query)}
            for run_id in _find_required_ancestors(connection, workflows_by_run.keys()):
                workflows_by_run.pop(run_id, None)
            batch_ids = list(connection.scalars(batch_query))
            undo_workflows = [workflow for run_id, workflow in workflows_by_run.items() if workflow != run_id]
            other_workflows = [*connection.scalars(chunk_workflows.distinct()), *undo_workflows]
        run_ids = list(workflows_by_run)
        return PruneCandidates(run_ids, batch_ids, [*run_ids, *batch_ids, *other_workflows])

    def list_live_workflows(self, now: float) -> list[tuple[str, float]]:
        """Return the id and creation time of each workflow that may still be running in Temporal."""
        finished_after = max(self._cutoff_time, now - _WORKFLOW_CLOSE_DELAY_SECONDS)
        is_live = or_(runs.c.finished.is_(None), runs.c.finished > finished_after)
        run_workflows = select(runs.c.workflow, func.min(runs.c.created)).where(is_live).group_by(runs.c.workflow)
        batch_workflows = select(batches.c.id, batches.c.created).where(_IS_UNFINISHED_BATCH)
        with self._connect() as connection:
            rows = connection.execute(union(run_workflows, batch_workflows))
            return [(workflow_id, created) for workflow_id, created in rows]

    def delete_candidates(self, candidates: PruneCandidates) -> None:
        with self._connect() as connection:
            delete_unstarted_deliveries(connection, self._cutoff_time, self._flow)
            connection.commit()
            for run_ids in batched(candidates.runs, _ROW_BATCH_SIZE, strict=False):
                mark_superseded_origins(connection, run_ids)
                delete_run_exchanges(connection, run_ids)
                record_pruned_thread_flows(connection, run_ids)
                _delete_runs(connection, runs.c.id.in_(run_ids))
                connection.execute(delete(budgets).where(budgets.c.scope.in_(run_ids)))
                connection.commit()
            for batch_id in candidates.batches:
                # The batch may have been resumed since it became a candidate.
                if connection.execute(
                    delete(batches).where(batches.c.id == batch_id, *self._batch_conditions)
                ).rowcount:
                    _delete_runs(connection, runs.c.batch == batch_id)
                    connection.execute(delete(batch_rows).where(batch_rows.c.batch == batch_id))
                    connection.execute(delete(budgets).where(budgets.c.scope == batch_id))
                    connection.execute(delete(actions).where(actions.c.batch == batch_id))
                    connection.execute(delete(retry_marks).where(retry_marks.c.run == batch_id))
                connection.commit()
            delete_old_notifications(connection, self._cutoff_time, self._flow)
            connection.commit()

    def find_unreferenced_blobs(
        self, touched_before: float, referenced_digests: Iterable[str], ignored: PruneCandidates
    ) -> dict[str, int]:
        """Return the size, by digest, of each blob that was last written before `touched_before` and is unreachable.

        The roots are `referenced_digests`, the newer blobs, and all rows that do not belong to `ignored`.
        """
        with self._connect() as connection:
            query = select(blobs.c.digest, func.length(blobs.c.body)).where(blobs.c.touched < touched_before)
            sizes: dict[str, int] = {row[0]: row[1] for row in connection.execute(query)}
            unscanned_digests: list[str] = []

            def mark_reachable(digests: Iterable[str]) -> None:
                for digest in digests:
                    if sizes.pop(digest, None) is not None:
                        unscanned_digests.append(digest)

            mark_reachable(referenced_digests)
            if sizes:
                for body in _iterate_root_bodies(connection, touched_before, ignored):
                    mark_reachable(find_digests(self._database.decrypt(body)))
            while unscanned_digests and sizes:
                bodies = select(blobs.c.body).where(blobs.c.digest.in_(unscanned_digests[-_ROW_BATCH_SIZE:]))
                del unscanned_digests[-_ROW_BATCH_SIZE:]
                for row in _stream_rows(connection, bodies, _BLOB_READ_BATCH_SIZE):
                    mark_reachable(find_digests(self._database.decrypt(row.body)))
            return sizes

    def delete_unreferenced(self, digests: Sequence[str], touched_before: float) -> None:
        """Delete the blobs `digests` and the unused snapshots, except those written since `touched_before`."""
        used_snapshots = union(select(runs.c.snapshot), select(batches.c.snapshot), select(deployments.c.snapshot))
        with self._connect() as connection:
            for group in batched(digests, _BLOB_DELETE_BATCH_SIZE, strict=False):
                connection.execute(delete(blobs).where(blobs.c.digest.in_(group), blobs.c.touched < touched_before))
                connection.commit()
            connection.execute(delete(flow_files).where(~exists().where(blobs.c.digest == flow_files.c.digest)))
            is_unused = snapshots.c.digest.not_in(used_snapshots)
            connection.execute(delete(snapshots).where(snapshots.c.touched < touched_before, is_unused))
            connection.commit()

    def vacuum(self) -> None:
        """Reclaim the disk space of deleted rows."""
        with _translate_database_errors(), connect_for_maintenance(self._database.engine) as connection:
            connection.execution_options(isolation_level="AUTOCOMMIT")
            if not self._database.is_sqlite:
                connection.exec_driver_sql(f"VACUUM {', '.join(metadata.tables)}")
                return
            driver_connection: Any = connection.connection.driver_connection
            (free_page_count,) = driver_connection.execute("PRAGMA freelist_count").fetchone()
            for _ in range(0, free_page_count, _VACUUM_BATCH_PAGES):
                driver_connection.executescript(f"PRAGMA incremental_vacuum({_VACUUM_BATCH_PAGES})")
            driver_connection.executescript("PRAGMA wal_checkpoint(TRUNCATE)")

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with _translate_database_errors(), connect_for_maintenance(self._database.engine) as connection:
            if self._database.is_sqlite:
                connection.exec_driver_sql("PRAGMA secure_delete = ON")
            yield connection


def find_digests(data: bytes) -> list[str]:
    """Return every substring of `data` that looks like a digest, since one can be at any depth of any value."""
    return [match.decode() for match in _DIGEST_PATTERN.findall(data)]


def _find_required_ancestors(connection: Connection, pruned_ids: Set[str]) -> set[str]:
    """Return the runs that must be kept for the sake of a rerun that has not completed and is not in `pruned_ids`.

    A rerun has its own copy of its ancestors' results. But only the ancestor records that a side effect is uncertain,
    or that it was undone after the rerun had copied it. The runs between the two are kept too, since they link them.
    """
    reruns = select(runs.c.id, runs.c.origin, runs.c.created).where(
        runs.c.origin.is_not(None), runs.c.status != "completed"
    )
    is_uncertain = has_uncertain_effects(runs).label("is_uncertain")
    required_ids = set()
    for rerun in connection.execute(reruns).all():
        ancestor_ids = []
        run: ResultRow = rerun
        while rerun.id not in pruned_ids and run.origin is not None:
            query = select(*runs.c["id", "origin", "created", "finished", "status"], is_uncertain)
            ancestor = connection.execute(query.where(runs.c.id == run.origin, runs.c.created < run.created)).first()
            if ancestor is None:
                break
            ancestor_ids.append(ancestor.id)
            was_reopened = ancestor.status in INCOMPLETE_STATUSES and ancestor.finished > run.created
            if ancestor.is_uncertain or was_reopened:
                required_ids.update(ancestor_ids)
            run = ancestor
    return required_ids


@contextmanager
def _translate_database_errors() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise SetupError(f"pruning stopped, and can be run again: {error.orig}") from None


def _iterate_root_bodies(connection: Connection, touched_before: float, ignored: PruneCandidates) -> Iterator[bytes]:
    """Yield every binary column that may reference a blob. It scans all tables, so a new one needs no change here."""
    ignored_ids = {*ignored.runs, *ignored.batches}
    for batch_ids in batched(ignored.batches, _ROW_BATCH_SIZE, strict=False):
        ignored_ids.update(connection.scalars(select(runs.c.id).where(runs.c.batch.in_(batch_ids))))
    for table in metadata.tables.values():
        binary_columns = [column for column in table.columns if isinstance(column.type, LargeBinary)]
        if table is blobs:
            newer_blobs = select(blobs.c.body).where(blobs.c.touched >= touched_before)
            yield from (row.body for row in _stream_rows(connection, newer_blobs, _BLOB_READ_BATCH_SIZE))
        elif binary_columns:
            query = select(_get_owner_column(table), *binary_columns)
            for owner_id, *bodies in _stream_rows(connection, query, _ROW_BATCH_SIZE):
                if owner_id not in ignored_ids:
                    yield from filter(None, bodies)


def _get_owner_column(table: Table) -> ColumnElement[Any]:
    """Return the id of the run or batch that a row of `table` is deleted with, or NULL if there is none."""
    if _is_deleted_with_run(table):
        return table.c.run
    owner_columns = {runs: runs.c.id, batches: batches.c.id, batch_rows: batch_rows.c.batch, budgets: budgets.c.scope}
    return owner_columns.get(table, null())


def _is_deleted_with_run(table: Table) -> bool:
    return "run" in table.c and table is not turns


def _stream_rows(connection: Connection, query: Select[*tuple[Any, ...]], batch_size: int) -> Iterable[ResultRow]:
    return connection.execute(query.execution_options(yield_per=batch_size))


def _delete_runs(connection: Connection, condition: ColumnElement[bool]) -> None:
    for table in filter(_is_deleted_with_run, metadata.tables.values()):
        connection.execute(delete(table).where(table.c.run.in_(select(runs.c.id).where(condition))))
    connection.execute(delete(runs).where(condition))
