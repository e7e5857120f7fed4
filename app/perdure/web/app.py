"""Builds the ASGI application: the API routes, the API reference and the console, behind one middleware."""

import mimetypes
from importlib.metadata import version
from pathlib import Path
from typing import Any, override

from cachetools import TTLCache
from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.routing import Match, Mount
from starlette.types import ASGIApp, Scope

from perdure.web.context import ServerContext
from perdure.web.errors import ERROR_RESPONSES, register_error_handlers
from perdure.web.middleware import SecurityMiddleware, is_api_path
from perdure.web.monitoring.exporter import MetricsExporter
from perdure.web.monitoring.process_metrics import HttpMetricsMiddleware
from perdure.web.monitoring.readiness import ReadinessProbe
from perdure.web.routes import (
    actions,
    approvals,
    batches,
    callbacks,
    completions,
    deliveries,
    files,
    flows,
    hooks,
    monitoring,
    notifications,
    pauses,
    prompts,
    retries,
    runs,
    schedules,
    sessions,
    threads,
    tokens,
)

_API_MODULES = (
    *(flows, runs, retries, approvals, files, threads, batches, pauses, prompts),
    *(schedules, deliveries, notifications, sessions, tokens, actions),
)
_REFERENCE_DIRECTORY = Path(__file__).parent / "reference"
_CONSOLE_DIRECTORY = Path(__file__).parent.parent / "console"
_MAX_CACHED_OPTIMISATIONS = 100
_OPTIMISATION_TTL_SECONDS = 24 * 3600


class _BearerAuthFastAPI(FastAPI):
    @override
    def openapi(self) -> dict[str, Any]:
        """Declare the bearer token. FastAPI cannot infer it, because the middleware checks it."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
        return schema


class _ConsoleMount(Mount):
    """A mount that does not match API paths, so that a wrong method on one of them still returns 405."""

    @override
    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        return (Match.NONE, {}) if is_api_path(scope) else super().matches(scope)


def make_app(context: ServerContext, token: str) -> ASGIApp:
    app = create_api()
    app.state.context = context
    app.state.token = token
    app.state.readiness = ReadinessProbe(context)
    app.state.metrics = MetricsExporter(context, app.state.readiness)
    return HttpMetricsMiddleware(SecurityMiddleware(app, token), app.routes)


def create_api() -> FastAPI:
    app = _BearerAuthFastAPI(
        title="Perdure",
        version=version("perdure"),
        description="Start runs of the served flows, and monitor and control them.",
        docs_url=None,
        redoc_url=None,
        responses=ERROR_RESPONSES,
        generate_unique_id_function=lambda route: route.name,
    )
    mimetypes.add_type("text/javascript", ".js")  # Some systems map it to text/plain, which browsers do not execute.
    mimetypes.add_type("font/woff2", ".woff2")
    app.state.optimisations = TTLCache(_MAX_CACHED_OPTIMISATIONS, _OPTIMISATION_TTL_SECONDS)
    app.state.retries = retries.RetryRegistry()
    register_error_handlers(app)
    for module in _API_MODULES:
        app.include_router(module.router, prefix="/api")
    app.include_router(completions.router, prefix="/v1")
    for module in (hooks, callbacks, monitoring):
        app.include_router(module.router)
    app.add_route("/docs", lambda _: RedirectResponse("docs/"), include_in_schema=False)
    app.mount("/docs/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))
    app.mount("/docs", StaticFiles(directory=_REFERENCE_DIRECTORY, html=True))
    app.router.routes.append(_ConsoleMount("/", StaticFiles(directory=_CONSOLE_DIRECTORY, html=True)))
    return app
