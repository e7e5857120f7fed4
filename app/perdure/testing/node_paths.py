"""Matching of a case's keys against node paths. A key is a node path in which any `[index]` may be omitted."""

import re
from collections.abc import Collection

from perdure_flow.compiler.site_lookup import PATH_INDEX, strip_indexes

type SortKey = list[str | int]


def matches_path(key: str, path: str) -> bool:
    """Return whether `key` equals `path`, except for indexes that `key` omits."""
    if strip_indexes(key) != strip_indexes(path):
        return False
    pairs = zip(key.split("."), path.split("."), strict=True)
    return all(set(PATH_INDEX.findall(key_part)) <= set(PATH_INDEX.findall(path_part)) for key_part, path_part in pairs)


def find_best_match(keys: Collection[str], path: str) -> str | None:
    """Return the key that matches `path` with the most indexes, or None if no key matches."""
    if path in keys:
        return path
    matching_keys = [key for key in keys if matches_path(key, path)]
    return max(matching_keys, key=lambda key: len(PATH_INDEX.findall(key)), default=None)


def get_sort_key(path: str) -> SortKey:
    """Return a key for natural sorting, in which `each[2]` precedes `each[10]`."""
    # `re.split` puts the captured numbers at the odd indexes.
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", path))]
