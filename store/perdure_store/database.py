"""`Database`: reads and grouped commits, executed off the event loop."""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from pydantic_core import from_json
from sqlalchemy import Connection, Engine, Executable, Row, select
from sqlalchemy.exc import DBAPIError

from perdure_flow.surrogates import serialize_json
from perdure_store import outages
from perdure_store.outages import OutageTracker, StoreUnavailable, describe_error, is_transient
from perdure_store.writer import Job, Write, Writer

__all__ = ["Cipher", "Database", "ResultRow", "StoreUnavailable", "Write"]

type ResultRow = Row[*tuple[Any, ...]]
"""An untyped row, which a repository converts before returning it."""

MAX_IN_LIST_LENGTH = 5000
"""The number of values to bind in one `IN` list."""
_READER_THREAD_COUNT = 4


class Cipher(Protocol):
    def encrypt(self, data: bytes) -> bytes: ...
    def decrypt(self, data: bytes) -> bytes: ...


class Database:
    """Executes the repositories' statements. `get_final_writes` and `on_commit` are passed to the `Writer`.

    During an outage, each operation is retried for `OUTAGE_SECONDS` and then raises StoreUnavailable.
    """

    def __init__(
        self,
        engine: Engine,
        cipher: Cipher | None,
        *,
        get_final_writes: Callable[[], Sequence[Write]],
        on_commit: Callable[[], None],
    ) -> None:
        self.engine = engine
        self.is_sqlite = engine.dialect.name == "sqlite"
        self._writer = Writer(engine, get_final_writes=get_final_writes, on_commit=on_commit)
        self._cipher = cipher
        self._is_closing = False
        self._read_executor = ThreadPoolExecutor(_READER_THREAD_COUNT, "perdure-reader")
        self._read_outage = OutageTracker("read")
        self._inline_connection: Connection | None = None
        if self.is_sqlite:
            self._inline_connection = engine.connect()
            # This connection is used on the event loop, so it must never wait for a lock.
            self._inline_connection.exec_driver_sql("PRAGMA busy_timeout = 0")

    def encrypt(self, data: bytes) -> bytes:
        return self._cipher.encrypt(data) if self._cipher else data

    def decrypt(self, data: bytes) -> bytes:
        return self._cipher.decrypt(data) if self._cipher else data

    def encode_json(self, value: Any) -> bytes | None:
        """Serialize and encrypt `value` for a LargeBinary column. None becomes NULL."""
        return None if value is None else self.encrypt(serialize_json(value))

    def decode_json(self, data: bytes | None) -> Any:
        """Decrypt and parse a LargeBinary column. NULL becomes None."""
        return None if data is None else from_json(self.decrypt(data))

    async def read[T](self, callback: Callable[[Connection], T]) -> T:
        """Call `callback` with a connection on a reader thread, and return its result."""
        deadline = time.monotonic() + outages.OUTAGE_SECONDS
        loop = asyncio.get_running_loop()
        while not self._is_closing:
            start_time = time.monotonic()
            try:
                result = await loop.run_in_executor(self._read_executor, self._call_with_connection, callback)
            except DBAPIError as error:
                if not is_transient(error):
                    raise
                if time.monotonic() > deadline:
                    raise StoreUnavailable(f"the store is unavailable: {describe_error(error)}") from None
                await asyncio.sleep(self._read_outage.record_failure(error, start_time))
            else:
                self._read_outage.record_success()
                return result
        raise StoreUnavailable("the store is closed")

    async def fetch_all(self, query: Executable, **parameters: Any) -> Sequence[ResultRow]:
        return await self.read(lambda connection: connection.execute(query, parameters).all())

    async def fetch_all_as[T](self, row_class: Callable[..., T], query: Executable, **parameters: Any) -> list[T]:
        """Return the rows of `query` as instances of `row_class`, whose fields must be in the order of the columns."""
        return [row_class(*row) for row in await self.fetch_all(query, **parameters)]

    async def fetch_scalars(self, query: Executable, **parameters: Any) -> list[Any]:
        """Return the first column of each row of `query`."""
        return await self.read(lambda connection: list(connection.scalars(query, parameters)))

    async def fetch_one(self, query: Executable, **parameters: Any) -> ResultRow | None:
        """Return the first row of `query`, which must be a lookup by key, or None.

        With SQLite it runs on the event loop, since the lookup takes less time than passing it to a thread.
        """
        await asyncio.sleep(0)
        if self._inline_connection is not None and not self._is_closing:
            try:
                return self._inline_connection.execute(query, parameters).first()
            except DBAPIError as error:
                if not is_transient(error):
                    raise
        return await self.read(lambda connection: connection.execute(query, parameters).first())

    async def write(self, writes: Iterable[Write], *, durable: bool = True, survives_outage: bool = False) -> None:
        """Commit `writes`. Unless `durable`, they survive a killed process, but perhaps not a power failure.

        With `survives_outage`, they are retried through an outage of any length, even if the caller is cancelled.
        """
        await self._writer.submit(Job(list(writes), durable=durable, survives_outage=survives_outage))

    async def transact[T](self, callback: Callable[[Connection], T], writes: Iterable[Write] = ()) -> T:
        """Execute `writes` and then `callback` in one durable transaction, and return the callback's result.

        `callback` runs on another thread, and runs again if its transaction is retried.
        """
        result: T = await self._writer.submit(Job(list(writes), callback, durable=True))
        return result

    async def transact_urgently[T](self, callback: Callable[[Connection], T]) -> T:
        """Like `transact`, with the lowest latency. It may be committed before writes that were submitted earlier."""
        result: T = await self._writer.submit_urgent(Job([], callback, durable=True))
        return result

    def schedule_write(self, writes: Sequence[Write] = (), *, within_seconds: float = 0.05) -> None:
        """Commit `writes` with the next transaction. A failure is only logged, so this is for display data."""
        self._writer.schedule(writes, within_seconds)

    async def check_available(self) -> None:
        """Return once the database can be read and written. It changes nothing."""
        await self.fetch_all(select(1))
        await self.write((), durable=False)

    async def close(self) -> None:
        await self._writer.close()
        self._is_closing = True
        self._read_executor.shutdown(cancel_futures=True)
        if self._inline_connection is not None:
            self._inline_connection.close()
        self.engine.dispose()

    def _call_with_connection[T](self, callback: Callable[[Connection], T]) -> T:
        with self.engine.connect() as connection:
            return callback(connection)
