"""`Poller`: detects the writes of other processes by polling the store."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from perdure_flow.background_tasks import start_background_task
from perdure_store.outages import describe_error

_log = logging.getLogger("perdure")


class Poller:
    """Calls `poll` every `interval_seconds`, for as long as it returns True to say that it has listeners."""

    def __init__(self, poll: Callable[[], Awaitable[bool]], interval_seconds: float) -> None:
        self._poll = poll
        self._interval_seconds = interval_seconds
        self._task: asyncio.Task[None] | None = None
        self._poll_due = asyncio.Event()
        self._should_continue = False
        self._is_stopped = False

    def start(self) -> None:
        self._should_continue = True
        if not self._is_stopped and (self._task is None or self._task.done()):
            self._task = start_background_task(self._run(), f"poller of {self._poll.__qualname__}")

    def poll_now(self) -> None:
        """Start the next poll without waiting for the interval."""
        self._poll_due.set()
        self.start()

    def stop(self) -> None:
        self._is_stopped = True
        if self._task is not None:
            self._task.cancel()

    async def _run(self) -> None:
        last_error_message = None
        while self._should_continue:
            timer = asyncio.get_running_loop().call_later(self._interval_seconds, self._poll_due.set)
            await self._poll_due.wait()
            timer.cancel()
            self._poll_due.clear()
            self._should_continue = False  # `start` may set it again during the poll.
            try:
                if await self._poll():
                    self._should_continue = True
                last_error_message = None
            except Exception as error:
                self._should_continue = True
                message = describe_error(error)
                if message != last_error_message:
                    _log.warning("could not read the store: %s", message)
                last_error_message = message
