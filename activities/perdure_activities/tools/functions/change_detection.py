"""Finding out whether a function that failed ran unpinned code that has changed.

A module that the flow or its pinned sources name has a fingerprint in the snapshot. Any other module is known only once
it is imported, so its file's timestamp is compared with the start of the run.
"""

import math
import os
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from perdure_activities.tools.functions.module_loader import strip_package_prefixes
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.fingerprints import (
    compute_file_fingerprint,
    compute_function_fingerprint,
    find_module_file,
    get_module_file,
)

_IGNORED_PACKAGES = sys.stdlib_module_names | {
    "perdure",
    "perdure_activities",
    "perdure_flow",
    "perdure_store",
    "perdure_worker",
    "perdure_workflows",
}


class CodeChange(NamedTuple):
    changed_at: float
    """Infinite if the code is known to differ from that in the snapshot, whenever it changed."""
    description: str
    """A clause that names the file or the module."""

    @classmethod
    def from_edit(cls, changed_at: float, subject: str) -> CodeChange:
        return cls(changed_at, f"{subject} has changed since the run started")


class FunctionError(StepError):
    """A failure of a function, with the newest change to the unpinned code that it may have run."""

    def __init__(self, arguments: dict[str, Any], newest_change: CodeChange | None, is_load_error: bool) -> None:
        super().__init__(**arguments)
        self.newest_change = newest_change
        self.is_load_error = is_load_error
        """Whether the failure was a `FunctionLoadError`."""


class FunctionLoadError(StepError):
    """A function cannot be imported, or does not accept its arguments."""


def find_newest_change(
    code: CodeBundle,
    target: str,
    error: BaseException,
    *,
    process_started_at: float = math.inf,
    ran_in_thread: bool = False,
    added_directories: Sequence[str] = (),
) -> CodeChange | None:
    """Return the newest change to the unpinned code that may have caused `error` in this process.

    A file that changed after `process_started_at` counts even if it has been restored, since the process may have
    loaded the other version. A function that `ran_in_thread` of the worker has used no pinned source.
    `added_directories` are those that the flow's code has added to `sys.path`.
    """
    module_name = target.partition(":")[0]
    function_fingerprint = code.function_fingerprints.get(target)
    if function_fingerprint is not None and function_fingerprint != compute_function_fingerprint(target):
        # The function was redefined, as in a notebook, or this process is another program.
        program = find_module_file(module_name) or f"the module {module_name}"
        return CodeChange(math.inf, f"{program} does not define the {target} that the run started with")
    errors = list(_iter_chained_errors(error))
    files = set(_iter_loaded_files(errors))
    if not ran_in_thread:
        files -= {os.path.join(code.directory, path) for path in code.sources}
    changes = [*_iter_missing_modules(code, errors, added_directories), *_iter_moved_packages(code)]
    for name, fingerprint in code.module_fingerprints.items():
        file = find_module_file(name)
        if not file or fingerprint is None:
            continue
        files.discard(file)
        is_different = compute_file_fingerprint(file) != fingerprint
        # On a cluster, the client that computed the fingerprint may have another version installed than this worker.
        # A difference alone therefore counts only if the function cannot be called at all.
        if is_different and isinstance(error, FunctionLoadError) and name == module_name:
            changes.append(CodeChange.from_edit(math.inf, file))
        with suppress(OSError):
            changed_at = os.stat(file).st_ctime
            if is_different or not fingerprint or changed_at > process_started_at:
                changes.append(CodeChange.from_edit(changed_at, file))
    return max((*changes, *iter_file_changes(files)), default=None)


def iter_file_changes(files: Iterable[str]) -> Iterator[CodeChange]:
    for file in files:
        with suppress(OSError, ValueError):
            yield CodeChange.from_edit(_get_change_time(file), file)


def list_unknown_files(code: CodeBundle) -> list[str]:
    """Return the files of the imported modules that are not installed, and of which `code` has no copy or digest."""
    known_files = {os.path.join(code.directory, path) for path in code.sources}
    known_files.update(
        get_module_file(sys.modules.get(name)) for name, item in code.module_fingerprints.items() if item
    )
    return [file for file in _iter_loaded_files([]) if file and file not in known_files and "site-packages" not in file]


def get_removal_time(path: str) -> float:
    """Return the latest time at which the missing `path` may have been removed."""
    return next(os.stat(parent).st_mtime for parent in Path(path).absolute().parents if os.path.exists(parent))


def _get_change_time(file: str) -> float:
    """Return when `file` was last written or replaced.

    An installer that preserves modification times changes both the file's status and its directory. The status alone
    also changes with `chmod`, a new hard link or the unpacking of a container image.
    """
    file_stat = os.stat(file)
    return min(file_stat.st_ctime, max(file_stat.st_mtime, os.stat(os.path.dirname(file)).st_mtime))


def _iter_moved_packages(code: CodeBundle) -> Iterator[CodeChange]:
    """Yield a change for each pinned file that has left a package, whose data files may have moved with it."""
    for path in code.sources:
        file = os.path.join(code.directory, path)
        # A worker on another machine may not have the flow's directory.
        if os.sep in path and not os.path.exists(file) and os.path.isdir(code.directory):
            yield CodeChange(
                get_removal_time(file), f"{file} has moved since the run started, possibly with its data files"
            )


def _iter_missing_modules(
    code: CodeBundle, errors: list[BaseException], added_directories: Sequence[str]
) -> Iterator[CodeChange]:
    """Yield a change for each module that `errors` report as missing, and that may have been deleted or added."""
    for error in errors:
        if isinstance(error, FileNotFoundError) and str(error.filename).endswith(".py"):
            yield from _iter_directory_changes(str(error.filename), [os.path.dirname(os.path.abspath(error.filename))])
        if not isinstance(error, ImportError) or error.name is None:
            continue
        # `from package import name` reports a missing submodule as a missing attribute.
        full_name = ".".join(filter(None, (error.name, error.name_from)))
        name = strip_package_prefixes(full_name)
        fingerprints = [item for key, item in code.module_fingerprints.items() if f"{key}.".startswith(f"{name}.")]
        parent = sys.modules.get(full_name.rpartition(".")[0])
        if not fingerprints:
            directories = [code.directory, *sys.path] if parent is None else getattr(parent, "__path__", [])
            yield from _iter_directory_changes(f"the module {name}", list(directories))
        elif any(fingerprint is not None for fingerprint in fingerprints):
            yield CodeChange(math.inf, f"the module {name} existed when the run started")
        else:
            for directory in added_directories:
                removed_at = get_removal_time(os.path.join(directory, name))
                yield CodeChange(removed_at, f"the module {name} may have been deleted since the run started")
            base_path = os.path.join(code.directory, *name.split("."))
            yield from iter_file_changes([f"{base_path}.py", os.path.join(base_path, "__init__.py")])


def _iter_directory_changes(subject: str, directories: list[str]) -> Iterator[CodeChange]:
    for directory in directories:
        with suppress(OSError):
            yield CodeChange(
                os.stat(directory or os.curdir).st_mtime, f"{subject} may have been deleted since the run started"
            )


def _iter_chained_errors(error: BaseException) -> Iterator[BaseException]:
    visited_ids = set()
    pending: list[BaseException | None] = [error]
    while pending:
        item = pending.pop()
        if item is not None and id(item) not in visited_ids:
            visited_ids.add(id(item))
            yield item
            pending += [item.__cause__, item.__context__]
            if isinstance(item, BaseExceptionGroup):
                pending += item.exceptions


def _iter_loaded_files(errors: list[BaseException]) -> Iterator[str]:
    """Yield the files of the imported modules, and of those that failed to import or were loaded from a path."""
    for name, module in list(sys.modules.items()):
        if _is_user_module(name):
            yield get_module_file(module)
    for error in errors:
        if isinstance(error, SyntaxError) and error.filename:
            yield error.filename
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if not _is_user_module(frame.f_globals.get("__name__")):
                continue
            yield frame.f_code.co_filename
            for value in (*frame.f_locals.values(), *frame.f_globals.values()):
                if type(value) is ModuleType and _is_user_module(vars(value).get("__name__")):
                    yield get_module_file(value)
                elif type(value) is FunctionType and _is_user_module(value.__module__):
                    yield value.__code__.co_filename


def _is_user_module(name: object) -> bool:
    return strip_package_prefixes(str(name)).partition(".")[0] not in _IGNORED_PACKAGES
