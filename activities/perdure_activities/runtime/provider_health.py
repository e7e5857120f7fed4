"""`ProviderHealth`: evidence of whether a provider serves other requests, from recent calls or from a probe."""

import asyncio
import time
from collections.abc import Callable, Hashable
from dataclasses import replace

from cachetools import LRUCache

from perdure_flow.errors import StepError
lazy from perdure_activities.models import ModelError, ModelRequest, ModelUsage, send_model_request
lazy from perdure_activities.runtime.metrics import record_model_call

PROVIDER_ERROR_TYPES = ("auth", "quota", "unavailable", "rate_limit", "timeout", "bad_request")
"""The errors that a probe gets if the provider, the account or the model's settings are at fault."""
_EVIDENCE_SECONDS = 1.5
"""How long a failed call waits for another call to succeed, before it sends a probe."""
_EVIDENCE_POLL_SECONDS = 0.05
_UNSTABLE_SECONDS = 300
_PROBE_INTERVAL_SECONDS = 0.3
_PROBE_TIMEOUT_SECONDS = 20
_MAX_TRACKED_PROVIDERS = 4096

UsageCallback = Callable[["ModelUsage"], None]


class ProviderHealth:
    """Tracks providers by a key of the caller's choice. A failed probe is sent up to `probe_attempts` times."""

    def __init__(self, probe_attempts: int = 1) -> None:
        self._probe_attempts = probe_attempts
        self._succeeded_at: LRUCache[Hashable, float] = LRUCache(_MAX_TRACKED_PROVIDERS)
        """The start time of the latest successful call."""
        self._recovered_at: LRUCache[Hashable, float] = LRUCache(_MAX_TRACKED_PROVIDERS)
        self._probes: dict[Hashable, asyncio.Task[str | None]] = {}

    def record_success(self, key: Hashable, started_at: float, *, has_recovered: bool = False) -> None:
        """Record a successful call. `has_recovered` means that an earlier attempt at it had failed."""
        self._succeeded_at[key] = max(self._succeeded_at.get(key, 0), started_at)
        if has_recovered:
            self._recovered_at[key] = started_at

    def has_succeeded_since(self, key: Hashable, timestamp: float) -> bool:
        return self._succeeded_at.get(key, 0) > timestamp

    def is_unstable(self, key: Hashable) -> bool:
        """Return whether a call has recently failed and then succeeded."""
        return time.time() < self._recovered_at.get(key, 0) + _UNSTABLE_SECONDS

    async def wait_for_success(self, key: Hashable) -> bool:
        """Return whether a call that starts from now on succeeds within `_EVIDENCE_SECONDS`."""
        started_at = time.time()
        while not self.has_succeeded_since(key, started_at) and time.time() < started_at + _EVIDENCE_SECONDS:
            await asyncio.sleep(_EVIDENCE_POLL_SECONDS)
        return self.has_succeeded_since(key, started_at)

    async def send_probe(self, key: Hashable, request: ModelRequest, on_usage: UsageCallback) -> str | None:
        """Return the error type of a one-line prompt to the model of `request`, or None. Callers share one probe."""
        if key not in self._probes:
            self._probes[key] = asyncio.create_task(_send_probes(request, self._probe_attempts, on_usage))
            self._probes[key].add_done_callback(lambda _: self._probes.pop(key))
        error_type = await asyncio.shield(self._probes[key])
        if error_type is None:
            self.record_success(key, time.time())
        return error_type


async def _send_probes(request: ModelRequest, attempt_count: int, on_usage: UsageCallback) -> str | None:
    """Send a minimal prompt until it gets no provider error, and return the last error type, or None on success."""
    probe = replace(
        request,
        config=request.config.model_copy(update={"timeout": _PROBE_TIMEOUT_SECONDS}),
        messages=[{"role": "user", "content": "Reply with the word OK."}],
        tools=(),
        schema=None,
        on_cancel=None,
    )
    error_type: str | None = None
    for attempt_index in range(attempt_count):
        if attempt_index > 0:
            await asyncio.sleep(_PROBE_INTERVAL_SECONDS)
        started_at = time.monotonic()
        usage: ModelUsage | None
        try:
            response = await send_model_request(probe)
            usage = response.usage
            error_type = None
        except StepError as error:
            usage = error.usage if isinstance(error, ModelError) else None
            error_type = error.type
        record_model_call(request.config.model or "", error_type or "ok", usage, time.monotonic() - started_at)
        if usage is not None:
            on_usage(usage)
        if error_type not in PROVIDER_ERROR_TYPES:
            break
    return error_type
