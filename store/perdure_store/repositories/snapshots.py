"""`SnapshotRepository`: the flow definitions that runs were started with, stored by digest."""

import time

from cachetools import TTLCache
from sqlalchemy import select

from perdure_store.database import Database
from perdure_store.repositories.blobs import STORED_DIGEST_TTL_SECONDS
from perdure_store.schema import build_upsert, snapshots

_MAX_CACHED_DIGESTS = 1000


class SnapshotRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._stored_digests: TTLCache[str, bool] = TTLCache(_MAX_CACHED_DIGESTS, STORED_DIGEST_TTL_SECONDS)

    async def save(self, digest: str, body: bytes) -> None:
        """Store a snapshot, unless this process has done so recently."""
        if digest not in self._stored_digests:
            row = {"digest": digest, "body": self._database.encrypt(body), "touched": time.time()}
            await self._database.write([(build_upsert(snapshots, "touched"), row)])
            self._stored_digests[digest] = True

    async def load(self, digest: str) -> bytes | None:
        bodies = await self._database.fetch_scalars(select(snapshots.c.body).where(snapshots.c.digest == digest))
        return self._database.decrypt(bodies[0]) if bodies else None
