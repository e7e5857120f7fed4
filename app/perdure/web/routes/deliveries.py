"""Routes for listing webhook triggers, and for inspecting and replaying their deliveries."""

from typing import Annotated

from fastapi import APIRouter, Depends, Query
from pydantic import Field

from perdure.records import Record
from perdure.triggers.keys import TriggerKey
from perdure.web.access import CallerDep, require_role
from perdure.web.dependencies import ContextDep
from perdure.web.idempotency import AttemptDep
from perdure.web.schemas import Name, RequestModel
from perdure.webhooks.records import DeliveryRecord, DeliverySummary, WebhookRecord
from perdure.webhooks.service import DeliveryService
from perdure_store.repositories.deliveries import DeliveryStatus

router = APIRouter(tags=["webhooks"])


class DeliveryQuery(RequestModel):
    flow: Name | None = None
    trigger: Name | None = None
    status: DeliveryStatus | None = None
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    before: Name | None = None
    """The `next` value of the previous page."""


class DeliveryPage(Record):
    deliveries: list[DeliverySummary]
    next: str | None


async def _provide_service(context: ContextDep, caller: CallerDep) -> DeliveryService:
    return context.components.deliveries.restrict(context.deployments.scope, caller.permissions.flows)


ServiceDep = Annotated[DeliveryService, Depends(_provide_service)]


@router.get("/webhooks", openapi_extra=require_role("viewer"))
async def list_webhooks(service: ServiceDep) -> list[WebhookRecord]:
    """List the webhook triggers of the served flows."""
    return await service.list_webhooks()


@router.get("/deliveries", openapi_extra=require_role("viewer"))
async def list_deliveries(query: Annotated[DeliveryQuery, Query()], service: ServiceDep) -> DeliveryPage:
    """List the deliveries of webhooks with their outcomes, newest first."""
    deliveries = await service.list_deliveries(**dict(query.model_copy(update={"limit": query.limit + 1})))
    page = deliveries[: query.limit]
    return DeliveryPage(deliveries=page, next=page[-1].id if len(deliveries) > query.limit else None)


@router.get("/deliveries/{id}", openapi_extra=require_role("viewer"))
async def get_delivery(id: str, service: ServiceDep) -> DeliveryRecord:
    """Return a delivery with its headers, query and body."""
    return await service.get_record(id)


@router.post("/deliveries/{id}/replay", status_code=201, openapi_extra=require_role("operator"))
async def replay_delivery(id: str, service: ServiceDep, context: ContextDep, attempt: AttemptDep) -> DeliverySummary:
    """Queue the request again as a new delivery, to which the present flow's `when` and `inputs` are applied."""
    replay = await service.replay(id, replay_id=await attempt.resolve_id())
    context.delivery_dispatcher.wake(TriggerKey(context.deployments.scope, replay.flow, replay.trigger))
    return replay
