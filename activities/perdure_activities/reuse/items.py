"""Matching the items of a map with those of an earlier run, and reusing them in bulk."""

import asyncio
from collections import defaultdict, deque
from typing import Any, NamedTuple

from perdure_activities.reuse.data_flow import iter_independent_effects
from perdure_activities.reuse.dependencies import has_same_list
from perdure_activities.reuse.digests import compute_canonical_digest
from perdure_activities.reuse.invalidation import APPROVAL_KIND
from perdure_activities.reuse.paths import format_item_list_path, get_pattern, remove_attempt_numbers, resolve_levels
from perdure_activities.runtime.step import Step
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Packed, StepResult
from perdure_flow.nodes import Map
from perdure_store.database import Write
from perdure_store.repositories.reusable_steps import ItemMoves, PathRange
from perdure_store.rows import ReusableStep


class ItemMatch(NamedTuple):
    new_indexes: dict[int, int]
    """The new index of each item that has moved, by its old index. Removed items follow the new list."""
    changed_indexes: dict[int, int]
    """The index of a new item that equals no old one, by the old index of the removed item that it replaces."""
    removed_items: list[Any]


async def record_items(step: Step, items: list[Any], packed_items: Packed) -> None:
    """Save a map's list. If the earlier run had another list, move each item's earlier results to its new index."""
    if step.is_compensation:
        return
    map_path = remove_attempt_numbers(step.path)
    if not step.run.has_origin or not await _align_items(step, step.site, map_path, items, packed_items):
        step.writes.append(_build_list_write(step, map_path, packed_items))
        return
    # An item of this map invalidates the item with its index in a later map over the same list.
    level = resolve_levels(step.compiled_flow, map_path)[-1]
    for name, node in level.body.nodes.items() if level.body else ():
        site = step.compiled_flow.sites[node.ref]
        if site is not step.site and site.node.after and has_same_list(site, step.site):
            await _align_items(step, site, level.prefix + name, items, packed_items)


async def _align_items(step: Step, site: NodeSite, map_path: str, items: list[Any], packed_items: Packed) -> bool:
    """Move the earlier results of the map at `map_path` to the indexes of `items`. Return False if it has no list."""
    repository = step.store.reusable_steps
    earlier_list = await repository.get(step.run.id, format_item_list_path(map_path))
    if earlier_list is None:
        return False
    packed_earlier_items = step.store.database.decode_json(earlier_list.output)
    if packed_earlier_items == packed_items:
        return True
    item_match = await asyncio.to_thread(match_items, await step.store.blobs.unpack(packed_earlier_items), items)
    # A request that does not depend on the item, such as one that creates a cart, is equal for unrelated items.
    excluded_patterns = set(iter_independent_effects(step.compiled_flow, site, get_pattern(map_path), {"item"}))
    # A person approved the earlier item, and the question may not quote the part of it that has changed.
    item_ranges = [PathRange.from_prefix(f"{map_path}[{index}].") for index in item_match.changed_indexes.values()]
    writes = [repository.build_delete_write(step.run.id, APPROVAL_KIND, paths) for paths in item_ranges]
    writes.append(_build_list_write(step, map_path, step.packer.pack_value([*items, *item_match.removed_items])))
    if step.compiled_flow.callback_references:
        # A URL is valid for one item only, and an item that replaces another may reuse the step that sent it.
        new_indexes = item_match.new_indexes | item_match.changed_indexes
        writes += await step.store.callbacks.build_move_writes(step.run.id, map_path, new_indexes)
    await step.packer.commit()
    moves = ItemMoves(map_path, item_match.new_indexes, item_match.changed_indexes, excluded_patterns)
    await repository.move_items(step.run.id, moves, writes)
    return True


def _build_list_write(step: Step, map_path: str, packed_items: Packed) -> Write:
    output = step.store.database.encode_json(packed_items)
    item_list = ReusableStep(format_item_list_path(map_path), step.run.id, map_path, "completed", output=output)
    return step.store.reusable_steps.build_replace_write(step.run.id, item_list, get_pattern(map_path))


def match_items(old_items: list[Any], new_items: list[Any]) -> ItemMatch:
    """Match each new item with an equal old one, at its own index if possible. The rest are matched in order."""
    old_digests = dict(enumerate(map(compute_canonical_digest, old_items)))
    new_digests = dict(enumerate(map(compute_canonical_digest, new_items)))
    for index, _ in old_digests.items() & new_digests.items():
        del old_digests[index]
        del new_digests[index]
    old_indexes: dict[str, deque[int]] = defaultdict(deque)
    for index, digest in old_digests.items():
        old_indexes[digest].append(index)
    new_indexes = {}
    changed_indexes = []
    for index, digest in new_digests.items():
        if old_indexes[digest]:
            new_indexes[old_indexes[digest].popleft()] = index
        else:
            changed_indexes.append(index)
    removed_indexes = [index for index in old_digests if index not in new_indexes]
    new_indexes |= {old_index: index for index, old_index in enumerate(removed_indexes, len(new_items))}
    removed_items = [old_items[index] for index in removed_indexes]
    return ItemMatch(new_indexes, dict(zip(removed_indexes, changed_indexes, strict=False)), removed_items)


async def reuse_items(node: Map, step: Step) -> StepResult:
    """Return the ranges of the items that were copied into the run when it was created."""
    prefix = f"{ops.MAP_REUSE.get_extra(step.input)['at']}["
    paths = await step.store.reusable_steps.list_reused_item_paths(step.run.id, prefix)
    ranges: list[tuple[int, int]] = []
    for index in sorted(int(path[len(prefix) : -1]) for path in paths if "." not in path[len(prefix) :]):
        start = ranges.pop()[0] if ranges and ranges[-1][1] == index else index
        ranges.append((start, index + 1))
    return ops.MAP_REUSE.create_result({"ranges": ranges})
