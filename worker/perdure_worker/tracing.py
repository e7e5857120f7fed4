"""Export of Temporal's spans over OTLP/HTTP, with the run id and node path as attributes."""

import os
from functools import cache
from typing import Any

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import get_current_span
from temporalio import activity
from temporalio.common import RawValue
from temporalio.contrib.opentelemetry import TracingInterceptor
from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput

from perdure_flow.contracts.payloads import StepInput


class _StepAttributesInterceptor(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        match input.args:
            case [[RawValue() as argument]]:
                step_input = activity.payload_converter().from_payload(argument.payload, StepInput)
                get_current_span().set_attributes({"perdure.run": step_input.run.id, "perdure.node": step_input.path})
        return await super().execute_activity(input)


class _StepTracingInterceptor(TracingInterceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return super().intercept_activity(_StepAttributesInterceptor(next))


@cache
def get_tracing_interceptor() -> TracingInterceptor:
    """Return the tracing interceptor. It has a private tracer provider, so a program's global one is unaffected."""
    attributes = {"service.name": os.environ.get("OTEL_SERVICE_NAME") or "perdure"}
    provider = TracerProvider(resource=Resource.create(attributes))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    return _StepTracingInterceptor(provider.get_tracer("perdure"))
