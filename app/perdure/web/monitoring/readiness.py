"""`ReadinessProbe`, which checks whether a server can execute runs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from perdure.web.context import ServerContext
from perdure.web.monitoring.cached_result import CachedResult
from perdure_flow.errors import SetupError

type CheckName = Literal["store", "temporal", "worker", "shutdown"]

CHECK_NAMES: tuple[CheckName, ...] = ("store", "temporal", "worker", "shutdown")
CHECK_TIMEOUT_SECONDS = 3
CACHE_SECONDS = 1
_WATCH_INTERVAL_SECONDS = 30
_logger = logging.getLogger("perdure")


class ReadinessProbe:
    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._session = context.client.session
        self._errors = CachedResult(self._run_checks, CACHE_SECONDS)

    async def list_failed_checks(self) -> list[CheckName]:
        """Return within `CHECK_TIMEOUT_SECONDS`. The causes are only logged, because they may name a server."""
        if self._context.shutdown_event.is_set():
            return ["shutdown"]
        return list(await self._errors.get())

    async def log_changes(self) -> None:
        """Log each check that starts or stops failing, until cancelled."""
        previous_errors: dict[CheckName, str] = {}
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
            errors = await self._errors.get()
            for name in CHECK_NAMES:
                if name in errors and name not in previous_errors:
                    _logger.warning("not ready, because the %s check fails: %s", name, errors[name])
                elif name in previous_errors and name not in errors:
                    _logger.warning("the %s check passes again", name)
            previous_errors = errors

    async def _run_checks(self) -> dict[CheckName, str]:
        checks: dict[CheckName, Callable[[], Awaitable[None]]] = {
            "store": self._context.components.store.database.check_available,
            "temporal": self._check_temporal,
            "worker": self._check_worker,
        }
        errors = await asyncio.gather(*map(_find_error, checks.values()))
        return {name: error for name, error in zip(checks, errors, strict=True) if error is not None}

    async def _check_temporal(self) -> None:
        # The server's own loop makes the connection, which a check would abandon at its timeout.
        if self._session.lazy_host.get_if_open() is None:
            raise SetupError("there is no connection yet")
        await self._context.components.gateway.check_available()

    async def _check_worker(self) -> None:
        host = self._session.lazy_host.get_if_open()
        if host is None or not host.is_serving(self._session.settings.shared_queue or host.task_queue):
            raise SetupError("the worker or one of its background tasks is not running")


async def _find_error(check: Callable[[], Awaitable[None]]) -> str | None:
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_SECONDS):
            await check()
    except TimeoutError:
        return f"it did not respond within {CHECK_TIMEOUT_SECONDS} s"
    except Exception as error:
        return str(error)
    return None
