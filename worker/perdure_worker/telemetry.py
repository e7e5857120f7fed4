"""The SDK's log filter, and Prometheus metrics and OpenTelemetry traces, which are disabled by default."""

import logging
import os
import socket
from functools import cache
from urllib.parse import urlsplit

from temporalio.runtime import LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig
lazy from temporalio.client import Interceptor

from perdure_flow.errors import SetupError, UsageError
from perdure_flow.truncation import truncate_for_message

_COLLECTOR_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_WORKFLOW_LOG_TARGET = "temporalio_sdk_core::worker::workflow"
_RETRY_LOG_TARGET = "temporalio_client::retry"
_LOG_FILTER = f"ERROR,temporalio=WARN,{_WORKFLOW_LOG_TARGET}=ERROR,{_WORKFLOW_LOG_TARGET}::managed_run=WARN"
"""Omits the warnings about each query or task that the server has sent to another poller. A busy worker and a takeover
cause these routinely."""


@cache
def get_runtime(metrics_address: str | None, *, logs_retries: bool = True) -> Runtime:
    """Return an SDK runtime, which serves /metrics if `metrics_address` is `HOST:PORT`, or `PORT` for loopback."""
    log_config = LoggingConfig(_LOG_FILTER if logs_retries else f"{_LOG_FILTER},{_RETRY_LOG_TARGET}=off")
    if not metrics_address:
        return Runtime(telemetry=TelemetryConfig(logging=log_config))
    bind_address = _resolve_bind_address(metrics_address)
    metrics = PrometheusConfig(bind_address, counters_total_suffix=True, unit_suffix=True, durations_as_seconds=True)
    try:
        return Runtime(telemetry=TelemetryConfig(logging=log_config, metrics=metrics))
    except (ValueError, RuntimeError) as error:
        raise SetupError(f"cannot serve metrics at {bind_address}: {error}") from None


def get_interceptors() -> list[Interceptor]:
    """Return the interceptors that export traces, if OpenTelemetry's environment variables name a collector."""
    is_sdk_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    is_exporter_disabled = os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    if is_sdk_disabled or is_exporter_disabled or not any(map(os.environ.get, _COLLECTOR_VARIABLES)):
        return []
    try:
        from perdure_worker.tracing import get_tracing_interceptor
    except ImportError:
        # The variables may be intended for other programs, so this is not an error.
        logging.getLogger("perdure").warning("no traces are sent: tracing requires Perdure's `cluster` extra")
        return []
    return [get_tracing_interceptor()]


def _resolve_bind_address(address: str) -> str:
    """Return `address` as `IP:PORT`. Raise `UsageError` if it is invalid."""
    try:
        url = urlsplit(f"//{address}" if ":" in address else f"//:{address}")
        if not url.port:
            raise ValueError
        ip_address = str(socket.getaddrinfo(url.hostname or "127.0.0.1", None)[0][4][0])
    except ValueError, OSError:
        message = f"the address for metrics must be PORT or HOST:PORT, not {truncate_for_message(address)!r}"
        raise UsageError(message) from None
    return f"[{ip_address}]:{url.port}" if ":" in ip_address else f"{ip_address}:{url.port}"
