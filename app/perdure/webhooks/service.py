"""`DeliveryService`: lists, shows and replays the deliveries of webhooks."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Self, get_args

from perdure.executions.ids import generate_id, is_printable_ascii, validate_id
from perdure.lazy_resource import LazyResource
from perdure.webhooks.records import DeliveryRecord, DeliverySummary, WebhookRecord
from perdure_flow.errors import Conflict, NotFound, UsageError, format_suggestion
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.deliveries import DeliveryFilter, DeliveryStatus, StoredDelivery
from perdure_store.store import Store
lazy from perdure.access.actors import build_action_write
lazy from perdure.webhooks.endpoints import list_endpoints
lazy from perdure.webhooks.requests import load_request
lazy from perdure_activities.runtime.services import Services

_RESTORED_REASON = "it was pending in a restored backup, and may have run since; replay it if it did not"


@dataclass(frozen=True)
class DeliveryService:
    _store: Store
    _activity_services: LazyResource[Services]
    _scope: str | None = None
    _flows: Collection[str] | None = None

    def restrict(self, scope: str, flows: Collection[str] | None) -> Self:
        """Return a service that sees only the triggers of `scope`, and of `flows` unless that is None."""
        return replace(self, _scope=scope, _flows=flows)

    async def list_webhooks(self) -> list[WebhookRecord]:
        """List the webhook triggers of the flows that `perdure serve` serves, or served last."""
        services = await self._activity_services.get()
        deployments = await self._store.deployments.list_all(self._scope)
        pending_counts = {
            scope: await self._store.deliveries.count_pending(scope) for scope in {item.scope for item in deployments}
        }
        return [
            WebhookRecord(
                flow=deployment.flow,
                trigger=endpoint.key.name,
                path=endpoint.path,
                url=endpoint.find_url(services),
                signature=endpoint.trigger.webhook.signature,
                pending_count=pending_counts[deployment.scope].get((deployment.flow, endpoint.key.name), 0),
                error=deployment.error,
            )
            for deployment in deployments
            if self._allows_flow(deployment.flow)
            for endpoint in list_endpoints(deployment.scope, await services.get_compiled_flow(deployment.snapshot))
        ]

    async def list_deliveries(
        self,
        *,
        flow: str | None = None,
        trigger: str | None = None,
        status: DeliveryStatus | None = None,
        limit: int = 50,
        before: str | None = None,
    ) -> list[DeliverySummary]:
        """List the deliveries of webhooks, newest first. `before` is the id of the last one of the previous page."""
        if status is not None and status not in get_args(DeliveryStatus):
            suggestion = format_suggestion(status, get_args(DeliveryStatus))
            raise UsageError(f"unknown status {truncate_for_message(status)!r}{suggestion}")
        if limit < 1:
            raise UsageError(f"limit must be at least 1, not {limit}")
        if not all(name.isprintable() for name in (flow, trigger) if name):
            return []
        flows = self._flows if flow is None else [flow] if self._allows_flow(flow) else []
        last_delivery = None if before is None else await self._get_delivery(before)
        delivery_filter = DeliveryFilter(self._scope, flows, trigger, status)
        deliveries = await self._store.deliveries.list_page(delivery_filter, limit, last_delivery)
        return [DeliverySummary(**_build_summary_fields(delivery)) for delivery in deliveries]

    async def get_record(self, id: str) -> DeliveryRecord:
        """Return a delivery with its headers, query and body."""
        delivery = await self._get_delivery(id)
        fields = _build_summary_fields(delivery)
        if delivery.request is None:
            return DeliveryRecord(**fields)
        request = await load_request(self._store, delivery)
        body = request.content.decode(errors="backslashreplace")
        return DeliveryRecord(**fields, headers=request.headers, query=request.query, body=body)

    async def replay(self, id: str, *, replay_id: str | None = None) -> DeliverySummary:
        """Queue a delivery's request again, as a new delivery, and return that.

        `perdure serve` applies the present flow's `when` and `inputs` to it, and starts a run even if its event has
        had one. Calls with the same `replay_id` create one delivery, which has that id.
        """
        validate_id("replay id", replay_id)
        original = await self._get_delivery(id)
        if replay_id is not None and (existing := await self._store.deliveries.get(replay_id)):
            if existing.replay_of != id:
                raise Conflict(f"the id {replay_id} is already in use; choose another")
            return DeliverySummary(**_build_summary_fields(existing))
        await self._check_replayable(original)
        now = time.time()
        replay = StoredDelivery(
            id=replay_id or generate_id(),
            scope=original.scope,
            flow=original.flow,
            trigger=original.trigger,
            status="pending",
            received=now,
            last_received=now,
            replay_of=id,
            event_id=original.event_id,
            request=original.request,
        )
        action_write = build_action_write(
            self._store, "replay_delivery", replay.flow, id, key=replay.id, replay=replay.id
        )
        await self._store.deliveries.insert_replay(replay, [action_write])
        return DeliverySummary(**_build_summary_fields(replay))

    async def _check_replayable(self, delivery: StoredDelivery) -> None:
        if delivery.request is None:
            raise Conflict(
                f"delivery {delivery.id} was rejected, so its request was not stored; resend it from its sender"
            )
        if delivery.status == "pending":
            raise Conflict(f"delivery {delivery.id} is still pending, and will start without a replay")
        webhooks = await self.restrict(delivery.scope, [delivery.flow]).list_webhooks()
        if delivery.trigger not in (webhook.trigger for webhook in webhooks):
            raise Conflict(f"the served flows no longer have the webhook {delivery.flow}/{delivery.trigger}")

    async def _get_delivery(self, delivery_id: str) -> StoredDelivery:
        delivery = await self._store.deliveries.get(delivery_id) if is_printable_ascii(delivery_id) else None
        if delivery is None or self._scope not in (None, delivery.scope) or not self._allows_flow(delivery.flow):
            raise NotFound(f"there is no delivery {truncate_for_message(delivery_id, MAX_IDENTIFIER_LENGTH)!r}")
        return delivery

    def _allows_flow(self, flow: str) -> bool:
        return self._flows is None or flow in self._flows


def _build_summary_fields(delivery: StoredDelivery) -> dict[str, Any]:
    fields = {name: getattr(delivery, name) for name in DeliverySummary.model_fields}
    fields["received"] = datetime.fromtimestamp(delivery.received, UTC)
    fields["last_received"] = datetime.fromtimestamp(delivery.last_received, UTC)
    if delivery.status == "held" and delivery.reason is None:
        fields["reason"] = _RESTORED_REASON
    return fields
