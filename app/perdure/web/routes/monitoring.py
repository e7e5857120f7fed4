"""Routes for supervisors, load balancers and Prometheus."""

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from perdure.records import Record
from perdure.web.access import PUBLIC_ROUTE, require_role
from perdure.web.monitoring.exporter import MetricsExporter
from perdure.web.monitoring.readiness import CheckName, ReadinessProbe

router = APIRouter(tags=["monitoring"])


class Health(Record):
    alive: bool = True


class Readiness(Record):
    ready: bool
    failed: list[CheckName]
    """The checks that fail. The server's log has the causes."""


class _MetricsResponse(Response):
    media_type = "text/plain"


@router.head("/healthz", include_in_schema=False, openapi_extra=PUBLIC_ROUTE)
@router.get("/healthz", openapi_extra=PUBLIC_ROUTE)
async def get_health() -> Health:
    """Report that the process responds. It does so during an outage of the store or Temporal too."""
    return Health()


@router.head("/readyz", include_in_schema=False, openapi_extra=PUBLIC_ROUTE)
@router.get("/readyz", openapi_extra=PUBLIC_ROUTE, responses={503: {"model": Readiness, "description": "Not ready"}})
async def get_readiness(request: Request, response: Response) -> Readiness:
    """Report whether the server can execute runs."""
    probe: ReadinessProbe = request.app.state.readiness
    failed_checks = await probe.list_failed_checks()
    if failed_checks:
        response.status_code = 503
    return Readiness(ready=not failed_checks, failed=failed_checks)


@router.get("/metrics", response_class=_MetricsResponse, openapi_extra=require_role("viewer", all_flows=True))
async def get_metrics(request: Request) -> Response:
    """Return the server's metrics in Prometheus's text format."""
    exporter: MetricsExporter = request.app.state.metrics
    return Response(await exporter.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
