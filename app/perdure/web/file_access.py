"""Decides which files a token that is limited to some flows may read. Files are stored by digest, not by flow."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import aclosing
from typing import Any

from perdure.web.context import ServerContext
from perdure_flow.conversation.messages import is_file
from perdure_flow.definition.base import KeyPath

_INDEX_OVERLAP_SECONDS = 600
"""Allows for clock skew between hosts, and for the delay between a run's finish time and its commit."""
_GRANTS_PER_WRITE = 1000


async def find_readable_files(context: ServerContext, digests: Collection[str]) -> set[str]:
    """Return those of `digests` that are stored, and that the caller may read.

    A token that is limited to some flows may read what such a token has uploaded, and the files of these flows' runs.
    """
    store = context.components.store
    stored_digests = await store.blobs.find_stored_digests(digests)
    flow_names = context.scope.flow_names
    if flow_names is None or not stored_digests:
        return stored_digests
    readable_digests = await store.flow_files.find_granted(context.catalog.key, flow_names, stored_digests)
    if readable_digests == stored_digests:
        return readable_digests
    # Concurrent requests, such as those for a page's images, use the results of one search.
    async with context.scope.file_search.lock:
        readable_digests = await store.flow_files.find_granted(context.catalog.key, flow_names, stored_digests)
        if missing_digests := stored_digests - readable_digests:
            readable_digests |= await _search_executions(context, missing_digests)
    return readable_digests


async def grant_upload(context: ServerContext, digest: str) -> None:
    """Let the tokens of the caller's flows read the file that the caller has uploaded."""
    if context.scope.flow_names is not None:
        grants = [(flow_name, digest) for flow_name in context.scope.flow_names]
        await context.components.store.flow_files.grant(context.catalog.key, grants)


def list_file_digests(value: Any) -> set[str]:
    """Return the digest of each file value in `value`, at any depth."""
    return {mapping["sha256"] for _, mapping in walk_mappings(value, ()) if is_file(mapping)}


def walk_mappings(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield each mapping in `value`, at any depth, with its path."""
    children: Iterable[tuple[str | int, Any]]
    if isinstance(value, dict):
        yield path, value
        children = value.items()
    elif isinstance(value, list):
        children = enumerate(value)
    else:
        return
    for key, child in children:
        if isinstance(child, dict | list):
            yield from walk_mappings(child, (*path, key))


async def _search_executions(context: ServerContext, digests: set[str]) -> set[str]:
    """Return those of `digests` that a visible run or batch row has as a file, and index every file on the way.

    After one complete search, the next reads only unfinished and recent runs. Searching on demand costs other runs
    nothing, unlike an index that every step would have to update.
    """
    store = context.components.store
    indexed_timestamps = context.scope.file_search.indexed_timestamps
    start_timestamp = time.time()
    snapshot_filter = await context.scope.build_snapshot_filter()
    since_timestamp = min((indexed_timestamps.get(origin, 0) for origin in snapshot_filter.origins), default=0)
    missing_digests = set(digests)
    grants: set[tuple[str, str]] = set()
    async with aclosing(store.flow_files.iter_packed_values(snapshot_filter, since_timestamp)) as values:
        async for flow_name, packed_value in values:
            found_digests = list_file_digests(await store.blobs.unpack(packed_value))
            grants.update((flow_name, digest) for digest in found_digests)
            missing_digests -= found_digests
            if not missing_digests:
                break
            if len(grants) >= _GRANTS_PER_WRITE:
                await store.flow_files.grant(context.catalog.key, grants)
                grants = set()
    if grants:
        await store.flow_files.grant(context.catalog.key, grants)
    if missing_digests:
        indexed_timestamps.update(dict.fromkeys(snapshot_filter.origins, start_timestamp - _INDEX_OVERLAP_SECONDS))
    return digests - missing_digests
