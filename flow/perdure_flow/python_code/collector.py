"""Collecting the files that a flow's functions need, by following their import statements."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.fingerprints import (
    compute_file_fingerprint,
    compute_function_fingerprint,
    find_module_file,
)
from perdure_flow.python_code.source_files import MAX_SOURCE_BYTES, ImportStatement, SourceFile, read_source

ModulePath = tuple[str, ...]
"""The parts of a dotted module name."""


class SourceLimitError(Exception):
    """The sources exceed `MAX_SOURCE_BYTES`. The argument is the file with which they did."""


class _LocalModule(NamedTuple):
    file: str | None
    """Relative to the flow's directory. None for a namespace package."""
    is_package: bool


def collect_code(
    targets_by_directory: dict[str, list[str]],
    accepted_at: float | None,
    scripts_by_directory: dict[str, list[str]] | None = None,
) -> dict[str, CodeBundle]:
    """Return the present code of each directory's `module:function` targets and scripts. Raises SourceLimitError."""
    bundles = {}
    remaining_bytes = MAX_SOURCE_BYTES
    for directory, targets in targets_by_directory.items():
        collector = _Collector(directory, remaining_bytes)
        bundles[directory] = collector.collect_bundle(targets, accepted_at)
        remaining_bytes = collector.remaining_bytes
    for directory, scripts in (scripts_by_directory or {}).items():
        fingerprints = {script: files for script in scripts if (files := _fingerprint_script(directory, script))}
        if fingerprints:
            bundle = bundles.get(directory) or CodeBundle(directory, accepted_at=accepted_at)
            bundles[directory] = replace(bundle, script_fingerprints=fingerprints)
    return bundles


def _fingerprint_script(directory: str, script: str) -> dict[str, str]:
    script_directory, name = os.path.split(script)
    sources = _Collector(os.path.join(directory, script_directory), MAX_SOURCE_BYTES).collect_script_sources(name)
    return {os.path.join(script_directory, path): source.digest for path, source in sources.items()}


class _Collector:
    def __init__(self, directory: str, remaining_bytes: int) -> None:
        self.remaining_bytes = remaining_bytes
        self._directory = directory
        self._local_modules: dict[ModulePath, _LocalModule | None] = {(): _LocalModule(None, is_package=True)}
        self._sources: dict[str, SourceFile] = {}
        self._module_fingerprints: dict[str, str | None] = {}
        self._pending_imports: list[tuple[ImportStatement, ModulePath]] = []
        """Each statement, with the package that it is relative to."""

    def collect_bundle(self, targets: Iterable[str], accepted_at: float | None) -> CodeBundle:
        function_fingerprints = {}
        for target in targets:
            module_name = target.partition(":")[0]
            self._add_import(ImportStatement(module_name), ())
            has_no_file = module_name in self._module_fingerprints and find_module_file(module_name) == ""
            if (has_no_file or module_name == "__main__") and (fingerprint := compute_function_fingerprint(target)):
                function_fingerprints[target] = fingerprint
        self._add_pending_imports()
        return CodeBundle(self._directory, self._sources, self._module_fingerprints, function_fingerprints, accepted_at)

    def collect_script_sources(self, name: str) -> dict[str, SourceFile]:
        """Return the sources of `python NAME` or `python -m NAME`, as far as they fit in the limit."""
        with suppress(SourceLimitError):
            if name.endswith(".py"):
                self._add_source(name, ())
            else:
                self._add_import(ImportStatement(name, imported_names=("__main__",)), ())
            self._add_pending_imports()
        return self._sources

    def _add_pending_imports(self) -> None:
        while self._pending_imports:
            self._add_import(*self._pending_imports.pop())

    def _add_import(self, statement: ImportStatement, package_path: ModulePath) -> None:
        path = tuple(statement.module_name.split(".")) if statement.module_name else ()
        if statement.level:
            parent_count = statement.level - 1
            if parent_count > len(package_path):
                return
            path = (*package_path[: len(package_path) - parent_count], *path)
        if not all(part.isidentifier() for part in path):
            return
        module = self._add_local_module(path)
        if module is None:
            self._add_fingerprint(path)
            return
        names: Iterable[str] = statement.imported_names
        source = self._sources.get(module.file or "")
        if "*" in names and module.is_package and source is not None and b"__all__" in source.content:
            # The statement imports the submodules in `__all__`, which may be computed.
            names = sorted({entry.stem for entry in Path(self._directory, *path).glob("*")} - {"__init__"})
        for name in filter(str.isidentifier, names):
            self._add_local_module((*path, name))

    def _add_local_module(self, path: ModulePath) -> _LocalModule | None:
        """Add the sources of a module and of its packages. Return None if the module is not in the directory."""
        if path in self._local_modules:
            return self._local_modules[path]
        parent = self._add_local_module(path[:-1])
        module = self._find_local_module(path) if parent is not None and parent.is_package else None
        self._local_modules[path] = module
        if module is not None and module.file is not None:
            self._add_source(module.file, path if module.is_package else path[:-1])
        return module

    def _find_local_module(self, path: ModulePath) -> _LocalModule | None:
        """Apply the precedence of Python's own finder, whose cached directory listings can miss a new file."""
        if path == ("__main__",):
            return None
        relative_path = os.sep.join(path)
        absolute_path = f"{self._directory}{os.sep}{relative_path}"
        is_directory = os.path.isdir(absolute_path)
        if is_directory and os.path.isfile(f"{absolute_path}{os.sep}__init__.py"):
            return _LocalModule(f"{relative_path}{os.sep}__init__.py", is_package=True)
        if os.path.isfile(f"{absolute_path}.py"):
            is_compiled = os.path.isfile(absolute_path + EXTENSION_SUFFIXES[0])
            return _LocalModule(None if is_compiled else f"{relative_path}.py", is_package=False)
        # A namespace package shadows no installed package.
        if is_directory and (len(path) > 1 or not find_module_file(path[0])):
            return _LocalModule(None, is_package=True)
        return None

    def _add_source(self, file: str, package_path: ModulePath) -> None:
        source = read_source(f"{self._directory}{os.sep}{file}")
        if source is None:
            return
        self.remaining_bytes -= len(source.content)
        if self.remaining_bytes < 0:
            raise SourceLimitError(file)
        self._sources[file] = source
        self._pending_imports += [(statement, package_path) for statement in source.imports]

    def _add_fingerprint(self, path: ModulePath) -> None:
        name = ".".join(path)
        if name not in self._module_fingerprints and path[0] not in sys.stdlib_module_names:
            self._module_fingerprints[name] = compute_file_fingerprint(find_module_file(name))
