"""Routes that send an event to a `wait` node: its callback URL, and `signal`."""

from codecs import BOM_UTF8
from contextlib import suppress
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from perdure.access.actors import use_actor
from perdure.records import Record, RunRecord
from perdure.waits.events import MAX_EVENT_BYTES
from perdure.web.access import PUBLIC_ROUTE, require_role
from perdure.web.dependencies import ContextDep
from perdure.web.errors import build_error_response
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_file_references
from perdure.web.middleware import read_body
from perdure.web.routes.runs import WaitForRun, get_run_record
from perdure.web.schemas import Name, RequestModel
from perdure_flow.errors import SetupError, UsageError
from perdure_flow.surrogates import replace_lone_surrogates

router = APIRouter(tags=["runs"])
_ANY_JSON_BODY: dict[str, Any] = {"requestBody": {"content": {"application/json": {"schema": {}}}}}
_RETRY_AFTER_SECONDS = 10


class Signal(RequestModel):
    node: Name
    """The name of the `wait` node, or its path, such as `each[3].done`."""
    data: Any = None
    """The event."""


class CallbackReceipt(Record):
    status: Literal["accepted", "duplicate"]
    """`duplicate` means that the wait already had an event, and that this one changed nothing."""


@router.post("/callbacks/{token}", response_model=CallbackReceipt, openapi_extra=PUBLIC_ROUTE | _ANY_JSON_BODY)
async def receive_callback(token: str, context: ContextDep, request: Request) -> CallbackReceipt | Response:
    """Send any JSON as the event of the `wait` node that has this URL. The response reveals nothing of its run."""
    receiver = context.components.event_receiver
    try:
        await receiver.find_callbacks(token)  # The body of an unknown sender is not read.
        data = await _read_event(request)
        with use_actor("callback"):
            outcome = await receiver.receive_callback(token, data)
    except SetupError:  # Its message may name the database.
        raise HTTPException(503, "the event was not stored", {"retry-after": str(_RETRY_AFTER_SECONDS)}) from None
    if outcome == "late":
        return build_error_response(410, "the wait for this event has ended", error_type="gone")
    return CallbackReceipt(status=outcome)


@router.post("/api/runs/{id}/signal", operation_id="signal", openapi_extra=require_role("operator"))
async def signal_wait(
    id: str, body: Signal, context: ContextDep, request: Request, attempt: AttemptDep, wait: WaitForRun = False
) -> RunRecord:
    """Send an event to one of the run's `wait` nodes. An early event is kept, and the first one wins."""
    await validate_file_references(context, body.data, "data")
    node = body.node
    if attempt.is_tracked:
        # A retry that omits the indexes would otherwise reach the wait of a loop's next pass.
        path = ""
        with suppress(UsageError):  # `send_signal` reports it, unless an earlier attempt has resolved the path.
            path = await context.components.waits.resolve_path(await context.components.run_reader.get_run(id), node)
        node = await attempt.resolve_target(path) or node
    await context.client.send_signal(id, node, body.data)
    return await get_run_record(request, id, wait)


async def _read_event(request: Request) -> Any:
    """Return the request's JSON body, whatever its content type. An empty body is null."""
    try:
        body = await read_body(request, MAX_EVENT_BYTES)
        if body is None:
            raise HTTPException(413, f"the body is larger than the limit of {MAX_EVENT_BYTES:,} bytes")
        return from_json(replace_lone_surrogates(body.removeprefix(BOM_UTF8)) or b"null", allow_inf_nan=False)
    except ClientDisconnect:
        raise HTTPException(400, "the body is incomplete") from None
    except ValueError as error:
        raise HTTPException(400, f"the body is not valid JSON: {error}") from None
