"""Runs an asynchronous test against a store."""

import asyncio

from perdure_store.store import Store


def run_with_store(home, test, url=None):
    """Open a store, await `test(store)` and close the store."""

    async def run_test():
        store = await Store.open(home, url)
        try:
            return await asyncio.wait_for(test(store), 60)
        finally:
            await store.close()

    return asyncio.run(run_test())
