"""Routes for starting, inspecting and controlling runs."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field
from pydantic_core import to_json

from perdure.graph import Graph, build_graph
from perdure.records import CallRecord, Event, NodeRecord, Record, RunRecord, RunStatus, RunSummary
from perdure.web.access import CallerDep, require_role
from perdure.web.callback_masking import mask_events, needs_masking
from perdure.web.dependencies import ClientDep, ContextDep, get_context
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_file_references
from perdure.web.schemas import Age, Budget, Id, Name, NewId, OnError, RequestModel
from perdure.web.streaming import EventStreamResponse, wait_while_connected
from perdure_flow.errors import Conflict, NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

router = APIRouter(prefix="/runs", tags=["runs"])
WaitForRun = Annotated[
    bool, Query(description="Respond only when the run has finished, or needs a person or an event.")
]
NodePath = Annotated[Name, Query(description="A node path, such as `each[3].fetch`.")]
_MAX_EVENT_ID = 2**62
_EVENT_DATA_SCHEMA = {
    "type": "string",
    "contentMediaType": "application/json",
    "contentSchema": Event.model_json_schema(),
}
_EVENT_SCHEMA = {"type": "object", "properties": {"data": _EVENT_DATA_SCHEMA}}
_EVENT_STREAM_RESPONSE = {"content": {EventStreamResponse.media_type: {"itemSchema": _EVENT_SCHEMA}}}
_EXISTING_RUN_RESPONSE = {"model": RunRecord, "description": "A run with this id already exists."}


class NewRun(Budget):
    flow: Name
    inputs: dict[str, Any] = {}
    """The input values. A file input is the value that its upload returned, or a data URL."""
    id: NewId = None
    thread: Id | None = None
    on_error: OnError = None


class Rerun(RequestModel):
    from_node: Name | None = None
    """A step to run again with its dependents, such as `each[4].send`. Failed, undone and edited steps run too."""
    inputs: dict[str, Any] = {}
    """The inputs to change."""
    id: NewId = None
    on_error: OnError = None


class RunFilter(RequestModel):
    flow: Name | None = None
    status: RunStatus | None = None
    since: Age | None = None
    """Only runs that started, paused or finished within this time, such as `30min` or `2d`."""
    error: Name | None = None
    """An error type, such as `auth`."""
    thread: Name | None = None
    batch: Name | None = None
    """A batch id. The runs of a batch's rows are listed only with this filter."""
    limit: Annotated[int, Field(ge=1, le=500)] = 50
    before: Name | None = None
    """The `next` value of the previous page."""


class RunPage(Record):
    runs: list[RunSummary]
    next: str | None


class Link(Record):
    url: str | None


async def get_run_record(request: Request, run_id: str, wait: bool) -> RunRecord:
    """Return the run's record immediately or, if `wait`, when it has finished, is paused or is waiting."""
    context = get_context(request)
    if wait:
        return await wait_while_connected(request, context.client.wait(run_id))
    reader = context.components.run_reader
    return await reader.build_record(await reader.get_run(run_id))


@router.post("", status_code=201, responses={200: _EXISTING_RUN_RESPONSE}, openapi_extra=require_role("operator"))
async def start_run(
    body: NewRun,
    context: ContextDep,
    request: Request,
    response: Response,
    attempt: AttemptDep,
    wait: WaitForRun = False,
) -> RunRecord:
    """Start a run of a served flow."""
    flow = context.catalog.read_flow(body.flow)
    await validate_file_references(context, body.inputs, "inputs")
    body.id = await attempt.resolve_id(body.id)
    if await context.scope.check_run_id(body.id):
        response.status_code = 200
    await context.scope.claim_thread(body.thread)
    start_options = body.model_dump(exclude={"flow", "inputs"})
    run_id = await context.client.start(flow, body.inputs, read_paths=False, **start_options)
    return await get_run_record(request, run_id, wait)


@router.get("", openapi_extra=require_role("viewer"))
async def list_runs(query: Annotated[RunFilter, Query()], client: ClientDep) -> RunPage:
    """List runs, newest first."""
    runs = await client.runs(**dict(query.model_copy(update={"limit": query.limit + 1})))
    page = runs[: query.limit]
    return RunPage(runs=page, next=page[-1].id if len(runs) > query.limit else None)


@router.get("/{id}", openapi_extra=require_role("viewer"))
async def get_run(id: str, client: ClientDep) -> RunRecord:
    """Return the run record."""
    return await client.show(id)


@router.get("/{id}/graph", openapi_extra=require_role("viewer"))
async def get_run_graph(id: str, context: ContextDep) -> Graph:
    """Return the graph of the flow as it was when the run started."""
    return build_graph(await context.components.runs.get_compiled_flow(id))


@router.get("/{id}/steps", openapi_extra=require_role("viewer"))
async def list_steps(id: str, context: ContextDep, outputs: bool = True) -> dict[str, NodeRecord]:
    """Return every node that has started, by path, including nested nodes and tool calls."""
    reader = context.components.run_reader
    return await reader.list_steps(await reader.get_run(id), outputs=outputs)


@router.get("/{id}/step", openapi_extra=require_role("viewer"))
async def get_step(id: str, node: NodePath, context: ContextDep) -> NodeRecord:
    """Return one node that has started."""
    reader = context.components.run_reader
    steps = await reader.list_steps(await reader.get_run(id), path=node)
    if node not in steps:
        raise NotFound(f"no node {truncate_for_message(node, MAX_IDENTIFIER_LENGTH)!r} has started in run {id}")
    return steps[node]


@router.get("/{id}/calls", openapi_extra=require_role("viewer"))
async def list_calls(id: str, node: NodePath, client: ClientDep) -> list[CallRecord]:
    """List a node's calls, each with the exact request and the errors of its attempts."""
    return await client.calls(id, node)


@router.get("/{id}/temporal", openapi_extra=require_role("viewer"))
async def get_temporal_link(id: str, client: ClientDep, caller: CallerDep) -> Link:
    """Return the URL of the run in Temporal UI. It is null if there is none, or unless the token edits all flows."""
    url = await client.temporal_link(id)
    # The URL contains Temporal UI's token, with which one can read and signal every run.
    is_allowed = caller.permissions.has_role("editor") and caller.permissions.flows is None
    return Link(url=url if is_allowed else None)


@router.get(
    "/{id}/events",
    response_class=Response,
    responses={200: _EVENT_STREAM_RESPONSE},
    openapi_extra=require_role("viewer"),
)
async def watch_run(
    id: str,
    context: ContextDep,
    caller: CallerDep,
    after: Annotated[int, Query(ge=0, le=_MAX_EVENT_ID)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=_MAX_EVENT_ID)] = None,
) -> EventStreamResponse:
    """Stream the run's events until `run_finished`, from its start or after the event id in the request."""
    await context.components.run_reader.get_run(id)  # Raises NotFound before the response starts.
    after = last_event_id or after

    async def generate_frames() -> AsyncGenerator[bytes]:
        if needs_masking(caller):
            events = mask_events(context.client.events(id, through_requests=True), after)
        else:
            events = context.client.events(id, after=after, through_requests=True)
        async with aclosing(events):
            async for event in events:
                yield b"id: %d\nevent: %b\ndata: %b\n\n" % (event.id, event.type.encode(), to_json(event))

    return EventStreamResponse(generate_frames(), lambda: context.components.runs.has_finished(id))


@router.post("/{id}/cancel", openapi_extra=require_role("operator"))
async def cancel_run(id: str, context: ContextDep, request: Request, wait: WaitForRun = False) -> RunRecord:
    """Cancel the run and undo its completed steps. On a finished run, run its `pending_undos`."""
    await context.components.runs.cancel_and_take_over(id)
    return await get_run_record(request, id, wait)


@router.post(
    "/{id}/rerun",
    operation_id="rerun",
    status_code=201,
    responses={200: _EXISTING_RUN_RESPONSE},
    openapi_extra=require_role("operator"),
)
async def start_rerun(
    id: str,
    context: ContextDep,
    request: Request,
    response: Response,
    attempt: AttemptDep,
    body: Rerun | None = None,
    wait: WaitForRun = False,
) -> RunRecord:
    """Start a new run of the current version of the flow, reusing a finished run's results where possible."""
    body = body or Rerun()
    origin = await context.components.run_reader.get_run(id)
    entry = await context.scope.get_current_entry(origin.snapshot)
    flow = entry.read_flow()
    compiled_origin = await context.components.runs.get_compiled_flow(id)
    origin_flow = compiled_origin.program.flow
    # A prompt's trial runs have the file of its flow, and rerunning one must not trigger that flow's side effects.
    if flow.name != origin_flow.name and flow.nodes.keys().isdisjoint(origin_flow.nodes):
        raise Conflict(f"run {id} cannot be rerun here, because its flow {origin_flow.name} is not served")
    await validate_file_references(context, body.inputs, "inputs")
    body.id = await attempt.resolve_id(body.id)
    if await context.scope.check_run_id(body.id):
        response.status_code = 200
    await context.scope.claim_thread(origin.thread)
    run_id = await context.client.start_rerun(id, flow=flow, read_paths=False, **dict(body))
    return await get_run_record(request, run_id, wait)
