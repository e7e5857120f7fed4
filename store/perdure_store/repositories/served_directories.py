"""`ServedDirectoryRepository`: which snapshots and threads belong to a directory that an HTTP server serves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, delete, exists, select, tuple_

from perdure_store.database import Database, Write
from perdure_store.schema import build_upsert, runs, served_snapshots, served_threads, snapshots, turns
from perdure_store.schema.tokens import pruned_thread_flows
from perdure_store.writer import execute_all


class SnapshotOrigin(NamedTuple):
    """The file that a snapshot was loaded from, and the name of its flow."""

    file: str
    flow: str


@dataclass(frozen=True)
class SnapshotFilter:
    """Restricts a listing to the indexed snapshots of a directory that have one of `origins`."""

    directory_key: str
    origins: Sequence[SnapshotOrigin]

    def build_condition(self, digest_column: ColumnElement[str]) -> ColumnElement[bool]:
        """Return a condition whose parameters grow with the number of flows, and not of their versions."""
        has_origin = tuple_(served_snapshots.c.file, served_snapshots.c.flow).in_(self.origins)
        digests = select(served_snapshots.c.digest).where(_is_in_directory(self.directory_key), has_origin)
        return digest_column.in_(digests)


@dataclass(frozen=True)
class ThreadOwnership:
    """The evidence for which directory some threads belong to. A thread that does not exist is in neither field."""

    snapshots_by_thread: dict[str, set[str]]
    """The snapshots of each thread's runs."""
    is_claimed_by_thread: dict[str, bool]
    """For each thread that has turns but whose runs were all pruned, whether the directory has claimed it."""


class ServedDirectoryRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def list_origins(self, directory_key: str) -> list[SnapshotOrigin]:
        """Return the distinct origins of the indexed snapshots that were loaded from the directory."""
        query = select(served_snapshots.c.file, served_snapshots.c.flow).where(_is_in_directory(directory_key))
        return await self._database.fetch_all_as(SnapshotOrigin, query.distinct())

    async def list_unindexed_digests(self, directory_key: str) -> list[str]:
        is_indexed = exists().where(
            served_snapshots.c.folder == directory_key, served_snapshots.c.digest == snapshots.c.digest
        )
        return await self._database.fetch_scalars(select(snapshots.c.digest).where(~is_indexed))

    async def index_snapshots(self, directory_key: str, origins: Mapping[str, SnapshotOrigin | None]) -> None:
        """Record the origin of each digest, or None if it is another directory, and drop pruned snapshots' entries."""
        if not origins:
            return
        writes: list[Write] = []
        for digest, origin in origins.items():
            file, flow = origin or (None, None)
            row = {"folder": directory_key, "digest": digest, "file": file, "flow": flow}
            writes.append((build_upsert(served_snapshots), row))
        is_pruned = ~exists().where(snapshots.c.digest == served_snapshots.c.digest)
        writes.append((delete(served_snapshots).where(is_pruned), {}))
        await self._database.write(writes, durable=False)

    async def claim_thread(self, directory_key: str, thread_id: str) -> None:
        """Record that the thread belongs to the directory, unless it is claimed already."""
        write = build_upsert(served_threads), {"thread": thread_id, "folder": directory_key}
        # The commit of the thread's new run follows this one, and syncs both to disk.
        await self._database.write([write], durable=False)

    async def load_thread_ownership(self, directory_key: str, thread_ids: Sequence[str]) -> ThreadOwnership:
        def read_ownership(connection: Connection) -> ThreadOwnership:
            snapshots_by_thread: dict[str, set[str]] = {}
            run_query = select(runs.c.thread, runs.c.snapshot).where(runs.c.thread.in_(thread_ids)).distinct()
            for row in connection.execute(run_query):
                snapshots_by_thread.setdefault(row.thread, set()).add(row.snapshot)
            ids_without_runs = [thread_id for thread_id in thread_ids if thread_id not in snapshots_by_thread]
            turn_query = select(turns.c.thread).where(turns.c.thread.in_(ids_without_runs)).distinct()
            claim_query = select(served_threads.c.thread).where(
                served_threads.c.thread.in_(ids_without_runs), served_threads.c.folder == directory_key
            )
            ids_with_turns = list(connection.scalars(turn_query))
            claimed_ids = set(connection.scalars(claim_query))
            is_claimed_by_thread = {thread_id: thread_id in claimed_ids for thread_id in ids_with_turns}
            return ThreadOwnership(snapshots_by_thread, is_claimed_by_thread)

        return await self._database.read(read_ownership)

    async def list_pruned_thread_flows(self, thread_ids: Sequence[str]) -> dict[str, set[str]]:
        """Return the flows of the pruned runs of each of these threads that has any."""
        flows_by_thread: dict[str, set[str]] = {}
        query = select(pruned_thread_flows).where(pruned_thread_flows.c.thread.in_(thread_ids))
        for thread_id, flow_name in await self._database.fetch_all(query):
            flows_by_thread.setdefault(thread_id, set()).add(flow_name)
        return flows_by_thread


def record_pruned_thread_flows(connection: Connection, run_ids: Sequence[str]) -> None:
    """Remember which flows have turns on the threads of these runs. Call it before the runs are deleted."""
    has_turns = exists().where(turns.c.thread == runs.c.thread, turns.c.run == runs.c.id)
    query = select(runs.c.thread, runs.c.flow).where(runs.c.id.in_(run_ids), has_turns).distinct()
    statement = build_upsert(pruned_thread_flows)
    execute_all(connection, [(statement, row._asdict()) for row in connection.execute(query)])


def _is_in_directory(directory_key: str) -> ColumnElement[bool]:
    return (served_snapshots.c.folder == directory_key) & served_snapshots.c.file.is_not(None)
