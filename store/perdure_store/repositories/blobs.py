"""`BlobRepository` and `Packer`: large values and files, each stored once under its digest.

A packed value is a dict in which a large field `name` is replaced by `@name`, whose value is a digest. A long list is
stored as pages, so a conversation that grows by one message adds one page and not a copy.
"""

import hashlib
import time
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import batched
from typing import Any

from cachetools import LRUCache, TTLCache
from pydantic_core import from_json, to_json
from sqlalchemy import bindparam, select

from perdure_flow.contracts.payloads import ITEM_INDEX_KEY, VALUE_KEY, Packed
from perdure_flow.errors import StepError
from perdure_flow.surrogates import replace_surrogates, serialize_json
from perdure_store.database import MAX_IN_LIST_LENGTH, Database, Write
from perdure_store.schema import blobs, build_upsert

MAX_VALUE_BYTES = 500_000_000
STORED_DIGEST_TTL_SECONDS = 600
"""How long a process assumes that a blob which it wrote still exists. Pruning keeps newer blobs."""
_MAX_STORED_DIGESTS = 50_000
_MAX_INLINE_FIELD_BYTES = 2000
_MAX_INLINE_BYTES = 4000
_REFERENCE_BYTES = 70
_PAGE_BYTES = 8000
_CACHE_BYTES = 24_000_000
_CACHE_ENTRY_OVERHEAD_BYTES = 200
_PAGE_INDEX_PREFIX = b"P"
_RESERVED_NESTING_LEVELS = 64
"""The levels that Temporal's history may wrap a value in."""
_MIN_DEEP_VALUE_BYTES = 200
"""A shorter value cannot reach the parser's nesting limit."""
_HAS_DIGEST = blobs.c.digest.in_(bindparam("digests", expanding=True))
_SELECT_BLOBS = select(blobs.c.digest, blobs.c.body).where(_HAS_DIGEST)
_SELECT_DIGESTS = select(blobs.c.digest).where(_HAS_DIGEST)


@dataclass
class _PageIndex:
    digests: list[str]
    end_indexes: list[int]
    """For each page, the index after its last item."""


class BlobRepository:
    """Unpacked values are shared with the cache, and must not be modified."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.cache: LRUCache[str, tuple[Any, int]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: entry[1] + _CACHE_ENTRY_OVERHEAD_BYTES
        )
        """The parsed value and its size in bytes, by digest."""
        self.stored_digests: TTLCache[str, bool] = TTLCache(_MAX_STORED_DIGESTS, STORED_DIGEST_TTL_SECONDS)

    def create_packer(self) -> Packer:
        return Packer(self)

    async def unpack(self, packed: Packed | None) -> Any:
        (value,) = await self.unpack_all([packed])
        return value

    async def unpack_all(self, packed_values: Iterable[Packed | None]) -> list[Any]:
        """Return each value with its references resolved. Raises StepError if a blob is missing."""
        packed_values = list(packed_values)
        references = [
            (digest, packed.get(ITEM_INDEX_KEY))
            for packed in filter(None, packed_values)
            for key, digest in packed.items()
            if key[:1] == "@"
        ]
        values_by_digest = await self._load_values(digest for digest, _ in references) if references else {}
        page_digests = [
            page_digest
            for digest, item_index in references
            for page_digest in _get_page_digests(values_by_digest[digest], item_index)
        ]
        if page_digests:
            values_by_digest |= await self._load_values(page_digests)
        return [None if packed is None else _resolve_references(packed, values_by_digest) for packed in packed_values]

    async def read_bytes(self, digest: str) -> bytes:
        """Return the content of a file or payload. Raises StepError if it is missing."""
        bodies = await self._fetch_bodies([digest])
        return bodies[digest]

    async def find_stored_digests(self, digests: Collection[str]) -> set[str]:
        """Return those of `digests` that are in the store."""
        return set(await self.database.fetch_scalars(_SELECT_DIGESTS, digests=list(digests)))

    def cache_value(self, digest: str, body: bytes, value: Any) -> None:
        if len(body) < _CACHE_BYTES // 2:
            self.cache[digest] = value, len(body)

    async def _load_values(self, digests: Iterable[str]) -> dict[str, Any]:
        unique_digests = set(digests)
        values = {digest: self.cache[digest][0] for digest in unique_digests if digest in self.cache}
        bodies = await self._fetch_bodies([digest for digest in unique_digests if digest not in values])
        for digest, body in bodies.items():
            if body.startswith(_PAGE_INDEX_PREFIX):
                values[digest] = _PageIndex(*from_json(body.removeprefix(_PAGE_INDEX_PREFIX)))
            else:
                values[digest] = from_json(body)
            self.cache_value(digest, body, values[digest])
        return values

    async def _fetch_bodies(self, digests: list[str]) -> dict[str, bytes]:
        bodies = {}
        for group in batched(digests, MAX_IN_LIST_LENGTH, strict=False):
            for digest, body in await self.database.fetch_all(_SELECT_BLOBS, digests=group):
                bodies[digest] = self.database.decrypt(body)
        if len(bodies) < len(digests):
            missing_digest = min(set(digests) - bodies.keys())
            raise StepError("invalid_input", f"the file or value with digest {missing_digest} is not in the store")
        return bodies


class Packer:
    """Packs values for one transaction.

    The caller either calls `commit`, or commits `build_writes()` itself and then calls `mark_committed`. A packer is
    true while it has blobs to write.
    """

    def __init__(self, repository: BlobRepository) -> None:
        self._repository = repository
        self._pending_blobs: dict[str, tuple[str, bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._pending_blobs)

    def pack(self, fields: Mapping[str, Any], *, inline_bytes: int = _MAX_INLINE_BYTES) -> Packed:
        """Return `fields` with about `inline_bytes` of them inline, and the rest replaced by references to blobs.

        Raises StepError if a value is too large, or is not JSON data.
        """
        packed: Packed = {}
        for name, value in fields.items():
            if not _is_unchanged_by_json(name):
                name = replace_surrogates(name)
            is_list = isinstance(value, list)
            parts = _serialize_each(value if is_list else [value])
            size = sum(map(len, parts)) + len(parts) if is_list else len(parts[0])
            if size > MAX_VALUE_BYTES:
                raise StepError("limit", f"'{name}' is larger than the limit of {MAX_VALUE_BYTES:,} bytes")
            if size > max(min(inline_bytes, _MAX_INLINE_FIELD_BYTES), _REFERENCE_BYTES):
                packed[f"@{name}"] = self._add_list(parts) if is_list else self._add_value(parts[0])
                continue
            inline_bytes -= size
            if _is_unchanged_by_json(value):
                packed[name] = value
            else:
                packed[name] = _parse_value(_join_array(parts) if is_list else parts[0])
        return packed

    def pack_value(self, value: Any, *, inline_bytes: int = _MAX_INLINE_BYTES) -> Packed:
        """Pack one value of any JSON type."""
        return self.pack({VALUE_KEY: value}, inline_bytes=inline_bytes)

    def add_bytes(self, content: bytes, kind: str = "file") -> str:
        """Add a blob to the transaction, unless this process has stored it recently, and return its digest."""
        digest = hashlib.sha256(content).hexdigest()
        if digest not in self._repository.stored_digests:
            self._pending_blobs[digest] = kind, content
        return digest

    def build_writes(self) -> list[Write]:
        now = time.time()
        statement = build_upsert(blobs, "touched")
        encrypt = self._repository.database.encrypt
        return [
            (statement, {"digest": digest, "kind": kind, "touched": now, "body": encrypt(body)})
            for digest, (kind, body) in self._pending_blobs.items()
        ]

    def mark_committed(self) -> None:
        self._repository.stored_digests.update(dict.fromkeys(self._pending_blobs, True))
        self._pending_blobs.clear()

    async def commit(self, writes: Iterable[Write] = (), *, durable: bool = True) -> None:
        """Commit the blobs with `writes`. Blobs are always durable, since the history is about to reference them.

        The writes are retried through an outage of any length, since they may be the result of a paid call.
        """
        all_writes = [*self.build_writes(), *writes]
        await self._repository.database.write(all_writes, durable=durable or bool(self), survives_outage=True)
        self.mark_committed()

    def _add_value(self, body: bytes) -> str:
        digest = self.add_bytes(body, "value")
        if digest not in self._repository.cache:
            self._repository.cache_value(digest, body, _parse_value(body))
        return digest

    def _add_list(self, items: list[bytes]) -> str:
        """Add the serialized `items` as pages, and return the digest of the only page or of the page index."""
        page_index = _PageIndex([], [])
        start = 0
        page_bytes = 0
        for end, item in enumerate(items, 1):
            page_bytes += len(item)
            if page_bytes >= _PAGE_BYTES or end == len(items):
                page_index.digests.append(self._add_value(_join_array(items[start:end])))
                page_index.end_indexes.append(end)
                start = end
                page_bytes = 0
        if len(page_index.digests) == 1:
            return page_index.digests[0]
        body = _PAGE_INDEX_PREFIX + to_json([page_index.digests, page_index.end_indexes])
        digest = self.add_bytes(body, "value")
        self._repository.cache_value(digest, body, page_index)
        return digest


def _is_unchanged_by_json(value: Any) -> bool:
    """Return whether serializing and parsing `value` is certain to return an identical value."""
    return value is None or type(value) is bool or (type(value) is str and value.isascii())


def _join_array(items: list[bytes]) -> bytes:
    return b"[" + b",".join(items) + b"]"


def _serialize_each(values: list[Any]) -> list[bytes]:
    try:
        return list(map(serialize_json, values))
    except ValueError as error:
        raise StepError("invalid_output", f"a value is not JSON data: {error}") from None


def _parse_value(body: bytes) -> Any:
    """Parse `body` inside the reserved nesting levels, which proves that a later reader can parse it too."""
    levels = 0 if len(body) < _MIN_DEEP_VALUE_BYTES or body.startswith(b'"') else _RESERVED_NESTING_LEVELS
    try:
        value = from_json(b"[" * levels + body + b"]" * levels, allow_inf_nan=False)
    except ValueError:
        raise StepError("invalid_output", "a value contains NaN or Infinity, or is nested too deeply") from None
    for _ in range(levels):
        value = value[0]
    return value


def _get_page_digests(value: Any, item_index: int | None) -> list[str]:
    """Return the pages to load if `value` is a page index: all, or the one that contains `item_index`."""
    if not isinstance(value, _PageIndex):
        return []
    if item_index is None:
        return value.digests
    return [value.digests[bisect_right(value.end_indexes, item_index)]]


def _resolve_references(packed: Packed, values_by_digest: dict[str, Any]) -> Any:
    if ITEM_INDEX_KEY in packed:
        return _get_item(values_by_digest[packed[f"@{VALUE_KEY}"]], packed[ITEM_INDEX_KEY], values_by_digest)
    fields = {}
    for key, value in packed.items():
        if key[:1] != "@":
            fields[key] = value
            continue
        stored_value = values_by_digest[value]
        if isinstance(stored_value, _PageIndex):
            stored_value = [item for digest in stored_value.digests for item in values_by_digest[digest]]
        fields[key[1:]] = stored_value
    return fields.get(VALUE_KEY, fields)


def _get_item(stored_list: Any, index: int, values_by_digest: dict[str, Any]) -> Any:
    if not isinstance(stored_list, _PageIndex):
        return stored_list[index]
    page_number = bisect_right(stored_list.end_indexes, index)
    page = values_by_digest[stored_list.digests[page_number]]
    return page[index - stored_list.end_indexes[page_number]]  # A negative index, from the end of the page.
