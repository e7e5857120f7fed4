"""The records of webhook triggers and their deliveries."""

from datetime import datetime
from typing import Any

from perdure.records import Record
from perdure_store.repositories.deliveries import DeliveryStatus


class WebhookRecord(Record):
    """A webhook trigger of a served flow."""

    flow: str
    trigger: str
    path: str
    """The path that the sender posts to."""
    url: str | None
    """The path under PERDURE_PUBLIC_URL, if that is set."""
    signature: str
    pending_count: int
    error: str | None
    """Why the flow's present file is invalid. Its last valid version is in use."""


class DeliverySummary(Record):
    id: str
    flow: str
    trigger: str
    status: DeliveryStatus
    """`held` means that it may have run already, and runs only if it is replayed."""
    reason: str | None
    """Why it has no run."""
    event_id: str | None
    """The sender's id of the event, in at most 200 characters."""
    run: str | None
    received: datetime
    last_received: datetime
    """When its latest duplicate was received."""
    duplicate_count: int
    """The further requests with its event id or, if it is rejected, with its reason in the same hour."""
    replay_of: str | None
    """The id of the delivery that this one repeats."""
    replayed_by: str | None
    """The id of its latest replay."""


class DeliveryRecord(DeliverySummary):
    """A delivery with its request. A rejected one has no request."""

    headers: dict[str, str] = {}
    """By lowercase name, without those that may contain a credential."""
    query: dict[str, Any] = {}
    body: str | None = None
    """The body as it was received. A byte that is not UTF-8 is shown as an escape, such as `\\xe9`."""
