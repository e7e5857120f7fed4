"""Starting a server while its store or Temporal is down."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress

import uvicorn
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from perdure.executions.failure_log import FailureLog
from perdure.web.context import ServerContext
from perdure.web.errors import build_error_response
from perdure.web.routes.monitoring import Health, Readiness
from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import SetupError
from perdure_store.outages import StoreUnavailable

_RETRY_SECONDS = 2
_WORKER_START_TIMEOUT_SECONDS = 10


async def open_when_store_is_available(
    open_context: Callable[[], Awaitable[ServerContext]],
    create_http_server: Callable[[ASGIApp], uvicorn.Server],
    listener: socket.socket,
) -> ServerContext:
    """Call `open_context` until the store is available. After a failure, answer requests on `listener` meanwhile."""
    with suppress(StoreUnavailable):
        return await open_context()
    failure_log = FailureLog()
    http_server = create_http_server(_respond_without_store)
    http_task = asyncio.create_task(http_server.serve([listener.dup()]))
    try:
        while True:
            try:
                return await open_context()
            except StoreUnavailable as error:
                failure_log.log_error("waiting for the store", error)
            await asyncio.sleep(_RETRY_SECONDS)
    finally:
        http_server.should_exit = True
        await http_task


async def try_to_start_worker(context: ServerContext) -> None:
    """Wait briefly for the server's worker. If Temporal is down, `execute_runs` logs that and keeps trying."""
    session = context.client.session
    shared_queue = session.settings.shared_queue

    async def start_worker() -> None:
        with suppress(SetupError):
            host = await session.get_host()
            if shared_queue is None:
                await host.ensure_worker(host.task_queue)

    await asyncio.wait([start_background_task(start_worker(), "worker start")], timeout=_WORKER_START_TIMEOUT_SECONDS)


async def _respond_without_store(scope: Scope, receive: Receive, send: Send) -> None:
    response: Response
    if scope["path"] == "/healthz":
        response = JSONResponse(Health().model_dump())
    elif scope["path"] == "/readyz":
        response = JSONResponse(Readiness(ready=False, failed=["store"]).model_dump(), 503)
    else:
        response = build_error_response(503, "the server is waiting for its store", headers={"retry-after": "5"})
    await response(scope, receive, send)
