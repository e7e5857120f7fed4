"""`RateLimiterClient`: one process's tickets in the queue for rate-limited calls."""

import asyncio
import logging
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from pydantic_core import to_json

from perdure_flow.background_tasks import start_background_task
from perdure_store.database import Database
from perdure_store.outages import describe_error
from perdure_store.rate_limiter.queue import RateLimit, SyncRequest, SyncResponse, Ticket, sync_queue

_MIN_POLL_SECONDS = 0.05
_MAX_POLL_SECONDS = 0.5
_log = logging.getLogger("perdure")


class RateLimiterClient:
    """One background task synchronizes with the store for all calls of the process, however many are waiting."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._id = uuid.uuid4().hex
        self._active_tickets: dict[str, Ticket] = {}
        self._new_tickets: dict[str, Ticket] = {}
        self._released_tokens: dict[str, int] = {}
        self._start_futures: dict[str, asyncio.Future[float]] = {}
        self._sync_requested = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def acquire_ticket(
        self, limits: Sequence[RateLimit], owner: str, tokens: int, kind: object = None
    ) -> tuple[Ticket, asyncio.Future[float]]:
        """Return a ticket, which must be released, and a future of the `time.monotonic()` when its call may start."""
        ticket_id = f"{time.time_ns():x}{uuid.uuid4().hex[:16]}"
        ticket = Ticket(ticket_id, to_json(limits).decode(), owner, tokens, kind=kind)
        start_future = asyncio.get_running_loop().create_future()
        self._active_tickets[ticket_id] = ticket
        self._new_tickets[ticket_id] = ticket
        self._start_futures[ticket_id] = start_future
        self._request_sync()
        return ticket, start_future

    def adjust_estimates(self, kind: object, token_delta: int) -> None:
        """Add `token_delta` to the estimate of each waiting ticket of this `kind`."""
        for ticket_id in self._start_futures:
            ticket = self._active_tickets[ticket_id]
            if ticket.kind == kind:
                ticket.tokens = max(ticket.tokens + token_delta, 1)
                self._new_tickets[ticket_id] = ticket

    def release_ticket(self, ticket: Ticket, used_tokens: int) -> None:
        del self._active_tickets[ticket.id]
        self._new_tickets.pop(ticket.id, None)
        self._start_futures.pop(ticket.id, None)
        self._released_tokens[ticket.id] = used_tokens
        self._request_sync()

    def _request_sync(self) -> None:
        self._sync_requested.set()
        if self._task is None or self._task.done():
            self._task = start_background_task(self._sync_while_active(), "rate limit queue")

    async def _sync_while_active(self) -> None:
        while self._active_tickets or self._released_tokens:
            self._sync_requested.clear()
            response = await self._sync_once()
            self._resolve_start_futures(response)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._get_poll_seconds(response)):
                    await self._sync_requested.wait()

    async def _sync_once(self) -> SyncResponse:
        request = SyncRequest(
            self._id, list(self._active_tickets.values()), list(self._new_tickets.values()), self._released_tokens
        )
        self._new_tickets = {}
        self._released_tokens = {}
        try:
            return await self._database.transact(partial(sync_queue, request=request))
        except Exception as error:
            self._fail_start_futures(error)
            if self._active_tickets:
                self._released_tokens |= request.released_tokens
            return SyncResponse({}, _MAX_POLL_SECONDS)

    def _get_poll_seconds(self, response: SyncResponse) -> float:
        if not self._active_tickets:
            return 0
        if not self._start_futures:
            return _MAX_POLL_SECONDS
        return min(max(response.next_poll_seconds, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _resolve_start_futures(self, response: SyncResponse) -> None:
        now = time.monotonic()
        for ticket_id, delay_seconds in response.start_delays.items():
            start_future = self._start_futures.pop(ticket_id, None)
            if start_future is not None and not start_future.done():
                self._active_tickets[ticket_id].started = True
                start_future.set_result(now + delay_seconds)

    def _fail_start_futures(self, error: Exception) -> None:
        _log.warning("could not synchronize with the rate limit queue: %s", describe_error(error))
        start_futures = self._start_futures
        self._start_futures = {}
        for start_future in start_futures.values():
            if not start_future.done():
                start_future.set_exception(error)
