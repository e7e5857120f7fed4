"""Fingerprints of the code that cannot be pinned, by which a worker detects that it has changed."""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType
from typing import Any
lazy import pkgutil

from perdure_flow.python_code.source_files import read_source


def find_spec(name: str, search_path: Sequence[str] | None = None) -> ModuleSpec | None:
    """Search for a module. Unlike `importlib.util.find_spec`, this ignores `sys.modules` and imports no parent."""
    return next(filter(None, (finder.find_spec(name, search_path) for finder in sys.meta_path)), None)


def get_module_file(module: object) -> str:
    """Return the file of `module`, or an empty string. It runs no `__getattr__`, which might import something."""
    file = inspect.getattr_static(module, "__file__", None)
    return file if isinstance(file, str) else ""


def find_module_file(name: str) -> str | None:
    """Return the file of the module `name`: an empty string if it has none, and None if there is no such module."""
    if module := sys.modules.get(name):
        return get_module_file(module)
    parent_name = name.rpartition(".")[0]
    spec = _find_spec_in_parent(name, parent_name) if parent_name else find_spec(name)
    if spec is None:
        return None
    return spec.origin if spec.origin and spec.has_location else ""


def _find_spec_in_parent(name: str, parent_name: str) -> ModuleSpec | None:
    grandparent_name = parent_name.rpartition(".")[0]
    parent_spec = _find_spec_in_parent(parent_name, grandparent_name) if grandparent_name else find_spec(parent_name)
    directories = (parent_spec and parent_spec.submodule_search_locations) or ()
    finders = filter(None, map(pkgutil.get_importer, directories))
    return next(filter(None, (finder.find_spec(name) for finder in finders)), None)


def compute_file_fingerprint(file: str | None) -> str | None:
    """Return the fingerprint for a result of `find_module_file`. Only a source file is read."""
    if file is None:
        return None
    source = read_source(file) if file.endswith(".py") else None
    return "" if source is None else source.digest


def compute_function_fingerprint(target: str) -> str | None:
    """Return a digest of the code of the loaded function `target`, or None if there is no such function."""
    module_name, _, path = target.partition(":")
    function: Any = sys.modules.get(module_name)
    for name in path.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        return None
    code = getattr(inspect.unwrap(function), "__code__", None)
    parts = list(_iter_code_parts(code)) if isinstance(code, CodeType) else []
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _iter_code_parts(code: CodeType) -> Iterator[object]:
    """Yield the parts of `code` that are the same in every process and at every position in a file."""
    yield code.co_code, code.co_names, code.co_varnames
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_parts(constant)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant
