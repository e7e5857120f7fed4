"""The route that lists who did what."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from perdure.records import Action, Record
from perdure.web.access import require_role
from perdure.web.dependencies import ClientDep
from perdure.web.schemas import Age, Name, RequestModel

router = APIRouter(prefix="/actions", tags=["access"])


class ActionFilter(RequestModel):
    flow: Name | None = None
    run: Name | None = None
    batch: Name | None = None
    """A batch id. It also selects the actions on the batch's rows."""
    actor: Name | None = None
    """A whole name, such as `token:ci` or `user:root`."""
    kind: Name | None = None
    target: Name | None = None
    """A node path, or the name of a prompt, schedule or token."""
    since: Age | None = None
    """Only actions within this time, such as `30min` or `2d`."""
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    before: Name | None = None
    """The `next` value of the previous page."""


class ActionPage(Record):
    actions: list[Action]
    next: str | None


@router.get("", openapi_extra=require_role("viewer"))
async def list_actions(query: Annotated[ActionFilter, Query()], client: ClientDep) -> ActionPage:
    """List who approved, cancelled or edited what, newest first."""
    actions = await client.actions(**dict(query.model_copy(update={"limit": query.limit + 1})))
    page = actions[: query.limit]
    return ActionPage(actions=page, next=page[-1].id if len(actions) > query.limit else None)
