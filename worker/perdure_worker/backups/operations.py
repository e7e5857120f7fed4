"""Backup of a data directory while it is in use, and restore from a backup. These functions block."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from perdure_flow.data_directories import create_private_directory
from perdure_flow.errors import Conflict, NotFound, SetupError, UsageError
from perdure_store.backup import copy_databases, prepare_restored_store
from perdure_store.engine import DATABASE_URL_VARIABLE
from perdure_store.outages import describe_error
from perdure_worker.backups.archive import (
    STORE_FILE,
    TEMPORAL_FILE,
    extract_archive,
    is_backup_archive,
    is_backup_file_name,
    write_archive,
)
from perdure_worker.settings import Settings

_SMALL_FILE_PATTERNS = ("*.key", "tokens/*", "temporal/*")
# These describe a running process, or are copied through SQLite.
_EXCLUDED_PATTERNS = ("daemon.*", "*.lock", "*.log", "*.partial", "temporal.db*")
_STAGING_DIRECTORY = ".restoring"
_RESTORE_LOCK = ".restoring.lock"


@dataclass
class RestoreResult:
    backup_time: float
    unfinished_runs: list[str]
    unfinished_batches: list[str]
    revoked_tokens: list[str]


def create_backup(settings: Settings, path: Path) -> float:
    """Write a backup of the data directory to `path`, and return the time of the state that it contains."""
    _require_local_data(settings)
    home = settings.home
    try:
        if not (home / STORE_FILE).is_file():
            raise NotFound(f"the data directory {home} has no {STORE_FILE}, so there is nothing to back up")
        if path.exists() and not _is_replaceable(path):
            raise Conflict(f"{path} exists and is not a Perdure backup, so it is not replaced")
        path = path.resolve()
        with TemporaryDirectory(".partial", ".perdure-backup-", path.parent) as temporary_name:
            directory = Path(temporary_name)
            # A Temporal database that is still being created has no workflows, and its next start replaces it.
            has_temporal = (home / TEMPORAL_FILE).is_file() and not (home / "temporal/creating").exists()
            names = [TEMPORAL_FILE, STORE_FILE] if has_temporal else [STORE_FILE]
            backup_time = copy_databases(home, directory, names)
            names += _copy_small_files(home, directory, has_temporal)
            write_archive(directory / "backup.zip", directory, names, backup_time)
            (directory / "backup.zip").replace(path)
        _sync_directory(path.parent)
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"cannot back up {home} to {path}: {_describe_failure(error)}") from None
    return backup_time


def restore_backup(settings: Settings, path: Path, *, repeat_effects: bool, keep_tokens: bool) -> RestoreResult:
    """Restore the backup at `path` into the data directory, which must be empty or absent.

    Unless `repeat_effects` is true, each unfinished run asks for approval before its next side effect. Unless
    `keep_tokens` is true, the named tokens are revoked.
    """
    _require_local_data(settings)
    home = settings.home
    try:
        if not path.is_file():
            raise NotFound(f"there is no backup file {path}")
        with _stage_restore(home) as directory:
            manifest = extract_archive(path, directory)
            store = prepare_restored_store(
                directory, manifest.created, repeat_effects=repeat_effects, keep_tokens=keep_tokens
            )
    except (OSError, sqlite3.Error) as error:
        raise SetupError(f"cannot restore {path} into {home}: {_describe_failure(error)}") from None
    return RestoreResult(manifest.created, store.unfinished_runs, store.unfinished_batches, store.revoked_tokens)


def _is_replaceable(path: Path) -> bool:
    return path.is_file() and (path.stat().st_size == 0 or is_backup_archive(path))


def _require_local_data(settings: Settings) -> None:
    if settings.database_url is None and settings.cluster is None:
        return
    store_tool = "pg_dump and pg_restore" if settings.database_url else "sqlite3's .backup command"
    cause = (
        f"{DATABASE_URL_VARIABLE} names PostgreSQL" if settings.database_url else "Temporal's settings name a cluster"
    )
    raise UsageError(
        f"backup and restore are for the SQLite store with the embedded Temporal server, but {cause}. "
        f"Copy Temporal's database first, with that database's own tools, and then the store, with {store_tool}"
    )


def _copy_small_files(home: Path, directory: Path, has_temporal: bool) -> list[str]:
    names = []
    for path in sorted(path for pattern in _SMALL_FILE_PATTERNS for path in home.glob(pattern)):
        name = path.relative_to(home).as_posix()
        if any(path.match(pattern) for pattern in _EXCLUDED_PATTERNS) or not is_backup_file_name(name):
            continue
        if path.is_file() and (has_temporal or not name.startswith("temporal/")):
            create_private_directory((directory / name).parent)
            path.copy(directory / name)
            names.append(name)
    return names


@contextmanager
def _stage_restore(home: Path) -> Iterator[Path]:
    """Yield a staging directory whose contents move into `home` if the block succeeds.

    It is inside `home`, which may be a mount point and so cannot itself be replaced by a rename.
    """
    _require_empty(home)
    is_new = not home.exists()
    directory = create_private_directory(home) / _STAGING_DIRECTORY
    lock = FileLock(home / _RESTORE_LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise Conflict(f"another restore into {home} is in progress") from None
    try:
        shutil.rmtree(directory, ignore_errors=True)  # A restore that was killed leaves it behind.
        yield create_private_directory(directory)
        _require_empty(home)
        for entry in sorted(directory.iterdir(), key=lambda entry: entry.name == STORE_FILE):
            entry.rename(home / entry.name)
        _sync_directory(home)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        (home / _RESTORE_LOCK).unlink(missing_ok=True)
        lock.release()
        if is_new:
            with suppress(OSError):
                home.rmdir()  # It succeeds only if nothing was restored.


def _require_empty(home: Path) -> None:
    names = {entry.name for entry in home.iterdir()} if home.exists() else set()
    names -= {_STAGING_DIRECTORY, _RESTORE_LOCK, "lost+found"}
    if names:
        raise Conflict(
            f"the data directory {home} is not empty (it has {min(names)}). "
            "Run `perdure down` and move the directory away, or set PERDURE_HOME to another"
        )


def _sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _describe_failure(error: Exception) -> str:
    return error.strerror if isinstance(error, OSError) and error.strerror else describe_error(error)
