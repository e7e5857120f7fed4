"""The directory to which a model's file tools are confined."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from perdure_activities.secrets.redaction import Redactor
from perdure_activities.tools.files.sensitive_files import has_private_key, is_credential_name, is_sensitive_name
from perdure_flow.data_directories import get_data_directory
from perdure_flow.errors import StepError

_SKIPPED_DIRECTORIES = {".git", ".hg", ".venv", "node_modules", "__pycache__"}
_SAMPLE_ENV_FILES = {".env.example", ".env.sample", ".env.template"}


class Workspace:
    def __init__(self, root: Path, redactor: Redactor | None = None) -> None:
        self.redactor = redactor or Redactor()
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise StepError("invalid_input", f"the workspace {root} is not a directory")
        data_directory = Path(os.path.realpath(get_data_directory()))
        self._data_directory = None if self.root.is_relative_to(data_directory) else data_directory

    def resolve_path(self, path: str | Path) -> Path:
        """Return `path` with every `..` and symbolic link resolved.

        Raise `StepError` if it is outside the workspace, a `.env` file or in the data directory.
        """
        requested_path = self.root / path
        real_path = Path(os.path.realpath(requested_path))
        # At a symlink loop, realpath leaves the rest of the path unresolved, so its result must resolve to itself.
        if not _is_inside(real_path, self.root) or str(real_path) != os.path.realpath(real_path):
            raise StepError("invalid_input", f"{path} is outside the workspace")
        if _is_env_file(requested_path) or _is_env_file(real_path) or self._is_protected(real_path):
            raise StepError("invalid_input", f"{path} may hold secrets, so tools cannot use it")
        return real_path

    def is_allowed(self, path: Path) -> bool:
        try:
            self.resolve_path(path)
        except StepError:
            return False
        return True

    def walk_files(self, directory: Path) -> Iterator[Path]:
        """Yield the regular files under `directory` that the tools may access, sorted by name."""
        for parent, subdirectories, names in os.walk(directory):
            subdirectories[:] = sorted(set(subdirectories) - _SKIPPED_DIRECTORIES)
            for name in sorted(names):
                file = Path(parent, name)
                if os.path.isfile(file) and self.is_allowed(file):
                    yield file

    def is_sensitive(self, path: str | Path) -> bool:
        """Return whether `path` or its link target is hidden or contains credentials. Raises as `resolve_path` does."""
        real_path = self.resolve_path(path)
        requested_path = Path(os.path.normpath(self.root / path))
        for candidate in {requested_path, real_path}:
            names = candidate.parts[len(self.root.parts) :] if _is_inside(candidate, self.root) else ()
            if any(is_sensitive_name(name, is_directory=True) for name in names[:-1]):
                return True
            if names and is_sensitive_name(names[-1], is_directory=os.path.isdir(real_path)):
                return True
        return _get_file_id(real_path) in self._credential_file_ids or has_private_key(real_path)

    @cached_property
    def _credential_file_ids(self) -> set[tuple[int, int]]:
        """The device and inode of each credential file in the root, which may be a link to a file of any name."""
        with suppress(OSError):
            paths = (self.root / name for name in os.listdir(self.root) if is_credential_name(name))
            return {file_id for path in paths if (file_id := _get_file_id(path))}
        return set()

    def _is_protected(self, real_path: Path) -> bool:
        if self._data_directory and _is_inside(real_path, self._data_directory):
            return True
        # The workspace's .env may be a link, hard or symbolic, to a file of any name.
        with suppress(OSError):
            return real_path.samefile(self.root / ".env")
        return False


def _is_inside(path: Path, directory: Path) -> bool:
    # A search checks every file, and `Path.is_relative_to` builds an object for each ancestor.
    return path.parts[: len(directory.parts)] == directory.parts


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        file_stat = path.stat()
    except OSError:
        return None
    return file_stat.st_dev, file_stat.st_ino


def _is_env_file(path: Path) -> bool:
    name = path.name.lower()
    return (name in (".env", ".envrc") or name.startswith(".env.")) and name not in _SAMPLE_ENV_FILES
