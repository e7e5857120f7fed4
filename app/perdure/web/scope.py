"""`CatalogScope`, which decides the runs, batches and threads that a server exposes."""

import asyncio
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import override

from cachetools import LRUCache

from perdure.web.catalog import CatalogEntry, FlowCatalog
from perdure_flow.compiler.snapshot import parse_snapshot
from perdure_flow.errors import Conflict, NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.actions import ActionVisibility
from perdure_store.repositories.served_directories import SnapshotFilter, SnapshotOrigin
from perdure_store.rows import StoredBatch
from perdure_store.store import Store

_MAX_CACHED_ORIGINS = 4096


class RestrictedCatalog(FlowCatalog):
    """The flows of `catalog` that have one of `flow_names`."""

    def __init__(self, catalog: FlowCatalog, flow_names: frozenset[str]) -> None:
        super().__init__(catalog.directory)
        self._catalog = catalog
        self.flow_names = flow_names

    @override
    def list_entries(self) -> list[CatalogEntry]:
        return [entry for entry in self._catalog.list_entries() if entry.name in self.flow_names]

    @override
    def has_flow(self, file_name: str, flow_name: str) -> bool:
        return flow_name in self.flow_names and self._catalog.has_flow(file_name, flow_name)


@dataclass
class FileSearchState:
    """The progress of `file_access` in indexing the files of one scope's runs."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    indexed_timestamps: dict[SnapshotOrigin, float] = field(default_factory=dict)
    """For each origin, the time before which all its finished runs have been indexed."""


class CatalogScope:
    """The `RunScope` of a served directory.

    A run or batch is served if its snapshot came from a flow that is still in the catalog. A thread is served if all
    of its runs are.
    """

    def __init__(self, catalog: FlowCatalog, store: Store) -> None:
        self._catalog = catalog
        self._store = store
        self.flow_names = catalog.flow_names if isinstance(catalog, RestrictedCatalog) else None
        """The flows that the caller's token is limited to, or None."""
        self.file_search = FileSearchState()
        self._origins: LRUCache[str, SnapshotOrigin | None] = LRUCache(_MAX_CACHED_ORIGINS)

    async def contains(self, snapshot_digest: str) -> bool:
        origin = await self._get_origin(snapshot_digest)
        return origin is not None and self._is_in_catalog(origin)

    async def build_snapshot_filter(self) -> SnapshotFilter:
        """Return the filter that restricts a listing to the served snapshots."""
        await self._index_new_snapshots()
        origins = await self._store.served_directories.list_origins(self._catalog.key)
        return SnapshotFilter(self._catalog.key, [origin for origin in origins if self._is_in_catalog(origin)])

    async def build_action_visibility(self) -> ActionVisibility:
        flow_names = [entry.name for entry in self._catalog.list_entries()]
        return ActionVisibility(await self.build_snapshot_filter(), flow_names, includes_global=self.flow_names is None)

    async def get_current_entry(self, snapshot_digest: str) -> CatalogEntry:
        """Return the catalog entry with the file name of a served snapshot, or else the one with its flow name."""
        origin = await self._get_origin(snapshot_digest)
        assert origin is not None
        for entry in self._catalog.list_entries():
            if entry.file_name == origin.file:
                return entry
        return self._catalog.get_entry(origin.flow)

    async def check_run_id(self, run_id: str | None) -> bool:
        """Return whether a run has this id. Raise Conflict, which reveals nothing else, if that run is not served."""
        if run_id is None:
            return False
        run = await self._store.runs.get(run_id)
        if run is not None:
            await self._reject_if_not_served(run_id, run.snapshot)
        return run is not None

    async def check_batch_id(self, batch_id: str | None) -> None:
        """Raise Conflict if a batch that is not served has this id."""
        if batch_id is None:
            return
        batch = await self._store.batches.get(batch_id)
        if batch is not None:
            await self._reject_if_not_served(batch_id, batch.snapshot)

    async def require_batch(self, batch_id: str) -> StoredBatch:
        """Return the stored batch. Raise NotFound unless it exists and is served."""
        batch = await self._store.batches.get(batch_id)
        if batch is None or not await self.contains(batch.snapshot):
            raise NotFound(f"there is no batch {truncate_for_message(batch_id, MAX_IDENTIFIER_LENGTH)!r}")
        return batch

    async def require_thread(self, thread_id: str) -> None:
        """Raise NotFound unless the thread exists and is served."""
        is_served = await self.classify_threads([thread_id])
        if not is_served.get(thread_id):
            raise NotFound(f"there is no thread {truncate_for_message(thread_id, MAX_IDENTIFIER_LENGTH)!r}")

    async def claim_thread(self, thread_id: str | None) -> None:
        """Record that the thread belongs to this directory, before a run joins it.

        Raises Conflict if the thread exists and is not served.
        """
        if thread_id is None:
            return
        is_served = await self.classify_threads([thread_id])
        if not is_served.get(thread_id, True):
            raise Conflict(f"the thread id {thread_id} is already in use; choose another")
        await self._store.served_directories.claim_thread(self._catalog.key, thread_id)

    async def classify_threads(self, thread_ids: Sequence[str]) -> dict[str, bool]:
        """Return, for each of these threads that exists, whether it is served."""
        ownership = await self._store.served_directories.load_thread_ownership(self._catalog.key, thread_ids)
        served_digests = await self._filter_served(set().union(*ownership.snapshots_by_thread.values()))
        is_served = {thread: digests <= served_digests for thread, digests in ownership.snapshots_by_thread.items()}
        is_served |= ownership.is_claimed_by_thread
        if self.flow_names is not None:
            pruned_flows = await self._store.served_directories.list_pruned_thread_flows(thread_ids)
            for thread_id in is_served:
                # A thread whose runs an earlier release pruned may be of any flow.
                has_known_flow = thread_id in ownership.snapshots_by_thread or thread_id in pruned_flows
                is_served[thread_id] &= has_known_flow and pruned_flows.get(thread_id, set()) <= self.flow_names
        return is_served

    async def _reject_if_not_served(self, execution_id: str, snapshot_digest: str) -> None:
        if not await self.contains(snapshot_digest):
            raise Conflict(f"the id {execution_id} is already in use; choose another")

    async def _filter_served(self, digests: Iterable[str]) -> set[str]:
        origins = {digest: await self._get_origin(digest) for digest in digests}
        served_origins = {origin for origin in set(origins.values()) if origin and self._is_in_catalog(origin)}
        return {digest for digest, origin in origins.items() if origin in served_origins}

    def _is_in_catalog(self, origin: SnapshotOrigin) -> bool:
        return self._catalog.has_flow(origin.file, origin.flow)

    async def _index_new_snapshots(self) -> None:
        """Parse and index each snapshot once, because other processes store snapshots without indexing them."""
        repository = self._store.served_directories
        digests = await repository.list_unindexed_digests(self._catalog.key)
        origins = {digest: await self._get_origin(digest) for digest in digests}
        await repository.index_snapshots(self._catalog.key, origins)

    async def _get_origin(self, digest: str) -> SnapshotOrigin | None:
        """Return the snapshot's origin, or None if it does not exist or was not loaded from the served directory."""
        if digest not in self._origins:
            content = await self._store.snapshots.load(digest)
            if content is None:
                return None
            self._origins[digest] = self._parse_origin(content)
        return self._origins[digest]

    def _parse_origin(self, content: bytes) -> SnapshotOrigin | None:
        root = parse_snapshot(content).root
        if not root.file_name or os.path.realpath(root.directory) != str(self._catalog.directory):
            return None
        return SnapshotOrigin(Path(root.file_name).name, root.flow_name)
