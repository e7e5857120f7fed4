"""Conversion of a finished run's responses, failures and decisions to the sections of a test case."""

import json
import re
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from perdure.client.facade import AsyncClient
from perdure.records import NodeRecord, RunRecord
from perdure.runs.reconciler import build_run_info
from perdure.testing.cases import RunValues
from perdure.testing.failure_history import FailureHistory
from perdure.testing.node_paths import get_sort_key
from perdure_activities.reuse.paths import remove_attempt_numbers
from perdure_activities.runtime.run_variables import load_run_variables
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.site_lookup import resolve_site, strip_indexes
from perdure_flow.contracts.node_paths import get_top_level_node
from perdure_flow.definition.node import Node
from perdure_flow.errors import NotFound
from perdure_flow.nodes import Http, Llm

type _Fields = dict[str, Any]
type _EntriesByPath = dict[str, list[Any]]


class _SourceRun(NamedTuple):
    """The recorded run, or one whose results it reused."""

    record: RunRecord
    history: FailureHistory
    decisions: _EntriesByPath
    events: _EntriesByPath


class TranscriptReader:
    """Reads the run of `record`, and the runs whose results it reused."""

    def __init__(
        self, client: AsyncClient, record: RunRecord, compiled_flow: CompiledFlow, *, forces_outcomes: bool
    ) -> None:
        """`FailureHistory` describes `forces_outcomes`."""
        self._client = client
        self._record = record
        self._compiled_flow = compiled_flow
        self._forces_outcomes = forces_outcomes
        self._steps: dict[str, NodeRecord] = {}
        self._sources: dict[str, _SourceRun] = {}
        self._answers: _EntriesByPath = {}
        self._decisions: _EntriesByPath = {}
        self._events: _EntriesByPath = {}
        self._pause_decisions: _EntriesByPath = {}

    async def read_sections(self) -> _Fields:
        """Return the keys of the case other than its name, inputs and assertions. Every node's entry is a list."""
        steps = await self._client.steps(self._record.id)
        self._steps = {path: step for path, step in steps.items() if self._has_node(path)}
        await self._read_steps()
        return {
            "history": await self._read_history(),
            "run": await self._read_run_values(),
            "on_error": self._compiled_flow.program.on_error,
            "script": self._group_by_node(self._answers),
            "approvals": self._group_by_node(self._decisions),
            "events": self._group_by_node(self._events),
            "on_pause": {path: self._pause_decisions[path] for path in sorted(self._pause_decisions, key=get_sort_key)},
            "mcp": self._list_mcp_tools(),
        }

    def _has_node(self, path: str) -> bool:
        """Return False for a failed node that was removed from the flow during a pause."""
        try:
            resolve_site(self._compiled_flow, path)
        except ValueError:
            return False
        return True

    async def _read_steps(self) -> None:
        """Read the responses and decisions of each step from the run that executed it."""
        store = await self._client.session.get_store()
        reusable_steps = {row.path: row for row in await store.reusable_steps.list_for_run(self._record.id)}
        own_decisions = (await self._get_source(self._record.id)).decisions
        self._decisions = {path: entries for path, entries in own_decisions.items() if self._has_node(path)}
        for path, step in self._steps.items():
            run_id = self._record.id
            source_path = path
            if step.reused and (row := reusable_steps.get(remove_attempt_numbers(path))):
                run_id = row.source
                source_path = row.source_key
            elif step.reused:
                run_id = await self._find_executing_run(get_top_level_node(path))
            source = await self._get_source(run_id)
            if source_path in source.decisions:
                self._decisions[path] = source.decisions[source_path]
            if source_path in source.events:
                self._events[path] = source.events[source_path]
            if step.type != "item" and (answers := await self._read_answers(source, source_path, path)):
                self._answers[path] = answers
            has_requests = path in self._decisions or path in self._events
            if decisions := source.history.list_decisions(source_path, step, has_requests=has_requests):
                self._pause_decisions[path] = decisions

    async def _find_executing_run(self, node_name: str) -> str:
        """Return the id of the run that executed a top-level node, which is all that earlier releases reused."""
        run = self._record
        while run.origin and node_name in run.nodes and run.nodes[node_name].reused:
            run = (await self._get_source(run.origin)).record
        return run.id

    async def _get_source(self, run_id: str) -> _SourceRun:
        if run_id not in self._sources:
            try:
                record = await self._client.show(run_id)
            except NotFound:
                raise NotFound(f"{self._record.id} reused results of the run {run_id}, which has been pruned") from None
            history = await FailureHistory.load(self._client, run_id, forces_outcomes=self._forces_outcomes)
            self._sources[run_id] = _SourceRun(record, history, *await self._read_requests(run_id))
        return self._sources[run_id]

    async def _read_requests(self, run_id: str) -> tuple[_EntriesByPath, _EntriesByPath]:
        """Return the entries of `approvals` and of `events`."""
        store = await self._client.session.get_store()
        decisions: _EntriesByPath = {}
        events: _EntriesByPath = {}
        for request in await store.approval_requests.list_for_run(run_id):
            body = await store.blobs.unpack(store.database.decode_json(request.body))
            answer = store.database.decode_json(request.answer)
            if answer and body["kind"] in ("approval", "node", "tool"):
                decisions.setdefault(request.path, []).append(_convert_decision(answer))
            elif answer and body["kind"] == "wait" and answer.get("expired"):
                events.setdefault(request.path, []).append("timeout")
            elif answer and (callback := await store.callbacks.get(run_id, request.path)) and body["kind"] == "wait":
                event = await store.blobs.unpack(store.database.decode_json(callback.event))
                events.setdefault(request.path, []).append(event or "send")
        return decisions, events

    async def _read_run_values(self) -> _Fields:
        """Return the values of `run` that the flow reads and that a case can give."""
        services = await self._client.session.get_activity_services()
        run = await (await self._client.get_components()).run_reader.get_run(self._record.id)
        values = await load_run_variables(services, self._compiled_flow, build_run_info(run), wait_paths={})
        names = self._compiled_flow.run_fields.intersection(RunValues.model_fields)
        return dict(to_jsonable_python({name: values[name] for name in sorted(names) if values[name] is not None}))

    async def _read_answers(self, source: _SourceRun, source_path: str, path: str) -> list[Any]:
        """Return the responses of the step at `path`, which has `source_path` in the run `source`."""
        site = resolve_site(self._compiled_flow, path)
        step = self._steps[path]
        run_id = source.record.id
        if site.node.kind not in ("effect", "model"):
            return [] if site.node.kind in ("approval", "wait") else source.history.list_forced_failures(step)
        was_cancelled = step.status in ("cancelled", "uncertain") and step.error is None
        components = await self._client.get_components()
        answers: list[Any] = []
        # A fallback is a separate call.
        for call in await components.run_reader.list_calls(run_id, source_path, rejected_as_output=True):
            is_curable = None
            if call.output is None and not was_cancelled:
                is_curable = await self._was_failure_retryable(run_id, call.key)
            answers += source.history.convert_errors(source_path, site, call.errors, is_curable=is_curable)
            if call.output is not None:
                answers.append(self._convert_output(site.node, call.output))
        return answers

    async def _was_failure_retryable(self, run_id: str, call_key: str) -> bool:
        store = await self._client.session.get_store()
        call = await store.journal.get_call(run_id, call_key)
        assert call is not None
        result = store.database.decode_json(call.result) or {}
        return bool(result.get("failed", {}).get("curable"))

    def _convert_output(self, node: Node, output: _Fields) -> Any:
        if isinstance(node, Llm):
            return _convert_model_output(output)
        fields = {key: value for key, value in output.items() if key != "error"}
        if isinstance(node, Http):
            headers = self._select_referenced_headers(fields.pop("headers"))
            if headers:
                fields["headers"] = headers
        return {"output": fields}

    def _select_referenced_headers(self, headers: dict[str, str]) -> dict[str, str]:
        """Return the headers that the flow references. Others may contain cookies, and case files are committed."""
        source = self._compiled_flow.program.snapshot.decode().lower()
        return {
            name: value
            for name, value in headers.items()
            if re.search(rf"headers\W+(get\W+)?{re.escape(name)}", source)
        }

    async def _read_history(self) -> list[_Fields] | None:
        """Return the messages that preceded the run on its thread, or None if no node uses them."""
        record = self._record
        nodes = [site.node for site in self._compiled_flow.sites.values()]
        if record.thread is None or not any(isinstance(node, Llm) and node.history == "use" for node in nodes):
            return None
        store = await self._client.session.get_store()
        end_time = (record.finished or record.created).timestamp()
        exchanges = await store.threads.list_committed_exchanges(record.thread)
        turns = await store.threads.load_turns(
            exchange for exchange in exchanges if exchange.run != record.id and exchange.saved < end_time
        )
        return [dict(message) for turn in turns for message in turn.messages]

    def _list_mcp_tools(self) -> dict[str, list[str]]:
        """Return the tool names of each MCP server: those that the flow declares, and those that the run called."""
        tools_by_server = {
            name: list(tool.mcp.tools or ())
            for module in self._compiled_flow.program.modules.values()
            for name, tool in module.flow.tools.items()
            if tool.mcp
        }
        for path, answers in self._answers.items():
            for call_index, tool_name in _list_tool_calls(answers):
                for server_name, tool_names in tools_by_server.items():
                    if f"{path}[{call_index}].{server_name}" in self._steps and tool_name not in tool_names:
                        tool_names.append(tool_name)
        return tools_by_server

    def _group_by_node(self, entries_by_path: _EntriesByPath) -> _EntriesByPath:
        """Concatenate each node's entries in path order, under its path without indexes.

        If any step failed, a replay may use a different order, so the entries stay under their full paths.
        """
        groups: dict[str, _EntriesByPath] = {}
        for path in sorted(entries_by_path, key=get_sort_key):
            groups.setdefault(strip_indexes(path), {})[path] = entries_by_path[path]
        if self._pause_decisions or any(step.status not in ("completed", "skipped") for step in self._steps.values()):
            return {path: entries for group in groups.values() for path, entries in group.items()}
        return {name: [entry for entries in group.values() for entry in entries] for name, group in groups.items()}


def omit_empty_values(fields: _Fields) -> _Fields:
    return {key: value for key, value in fields.items() if value}


def _list_tool_calls(answers: list[Any]) -> list[tuple[str, str]]:
    """Return the `TURN:INDEX` of each tool call in a node's `answers`, and the name of its tool."""
    responses = [answer for answer in answers if isinstance(answer, str) or "fail" not in answer]
    tool_calls = []
    for turn_number, response in enumerate(responses, 1):
        if isinstance(response, dict):
            for index, call in enumerate(response.get("tool_calls", ())):
                tool_calls.append((f"{turn_number}:{index}", call["name"]))
    return tool_calls


def _convert_decision(answer: _Fields) -> _Fields | str:
    if answer.get("expired"):
        action = "expire"
    elif answer["approved"]:
        action = "approve"
    else:
        action = "reject"
    details = {key: answer[key] for key in ("arguments", "data", "comment") if answer.get(key) is not None}
    return {"action": action, **details} if details else action


def _convert_model_output(output: _Fields) -> Any:
    """Return the shortest script entry that reproduces a model call's `output`."""
    if output.get("files"):
        return {"output": {key: output[key] for key in ("text", "files")}}
    messages = _get_last_assistant_messages(output.get("corrections") or output["context"])
    tool_calls = [
        {"name": message["tool_name"], "arguments": message.get("arguments", {}), "id": message["tool_call_id"]}
        for message in messages
        if "tool_call_id" in message
    ]
    is_truncated = output.get("finish_reason") == "length"
    details = omit_empty_values({"thought": output.get("thought"), "tool_calls": tool_calls, "cut_off": is_truncated})
    text = messages[0]["content"]
    if output.get("data") and text == json.dumps(output["data"], ensure_ascii=False):
        return {"data": output["data"], **details}
    if not details:
        return text
    if tool_calls and not text:
        return details
    return {"text": text, **details}


def _get_last_assistant_messages(messages: list[_Fields]) -> list[_Fields]:
    """Return the last sequence of consecutive assistant messages."""
    assistant_messages: list[_Fields] = []
    for message in reversed(messages):
        if message["role"] == "assistant":
            assistant_messages.append(message)
        elif assistant_messages:
            break
    return assistant_messages[::-1]
