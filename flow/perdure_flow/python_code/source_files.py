"""Reading Python source files, with a cache by file version, and listing their import statements."""

import hashlib
import os
import re
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
lazy import ast

from cachetools import LRUCache

MAX_SOURCE_BYTES = 32 * 2**20
"""The limit of all the sources in one snapshot."""
_TIMESTAMP_RESOLUTION_SECONDS = 2
"""That of the coarsest file systems. A file can be written twice within it and keep its version."""
_BLOCK_FIELDS = ("body", "orelse", "finalbody", "handlers", "cases")
_TOP_LEVEL_DEFINITION = re.compile(rb"\n(?:@|def |async def |class )")

FileVersion = tuple[int, int, int, int]


class ImportStatement(NamedTuple):
    module_name: str
    level: int = 0
    """The number of leading dots."""
    imported_names: tuple[str, ...] = ()
    """The names after `from ... import`, each of which may be a submodule."""


@dataclass(frozen=True)
class SourceFile:
    content: bytes
    """Not decoded, because the file declares its own encoding."""

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def imports(self) -> list[ImportStatement]:
        """The import statements at any depth. A file that cannot be parsed has none, since it cannot run either."""
        # Parsing is slow, so it stops at the first definition after the last import, unless that is inside a string.
        definition = _TOP_LEVEL_DEFINITION.search(self.content, max(self.content.rfind(b"import"), 0))
        for end in (definition.start(), None) if definition else (None,):
            with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                # `catch_warnings` is not thread-safe.
                with _lock, warnings.catch_warnings(action="ignore"):
                    tree = ast.parse(self.content[:end])
                return list(dict.fromkeys(_iter_imports(tree)))
        return []

    def find_syntax_error(self) -> SyntaxError | None:
        try:
            with _lock, warnings.catch_warnings(action="ignore"):
                compile(self.content, "<source>", "exec", dont_inherit=True)
        except SyntaxError as error:
            return error
        return None


class _CacheEntry(NamedTuple):
    version: FileVersion | None
    """None if the file was read so soon after a write that its version may not change with the next one."""
    source: SourceFile


_cache: LRUCache[str, _CacheEntry] = LRUCache(
    2 * MAX_SOURCE_BYTES, getsizeof=lambda entry: max(len(entry.source.content), 1024)
)
_lock = threading.Lock()


def get_file_version(path: str) -> FileVersion | None:
    """Return a value that changes when the file `path` does, or None if there is no such file."""
    try:
        file_stat = os.stat(path)
    except OSError:
        return None
    return file_stat.st_ctime_ns, file_stat.st_mtime_ns, file_stat.st_size, file_stat.st_ino


def read_source(path: str) -> SourceFile | None:
    """Return the file `path`, or None if it is unreadable. Reading stops one byte after `MAX_SOURCE_BYTES`."""
    version = get_file_version(path)
    if version is None:
        return None
    with _lock:
        entry = _cache.get(path)
    if entry is not None and entry.version == version:
        return entry.source
    ctime_ns, _, size, _ = version
    is_recent = time.time() - ctime_ns / 1e9 < _TIMESTAMP_RESOLUTION_SECONDS
    try:
        with open(path, "rb") as file:
            source = SourceFile(file.read(MAX_SOURCE_BYTES + 1 if size > MAX_SOURCE_BYTES else -1))
    except OSError:
        return None
    if entry is not None and entry.source == source:
        source = entry.source  # Its imports are already parsed.
    if len(source.content) <= MAX_SOURCE_BYTES:
        with _lock:
            _cache[path] = _CacheEntry(None if is_recent else version, source)
    return source


def _iter_imports(tree: ast.Module) -> Iterator[ImportStatement]:
    """Visit only the statements of `tree`, which are a small fraction of the nodes that `ast.walk` visits."""
    pending: list[ast.AST] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Import):
            yield from (ImportStatement(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield ImportStatement(node.module or "", node.level, tuple(alias.name for alias in node.names))
        else:
            for field_name in _BLOCK_FIELDS:
                pending += getattr(node, field_name, ())
