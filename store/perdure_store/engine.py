"""Creation of the SQLAlchemy engine for SQLite or PostgreSQL, and schema migration."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError
lazy from alembic import command
lazy from alembic.config import Config
lazy from alembic.util import CommandError

from perdure_flow.data_directories import create_private_directory
from perdure_flow.errors import SetupError
from perdure_store.outages import StoreUnavailable, is_transient
from perdure_store.schema import REVISION, metadata

DATABASE_URL_VARIABLE = "PERDURE_DATABASE_URL"
SQLITE_FILE_NAME = "store.db"
_MIGRATION_LOCK_ID = 0x70657264
_BUSY_TIMEOUT_SECONDS = 5
_MAINTENANCE_BUSY_TIMEOUT_SECONDS = 60
_LOCK_TIMEOUT_SECONDS = 4
_LOCK_NOT_AVAILABLE_SQLSTATE = "55P03"
_POSTGRESQL_CONNECTION_DEFAULTS = {
    "connect_timeout": 10,
    "application_name": "perdure",
    "client_encoding": "utf8",
    # Without these, a connection to a host that has vanished blocks until the operating system's timeout.
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}
# PostgreSQL's timeout for idle transactions misses one that stalls in the middle of a batch of statements.
_TERMINATE_STALLED_SESSIONS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
    " WHERE datname = current_database() AND usename = current_user AND application_name = 'perdure'"
    " AND wait_event IN ('ClientRead', 'ClientWrite')"
    f" AND state_change < now() - interval '{_LOCK_TIMEOUT_SECONDS - 1} s'"
    " AND pid IN (SELECT pid FROM pg_locks WHERE granted AND locktype IN ('advisory', 'transactionid'))"
)


def open_engine(home: Path, url: str | None = None) -> Engine:
    """Return an engine for PostgreSQL at `url`, or else for SQLite in `home`, with the schema migrated.

    Raises SetupError if the database or the data directory cannot be used, and StoreUnavailable if that may pass.
    """
    try:
        if url:
            engine = _create_postgresql_engine(url)
        else:
            engine = _create_sqlite_engine(create_private_directory(home) / SQLITE_FILE_NAME)
        with engine.connect() as connection:
            revision = _read_revision(connection)
        if revision != REVISION:
            with connect_for_maintenance(engine) as connection:
                _migrate_under_lock(connection, home)
    except DBAPIError as error:
        location = f" at {DATABASE_URL_VARIABLE}" if url else ""
        error_class = StoreUnavailable if is_transient(error) else SetupError
        raise error_class(f"cannot open the store{location}: {error.orig}") from None
    except OSError as error:
        raise SetupError(f"cannot use the data directory {home}: {error.strerror}") from None
    return engine


@contextmanager
def connect_for_maintenance(engine: Engine) -> Iterator[Connection]:
    """Open a connection with a longer SQLite busy timeout, for work that is not retried. It is not reused."""
    with engine.connect() as connection:
        try:
            if connection.dialect.name == "sqlite":
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_MAINTENANCE_BUSY_TIMEOUT_SECONDS * 1000}")
                connection.rollback()
            yield connection
        finally:
            connection.invalidate()


def run_migrations(connection: Connection) -> None:
    """Upgrade the schema to the latest revision. Raises SetupError if the stored revision is unknown."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
    try:
        command.upgrade(config, "head")
    except CommandError:
        raise SetupError("the store was written by a newer Perdure release; upgrade this installation") from None


def _create_sqlite_engine(path: Path) -> Engine:
    if not path.exists():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    url = make_url("sqlite://").set(database=str(path))
    engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT_SECONDS})

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        connection.execute("PRAGMA synchronous = FULL")

    return engine


def _create_postgresql_engine(url: str) -> Engine:
    try:
        parsed_url = make_url(url)
    except ArgumentError, ValueError:
        parsed_url = None
    if parsed_url is None or not parsed_url.drivername.startswith("postgres"):
        raise SetupError(f"{DATABASE_URL_VARIABLE} must have the form postgresql://user:password@host/database")
    options = {name: value for name, value in _POSTGRESQL_CONNECTION_DEFAULTS.items() if name not in parsed_url.query}
    try:
        engine = create_engine(parsed_url.set(drivername="postgresql+psycopg"), connect_args=options)
    except ImportError:
        raise SetupError("PostgreSQL requires Perdure's `cluster` extra") from None

    @event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        connection.execute(f"SET lock_timeout = '{_LOCK_TIMEOUT_SECONDS}s'")
        connection.commit()

    @event.listens_for(engine, "handle_error")
    def terminate_stalled_sessions(context: ExceptionContext) -> None:
        """After a lock timeout, end the sessions that stalled while holding a lock.

        A worker that froze in a transaction blocks all the others. If it resumes, it sends its writes again.
        """
        if getattr(context.original_exception, "sqlstate", None) == _LOCK_NOT_AVAILABLE_SQLSTATE:
            with suppress(DBAPIError), engine.connect() as connection:
                connection.execute(_TERMINATE_STALLED_SESSIONS)

    return engine


def _read_revision(connection: Connection) -> str | None:
    revision = None
    if connection.dialect.has_table(connection, "alembic_version"):
        revision = connection.scalar(text("SELECT version_num FROM alembic_version"))
    connection.rollback()
    return revision


def _migrate_under_lock(connection: Connection, home: Path) -> None:
    is_sqlite = connection.dialect.name == "sqlite"
    with FileLock(create_private_directory(home) / "store.lock"):
        if is_sqlite:
            # This lets pruning free disk space incrementally. It takes effect only in an empty file.
            connection.exec_driver_sql("PRAGMA auto_vacuum = INCREMENTAL")
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_ID})")
        if is_sqlite and not connection.dialect.get_table_names(connection):
            _create_schema(connection)
        else:
            run_migrations(connection)
        connection.commit()


def _create_schema(connection: Connection) -> None:
    """Create the schema that the migrations would, without Alembic.

    Importing Alembic would take a tenth of the time of a first run, and of `perdure test`.
    """
    metadata.create_all(connection, checkfirst=False)
    connection.exec_driver_sql("CREATE TABLE alembic_version (version_num VARCHAR(32) NOT NULL PRIMARY KEY)")
    connection.exec_driver_sql("INSERT INTO alembic_version VALUES (?)", (REVISION,))
