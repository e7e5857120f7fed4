"""`EncryptionKeyRepository`: the names of the keys that the store has been written with.

They let a process that lacks the current key fail when it opens the store, and not at its first read.
"""

import asyncio
import time
from collections.abc import Sequence

from sqlalchemy import select

from perdure_store.database import Database
from perdure_store.schema import build_upsert, keys


class EncryptionKeyRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def register(self, key_names: Sequence[str]) -> bool:
        """Record the first of `key_names` as the store's newest key, unless it is recorded already.

        Return False, and record nothing, if `key_names` lacks the store's newest key.
        """
        return await asyncio.to_thread(self._register, key_names)

    def _register(self, key_names: Sequence[str]) -> bool:
        with self._database.engine.connect() as connection:
            stored_names = connection.scalars(select(keys.c.name).order_by(keys.c.adopted)).all()
            if stored_names and stored_names[-1] not in key_names:
                return False
            if key_names and key_names[0] not in stored_names:
                connection.execute(build_upsert(keys), {"name": key_names[0], "adopted": time.time()})
                connection.commit()
        return True
