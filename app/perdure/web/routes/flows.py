"""Routes for the served flows."""

from fastapi import APIRouter

from perdure.web.access import require_role
from perdure.web.dependencies import CatalogDep
from perdure.web.flow_descriptions import FlowDetail, FlowSummary, build_flow_detail, list_flow_summaries

router = APIRouter(prefix="/flows", tags=["flows"])


@router.get("", openapi_extra=require_role("viewer"))
async def list_flows(catalog: CatalogDep) -> list[FlowSummary]:
    """List the served flows with their validation errors."""
    return list_flow_summaries(catalog)


@router.get("/{name}", openapi_extra=require_role("viewer"))
async def get_flow(name: str, catalog: CatalogDep) -> FlowDetail:
    """Return a flow's inputs, outputs and graph."""
    return build_flow_detail(catalog, catalog.get_entry(name))
