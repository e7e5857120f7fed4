"""The database operations of backing up and restoring a data directory. These functions block."""

import sqlite3
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import Connection, select, update
from sqlalchemy.exc import DBAPIError

from perdure_flow.data_directories import create_private_directory
from perdure_store.engine import SQLITE_FILE_NAME, open_engine
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.outages import describe_error
from perdure_store.repositories.deliveries import hold_pending_deliveries
from perdure_store.repositories.tokens import revoke_restored_tokens
from perdure_store.schema import batches, runs

_LOCK_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RestoredStore:
    unfinished_runs: list[str]
    unfinished_batches: list[str]
    revoked_tokens: list[str]


def copy_databases(home: Path, target_directory: Path, file_names: Sequence[str]) -> float:
    """Copy the SQLite databases `file_names` from `home` as they were at one instant, and return that time.

    Raises sqlite3.Error if a database cannot be read or is damaged.
    """
    with ExitStack() as stack:
        sources = {name: stack.enter_context(_connect(home / name)) for name in file_names}
        # A read transaction keeps its snapshot. The store takes no commit while they start, so they are consistent.
        with _connect(home / SQLITE_FILE_NAME) as write_lock:
            write_lock.execute("BEGIN IMMEDIATE")
            for source in sources.values():
                source.execute("BEGIN")
                source.execute("SELECT count(*) FROM sqlite_master").fetchall()
            backup_time = time.time()
        for name, source in sources.items():
            create_private_directory((target_directory / name).parent)
            with _connect(target_directory / name) as target:
                target.execute("PRAGMA synchronous = OFF")  # Only the archive has to reach the disk.
                source.backup(target)
                source.close()
                (check_result,) = target.execute("PRAGMA quick_check(1)").fetchone()
            if check_result != "ok":
                raise sqlite3.DatabaseError(f"{name} is damaged: {' '.join(check_result.split())}")
    return backup_time


def prepare_restored_store(
    directory: Path, backup_time: float, *, repeat_effects: bool, keep_tokens: bool
) -> RestoredStore:
    """Migrate the store that was extracted into `directory`, and return its unfinished runs and batches.

    Unless `repeat_effects`, they are marked so that each asks for approval before its next side effect. Unless
    `keep_tokens`, the named tokens are revoked. Raises SetupError if the store cannot be opened, and sqlite3.Error if
    it cannot be updated.
    """
    engine = open_engine(directory)
    try:
        with engine.begin() as connection:
            if not repeat_effects:
                _mark_restored(connection, backup_time)
            revoked_tokens = [] if keep_tokens else revoke_restored_tokens(connection)
            return RestoredStore(*_find_unfinished_work(connection), revoked_tokens)
    except DBAPIError as error:
        raise sqlite3.DatabaseError(describe_error(error)) from None
    finally:
        engine.dispose()


def _connect(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_SECONDS, autocommit=True))


def _mark_restored(connection: Connection, backup_time: float) -> None:
    connection.execute(update(runs).where(runs.c.finished.is_(None)).values(restored=backup_time))
    connection.execute(update(batches).where(HAS_UNFINISHED_ROWS).values(restored=backup_time))
    hold_pending_deliveries(connection)


def _find_unfinished_work(connection: Connection) -> tuple[list[str], list[str]]:
    run_query = select(runs.c.id).where(runs.c.finished.is_(None), runs.c.batch.is_(None)).order_by(runs.c.created)
    batch_query = select(batches.c.id).where(HAS_UNFINISHED_ROWS).order_by(batches.c.created)
    return list(connection.scalars(run_query)), list(connection.scalars(batch_query))
