"""The route that receives webhooks. The sender's signature replaces a token."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from perdure.web.access import PUBLIC_ROUTE
from perdure.web.dependencies import get_context
from perdure.web.errors import build_error_response
from perdure.webhooks.receiver import RequestRejected
from perdure.webhooks.requests import group_fields
from perdure_flow.errors import SetupError

router = APIRouter(prefix="/hooks", tags=["webhooks"])
_OUTAGE_RETRY_AFTER_SECONDS = 30
_ERROR_TYPE_BY_STATUS = {408: "timeout"}


@router.post(
    "/{flow}/{trigger}",
    status_code=202,
    response_description="The delivery is stored.",
    responses={200: {"description": "A duplicate, a handshake, or any delivery from Slack."}},
    openapi_extra=PUBLIC_ROUTE | {"requestBody": {"content": {"application/json": {"schema": {}}}}},
)
async def receive_webhook(flow: str, trigger: str, request: Request) -> Response:
    """Verify and store an event for a flow's webhook trigger. Its run starts after the response."""
    headers = {
        name: value if isinstance(value, str) else ", ".join(value)
        for name, value in group_fields(request.headers.items()).items()
    }
    query = group_fields(request.query_params.multi_items())
    try:
        result = await get_context(request).webhook_receiver.receive(flow, trigger, headers, query, request.stream())
    except RequestRejected as rejection:
        return _build_rejection_response(rejection)
    except SetupError:  # Its message may name the database, and the sender may not be authenticated.
        return _build_rejection_response(RequestRejected(503, "the store is unavailable", _OUTAGE_RETRY_AFTER_SECONDS))
    except ClientDisconnect:
        return Response(status_code=400)
    if result.body is None:
        return Response(status_code=result.status_code, headers=result.headers)
    return JSONResponse(result.body, result.status_code, result.headers)


def _build_rejection_response(rejection: RequestRejected) -> Response:
    delay_seconds = rejection.retry_after_seconds
    return build_error_response(
        rejection.status_code,
        str(rejection),
        headers=None if delay_seconds is None else {"retry-after": str(delay_seconds)},
        error_type=_ERROR_TYPE_BY_STATUS.get(rejection.status_code),
    )
