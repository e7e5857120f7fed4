"""Describes the catalog's flows for clients, including flows that fail validation."""

from typing import Any

from perdure.graph import Graph, build_graph
from perdure.records import Record
from perdure.web.catalog import CatalogEntry, FlowCatalog
from perdure.web.errors import FaultRecord
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.conversation.chat_interface import Chat, find_chat_interface
from perdure_flow.errors import FlowError


class FlowSummary(Record):
    name: str
    file: str
    description: str | None
    chat: Chat | None
    """The flow's chat interface, if it is a chat flow. Chat flows are listed as models under /v1."""
    faults: list[FaultRecord]
    """The validation errors. A flow that has any cannot be started."""


class FlowDetail(FlowSummary):
    inputs: dict[str, dict[str, Any]]
    """The JSON Schema of each input, or `type: file`. An input with a `default` is optional."""
    outputs: list[str]
    graph: Graph | None


def list_flow_summaries(catalog: FlowCatalog) -> list[FlowSummary]:
    return [build_flow_summary(catalog, entry) for entry in catalog.list_entries()]


def build_flow_summary(catalog: FlowCatalog, entry: CatalogEntry) -> FlowSummary:
    try:
        compiled_flow = entry.compile_flow()
    except FlowError as error:
        return _summarize_invalid_flow(catalog, entry, error)
    return _summarize_valid_flow(entry, compiled_flow)


def build_flow_detail(catalog: FlowCatalog, entry: CatalogEntry) -> FlowDetail:
    try:
        compiled_flow = entry.compile_flow()
    except FlowError as error:
        summary = _summarize_invalid_flow(catalog, entry, error)
        return FlowDetail(**dict(summary), inputs={}, outputs=[], graph=None)
    summary = _summarize_valid_flow(entry, compiled_flow)
    flow = compiled_flow.program.flow
    return FlowDetail(**dict(summary), inputs=flow.inputs, outputs=list(flow.outputs), graph=build_graph(compiled_flow))


def _summarize_valid_flow(entry: CatalogEntry, compiled_flow: CompiledFlow) -> FlowSummary:
    description = compiled_flow.program.flow.description
    chat = find_chat_interface(compiled_flow)
    return FlowSummary(name=entry.name, file=entry.file_name, description=description, chat=chat, faults=[])


def _summarize_invalid_flow(catalog: FlowCatalog, entry: CatalogEntry, error: FlowError) -> FlowSummary:
    records = [FaultRecord.from_error(catalog.strip_directory(validation_error)) for validation_error in error.faults]
    return FlowSummary(name=entry.name, file=entry.file_name, description=None, chat=None, faults=records)
