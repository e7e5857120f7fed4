"""Cooperative cancellation. Cancelling coroutines instead would lose the results that arrive at the same moment."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure_workflows.runtime.errors import ExecutionCancelled


class CancellationToken:
    def __init__(self) -> None:
        self.is_cancelled = False
        self._callbacks: dict[object, Callable[[], object]] = {}

    def cancel(self) -> None:
        if not self.is_cancelled:
            self.is_cancelled = True
            for callback in list(self._callbacks.values()):
                callback()

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise ExecutionCancelled

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is cancelled before or during the block."""
        key = object()
        self._callbacks[key] = callback
        try:
            if self.is_cancelled:
                callback()
            yield
        finally:
            del self._callbacks[key]

    @contextmanager
    def create_child(self) -> Iterator[CancellationToken]:
        """Yield a token that is cancelled with this one, and can also be cancelled separately."""
        child = CancellationToken()
        with self.on_cancel(child.cancel):
            yield child

    async def wait_for(self, future: asyncio.Future[None]) -> None:
        """Wait until `future` is resolved. Raises ExecutionCancelled if the token is cancelled."""
        with self.on_cancel(lambda: resolve_future(future)):
            await future
        self.raise_if_cancelled()


def resolve_future(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
