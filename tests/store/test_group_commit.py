"""How the store groups writes into commits."""

import asyncio
import random

from sqlalchemy import event
from sqlalchemy.exc import DBAPIError

from support.stores import run_with_store


def test_concurrent_writes_share_transaction(tmp_path):
    async def test(store):
        commits = []
        event.listen(store.database.engine, "commit", commits.append)
        writes = [store.journal.build_stop_write("run", str(index)) for index in range(100)]
        await asyncio.gather(*(store.database.write([write]) for write in writes))
        assert len(commits) == 1

    run_with_store(tmp_path, test)


def test_write_returns_after_commit_despite_failing_neighbours(tmp_path):
    generator = random.Random(1)
    invalid_indexes = range(7, 300, 50)

    async def test(store):
        async def write_and_read(index):
            await asyncio.sleep(generator.random() / 20)
            run_id = None if index in invalid_indexes else "run"  # The column is NOT NULL.
            try:
                await store.database.write([store.journal.build_stop_write(run_id, str(index))])
            except DBAPIError:
                return "rejected"
            return ("run", str(index)) in await store.journal.list_stops()

        return await asyncio.gather(*map(write_and_read, range(300)))

    assert run_with_store(tmp_path, test) == ["rejected" if index in invalid_indexes else True for index in range(300)]
