"""Routes that expose chat flows as the models of an OpenAI-compatible endpoint."""

from fastapi import APIRouter, Request, Response

from perdure.web.access import require_role
from perdure.web.chat.completion import (
    build_completion,
    build_incomplete_frame,
    format_failure_message,
    format_pause_message,
    format_waiting_message,
    generate_completion_frames,
)
from perdure.web.chat.messages import convert_chat_request
from perdure.web.chat.reply_stream import ReplyStream, get_streamable_nodes
from perdure.web.chat.schemas import ChatRequest, Completion, Model, Models
from perdure.web.dependencies import CatalogDep, ContextDep
from perdure.web.errors import build_error_response, create_field_error
from perdure.web.flow_descriptions import build_flow_summary, list_flow_summaries
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_file_references
from perdure.web.streaming import EventStreamResponse, wait_while_connected
from perdure_flow.conversation.chat_interface import get_chat_interface
from perdure_flow.errors import NotFound, SetupError, UsageError

router = APIRouter(tags=["OpenAI-compatible"])
_KEEP_ALIVE_SECONDS = 0.5
"""The `timeout` of OpenAI's clients limits a stream's idle time, and they do not retry a stream that has started."""


@router.get("/models", openapi_extra=require_role("viewer"))
async def list_models(catalog: CatalogDep) -> Models:
    """List the chat flows."""
    return Models(data=[Model(id=flow.name) for flow in list_flow_summaries(catalog) if flow.chat])


@router.get("/models/{name}", openapi_extra=require_role("viewer"))
async def get_model(name: str, catalog: CatalogDep) -> Model:
    if not build_flow_summary(catalog, catalog.get_entry(name)).chat:
        raise NotFound(f"{name} is not a chat flow")
    return Model(id=name)


@router.post(
    "/chat/completions",
    response_model=Completion,
    responses={200: {"content": {EventStreamResponse.media_type: {}}}},
    openapi_extra=require_role("operator"),
)
async def create_completion(body: ChatRequest, context: ContextDep, request: Request, attempt: AttemptDep) -> Response:
    """Run a chat flow once. The run continues if the client disconnects."""
    entry = context.catalog.get_entry(body.model)
    flow = entry.read_flow()
    compiled_flow = entry.compile_flow()
    try:
        interface = get_chat_interface(compiled_flow)
    except UsageError as error:
        raise create_field_error(str(error), "model") from None
    await validate_file_references(context, body.inputs, "inputs")
    turn = await convert_chat_request(body, flow, context.client)
    requested_id = await attempt.resolve_id(body.id)
    is_existing_run = await context.scope.check_run_id(requested_id)
    await context.scope.claim_thread(body.thread)
    run_id = await context.client.start_chat(
        flow, turn.message, turn.inputs, thread=body.thread, history=turn.history, id=requested_id, read_paths=False
    )
    # A retry would get the same result, or start a second run if the client does not number its attempts.
    headers = {"x-request-id": run_id, "x-should-retry": "false"}
    if body.stream:
        reply_stream = ReplyStream([] if is_existing_run else get_streamable_nodes(flow, interface))
        include_usage = body.stream_options is not None and body.stream_options.include_usage
        return EventStreamResponse(
            generate_completion_frames(context, run_id, interface, reply_stream, include_usage=include_usage),
            lambda: context.components.runs.has_finished(run_id),
            incomplete_frame=build_incomplete_frame(run_id),
            keep_alive_seconds=_KEEP_ALIVE_SECONDS,
            headers=headers,
        )
    try:
        record = await wait_while_connected(request, context.client.wait(run_id))
    except SetupError as error:
        if attempt.is_tracked or body.id is not None:
            headers["x-should-retry"] = "true"
        return build_error_response(503, f"run {run_id}: {error}", headers=headers)
    if record.status == "waiting":
        message = f"{format_waiting_message(record)} Then send this request again with that `id`."
        return build_error_response(409, message, headers=headers)
    if record.status == "paused":
        return build_error_response(409, format_pause_message(record), headers=headers, error_type="paused")
    if record.status != "completed":
        return build_error_response(502, format_failure_message(record), headers=headers)
    return Response(build_completion(record, interface).model_dump_json(), 200, headers, "application/json")
