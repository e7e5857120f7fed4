"""A watchdog that restarts the embedded Temporal server while a process is hosting runs."""

import asyncio
import logging
import time
from pathlib import Path

from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server

POLL_SECONDS = 0.5
PROBE_INTERVAL_SECONDS = 5.0
MAX_FAILED_PROBES = 3
_MAX_RETRY_DELAY_SECONDS = 5
_LOG_INTERVAL_SECONDS = 60

_log = logging.getLogger("perdure")


async def supervise_server(home: Path) -> None:
    """Restart the server of `home` whenever it exits or fails its health checks. Runs until cancelled."""
    watchdog = _Watchdog(home)
    delay_seconds = POLL_SECONDS
    next_log_time = 0.0
    while True:
        await asyncio.sleep(delay_seconds)
        try:
            await watchdog.check_server()
        except Exception as error:
            if time.monotonic() >= next_log_time:
                next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
                is_unexpected = not isinstance(error, SetupError)
                _log.warning("Temporal cannot be restarted yet; retrying: %s", error, exc_info=is_unexpected)
            delay_seconds = min(delay_seconds * 2, _MAX_RETRY_DELAY_SECONDS)
        else:
            delay_seconds = POLL_SECONDS
            next_log_time = 0.0


class _Watchdog:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._last_server: temporal_server.ServerInfo | None = None
        self._is_down = False
        self._failed_probe_count = 0
        self._next_probe_time = time.monotonic() + PROBE_INTERVAL_SECONDS

    async def check_server(self) -> None:
        server = temporal_server.find_running(self._home)
        if server is None:
            self._log_outage("has exited")
            server = await asyncio.to_thread(temporal_server.ensure_running, self._home)
        if self._is_down:
            self._is_down = False
            _log.warning("Temporal is running again.")
        previous_server = self._last_server or server
        self._last_server = server
        if server.pid != previous_server.pid:
            self._failed_probe_count = 0
        if server.address != previous_server.address:
            _log.error(
                "Temporal changed its port because another program is using %s. Restart this process.",
                previous_server.address,
            )
        if time.monotonic() >= self._next_probe_time:
            await self._probe_server(server)

    async def _probe_server(self, server: temporal_server.ServerInfo) -> None:
        is_healthy = await asyncio.to_thread(temporal_server.is_healthy, self._home)
        self._next_probe_time = time.monotonic() + PROBE_INTERVAL_SECONDS
        self._failed_probe_count = 0 if is_healthy else self._failed_probe_count + 1
        if self._failed_probe_count >= MAX_FAILED_PROBES:
            self._log_outage(f"failed {MAX_FAILED_PROBES} health checks in a row")
            await asyncio.to_thread(temporal_server.kill_server, self._home, server)

    def _log_outage(self, reason: str) -> None:
        if not self._is_down:
            self._is_down = True
            _log.warning("Temporal %s, and will be restarted. %s", reason, temporal_server.describe_failure(self._home))
