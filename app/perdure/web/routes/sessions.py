"""Routes that describe the caller's token, and end a browser's session."""

from fastapi import APIRouter, Request, Response

from perdure.access.permissions import Role
from perdure.records import Record
from perdure.web.access import CallerDep, require_role
from perdure_worker.guard import COOKIE_PREFIX

router = APIRouter(prefix="/session", tags=["access"])


class SessionRecord(Record):
    name: str
    """The token's name. PERDURE_TOKEN and a server's generated token are named `server`."""
    role: Role
    flows: list[str] | None
    """The flows that the token is limited to; null for all flows."""


@router.get("", openapi_extra=require_role("viewer"))
async def get_session(caller: CallerDep) -> SessionRecord:
    """Describe the token that this request was made with."""
    flows = caller.permissions.flows
    return SessionRecord(name=caller.name, role=caller.permissions.role, flows=None if flows is None else sorted(flows))


@router.delete("", status_code=204, include_in_schema=False, openapi_extra=require_role("viewer"))
async def delete_session(request: Request, response: Response) -> None:
    """Expire the cookies that links to Temporal UI have set. Browsers share cookies among the ports of a host."""
    for name in request.cookies:
        if name.startswith(COOKIE_PREFIX) and name.removeprefix(COOKIE_PREFIX).isdecimal():
            response.delete_cookie(name)
