"""`WorkerHeartbeatRepository`: which shared task queues have a worker.

Temporal cannot answer that: it lists a dead worker for minutes, and may itself be down.
"""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy import text

from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import SetupError
from perdure_store.database import Database, Write

HEARTBEAT_TIMEOUT_SECONDS = 15
"""A worker that has sent no heartbeat for this long is considered dead."""
_HEARTBEAT_INTERVAL_SECONDS = 3
_RETENTION_SECONDS = 3600
# Times come from the database's clock, since the clocks of its clients may differ.
_SQLITE_NOW = "(julianday('now') - 2440587.5) * 86400"
_POSTGRESQL_NOW = "extract(epoch FROM clock_timestamp())"
_log = logging.getLogger("perdure")


class WorkerHeartbeatRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._now_sql = _SQLITE_NOW if database.is_sqlite else _POSTGRESQL_NOW

    @asynccontextmanager
    async def send_heartbeats(self, queue: str) -> AsyncIterator[None]:
        """Record that `queue` has a worker, until the block exits."""
        row = {"id": uuid.uuid4().hex, "queue": queue}
        upsert_heartbeat = text(
            f"INSERT INTO workers VALUES (:id, :queue, {self._now_sql})"
            " ON CONFLICT (id) DO UPDATE SET seen = excluded.seen"
        )
        delete_heartbeats = text(f"DELETE FROM workers WHERE id = :id OR seen < {self._now_sql} - {_RETENTION_SECONDS}")
        await self._database.write([(upsert_heartbeat, row)], durable=False)
        task = start_background_task(self._repeat_write((upsert_heartbeat, row)), f"heartbeat of task queue {queue}")
        try:
            yield
        finally:
            task.cancel()
            self._database.schedule_write([(delete_heartbeats, row)], within_seconds=0)

    async def list_served_queues(self) -> set[str]:
        """Return the task queues that have a live worker."""
        query = text(f"SELECT DISTINCT queue FROM workers WHERE seen > {self._now_sql} - {HEARTBEAT_TIMEOUT_SECONDS}")
        return set(await self._database.fetch_scalars(query))

    async def _repeat_write(self, write: Write) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            try:
                await self._database.write([write], durable=False)
            except SetupError as error:
                _log.warning("%s", error)
