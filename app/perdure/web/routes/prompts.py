"""Routes for the prompts of served flows: versions, templates and optimisation.

These routes read a flow without compiling it, because a prompt may be what makes it invalid.
"""

import asyncio
from contextlib import nullcontext
from typing import Annotated

from fastapi import APIRouter, Request
from pydantic import Field, JsonValue, StrictInt

from perdure.prompts.records import Optimisation, PromptRecord, PromptTemplate, PromptVersion
from perdure.records import Record
from perdure.web.access import require_role
from perdure.web.context import ServerContext
from perdure.web.dependencies import CatalogDep, ClientDep, ContextDep
from perdure.web.errors import create_field_error
from perdure.web.idempotency import AttemptDep
from perdure.web.input_validation import validate_example_files, validate_file_references
from perdure.web.schemas import FileValue, Name, RequestModel
from perdure.web.tables import create_temporary_table
from perdure_flow.definition.flow import Flow

router = APIRouter(prefix="/prompts", tags=["prompts"])
_PROMPT_PATH = "/flows/{flow}/{name}"


class NewVersion(RequestModel):
    description: str = ""
    text: str | None = None
    """The text to save. The default is the prompt's current text."""


class NewText(RequestModel):
    """A request to replace a prompt's text."""

    text: str
    description: str = ""
    replacing: str | None = None
    """The expected current text. If the prompt's text differs, the request is rejected."""


class Restoring(RequestModel):
    """A request to restore a version of a prompt."""

    version: StrictInt


class Optimising(RequestModel):
    """A request to optimise a prompt."""

    goal: Annotated[str, Field(max_length=10_000)] = ""
    """What the rewrite should achieve."""
    examples: list[dict[str, JsonValue]] | None = None
    """Rows with every value that the node reads, and `expected` or `expected.FIELD`."""
    table: FileValue | None = None
    """The examples as an uploaded .csv, .tsv, .jsonl or .xlsx file."""
    candidates: StrictInt = 3


class NewTemplate(RequestModel):
    name: str
    text: str
    description: str = ""


class Filling(RequestModel):
    """A request to fill in a template's blanks."""

    values: dict[str, str] = {}


class Text(Record):
    text: str


@router.get("/flows/{flow}", openapi_extra=require_role("viewer"))
async def list_prompts(flow: Name, client: ClientDep, catalog: CatalogDep) -> list[PromptRecord]:
    """List the system and user prompts of every model node."""
    return await client.prompts(catalog.read_flow(flow))


@router.put(_PROMPT_PATH, openapi_extra=require_role("editor"))
async def set_prompt(flow: Name, name: Name, body: NewText, client: ClientDep, catalog: CatalogDep) -> PromptVersion:
    """Write a prompt's text to the flow's file. The replaced text is saved as a version."""
    return await client.set_prompt(catalog.read_flow(flow), name, body.text, body.description, replacing=body.replacing)


@router.get(f"{_PROMPT_PATH}/versions", openapi_extra=require_role("viewer"))
async def list_versions(flow: Name, name: Name, client: ClientDep, catalog: CatalogDep) -> list[PromptVersion]:
    return await client.prompt_versions(catalog.read_flow(flow), name)


@router.post(f"{_PROMPT_PATH}/versions", openapi_extra=require_role("editor"))
async def save_version(
    flow: Name, name: Name, body: NewVersion, client: ClientDep, catalog: CatalogDep
) -> PromptVersion:
    return await client.save_prompt(catalog.read_flow(flow), name, body.description, text=body.text)


@router.get(f"{_PROMPT_PATH}/difference", openapi_extra=require_role("viewer"))
async def compare_versions(
    flow: Name, name: Name, client: ClientDep, catalog: CatalogDep, old: int | None = None, new: int | None = None
) -> Text:
    """Return a unified diff from the version `old` (by default the latest) to `new` (by default the current text)."""
    return Text(text=await client.compare_prompts(catalog.read_flow(flow), name, old, new))


@router.post(f"{_PROMPT_PATH}/restore", openapi_extra=require_role("editor"))
async def restore_version(
    flow: Name, name: Name, body: Restoring, client: ClientDep, catalog: CatalogDep
) -> PromptVersion:
    return await client.restore_prompt(catalog.read_flow(flow), name, body.version)


@router.post(f"{_PROMPT_PATH}/optimise", openapi_extra=require_role("editor"))
async def optimise_prompt(
    flow: Name, name: Name, body: Optimising, context: ContextDep, request: Request, attempt: AttemptDep
) -> Optimisation:
    """Ask the node's model to propose a better prompt. This uses tokens, and changes nothing."""
    if body.table is not None and body.examples is not None:
        raise create_field_error("set only one of `table` and `examples`", "table")
    await validate_file_references(context, body.examples, "examples")
    definition = context.catalog.read_flow(flow)
    if body.table is not None:
        async with create_temporary_table(context, body.table) as path:
            await validate_example_files(context, definition, name, path)
    # The optimiser's own runs have other flow names, which the context of a token limited to some flows would hide.
    context = request.app.state.context
    task_id = await attempt.resolve_id()
    if task_id is None:
        return await _run_optimisation(context, definition, name, body)
    tasks: dict[str, asyncio.Task[Optimisation]] = request.app.state.optimisations
    task = tasks.get(task_id)
    if task is None or (task.done() and task.exception()):
        task = asyncio.create_task(_run_optimisation(context, definition, name, body))
        tasks[task_id] = task
    return await task


async def _run_optimisation(context: ServerContext, flow: Flow, name: str, body: Optimising) -> Optimisation:
    example_source = nullcontext(body.examples) if body.table is None else create_temporary_table(context, body.table)
    async with example_source as examples:
        return await context.client.optimise_prompt(
            flow, name, goal=body.goal, examples=examples, candidates=body.candidates, read_paths=False
        )


@router.get("/runs/{id}", openapi_extra=require_role("viewer"))
async def list_prompts_used(id: str, client: ClientDep) -> list[PromptRecord]:
    """List the prompts that a run started with."""
    return await client.prompts_used(id)


@router.get("/templates", openapi_extra=require_role("viewer"))
async def list_templates(client: ClientDep) -> list[PromptTemplate]:
    return await client.prompt_templates()


@router.post("/templates", openapi_extra=require_role("editor", all_flows=True))
async def save_template(body: NewTemplate, client: ClientDep) -> PromptTemplate:
    return await client.save_prompt_template(body.name, body.text, body.description)


@router.post("/templates/{name}/fill", openapi_extra=require_role("viewer"))
async def fill_template(name: Name, body: Filling, client: ClientDep) -> Text:
    return Text(text=await client.fill_prompt_template(name, body.values))


@router.delete("/templates/{name}", status_code=204, openapi_extra=require_role("editor", all_flows=True))
async def delete_template(name: Name, client: ClientDep) -> None:
    await client.delete_prompt_template(name)
