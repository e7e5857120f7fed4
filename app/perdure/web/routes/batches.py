"""Routes for batches."""

import asyncio
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, BinaryIO, Literal

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field, StrictBool

from perdure.batches.service import MAX_CONCURRENCY
from perdure.records import BatchRecord, BatchRow, Record, RowStatus
from perdure.web.access import CallerDep, get_caller, require_role
from perdure.web.callback_masking import needs_masking, write_masked_table
from perdure.web.context import ServerContext
from perdure.web.dependencies import ContextDep, get_context
from perdure.web.downloads import OPENAPI_BINARY_CONTENT, build_attachment_headers
from perdure.web.errors import create_field_error
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_file_references, validate_table_files
from perdure.web.schemas import Budget, FileValue, InlineTable, Name, NewId, OnError, RequestModel
from perdure.web.streaming import wait_while_connected
from perdure.web.tables import create_temporary_table
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.secret_inputs import list_secret_names

router = APIRouter(prefix="/batches", tags=["batches"])
WaitForBatch = Annotated[
    bool, Query(description="Respond only when each row has finished, or waits for a person or an event.")
]
_MAX_ROW_NUMBER = 2**31 - 1
_DOWNLOAD_CHUNK_BYTES = 1 << 20
_STATUS_POLL_SECONDS = 1


class NewBatch(Budget):
    flow: Name
    table: FileValue | None = None
    """An uploaded .csv, .tsv, .jsonl or .xlsx file. Set exactly one of `table`, `inline_table` and `rows`."""
    inline_table: InlineTable | None = None
    """A table file in the body, for a flow with a secret input."""
    rows: list[dict[str, Any]] | None = None
    """The inputs of each run."""
    id: NewId = None
    on_error: OnError = None
    concurrency: Annotated[int, Field(ge=1, le=MAX_CONCURRENCY, strict=True)] | None = None
    limit: Annotated[int, Field(ge=1, le=_MAX_ROW_NUMBER, strict=True)] | None = None
    """Run only this many rows, from the start of the table."""
    retry_failed: StrictBool = False
    """With the `id` of an existing batch: run its failed rows again, with the current version of the flow."""
    sheet: Name | None = None
    decimal: Literal[".", ","] | None = None


class RowFilter(RequestModel):
    status: RowStatus | None = None
    after: Annotated[int, Field(ge=0, le=_MAX_ROW_NUMBER)] = 0
    """The `next` value of the previous page."""
    limit: Annotated[int, Field(ge=1, le=1000)] = 100


class RowPage(Record):
    rows: list[BatchRow]
    next: int | None


@router.post("", status_code=201, openapi_extra=require_role("operator"))
async def start_batch(
    body: NewBatch, context: ContextDep, request: Request, attempt: AttemptDep, wait: WaitForBatch = False
) -> BatchRecord:
    """Start one run for each row."""
    flow = context.catalog.read_flow(body.flow)
    _validate_row_source(body, flow)
    body.id = await attempt.resolve_id(body.id)
    body.retry_failed = body.retry_failed and not attempt.is_retry
    await context.scope.check_batch_id(body.id)
    start_options = body.model_dump(exclude={"flow", "table", "inline_table", "rows"})
    table = body.table or body.inline_table
    if table is None:
        await validate_file_references(context, body.rows, "rows")
        batch_id = await context.client.start_batch(flow, body.rows or [], read_paths=False, **start_options)
    else:
        async with create_temporary_table(context, table) as path:
            await validate_table_files(context, flow, path, sheet=body.sheet, decimal=body.decimal)
            batch_id = await context.client.start_batch(flow, path, read_paths=False, **start_options)
    return await get_batch_record(request, batch_id, wait)


@router.get("", openapi_extra=require_role("viewer"))
async def list_batches(
    context: ContextDep,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    unfinished: Annotated[bool, Query(description="Only batches that have an unfinished row.")] = False,
) -> list[BatchRecord]:
    """List batches, newest first."""
    repository = context.components.store.batches
    if unfinished:
        candidates = reversed(await repository.list_unfinished())
        batches = [batch for batch in candidates if await context.scope.contains(batch.snapshot)][:limit]
    else:
        batches = await repository.list_newest(limit, await context.scope.build_snapshot_filter())
    return [await context.client.show_batch(batch.id) for batch in batches]


@router.get("/{id}", openapi_extra=require_role("viewer"))
async def get_batch(id: str, context: ContextDep, request: Request, wait: WaitForBatch = False) -> BatchRecord:
    """Return a batch's progress and usage."""
    await context.scope.require_batch(id)
    return await get_batch_record(request, id, wait)


@router.get("/{id}/rows", openapi_extra=require_role("viewer"))
async def list_rows(id: str, query: Annotated[RowFilter, Query()], context: ContextDep) -> RowPage:
    """List a batch's rows in table order."""
    await context.scope.require_batch(id)
    rows = await context.client.batch_rows(id, status=query.status, after=query.after, limit=query.limit + 1)
    page = rows[: query.limit]
    return RowPage(rows=page, next=page[-1].row if len(rows) > query.limit else None)


@router.get(
    "/{id}/results",
    response_class=StreamingResponse,
    responses={200: OPENAPI_BINARY_CONTENT},
    openapi_extra=require_role("viewer"),
)
async def download_results(
    id: str, context: ContextDep, caller: CallerDep, format: Literal["csv", "tsv", "jsonl", "xlsx"] = "csv"
) -> StreamingResponse:
    """Download the table with the results so far."""
    await context.scope.require_batch(id)
    with TemporaryDirectory(prefix="perdure-") as directory:
        path = Path(directory, f"results.{format}")
        await context.client.write_batch(id, path)
        if needs_masking(caller):
            path = await asyncio.to_thread(write_masked_table, path)
        headers = {**build_attachment_headers(f"{id}.{format}"), "content-length": str(path.stat().st_size)}
        # The open file stays readable after its directory is deleted, so no file remains however the download ends.
        return StreamingResponse(_read_chunks(path.open("rb")), headers=headers)


@router.post("/{id}/cancel", openapi_extra=require_role("operator"))
async def cancel_batch(id: str, context: ContextDep, request: Request, wait: WaitForBatch = False) -> BatchRecord:
    """Cancel and undo the rows in progress, and start no more rows."""
    await context.scope.require_batch(id)
    await context.components.batches.cancel_and_take_over(id)
    return await get_batch_record(request, id, wait)


@router.post("/{id}/retry", openapi_extra=require_role("operator"))
async def retry_batch(
    id: str, context: ContextDep, request: Request, attempt: AttemptDep, wait: WaitForBatch = False
) -> BatchRecord:
    """Run the failed and cancelled rows again, with the flow that the batch started with."""
    await context.scope.require_batch(id)
    await attempt.resolve_target(id)
    await context.client.take_over_batch(id, retry_failed=not attempt.is_retry)
    return await get_batch_record(request, id, wait)


def _validate_row_source(body: NewBatch, flow: Flow) -> None:
    source_count = sum(source is not None for source in (body.table, body.inline_table, body.rows))
    if source_count == 0:
        raise create_field_error("is required unless `inline_table` or `rows` is set", "table")
    if source_count > 1:
        raise create_field_error("set only one of `table`, `inline_table` and `rows`", "table")
    secret_names = list_secret_names(flow.inputs)
    if body.table is not None and secret_names:
        reason = f"the input {secret_names[0]!r} is secret, and an upload is stored unchanged"
        raise create_field_error(f"{reason}; send `inline_table` or `rows`", "table")


async def get_batch_record(request: Request, batch_id: str, wait: bool) -> BatchRecord:
    context = get_context(request)
    if wait and not get_caller(request).permissions.has_role("operator"):
        return await wait_while_connected(request, _wait_without_takeover(context, batch_id))
    if wait:
        # The batch may have an output path from the command line, which a request must not write to.
        await wait_while_connected(request, context.components.batches.wait_without_writing(batch_id))
    return await context.client.show_batch(batch_id)


async def _wait_without_takeover(context: ServerContext, batch_id: str) -> BatchRecord:
    """Return the batch's record once it is not running. An interrupted batch stays interrupted."""
    while (record := await context.client.show_batch(batch_id)).status == "running":
        await asyncio.sleep(_STATUS_POLL_SECONDS)
    return record


def _read_chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        while chunk := file.read(_DOWNLOAD_CHUNK_BYTES):
            yield chunk
