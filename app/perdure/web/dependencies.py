"""The FastAPI dependencies through which routes receive the server's shared objects."""

from typing import Annotated

from fastapi import Depends, Request

from perdure.client.facade import AsyncClient
from perdure.web.catalog import FlowCatalog
from perdure.web.context import ServerContext


def get_context(request: Request) -> ServerContext:
    """Return the server's context, as the caller's token sees it if the route needs one."""
    context: ServerContext = getattr(request.state, "context", request.app.state.context)
    return context


# These are coroutines because FastAPI runs a synchronous dependency on a thread.
async def _provide_context(request: Request) -> ServerContext:
    return get_context(request)


async def _provide_client(request: Request) -> AsyncClient:
    return get_context(request).client


async def _provide_catalog(request: Request) -> FlowCatalog:
    return get_context(request).catalog


ContextDep = Annotated[ServerContext, Depends(_provide_context)]
ClientDep = Annotated[AsyncClient, Depends(_provide_client)]
CatalogDep = Annotated[FlowCatalog, Depends(_provide_catalog)]
