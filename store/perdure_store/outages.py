"""Detection of database outages, and the backoff and logging of retries during one."""

import logging
import sqlite3
import time

from sqlalchemy.exc import DBAPIError

from perdure_flow.errors import SetupError

OUTAGE_SECONDS = 300
"""How long an operation is retried before it raises StoreUnavailable, unless it has `survives_outage` set."""
_TRANSIENT_SQLITE_CODES = frozenset(
    (
        sqlite3.SQLITE_BUSY,
        sqlite3.SQLITE_CANTOPEN,
        sqlite3.SQLITE_FULL,
        sqlite3.SQLITE_IOERR,
        sqlite3.SQLITE_LOCKED,
        sqlite3.SQLITE_NOMEM,
        sqlite3.SQLITE_PROTOCOL,
    )
)
_TRANSIENT_SQLSTATES = (
    "08",  # connection exception
    "25006",  # read-only transaction, as during a failover
    "40",  # transaction rollback
    "53",  # insufficient resources
    "55P03",  # lock not available
    "57",  # operator intervention
    "58",  # system error
)
_MIN_RETRY_SECONDS = 0.02
_MAX_RETRY_SECONDS = 1
FIRST_LOG_SECONDS = 2
"""A shorter outage is ordinary contention between processes, and is not logged."""
_LOG_INTERVAL_SECONDS = 60
_log = logging.getLogger("perdure")


class StoreUnavailable(SetupError):
    """The database is unreachable, locked, full or closed."""


def is_transient(error: object) -> bool:
    """Return whether `error` comes from the state of the database, so that the same statement can succeed later."""
    if not isinstance(error, DBAPIError):
        return False
    if isinstance(error.orig, sqlite3.Error):
        # The low byte of an extended result code is its primary code.
        return getattr(error.orig, "sqlite_errorcode", 0) & 0xFF in _TRANSIENT_SQLITE_CODES
    if error.connection_invalidated:
        return True
    if sqlstate := getattr(error.orig, "sqlstate", None):
        return bool(sqlstate.startswith(_TRANSIENT_SQLSTATES))
    return error.statement is None  # A failure to connect has neither a SQLSTATE nor a statement.


def describe_error(error: BaseException) -> str:
    """Return the driver's message. SQLAlchemy's message includes the statement's parameters."""
    return str(error.orig if isinstance(error, DBAPIError) else error).strip()


class OutageTracker:
    """Tracks consecutive transient failures of one operation: `read` or `write`."""

    def __init__(self, operation: str) -> None:
        self._operation = operation
        self._start_time: float | None = None
        self._log_time: float | None = None

    def record_failure(self, error: BaseException, attempt_start_time: float) -> float:
        """Log `error` if a message is due, and return the seconds to wait before the next attempt."""
        now = time.monotonic()
        if self._start_time is None:
            self._start_time = attempt_start_time
        elapsed_seconds = now - self._start_time
        is_due = self._log_time is None or now - self._log_time >= _LOG_INTERVAL_SECONDS
        if is_due and elapsed_seconds >= FIRST_LOG_SECONDS:
            self._log_time = now
            message = "cannot %s the store (%s); retrying, %.0f s so far"
            _log.warning(message, self._operation, describe_error(error), elapsed_seconds)
        return min(max(elapsed_seconds / 2, _MIN_RETRY_SECONDS), _MAX_RETRY_SECONDS)

    def record_success(self) -> None:
        if self._start_time is not None and self._log_time is not None:
            _log.warning("can %s the store again, after %.0f s", self._operation, time.monotonic() - self._start_time)
        self._start_time = None
        self._log_time = None
