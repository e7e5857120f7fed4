"""Routes for named tokens. A caller manages only the tokens of this server and of its own flows."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import Field

from perdure.access.permissions import Permissions, Role
from perdure.access.records import CreatedToken, TokenRecord
from perdure.access.token_service import MAX_FLOW_COUNT, select_token, validate_token_name
from perdure.web.access import Caller, CallerDep, Forbidden, require_role
from perdure.web.context import ServerContext
from perdure.web.dependencies import ContextDep
from perdure.web.errors import create_field_error
from perdure.web.schemas import Name, RequestModel
from perdure_flow.errors import UsageError
from perdure_store.repositories.tokens import StoredToken

router = APIRouter(prefix="/tokens", tags=["access"])


class NewToken(RequestModel):
    name: Name
    """Up to 100 letters, digits and `_.@+-`, starting with a letter or digit."""
    role: Role
    flows: Annotated[list[Name], Field(min_length=1, max_length=MAX_FLOW_COUNT)] | None = None
    """The flows to limit the token to. The default is the flows of the caller's token."""


@router.get("", openapi_extra=require_role("editor"))
async def list_tokens(context: ContextDep, caller: CallerDep) -> list[TokenRecord]:
    """List the named tokens that are valid on this server, without their secrets."""
    return [TokenRecord(**vars(token)) for token in await _list_visible_tokens(context, caller)]


@router.post("", status_code=201, openapi_extra=require_role("editor"))
async def create_token(body: NewToken, context: ContextDep, caller: CallerDep) -> CreatedToken:
    """Create a token for this server's directory. The response has its secret, which cannot be read again."""
    try:
        validate_token_name(body.name)
    except UsageError as error:
        raise create_field_error(str(error), "name") from None
    flows = caller.permissions.flows if body.flows is None else frozenset(body.flows)
    if not caller.permissions.includes_flows(flows):
        raise Forbidden(f"the token {caller.name} can create tokens only for its own flows")
    return await context.client.create_token(body.name, body.role, flows=flows, directory=context.catalog.directory)


@router.delete("/{name}", status_code=204, openapi_extra=require_role("editor"))
async def revoke_token(name: Name, context: ContextDep, caller: CallerDep) -> None:
    """Revoke a token that this server accepts. If other directories accept it too, it is revoked there as well."""
    token = select_token(await _list_visible_tokens(context, caller), name)
    await context.components.tokens.delete_token(token)


async def _list_visible_tokens(context: ServerContext, caller: Caller) -> list[StoredToken]:
    """Return the tokens that this server accepts, except those for a flow that the caller cannot see."""
    directory = str(context.catalog.directory)
    visible_tokens = []
    for token in await context.components.store.tokens.list_all():
        permissions = Permissions.from_token(token)
        if permissions.allows_directory(directory) and caller.permissions.includes_flows(permissions.flows):
            visible_tokens.append(token)
    return visible_tokens
