"""Routes for listing and answering the requests that runs make to a person."""

from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request

from perdure import records
from perdure.records import RunRecord
from perdure.runs.answers import Outcome, get_outcome
from perdure.web.access import CallerDep, require_role
from perdure.web.context import ServerContext
from perdure.web.dependencies import ContextDep
from perdure.web.errors import MAX_VALIDATION_ERRORS
from perdure.web.idempotency import AttemptDep, RequestAttempt
from perdure.web.input_validation import validate_file_references
from perdure.web.routes.runs import WaitForRun, get_run_record
from perdure.web.schemas import Name, RequestModel
from perdure_flow.definition.approval_answers import REQUEST_KINDS_WITH_DATA
from perdure_flow.errors import Fault, FlowError, NotFound, UsageError
from perdure_flow.isolation.computation import call_suspendable
from perdure_flow.schemas.validation import validate_value
from perdure_flow.truncation import truncate_for_message

router = APIRouter(tags=["runs"])


class Rejection(RequestModel):
    request: Name | None = None
    """The request's id or node path. It may be omitted if the run has only one open request."""
    comment: str | None = None


class Approval(Rejection):
    arguments: dict[str, Any] | None = None
    """New arguments for a tool call."""
    data: Any = None
    """The answer to an approval node that has a `schema`, or the outputs that an `undo` request asks for."""


class OpenRequest(records.Request):
    flow: str


class RequestOutcome(records.Record):
    id: str
    node: str
    outcome: Outcome


@router.post("/runs/{id}/approve", operation_id="approve", openapi_extra=require_role("approver"))
async def approve_request(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    caller: CallerDep,
    body: Approval | None = None,
    wait: WaitForRun = False,
) -> RunRecord:
    """Approve one of the run's open requests. Only an editor may send `arguments`."""
    body = body or Approval()
    if body.arguments is not None:
        # Any argument may be a command, a path or a URL to which a key is sent, even one of a Python function.
        caller.check_role("editor", "approving with `arguments`")
    await validate_file_references(context, dict(body))
    body.request = await _resolve_request_id(context, id, body.request, attempt)
    try:
        await context.client.answer(id, approved=True, **dict(body))
    except UsageError as error:
        if type(error) is UsageError:
            record = await context.client.show(id)
            if schema_errors := await call_suspendable(_get_schema_errors, body, record.requests):
                raise FlowError(schema_errors) from None
        raise
    return await get_run_record(request, id, wait)


@router.post("/runs/{id}/reject", operation_id="reject", openapi_extra=require_role("approver"))
async def reject_request(
    id: str,
    context: ContextDep,
    request: Request,
    attempt: AttemptDep,
    body: Rejection | None = None,
    wait: WaitForRun = False,
) -> RunRecord:
    """Reject one of the run's open requests."""
    body = body or Rejection()
    body.request = await _resolve_request_id(context, id, body.request, attempt)
    await context.client.answer(id, approved=False, **dict(body))
    return await get_run_record(request, id, wait)


@router.get("/requests", openapi_extra=require_role("viewer"))
async def list_requests(
    context: ContextDep, limit: Annotated[int, Query(ge=1, le=1000)] = 200, waits: bool = False
) -> list[OpenRequest]:
    """List all runs' open requests for a person or, with `waits`, those of `wait` nodes, oldest first."""
    requests = await context.client.requests(limit=limit, waits=waits)
    flow_names = await context.components.store.runs.get_flow_names({request.run for request in requests})
    return [
        OpenRequest(**request.model_dump(), flow=flow_names[request.run])
        for request in requests
        if request.run in flow_names
    ]


@router.get("/runs/{id}/requests/{request}", openapi_extra=require_role("viewer"))
async def get_request_outcome(id: str, request: Name, context: ContextDep) -> RequestOutcome:
    """Return what became of a request. The run's `actions` say who answered it."""
    store = context.components.store
    run = await context.components.run_reader.get_run(id)
    stored_request = await store.approval_requests.get(run.id, request)
    if stored_request is None:
        raise NotFound(f"run {run.id} has no request {truncate_for_message(request)!r}")
    return RequestOutcome(id=request, node=stored_request.path, outcome=await get_outcome(store, run, stored_request))


async def _resolve_request_id(
    context: ServerContext, run_id: str, id_or_path: str | None, attempt: RequestAttempt
) -> str | None:
    """Pin an answer to one request's id, because a retry that names a node, or nothing, would answer the next one."""
    if not attempt.is_tracked:
        return id_or_path
    requests = await context.components.run_reader.list_unsettled_requests(run_id)
    matching_ids = [
        request.id for request in requests if request.status == "open" and id_or_path in (None, request.path)
    ]
    pinned_id = await attempt.resolve_target(matching_ids[0] if len(matching_ids) == 1 else "")
    return pinned_id or id_or_path


def _get_schema_errors(body: Approval, requests: list[records.Request]) -> list[Fault]:
    """Return one error per field of `body` that violates the schema of the request that it answers."""
    matches = [request for request in requests if body.request in (None, request.id, request.node)]
    if len(matches) != 1:
        return []
    request = matches[0]
    if not request.schema_:
        return []
    if request.kind in REQUEST_KINDS_WITH_DATA:
        field_name = "data"
    elif body.arguments is not None:
        field_name = "arguments"
    else:
        return []
    errors = islice(validate_value(request.schema_, getattr(body, field_name)), MAX_VALIDATION_ERRORS)
    return [Fault(message, (field_name, *path)) for path, message in errors]
