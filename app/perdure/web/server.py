"""`Server`, which runs the HTTP application and a worker for one directory of flows."""

import asyncio
import socket
from collections.abc import Coroutine, Generator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Self, override

import uvicorn
from starlette.types import ASGIApp

from perdure.schedules.runner import ScheduleRunner
from perdure.web.app import make_app
from perdure.web.catalog import FlowCatalog
from perdure.web.context import ServerContext, open_server_context
from perdure.web.monitoring.process_metrics import PrometheusRecorder
from perdure.web.monitoring.readiness import ReadinessProbe
from perdure.web.recovery import execute_runs
from perdure.web.startup import open_when_store_is_available, try_to_start_worker
from perdure.web.tokens import load_or_create_token, pop_environment_token
from perdure_activities.notifications.validation import warn_about_receivers
from perdure_activities.runtime.metrics import set_metric_recorder
from perdure_flow.errors import SetupError, UsageError
from perdure_worker.settings import Settings

_SHUTDOWN_GRACE_SECONDS = 3
_IDLE_CONNECTION_TIMEOUT_SECONDS = 75
_LISTEN_BACKLOG = 2048
_LOOPBACK_BY_WILDCARD_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class EmbeddedUvicorn(uvicorn.Server):
    """A uvicorn server that leaves the process's signal handlers in place. uvicorn has no option for that."""

    @override
    @contextmanager
    def capture_signals(self) -> Generator[None]:
        # The base method would delay a signal until the server has stopped, and raise it before the store is closed.
        yield


class Server:
    """Binds `host` and `port` when constructed. Use it as an async context manager, and call `run` inside."""

    def __init__(self, directory: Path, host: str, port: int, *, grace_seconds: float = 0) -> None:
        if not directory.is_dir():
            raise UsageError(f"{directory} is not a directory; pass the directory that contains the flows")
        environment_token = pop_environment_token()
        self._listener = _create_listener(host, port)
        self._settings = Settings(grace_seconds=grace_seconds, logs_retries=False)
        self._exit_stack = AsyncExitStack()
        self._context: ServerContext | None = None
        self.catalog = FlowCatalog(directory)
        self.token = environment_token or load_or_create_token(self._settings.home, self.catalog.key)
        self.has_environment_token = environment_token is not None
        self.bound_address, bound_port = self._listener.getsockname()[:2]
        self.url = _format_url(self.bound_address, bound_port)

    async def __aenter__(self) -> Self:
        try:
            _ = self._settings.cluster  # Invalid settings must end the command, unlike an outage.
            context = await open_when_store_is_available(self._open_context, _create_http_server, self._listener)
            activity_services = await context.client.session.get_activity_services()
            activity_services.server_url = self.url
            activity_services.notification_dispatcher.adopt(directory=str(self.catalog.directory))
            activity_services.notification_dispatcher.start()
            for deployment in await context.deployments.list_all():
                await warn_about_receivers(deployment.compiled_flow.program.flow)
            set_metric_recorder(PrometheusRecorder())
            await try_to_start_worker(context)
        except BaseException:
            await self.__aexit__()
            raise
        self._context = context
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listener.close()
        await self._exit_stack.aclose()

    def request_shutdown(self) -> bool:
        """Make `run` return. Return False if the server is still starting or is already shutting down."""
        if self._context is None or self._context.shutdown_event.is_set():
            return False
        self._context.shutdown_event.set()
        return True

    async def run(self) -> None:
        """Handle requests and execute runs until `request_shutdown` is called."""
        context = self._context
        assert context is not None
        http_server = _create_http_server(make_app(context, self.token))
        http_task = asyncio.create_task(http_server.serve([self._listener]))
        tasks = [asyncio.create_task(coroutine) for coroutine in self._list_background_work(context)]
        shutdown_task = asyncio.create_task(context.shutdown_event.wait())
        await asyncio.wait([http_task, *tasks, shutdown_task], return_when=asyncio.FIRST_COMPLETED)
        context.shutdown_event.set()
        http_server.should_exit = True
        await http_task
        for task in [task for task in tasks if not task.cancel()]:
            task.result()  # It ended by itself, so raise its error.
            raise SetupError(f"the background task {task.get_coro()} has ended unexpectedly")

    def _list_background_work(self, context: ServerContext) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that run until they are cancelled. If one ends, the server stops."""
        return [
            execute_runs(context, grace_seconds=self._settings.grace_seconds),
            ReadinessProbe(context).log_changes(),
            context.deployments.watch(),
            context.components.event_dispatcher.dispatch_events(),
            context.components.termination_watcher.watch(context.queue_prefix),
            context.delivery_dispatcher.run(),
            context.webhook_receiver.watch_secrets(),
            ScheduleRunner(context).run(),
        ]

    async def _open_context(self) -> ServerContext:
        return await self._exit_stack.enter_async_context(open_server_context(self._settings, self.catalog))


def _create_http_server(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_IDLE_CONNECTION_TIMEOUT_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
    )
    return EmbeddedUvicorn(config)


def _create_listener(host: str, port: int) -> socket.socket:
    try:
        family, socket_type, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family, backlog=_LISTEN_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (")[0]
        raise UsageError(f"cannot listen on {host} port {port}: {cause}; choose another --port or --host") from None
    # asyncio sets TCP_NODELAY only on sockets whose protocol is explicit.
    return socket.socket(family, socket_type, protocol, listener.detach())


def _format_url(bound_address: str, port: int) -> str:
    host = _LOOPBACK_BY_WILDCARD_ADDRESS.get(bound_address, bound_address)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
