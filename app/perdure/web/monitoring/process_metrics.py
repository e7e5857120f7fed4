"""The metrics that a server counts in memory, in prometheus_client's default registry."""

import time
from collections.abc import Mapping
from functools import cache
from http import HTTPMethod

from fastapi.routing import APIRoute, iter_route_contexts
from prometheus_client import Counter, Histogram
from starlette.routing import BaseRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_OTHER = "other"
_MAX_MODEL_NAMES = 100
"""A caller of the API can name any model."""
_MODEL_CALL_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_HTTP_REQUESTS = Counter("perdure_http_requests", "HTTP requests, by response status", ["method", "route", "status"])
_HTTP_SECONDS = Histogram(
    "perdure_http_request_seconds",
    "The time until a response starts",
    ["route"],
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30),
)


class HttpMetricsMiddleware:
    """Counts each response under its route's path template, which unlike a path contains no id or secret."""

    def __init__(self, app: ASGIApp, routes: list[BaseRoute]) -> None:
        self._app = app
        self._patterns = {
            route.path_format: route.path_regex
            for route in iter_route_contexts(routes)
            if isinstance(route.original_route, APIRoute)
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()

        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                # The router does not see a request that is refused for its token.
                route = next((name for name, regex in self._patterns.items() if regex.match(scope["path"])), _OTHER)
                method = scope["method"] if scope["method"] in HTTPMethod else _OTHER
                _HTTP_REQUESTS.labels(method, route, message["status"]).inc()
                _HTTP_SECONDS.labels(route).observe(time.monotonic() - start_time)
            await send(message)

        await self._app(scope, receive, send_and_count)


class PrometheusRecorder:
    """The `MetricRecorder` of a server's activities."""

    def __init__(self) -> None:
        self._model_names: set[str] = set()

    def add(self, name: str, description: str, value: int, labels: Mapping[str, str]) -> None:
        _get_counter(name, description, tuple(labels)).labels(**self._limit_models(labels)).inc(value)

    def observe(self, name: str, description: str, value: float, labels: Mapping[str, str]) -> None:
        _get_histogram(name, description, tuple(labels)).labels(**self._limit_models(labels)).observe(value)

    def _limit_models(self, labels: Mapping[str, str]) -> Mapping[str, str]:
        if len(self._model_names) < _MAX_MODEL_NAMES:
            self._model_names.add(labels["model"])
        return labels if labels["model"] in self._model_names else {**labels, "model": _OTHER}


@cache
def _get_counter(name: str, description: str, label_names: tuple[str, ...]) -> Counter:
    return Counter(name, description, label_names)


@cache
def _get_histogram(name: str, description: str, label_names: tuple[str, ...]) -> Histogram:
    return Histogram(name, description, label_names, buckets=_MODEL_CALL_BUCKETS)
