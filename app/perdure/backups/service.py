"""Creating and restoring backups, for the client and the CLI. Neither opens the store."""

import os
from datetime import UTC, datetime
from pathlib import Path

from perdure.records import Record
lazy from perdure_worker.backups.operations import create_backup, restore_backup
lazy from perdure_worker.settings import Settings


class BackupRecord(Record):
    path: str
    created: datetime
    """The time of the state that the backup contains."""
    size_bytes: int


class RestoreRecord(Record):
    home: str
    created: datetime
    """The time of the state that was restored."""
    unfinished_runs: list[str]
    """The ids of the unfinished runs, excluding the rows of batches."""
    unfinished_batches: list[str]
    revoked_tokens: list[str]
    """The names of the backup's tokens, unless they were kept."""


def create_home_backup(settings: Settings, file: str | os.PathLike[str]) -> BackupRecord:
    """Write a backup of the data directory to `file`."""
    path = Path(file).expanduser().absolute()
    created = datetime.fromtimestamp(create_backup(settings, path), UTC)
    return BackupRecord(path=str(path), created=created, size_bytes=path.stat().st_size)


def restore_home_backup(
    settings: Settings, file: str | os.PathLike[str], repeat_effects: bool, keep_tokens: bool
) -> RestoreRecord:
    """Restore the backup `file` into the data directory, which must be empty."""
    path = Path(file).expanduser().absolute()
    result = restore_backup(settings, path, repeat_effects=repeat_effects, keep_tokens=keep_tokens)
    return RestoreRecord(
        home=str(settings.home),
        created=datetime.fromtimestamp(result.backup_time, UTC),
        unfinished_runs=result.unfinished_runs,
        unfinished_batches=result.unfinished_batches,
        revoked_tokens=result.revoked_tokens,
    )
