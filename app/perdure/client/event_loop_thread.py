"""`EventLoopThread`: runs coroutines for synchronous code."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Iterator
from typing import Any

from perdure_flow.errors import UsageError

_THREAD_NAME = "perdure"
"""The executor of `python` nodes identifies this thread by its name."""


class EventLoopThread:
    """An event loop on a thread of its own, so that runs make progress between the caller's calls."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=_THREAD_NAME, daemon=True)
        self._thread.start()

    @property
    def is_closed(self) -> bool:
        return self._loop.is_closed()

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine` on the loop and return its result. Cancel it if the caller is interrupted."""
        if self.is_closed:
            coroutine.close()
            raise UsageError("the client is closed")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()

    def iterate[T](self, generator: AsyncGenerator[T]) -> Iterator[T]:
        """Yield the items of `generator`. If the caller stops early, the loop's finalizer hook closes it."""

        async def get_next_item() -> T:
            return await anext(generator)

        while True:
            try:
                item = self.run(get_next_item())
            except StopAsyncIteration:
                return
            yield item

    def close(self) -> None:
        self.run(self._loop.shutdown_asyncgens())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
