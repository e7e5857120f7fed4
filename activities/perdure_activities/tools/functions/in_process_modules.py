"""Recognising the modules that exist only in the worker's process, whose functions must run in a thread."""

import os
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader, SourcelessFileLoader
from zipimport import zipimporter

from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.fingerprints import find_spec, get_module_file


def exists_only_in_process(name: str, code: CodeBundle) -> bool:
    """Return whether `name` is a module of the running program that another process could not import as it is.

    Examples are `__main__`, a module loaded from an explicit path, and a test module that pytest has rewritten.
    """
    if name == "__main__":
        return True
    module = sys.modules.get(name)
    if module is None or _is_importable(name, getattr(module, "__spec__", None)):
        return False
    relative_path = os.path.join(*name.split("."))
    is_pinned = f"{relative_path}.py" in code.sources or os.path.join(relative_path, "__init__.py") in code.sources
    file = get_module_file(module)
    if file.startswith(os.path.join(code.directory, relative_path)):
        # An ordinary module is not importable either, once its file is deleted.
        return not is_pinned or os.path.exists(file)
    if is_pinned:
        return False
    top_level_name = name.partition(".")[0]
    local_spec = PathFinder.find_spec(top_level_name, [code.directory])
    return local_spec is None or (local_spec.origin is None and bool(get_module_file(sys.modules.get(top_level_name))))


def _is_importable(name: str, spec: ModuleSpec | None) -> bool:
    if spec is None:
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    if not isinstance(spec.loader, SourceFileLoader | SourcelessFileLoader | ExtensionFileLoader | zipimporter):
        return False
    parent_name = name.rpartition(".")[0]
    search_path = None
    if parent_name:
        parent = sys.modules.get(parent_name)
        search_path = getattr(parent, "__path__", None)
        if search_path is None or find_spec(name.partition(".")[0]) is None:
            return False
    importable_spec = find_spec(name, search_path)
    return importable_spec is not None and importable_spec.origin == spec.origin
