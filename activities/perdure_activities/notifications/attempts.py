"""Making one attempt at a notification, and recording its outcome."""

import asyncio
import logging
import random
import time
from contextlib import suppress

from prometheus_client import Counter

from perdure_activities.notifications.errors import DeliveryError
from perdure_activities.notifications.payloads import Payload, build_payload
from perdure_activities.notifications.routes import Destination, Route, validate_destination
from perdure_flow.definition.notifications import is_http_url
from perdure_flow.errors import UsageError
from perdure_store.repositories.notifications import StoredNotification
lazy from perdure_activities.notifications.apprise_sender import send_message
lazy from perdure_activities.notifications.http_sender import post_payload
lazy from perdure_activities.runtime.services import Services

ATTEMPT_TIMEOUT_SECONDS = 15
LEASE_SECONDS = 20
RETRY_PERIOD_SECONDS = 86_400
"""Counted from the first attempt, so that a notification does not expire while no process runs."""
_FIRST_DELAY_SECONDS = 0.5
_MAX_DELAY_SECONDS = 300
_MAX_DOUBLINGS = 16
_MAX_RETRY_AFTER_SECONDS = 3600
_attempt_counter = Counter("perdure_notification_attempts", "Attempts to deliver a notification.", ["outcome"])
_logger = logging.getLogger("perdure")


async def send_payload(
    route: Route, destination: Destination, message_id: str, payload: Payload, accepted_targets: list[str]
) -> None:
    """Send `payload` once. Raise DeliveryError unless the receiver accepts it within the timeout.

    `accepted_targets` is read and extended by `send_message`.
    """
    try:
        async with asyncio.timeout(ATTEMPT_TIMEOUT_SECONDS):
            if reason := await asyncio.to_thread(validate_destination, route.receiver, destination):
                raise DeliveryError(reason)
            if is_http_url(destination.url):
                await post_payload(destination, message_id, payload)
            else:
                await send_message(destination.url, payload, accepted_targets)
    except TimeoutError:
        raise DeliveryError(f"the receiver did not respond within {ATTEMPT_TIMEOUT_SECONDS} s") from None


async def attempt_delivery(
    services: Services, notification: StoredNotification, destination: Destination
) -> str | None:
    """Send a claimed notification unless it is obsolete. Return the error of an attempt that will be retried."""
    repository = services.store.notifications
    route = Route.from_dict(notification.body["route"])
    try:
        payload = await build_payload(
            services.store, notification, await _find_public_url(services, notification, route)
        )
        if payload is None:
            await repository.record_result(notification, "obsolete")
            return None
        accepted_targets = notification.body.setdefault("accepted_targets", [])  # Stored with the outcome.
        await send_payload(route, destination, notification.id, payload, accepted_targets)
    except asyncio.CancelledError:
        await _record_failure(services, notification, DeliveryError("the receiver had not responded at shutdown"))
        raise
    except DeliveryError as error:
        return await _record_failure(services, notification, error)
    except Exception as error:  # Its message may quote the URL.
        return await _record_failure(services, notification, DeliveryError(f"internal error: {type(error).__name__}"))
    _attempt_counter.labels("delivered").inc()
    await asyncio.shield(repository.record_result(notification, "delivered"))
    return None


def compute_backoff_seconds(attempt_count: int) -> float:
    delay_seconds = min(_FIRST_DELAY_SECONDS * 2.0 ** min(attempt_count - 1, _MAX_DOUBLINGS), _MAX_DELAY_SECONDS)
    return delay_seconds * random.uniform(0.75, 1)


async def _record_failure(services: Services, notification: StoredNotification, error: DeliveryError) -> str | None:
    repository = services.store.notifications
    now = time.time()
    if error.is_final or now > (notification.first_attempted or now) + RETRY_PERIOD_SECONDS:
        _attempt_counter.labels("failed").inc()
        await repository.record_result(notification, "failed", str(error))
        label = notification.body["route"]["label"]
        _logger.warning("the notification %s of %s to %s failed: %s", notification.id, notification.flow, label, error)
        return None
    _attempt_counter.labels("retried").inc()
    not_before = now + min(error.retry_after_seconds or 0, _MAX_RETRY_AFTER_SECONDS)
    due = max(now + compute_backoff_seconds(notification.attempts), not_before)
    await repository.schedule_retry(notification, str(error), due, not_before)
    return str(error)


async def _find_public_url(services: Services, notification: StoredNotification, route: Route) -> str | None:
    """Return the public URL that the notification was stored with, or else that of an owner, such as a later server."""
    public_url: str | None = notification.body["public_url"]
    if public_url is None and services.notification_dispatcher.resolver.is_owner(route):
        with suppress(UsageError):
            return await services.find_public_url(services.get_directory_environment(route.directory))
    return public_url
