"""Routes for listing, retrying and testing notifications."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from perdure.notifications.records import NotificationRecord, NotificationStatus, ReceiverTest
from perdure.web.access import require_role
from perdure.web.dependencies import CatalogDep, ClientDep
from perdure.web.schemas import Name, RequestModel

router = APIRouter(prefix="/notifications", tags=["notifications"])


class NotificationFilter(RequestModel):
    status: NotificationStatus | None = None
    flow: Name | None = None
    run: Name | None = None
    """The id of a run or of a batch."""
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    offset: Annotated[int, Field(ge=0, le=1_000_000)] = 0


class NotificationTest(RequestModel):
    flow: Name


@router.get("", openapi_extra=require_role("viewer"))
async def list_notifications(
    query: Annotated[NotificationFilter, Query()], client: ClientDep
) -> list[NotificationRecord]:
    """List notifications with their outcomes, newest first."""
    return await client.notifications(**dict(query))


@router.post("/test", openapi_extra=require_role("operator"))
async def test_notifications(body: NotificationTest, client: ClientDep, catalog: CatalogDep) -> list[ReceiverTest]:
    """Send a notification of the type `test` to each receiver of a flow, once."""
    return await client.test_notifications(catalog.get_entry(body.flow).path)


@router.post("/{id}/retry", openapi_extra=require_role("operator"))
async def retry_notification(id: str, client: ClientDep) -> NotificationRecord:
    """Send a pending or failed notification now, to the URL that the server has."""
    return await client.retry_notification(id)
