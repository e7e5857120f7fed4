"""`LazyResource`: a resource that is opened on first use."""

import asyncio
from collections.abc import Awaitable, Callable

from perdure_flow.errors import UsageError


class LazyResource[T]:
    """Awaits `open_resource` once, when the resource is first needed, and shares the result."""

    def __init__(self, open_resource: Callable[[], Awaitable[T]]) -> None:
        self._open_resource = open_resource
        self._lock = asyncio.Lock()
        self._resource: T | None = None
        self._can_open = True

    async def get(self) -> T:
        """Return the resource, opening it if necessary. Raise UsageError if it can no longer be opened."""
        if self._resource is not None:
            return self._resource
        if not self._can_open:
            raise UsageError("the client is closed")
        async with self._lock:
            if self._resource is None:
                self._resource = await self._open_resource()
            return self._resource

    def get_if_open(self) -> T | None:
        return self._resource

    def forbid_opening(self) -> None:
        self._can_open = False

    def detach(self) -> T | None:
        """Forget the resource, and return it for the caller to close."""
        resource = self._resource
        self._resource = None
        return resource
