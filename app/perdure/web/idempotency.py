"""Matches a retried POST request to its first attempt, so that it does not start or approve anything twice.

A client marks a retry with the first attempt's `Idempotency-Key`. OpenAI's clients send no key, only the attempt's
number in `x-stainless-retry-count`, so their retries are matched by path and body.
"""

import hashlib
import hmac
import json
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

from fastapi import Depends, Header, Request

from perdure.executions.ids import generate_id
from perdure.web.access import TokenRevoked, get_caller
from perdure.web.dependencies import get_context
from perdure.web.errors import create_field_error
from perdure.web.streaming import was_interrupted
from perdure_flow.errors import PerdureError, SetupError

KEY_TTL_SECONDS = 7 * 24 * 3600
RETRY_WINDOW_SECONDS = 15 * 60
"""Counted from the end of an attempt. It exceeds the 10-minute default timeout of OpenAI's clients."""
_RANDOM_ID_BYTES = 16


class RequestAttempt:
    """One attempt of a POST request."""

    def __init__(self, request: Request, idempotency_key: str | None, retry_count: int | None) -> None:
        context = get_context(request)
        self._request = request
        self._repository = context.components.store.http_requests
        caller = get_caller(request)
        # Each named token has its own keys, so that it can neither detect nor occupy those of another.
        self._namespace = context.catalog.key if caller.token_digest is None else f"{context.catalog.key}/{caller.name}"
        self._idempotency_key = idempotency_key
        self._retry_count = retry_count or 0
        self._stored_id: str | None = None
        self.is_tracked = idempotency_key is not None or retry_count is not None
        """Whether the client sends a header that identifies its retries."""
        self.is_retry = False
        """Whether `resolve_target` found an earlier attempt."""

    async def resolve_id(self, requested_id: str | None = None) -> str | None:
        """Return the id of the run or batch to start or attach to. None lets the engine generate one."""
        if not self.is_tracked:
            return requested_id
        return await self.resolve_target(requested_id or generate_id())

    async def resolve_target(self, target: str) -> str:
        """Return the first attempt's `target`. It is committed before the route acts, so it survives a restart."""
        if not self.is_tracked:
            return target
        fingerprint = await self._compute_fingerprint()
        stored_request, self.is_retry = await self._repository.begin_attempt(
            self._generate_stored_id(),
            fingerprint=fingerprint,
            target=target,
            retry_count=self._retry_count,
            has_key=self._idempotency_key is not None,
            ttl_seconds=KEY_TTL_SECONDS,
        )
        if stored_request.fingerprint != fingerprint:
            message = "was already used for a request with another path or body; send a new key"
            raise create_field_error(message, "Idempotency-Key")
        self._stored_id = stored_request.id
        return stored_request.target

    async def has_first_state(self, state: object) -> bool:
        """Return whether `state`, which is JSON data, is what it was at the first attempt.

        A retry then repeats an attempt that had no effect, but does not end a later pause or pause resumed work.
        """
        digest = hashlib.sha256(json.dumps(state).encode()).hexdigest()
        return await self.resolve_target(digest) == digest

    async def record_end(self, *, has_response: bool) -> None:
        """Start the retry window. A request with an idempotency key keeps its original expiry."""
        if self._stored_id is None or self._idempotency_key is not None:
            return
        with suppress(SetupError):  # A stored request that stays open still matches a retry.
            await self._repository.end_attempt(
                self._stored_id, self._retry_count, has_response=has_response, ttl_seconds=RETRY_WINDOW_SECONDS
            )

    async def record_rejection(self) -> None:
        """Delete a rejected first attempt. It started nothing, so its key can be reused with a corrected body."""
        if self.is_retry:
            await self.record_end(has_response=True)
        elif self._stored_id is not None:
            with suppress(SetupError):
                await self._repository.delete_attempt(self._stored_id, self._retry_count)

    def _generate_stored_id(self) -> str:
        if self._idempotency_key is None:
            return secrets.token_hex(_RANDOM_ID_BYTES)
        return hashlib.sha256(f"{self._namespace} {self._idempotency_key}".encode()).hexdigest()

    async def _compute_fingerprint(self) -> str:
        """Return an HMAC of the path and body. A plain hash could expose a secret input in the body."""
        body = await self._request.json() if await self._request.body() else {}
        content = json.dumps([self._namespace, self._request.scope["path"], body], sort_keys=True)
        return hmac.new(self._request.app.state.token.encode(), content.encode(), "sha256").hexdigest()


async def _track_attempt(
    request: Request,
    idempotency_key: Annotated[
        str | None,
        Header(alias="Idempotency-Key", min_length=1, max_length=255, description="The same value on every retry."),
    ] = None,
    retry_count: Annotated[
        int | None, Header(alias="x-stainless-retry-count", ge=0, le=1_000_000, include_in_schema=False)
    ] = None,
) -> AsyncIterator[RequestAttempt]:
    attempt = RequestAttempt(request, idempotency_key, retry_count)
    try:
        yield attempt
    except Exception as error:
        if isinstance(error, PerdureError) and not isinstance(error, SetupError | TokenRevoked):
            await attempt.record_rejection()
        else:
            await attempt.record_end(has_response=False)
        raise
    await attempt.record_end(has_response=not was_interrupted(request))


AttemptDep = Annotated[RequestAttempt, Depends(_track_attempt)]
