"""`WebhookReceiver`: verifies a request, drops it if it is a duplicate, and stores it. It never calls Temporal."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterable
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

from perdure.executions.ids import generate_id
from perdure.triggers.deployments import DeploymentWatcher
from perdure.triggers.keys import TriggerKey
from perdure.webhooks.dispatcher import DeliveryDispatcher
from perdure.webhooks.endpoints import Endpoint, find_endpoint, list_endpoints
from perdure.webhooks.evaluation import evaluate_request
from perdure.webhooks.metrics import count_outcome
from perdure.webhooks.rate_limit import TokenBucket
from perdure.webhooks.rejections import RejectionLog
from perdure.webhooks.requests import MAX_BODY_BYTES, WebhookRequest
from perdure.webhooks.schemes import Acknowledgement, SignatureError
from perdure_activities.runtime.services import Services
from perdure_flow.definition.webhook_trigger import DEFAULT_RATE_LIMIT
from perdure_flow.errors import NotFound, SetupError
from perdure_store.repositories.deliveries import StoredDelivery, StoredWebhookRequest

MAX_PENDING_DELIVERIES = 100_000
READ_TIMEOUT_SECONDS = 30
BYTES_PER_REQUEST = 25_000
"""For the rate limit, a larger body counts as several requests."""
_MAX_BUFFER_BYTES = 100_000
_RETRY_AFTER_SECONDS = 60
_logger = logging.getLogger("perdure")


class RequestRejected(Exception):
    """A request gets an error response, and is not stored."""

    def __init__(self, status_code: int, message: str, retry_after_seconds: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.retry_after_seconds = retry_after_seconds


class WebhookReceiver:
    def __init__(self, deployments: DeploymentWatcher, services: Services, dispatcher: DeliveryDispatcher) -> None:
        self._deployments = deployments
        self._services = services
        self._store = services.store
        self._dispatcher = dispatcher
        self._rejections = RejectionLog(self._store.deliveries)
        self._endpoints: dict[tuple[str, str], Endpoint] = {}
        deployments.subscribe(self._clear_endpoint_cache)
        self._verified_buckets: defaultdict[TriggerKey, TokenBucket] = defaultdict(TokenBucket)
        self._unverified_buckets: defaultdict[TriggerKey, TokenBucket] = defaultdict(TokenBucket)

    async def watch_secrets(self) -> None:
        """Log each unusable secret at start, and after an edit that introduces one. It runs until cancelled."""
        has_changed = asyncio.Event()
        self._deployments.subscribe(has_changed.set)
        logged_messages: list[str] = []
        while True:
            has_changed.clear()
            with suppress(SetupError):  # The store logs its own outage.
                messages = await self._list_secret_warnings()
                for message in messages:
                    if message not in logged_messages:
                        _logger.warning("%s", message)
                logged_messages = messages
            await has_changed.wait()

    async def receive(
        self,
        flow_name: str,
        trigger_name: str,
        headers: dict[str, str],
        query: dict[str, Any],
        chunks: AsyncIterable[bytes],
    ) -> Acknowledgement:
        """Return the response after the delivery is committed. Raises NotFound or RequestRejected."""
        endpoint = await self._get_endpoint(flow_name, trigger_name)
        secrets, secret_errors = endpoint.read_secrets(self._services)
        if not secrets:
            self._rejections.record(endpoint.key, "; ".join(secret_errors))
            raise RequestRejected(503, "the webhook has no usable secret; see the server's log", _RETRY_AFTER_SECONDS)
        try:
            request = WebhookRequest(headers, query, await _read_body(headers, chunks))
            if response := endpoint.scheme.answer_probe(request, secrets):
                return response
            self._verify_signature(endpoint, request, secrets)
            self._check_capacity(endpoint, request)
        except RequestRejected as rejection:
            self._rejections.record(endpoint.key, str(rejection))
            raise
        return await self._store_delivery(endpoint, request.remove_credentials(secrets))

    async def _get_endpoint(self, flow_name: str, trigger_name: str) -> Endpoint:
        """Return the endpoint. It is cached until a deployment changes, so that a request waits for no compilation."""
        endpoints = self._endpoints  # If a change replaces it during the lookup, the stale result is discarded.
        if (flow_name, trigger_name) not in endpoints:
            endpoint = await find_endpoint(self._deployments, flow_name, trigger_name)
            if endpoint is None:
                raise NotFound("there is no webhook at this path")
            endpoints[flow_name, trigger_name] = endpoint
        return endpoints[flow_name, trigger_name]

    def _clear_endpoint_cache(self) -> None:
        self._endpoints = {}

    def _verify_signature(self, endpoint: Endpoint, request: WebhookRequest, secrets: list[str]) -> None:
        try:
            endpoint.scheme.verify(request, secrets)
        except SignatureError as error:
            delay_seconds = self._unverified_buckets[endpoint.key].try_acquire(DEFAULT_RATE_LIMIT)
            raise RequestRejected(429 if delay_seconds else 401, str(error), delay_seconds or None) from None

    def _check_capacity(self, endpoint: Endpoint, request: WebhookRequest) -> None:
        if self._dispatcher.get_pending_count(endpoint.key) >= MAX_PENDING_DELIVERIES:
            message = f"the trigger has reached the limit of {MAX_PENDING_DELIVERIES:,} pending deliveries"
            raise RequestRejected(429, message, _RETRY_AFTER_SECONDS)
        rate_limit = endpoint.trigger.rate_limit
        cost = max(len(request.content) / BYTES_PER_REQUEST, 1)
        if delay_seconds := self._verified_buckets[endpoint.key].try_acquire(rate_limit, cost):
            raise RequestRejected(
                429, f"the trigger's rate_limit of {rate_limit:g} per second is exceeded", delay_seconds
            )

    async def _store_delivery(self, endpoint: Endpoint, request: WebhookRequest) -> Acknowledgement:
        received = time.time()
        self._dispatcher.throttle.record_delivery()
        evaluation = await evaluate_request(endpoint, request)
        key = endpoint.key
        packer = self._store.blobs.create_packer()
        body_digest = packer.add_bytes(request.content)
        delivery = StoredDelivery(
            id=generate_id(),
            scope=key.scope,
            flow=key.flow,
            trigger=key.name,
            status=evaluation.status,
            received=received,
            last_received=received,
            key=evaluation.compute_key(key, request),
            event_id=evaluation.short_event_id,
            reason=evaluation.reason,
            request=StoredWebhookRequest(headers=request.headers, query=request.query, body_digest=body_digest),
        )
        stored_id = await self._store.deliveries.insert_unless_duplicate(delivery, packer.build_writes())
        is_duplicate = stored_id != delivery.id
        count_outcome(key, "duplicate" if is_duplicate else delivery.status)
        if delivery.status == "pending" and not is_duplicate:
            self._dispatcher.wake(key)
        if delivery.status == "invalid":  # Also for a duplicate, since a kill may have prevented the first call.
            await endpoint.notify_failure(self._services, stored_id, delivery.reason)
        if evaluation.handshake_response is not None:
            return evaluation.handshake_response
        if endpoint.scheme.requires_empty_response:
            return Acknowledgement(200)
        if is_duplicate:
            return Acknowledgement(200, {"id": stored_id, "status": "duplicate"})
        return Acknowledgement(202, {"id": stored_id, "status": delivery.status})

    async def _list_secret_warnings(self) -> list[str]:
        messages = []
        for deployment in await self._deployments.list_all():
            for endpoint in list_endpoints(deployment.scope, deployment.compiled_flow):
                secrets, errors = endpoint.read_secrets(self._services)
                consequence = "ignores one of its secrets" if secrets else "rejects every request"
                messages += [f"the webhook {endpoint.path} {consequence}: {error}" for error in errors]
        return messages


async def _read_body(headers: dict[str, str], chunks: AsyncIterable[bytes]) -> bytes:
    """Return the body. A large one is buffered on disk, so that slow unverified uploads cannot fill the memory."""
    too_large = RequestRejected(413, f"the body is larger than the limit of {MAX_BODY_BYTES:,} bytes")
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    with SpooledTemporaryFile(_MAX_BUFFER_BYTES) as buffer:
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                async for chunk in chunks:
                    if buffer.tell() + len(chunk) > MAX_BODY_BYTES:
                        raise too_large
                    buffer.write(chunk)
        except TimeoutError:
            raise RequestRejected(408, f"the body did not arrive within {READ_TIMEOUT_SECONDS} s") from None
        buffer.seek(0)
        return buffer.read()
