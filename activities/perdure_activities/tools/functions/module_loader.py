"""An import hook for the Python files in a flow's directory. A function process has one, for one `CodeBundle`.

The directory is not on `sys.path`, where a file such as `email.py` would shadow a module for every library. Its modules
are loaded into a private package instead, and their `import` statements search the directory first. The package's name
is a hash of the path, because module names appear in error messages and in the schemas that are sent to models.

A file in the bundle is loaded from the bundle, whatever is on disk. That also applies if the directory is on
`sys.path`, in which case its modules keep their own names. A file that was added later does not satisfy an import
that the bundle resolved elsewhere or not at all.
"""

import builtins
import hashlib
import importlib
import importlib.util
import io
import linecache
import multiprocessing
import os
import re
import sys
from collections.abc import Callable, Sequence
from importlib import machinery
from importlib.abc import MetaPathFinder
from importlib.machinery import FileFinder, ModuleSpec, PathFinder, SourceFileLoader
from itertools import accumulate
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.source_files import FileVersion, get_file_version

__path__: list[str] = []
_DIGEST_LENGTH = 12
_PACKAGE_PATTERN = re.compile(rf"{re.escape(__name__)}\._flow_[0-9a-f]{{{_DIGEST_LENGTH}}}\.?")
_FILE_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def strip_package_prefixes(text: str) -> str:
    """Remove the private package prefix from every module name in `text`."""
    return _PACKAGE_PATTERN.sub("", text)


def install_importer(code: CodeBundle) -> FlowImporter:
    """Make this process, and those that it starts with `multiprocessing`, import the sources in `code`."""
    importer = FlowImporter(code)
    sys.meta_path.insert(0, importer)
    sys.path_hooks.insert(0, importer.create_directory_finder)
    sys.path_importer_cache.clear()
    # A spawned child unpickles this inherited mapping before its target, which calls this function there.
    multiprocessing.current_process()._config[__name__] = importer  # type: ignore[attr-defined]
    return importer


class FlowImporter(MetaPathFinder):
    def __init__(self, code: CodeBundle) -> None:
        self._code = code
        path_digest = hashlib.sha256(os.fsencode(code.directory)).hexdigest()[:_DIGEST_LENGTH]
        self._package_name = f"{__name__}._flow_{path_digest}"
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._pinned_files = {os.path.join(code.directory, path): item.content for path, item in code.sources.items()}
        self._pinned_directories = {
            str(Path(code.directory, parent)) for path in code.sources for parent in Path(path).parents
        }
        self._hidden_paths: set[str] = set()
        """The paths, without a suffix, at which a source file that is not pinned is ignored."""
        if code.sources or code.module_fingerprints:
            self._pinned_directories.add(code.directory)
            for name in (*code.module_fingerprints, *sys.stdlib_module_names):
                self._hidden_paths.update(accumulate(name.split("."), os.path.join, initial=code.directory))
        self._public_names: set[str] = set()
        """The directory's top-level modules that the program itself can import, and that must not be loaded twice."""
        self._unpinned_versions: dict[str, FileVersion | None] = {}

    def __reduce__(self) -> tuple[Callable[[CodeBundle], FlowImporter], tuple[CodeBundle]]:
        return install_importer, (self._code,)

    def import_module(self, name: str) -> ModuleType:
        """Import `name` from the directory, or else from the installed packages. Unpinned files are reloaded."""
        self._unload_if_modified()
        if self._is_private(name.partition(".")[0]):
            name = f"{self._package_name}.{name}"
        return importlib.import_module(name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in self._public_names:
            # The finder of an editable install would read the file from disk.
            return PathFinder.find_spec(fullname, [self._code.directory])
        if fullname == self._package_name:
            package_spec = ModuleSpec(fullname, None, is_package=True)
            package_spec.submodule_search_locations = [self._code.directory]
            return package_spec
        if not fullname.startswith(f"{self._package_name}."):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin and isinstance(spec.loader, SourceFileLoader):
            content = self._pinned_files.get(spec.origin)
            if content is None:
                self._unpinned_versions[spec.origin] = get_file_version(spec.origin)
            spec.loader = _FlowModuleLoader(fullname, spec.origin, content, self._builtins)
        return spec

    def create_directory_finder(self, path_entry: str) -> FileFinder:
        """Return the finder for an entry of a search path. As a path hook, it raises ImportError to decline."""
        for directory in (os.path.abspath(path_entry), os.path.realpath(path_entry)):
            if directory in self._pinned_directories:
                return _PinnedDirectoryFinder(
                    directory, self._pinned_files, self._pinned_directories, self._hidden_paths
                )
        raise ImportError(f"{path_entry} has no pinned files")

    def _is_private(self, name: str) -> bool:
        """Return whether the top-level module `name` must be imported into the private package."""
        if name == "__main__" or name in self._public_names:
            return False
        local_spec = PathFinder.find_spec(name, [self._code.directory])
        if local_spec is None:
            return False
        is_loaded = name in sys.modules
        global_spec = getattr(sys.modules[name], "__spec__", None) if is_loaded else importlib.util.find_spec(name)
        if global_spec is None or global_spec.origin is None:
            return True
        # A namespace package shadows no installed package.
        if local_spec.origin is None:
            return False
        if os.path.realpath(local_spec.origin) != os.path.realpath(global_spec.origin):
            return True
        self._public_names.add(name)
        return False

    def _unload_if_modified(self) -> None:
        if all(get_file_version(file) == version for file, version in list(self._unpinned_versions.items())):
            return
        self._unpinned_versions.clear()
        prefix = f"{self._package_name}."
        for name in list(sys.modules):
            if name.startswith(prefix):
                del sys.modules[name]
                vars(sys.modules[self._package_name]).pop(name.removeprefix(prefix), None)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        top_level_name = name.partition(".")[0]
        if level or not self._is_private(top_level_name):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = builtins.__import__(f"{self._package_name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package_name}.{top_level_name}"]


class _PinnedDirectoryFinder(FileFinder):
    """Finds the pinned modules of one directory, which need not exist, and then the modules on disk."""

    def __init__(
        self, directory: str, pinned_files: dict[str, bytes], pinned_directories: set[str], hidden_paths: set[str]
    ) -> None:
        super().__init__(directory, *_FILE_LOADERS)
        self._pinned_files = pinned_files
        self._pinned_directories = pinned_directories
        self._hidden_paths = hidden_paths

    def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
        base_path = os.path.join(self.path, fullname.rpartition(".")[2])
        for file in (os.path.join(base_path, "__init__.py"), f"{base_path}.py"):
            if file in self._pinned_files:
                loader: Any = _FlowModuleLoader(fullname, file, self._pinned_files[file], vars(builtins))
                return importlib.util.spec_from_file_location(fullname, file, loader=loader)
        if base_path in self._pinned_directories:
            namespace_spec = ModuleSpec(fullname, None)
            namespace_spec.submodule_search_locations = [base_path]
            return namespace_spec
        spec = super().find_spec(fullname, target)
        is_source = spec is not None and isinstance(spec.loader, SourceFileLoader)
        return None if is_source and base_path in self._hidden_paths else spec


class _FlowModuleLoader(SourceFileLoader):
    def __init__(
        self, fullname: str, path: str, pinned_content: bytes | None, builtins_namespace: dict[str, Any]
    ) -> None:
        super().__init__(fullname, path)
        self._pinned_content = pinned_content
        self._builtins = builtins_namespace

    def get_data(self, path: str) -> bytes:
        if path == self.path and self._pinned_content is not None:
            return self._pinned_content
        return super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        # Cached bytecode is that of the file on disk, and misses an edit made within the same second.
        content = self.get_data(self.path)
        code = compile(content, self.path, "exec", dont_inherit=True)
        if self._pinned_content is not None:
            # Tracebacks and `inspect` read these lines. An entry with no modification time is never refreshed.
            lines = io.StringIO(importlib.util.decode_source(content)).readlines()
            linecache.cache[self.path] = (len(content), None, lines, self.path)
        return code

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
