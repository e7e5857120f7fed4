"""`FlowCatalog`, the flows that are currently in the served directory."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import Fault, FlowError, NotFound, format_suggestion
from perdure_flow.loader.document import MAX_FLOW_BYTES, read_document
from perdure_flow.loader.flow_loader import read_flow
from perdure_flow.truncation import truncate_for_message

_FLOW_FILE_NAME = re.compile(r"[^.].*(?<!\.cases)\.(yaml|yml|json)", re.IGNORECASE)
_KEY_LENGTH = 12


@dataclass
class CatalogEntry:
    path: Path
    name: str
    """The flow's name, or the file's stem if the file has no readable name."""
    has_triggers: bool = False
    stat_signature: tuple[int, ...] = ()
    """Changes whenever the file does."""
    name_conflict: Fault | None = None

    @property
    def file_name(self) -> str:
        return self.path.name

    def read_flow(self) -> Flow:
        """Read the flow without compiling it. It is never cached, because its prompts may be in other files."""
        if self.name_conflict:
            raise FlowError([self.name_conflict])
        return read_flow(self.path)

    def compile_flow(self) -> CompiledFlow:
        """Read and compile the flow. Raise FlowError with all of its validation errors."""
        return compile_flow(self.read_flow())


class _ScannedFile(NamedTuple):
    stat_signature: tuple[int, ...]
    entry: CatalogEntry | None


class FlowCatalog:
    """Serves only the files directly in `directory`, so that a subdirectory can hide subflows from clients."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.key = hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:_KEY_LENGTH]
        """Identifies the directory in task queue names, token files and the store."""
        self._files: dict[str, _ScannedFile] = {}

    def list_entries(self) -> list[CatalogEntry]:
        """Scan the directory and return its flows, sorted by name."""
        self._files = self._scan_directory()
        entries_by_name: dict[str, list[CatalogEntry]] = {}
        for file_name in sorted(self._files):
            if entry := self._files[file_name].entry:
                entries_by_name.setdefault(entry.name, []).append(entry)
        return [entry for name in sorted(entries_by_name) for entry in _mark_name_conflicts(entries_by_name[name])]

    def get_entry(self, name: str) -> CatalogEntry:
        """Return the flow called `name`, preferring an entry without a name conflict. Raise NotFound if none is."""
        entries = self.list_entries()
        if matches := [entry for entry in entries if entry.name == name]:
            return min(matches, key=lambda entry: bool(entry.name_conflict))
        suggestion = format_suggestion(name, [entry.name for entry in entries])
        raise NotFound(f"there is no flow {truncate_for_message(name)!r}{suggestion}")

    def read_flow(self, name: str) -> Flow:
        return self.get_entry(name).read_flow()

    def has_flow(self, file_name: str, flow_name: str) -> bool:
        """Return whether a flow is still present, even if it has become invalid, or it or its file was renamed."""
        if _FLOW_FILE_NAME.fullmatch(file_name) and os.path.isfile(os.path.join(self.directory, file_name)):
            return True
        return any(entry.name == flow_name for entry in self.list_entries())

    def strip_directory(self, error: Fault) -> Fault:
        """Return `error` with its file path relative to the directory, as clients see it."""
        if not error.file:
            return error
        return replace(error, file=error.file.removeprefix(f"{self.directory}{os.sep}"))

    def _scan_directory(self) -> dict[str, _ScannedFile]:
        files = {}
        with suppress(FileNotFoundError), os.scandir(self.directory) as directory_entries:
            for file in directory_entries:
                if _FLOW_FILE_NAME.fullmatch(file.name) and file.name.isprintable():
                    with suppress(OSError):  # An editor may be replacing the file, or it is an unresolvable link.
                        if file.is_file():
                            files[file.name] = self._scan_file(file)
        return files

    def _scan_file(self, file: os.DirEntry[str]) -> _ScannedFile:
        """Read the file, unless it is unchanged since the previous scan."""
        stat = file.stat()
        stat_signature = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        cached_file = self._files.get(file.name)
        if cached_file is not None and cached_file.stat_signature == stat_signature:
            return cached_file
        entry = _read_entry(Path(file.path))
        return _ScannedFile(stat_signature, entry and replace(entry, stat_signature=stat_signature))


def _read_entry(path: Path) -> CatalogEntry | None:
    """Return the entry for `path`, or None if it is a YAML or JSON file that is not a flow."""
    with path.open("rb") as stream:
        if b"nodes" not in stream.read(MAX_FLOW_BYTES).replace(b"\0", b""):
            return None
    try:
        data = read_document(path).data
    except FlowError:
        return CatalogEntry(path, path.stem)
    if not isinstance(data, dict) or "nodes" not in data:
        return None
    name = data.get("name")
    return CatalogEntry(path, name if isinstance(name, str) and name else path.stem, "triggers" in data)


def _mark_name_conflicts(entries: list[CatalogEntry]) -> list[CatalogEntry]:
    """Mark entries that share a name as invalid, except a sole one whose file has that name.

    A stray copy of a flow therefore does not disable the original.
    """
    if len(entries) == 1:
        return entries
    entries_named_after_flow = [entry for entry in entries if entry.path.stem == entry.name]
    file_names = " and ".join(entry.file_name for entry in entries)
    message = f"{file_names} have the same name; give each flow a unique name"
    marked_entries = []
    for entry in entries:
        if entries_named_after_flow == [entry]:
            marked_entries.append(entry)
        else:
            marked_entries.append(replace(entry, name_conflict=Fault(message, ("name",), entry.file_name)))
    return marked_entries
