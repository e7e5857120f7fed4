"""Building the JSON body of a notification, from its row and the present state of its run."""

import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from perdure_activities.notifications.notifier import MAX_TEXT_LENGTH
from perdure_activities.runtime.public_urls import format_run_url
from perdure_flow.compiler.site_lookup import strip_indexes
from perdure_flow.truncation import truncate_for_message
from perdure_store.repositories.notifications import OpenRequest, StoredNotification
from perdure_store.store import Store

type Payload = dict[str, Any]


async def build_payload(store: Store, notification: StoredNotification, public_url: str | None) -> Payload | None:
    """Return the body to send, or None if the pause or the wait that the notification reports has ended."""
    body = notification.body
    subject = notification.subject
    payload: Payload = {
        "type": notification.event,
        "timestamp": _format_time(notification.created),
        "run": {"id": subject, "flow": notification.flow, "status": body["status"], "error": body["error"]},
        "url": public_url and format_run_url(public_url, subject),
    }
    if notification.subject_type == "trigger":
        payload["run"]["id"] = None
        payload |= {"url": public_url and f"{public_url}/", "trigger": subject}
    elif notification.subject_type == "batch":
        payload["url"] = public_url and f"{public_url}/#/batches/{quote(subject, safe='')}"
        payload["batch"] = {"id": subject, **body.get("rows", {})}
    if notification.event == "paused":
        return {**payload, "reason": body["reason"]} if await _is_paused(store, notification) else None
    if notification.event in ("waiting", "reminder"):
        requests = await _list_open_requests(store, notification)
        if not requests:
            return None
        request = requests[0]
        payload |= {"request": await _describe_request(store, request), "request_count": len(requests)}
        payload["url"] = public_url and format_run_url(public_url, request.run, request.id)
    return payload


def build_test_payload(flow: str, public_url: str | None) -> Payload:
    run = {"id": None, "flow": flow, "status": None, "error": None}
    return {"type": "test", "timestamp": _format_time(time.time()), "run": run, "url": public_url and f"{public_url}/"}


async def _is_paused(store: Store, notification: StoredNotification) -> bool:
    if notification.subject_type == "run":
        run = await store.runs.get(notification.subject)
        return run is not None and run.status == "paused" and (run.epoch or 0) == notification.epoch
    batch = await store.batches.get(notification.subject)
    if batch is None or not (await store.batch_rows.get_progress(batch.id)).has_unfinished_rows:
        return False
    if notification.source_run is None and notification.topic is None:
        return batch.pause is not None and batch.epoch == notification.epoch
    return batch.pause is not None or bool((await store.batch_rows.count_by_status(batch.id)).paused)


async def _list_open_requests(store: Store, notification: StoredNotification) -> list[OpenRequest]:
    """Return the requests that the notification stands for and that are still open, oldest first."""
    requests = await store.notifications.list_open_requests(notification)
    if notification.subject_type == "batch" and notification.event == "waiting":
        return requests
    node = strip_indexes(notification.path or "")
    return [request for request in requests if strip_indexes(request.path) == node]


async def _describe_request(store: Store, open_request: OpenRequest) -> dict[str, Any]:
    """Describe a request. Its arguments are omitted, so that only those who can sign in see them."""
    request = await store.approval_requests.get(open_request.run, open_request.id)
    assert request is not None
    body = await store.blobs.unpack(store.database.decode_json(request.body))
    message = body.get("message")
    return {
        "id": request.id,
        "run": request.run,
        "node": request.path,
        "kind": body["kind"],
        "message": message and truncate_for_message(message, MAX_TEXT_LENGTH),
        "expires": body["expires"] and _format_time(body["expires"]),
    }


def _format_time(timestamp: float) -> str:
    return f"{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"
