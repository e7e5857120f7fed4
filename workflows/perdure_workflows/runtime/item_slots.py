"""The concurrency slots of a map. An item that only waits for a person gives its slot to another item."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

from perdure_workflows.runtime.cancellation import CancellationToken, resolve_future
from perdure_workflows.state import BodyState


class SlotPool:
    """Has `size` slots. `on_free_slot` is called when a waiting item releases one that no started item needs."""

    def __init__(self, size: int, on_free_slot: Callable[[], None]) -> None:
        self.held_count = 0
        self.on_free_slot = on_free_slot
        self.queue: dict[ItemSlot, None] = {}
        """The started items that need a slot again, in order. They take precedence over new items."""
        self._size = size

    @property
    def has_free_slot(self) -> bool:
        return self.held_count < self._size


class ItemSlot:
    """One item's use of its map's `pool`. A new item holds a slot. `parent` belongs to the enclosing map's item."""

    def __init__(self, pool: SlotPool, parent: ItemSlot | None, item_state: BodyState) -> None:
        self._pool = pool
        self._item_state = item_state
        self._parent = parent
        self._step_count = 0
        self._request_count = 0
        self._waiters: list[asyncio.Future[None]] = []
        pool.held_count += self._is_held

    @property
    def _is_held(self) -> bool:
        return not self._item_state.has_released_slot

    def _acquire(self) -> None:
        self._item_state.has_released_slot = False
        self._pool.held_count += 1
        self._pool.queue.pop(self, None)
        while self._waiters:
            resolve_future(self._waiters.pop(0))

    def release(self) -> None:
        """Release the slot if the item holds it, and give it to the first queued item."""
        if self._is_held:
            self._item_state.has_released_slot = True
            self._pool.held_count -= 1
            if self._pool.queue and self._pool.has_free_slot:
                next(iter(self._pool.queue))._acquire()

    @asynccontextmanager
    async def hold(self, token: CancellationToken) -> AsyncIterator[None]:
        """Wait until this item and the enclosing items have their slots, and keep those until the block ends."""
        self._step_count += 1
        try:
            if not self._is_held:
                await self._wait_for_slot(token)
            if self._parent is None:
                yield
            else:
                async with self._parent.hold(token):
                    yield
        finally:
            self._step_count -= 1
            self._release_if_waiting()

    @contextmanager
    def yield_to_other_items(self) -> Iterator[None]:
        """Until the block ends, release the slots of this item and the enclosing items whenever they run no step."""
        self._count_requests(1)
        try:
            yield
        finally:
            self._count_requests(-1)

    async def _wait_for_slot(self, token: CancellationToken) -> None:
        if self._pool.has_free_slot:
            self._acquire()
            return
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiters.append(waiter)
        self._pool.queue[self] = None
        await token.wait_for(waiter)

    def _count_requests(self, change: int) -> None:
        self._request_count += change
        self._release_if_waiting()
        if self._parent is not None:
            self._parent._count_requests(change)

    def _release_if_waiting(self) -> None:
        if self._step_count:
            return
        self._pool.queue.pop(self, None)
        if self._request_count and self._is_held:
            self.release()
            if self._pool.has_free_slot:
                self._pool.on_free_slot()
