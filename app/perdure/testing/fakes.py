"""Fake activity services, which take their results from a case's script and have no side effects."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from perdure.testing.cases import Answer
from perdure.testing.fake_payloads import build_outputs, render_node_request, summarize_model_request
from perdure.testing.outage_simulation import OutageSimulator
from perdure.testing.scheduler import Priority, get_failure_priority
from perdure.testing.script import CaseState, UnscriptedError
from perdure_activities.models import ModelRequest, ModelResponse
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.response_validation import build_assistant_messages, check_finish_reason
from perdure_activities.models.types import DeltaCallback
from perdure_activities.runners.approval_body import render_request_timers
from perdure_activities.runtime.dispatch import OpHandler, find_op_handler
from perdure_activities.runtime.environment import Environment
from perdure_activities.runtime.failures import classify_error
from perdure_activities.runtime.provider_failures import apply_provider_policy
from perdure_activities.runtime.services import Services
from perdure_activities.runtime.step import Step
from perdure_activities.secrets.redaction import Redactor
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.conversation.messages import ModelToolCall
from perdure_flow.definition.node import Approve, Node
from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.nodes import Branch, Llm
from perdure_flow.nodes.requests import RequestNode
from perdure_flow.schemas.validation import format_validation_errors, validate_value
lazy from perdure_activities.tools.mcp.client import McpServer

type _OpResult = dict[str, Any] | StepResult

FAKE_PUBLIC_URL = "https://perdure.example"
_STATUSES_BY_CAUSE = {"outage": 503, "request": 500, "connection": None}
_START_OPS = (ops.RUN.name, ops.MAP_BEGIN.name)
"""A node starts with `run` or `begin`. All the composite nodes and `sleep` use the same name for `begin`."""
_CONTROL_LIMITS = {"seconds": 0, "concurrency": 100}
"""Sleeps are skipped. Concurrency is limited because the time to release a step grows with the waiting steps."""


class _FakeEnvironment(Environment):
    """An environment without variables, in which every secret is its placeholder."""

    def get(self, name: str) -> None:
        return None

    def get_secret(self, name: str) -> str:
        return f"[secret {name}]"

    def get_redactor(self, *, for_tools: bool = False) -> Redactor:
        return Redactor()


class FakeServices:
    def __init__(self) -> None:
        self._states_by_run: dict[str, CaseState] = {}
        self._model_answers: dict[Step, Answer] = {}
        self._outage_simulator = OutageSimulator(self._states_by_run)

    def register_run(self, run_id: str, state: CaseState) -> None:
        self._states_by_run[run_id] = state

    def build_services_factory(self) -> Callable[..., Services]:
        """Return a constructor of `Services` with a fake in place of each function that has external effects."""
        return partial(
            Services,
            server_url=FAKE_PUBLIC_URL,
            has_scripted_effects=True,
            outage_conditions=self._outage_simulator,
            find_op_handler=lambda node, op: self._handle_op,
            call_model=self._call_model,
            list_mcp_tools=self._list_mcp_tools,
            create_environment=lambda program, module: _FakeEnvironment(),
        )

    async def _handle_op(self, node: Node, step: Step) -> _OpResult:
        """Execute a step, and delay a failure until the scheduler releases it."""
        state = self._states_by_run[step.run.id]
        try:
            result = await self._execute_op(node, step, state)
        except UnscriptedError as error:
            if _is_remote(node, step):
                await state.scheduler.wait_for_release(step.path, Priority.UNSCRIPTED)
            state.errors.append(str(error))
            raise StepError("invalid_input", str(error)) from None
        except StepError as error:
            if _is_remote(node, step):
                await _delay_final_failure(step, error, state)
            raise
        if isinstance(node, Branch) and isinstance(result, dict):
            outcomes = (*node.cases, "otherwise")
            state.reached_refs |= {f"{step.input.ref}.{outcome}" for outcome in outcomes if result.get(outcome)}
        _limit_control_values(result)
        return result

    async def _execute_op(self, node: Node, step: Step, state: CaseState) -> _OpResult:
        real_handler = find_op_handler(node, step.input.op)
        is_remote = _is_remote(node, step)
        starts_node = step.input.op in _START_OPS
        opens_request = step.input.op == ops.ASK.name
        if is_remote:
            await state.scheduler.wait_for_release(step.path)
        elif starts_node or (opens_request and node.kind in ("approval", "wait")):
            state.reached_refs.add(step.input.ref)
        if opens_request:
            state.has_opened_request = True
            return await real_handler(_remove_request_timeout(node, step, state), step)
        if is_remote or (starts_node and state.answers.has_entry(step.path)):
            return await self._execute_scripted_op(node, step, state, real_handler)
        return await real_handler(node, step)

    async def _execute_scripted_op(
        self, node: Node, step: Step, state: CaseState, real_handler: OpHandler
    ) -> _OpResult:
        answer = self._outage_simulator.take_answer(step)
        state.reached_refs.add(step.input.ref)
        if isinstance(node, Llm) and answer.output is None:
            # The real runner builds the request and passes it to `_call_model`.
            self._model_answers[step] = answer
            try:
                return await real_handler(node, step)
            finally:
                del self._model_answers[step]
        state.sent_requests.append((step.path, render_node_request(node, step)))
        _raise_scripted_failure(answer)
        if answer.real:
            return await real_handler(node, step)
        return build_outputs(node, step, answer)

    async def _call_model(self, step: Step, request: ModelRequest, on_delta: DeltaCallback) -> ModelResponse:
        state = self._states_by_run[step.run.id]
        answer = self._model_answers[step]
        state.sent_requests.append((step.path, summarize_model_request(request)))
        _raise_scripted_failure(answer)
        text = answer.text or ""
        if answer.data is not None:
            text = json.dumps(answer.data, ensure_ascii=False)
        draft = ResponseDraft(None)
        tool_calls = []
        for call in answer.tool_calls:
            call_id = call.id or next(state.tool_call_ids)
            tool_calls.append(ModelToolCall(id=call_id, name=call.name, arguments=call.arguments))
            draft.open_call(call_id, call.name)
        state.warnings += _validate_tool_calls(step.path, tool_calls, request)
        draft.finish = "length" if answer.cut_off else "stop"
        check_finish_reason(draft, text, request)
        return ModelResponse(
            text=text,
            thought=answer.thought,
            tool_calls=tool_calls,
            files=[],
            finish_reason="tool_calls" if tool_calls else draft.finish,
            usage={"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0, "cost": 0},
            messages=build_assistant_messages(text, tool_calls, [], None, {}),
            request={},
        )

    async def _list_mcp_tools(self, step: Step, server: McpServer) -> list[dict[str, Any]]:
        tools = self._states_by_run[step.run.id].case.mcp.get(server.name)
        if tools is None:
            raise UnscriptedError(f"{step.path} uses the MCP server {server.name}, but `mcp` does not list its tools")
        return [{**tool.model_dump(), "description": tool.name, "idempotent": False} for tool in tools]


async def _delay_final_failure(step: Step, error: StepError, state: CaseState) -> None:
    """Unless the engine will retry `step`, wait until the steps that `error` would stop have had their responses."""
    failure, retry_delay_seconds = classify_error(step, error)
    has_provider_policy = await apply_provider_policy(step, error, failure)
    will_retry = failure.outage is not None if has_provider_policy else retry_delay_seconds is not None
    if will_retry or failure.fallback:
        return
    priority = Priority.STOPS_RUN
    if not failure.pauses:
        priority = get_failure_priority(state.compiled_flow, step.path, failure.type)
    await state.scheduler.wait_for_release(step.path, priority)


def _remove_request_timeout(node: Node, step: Step, state: CaseState) -> Node:
    """Return a copy of `node` whose request has no reminders, and expires only when the case says so."""
    approve = node.approve if isinstance(node.approve, Approve) else Approve()
    timeout_seconds, _ = render_request_timers(node, step, ops.ASK.get_extra(step.input)["kind"])
    if timeout_seconds:
        state.expirable_paths.add(step.path)
    fields = {"timeout": None, "approve": Approve(message=approve.message)}
    return node.model_copy(update=fields | {"reminder_interval": None} if isinstance(node, RequestNode) else fields)


def _is_remote(node: Node, step: Step) -> bool:
    """Return whether `step` is a model call or a side effect. Other steps run in a workflow task, and cannot block."""
    return step.input.op == ops.RUN.name and node.kind in ("effect", "model")


def _limit_control_values(result: _OpResult) -> None:
    if isinstance(result, StepResult) and result.control is not None:
        for key, max_value in _CONTROL_LIMITS.items():
            if key in result.control:
                result.control[key] = min(result.control[key], max_value)


def _raise_scripted_failure(answer: Answer) -> None:
    if answer.fail is not None:
        error = StepError(answer.fail, answer.message, retryable=answer.is_retryable, pauses=answer.pause)
        if answer.fail == "unavailable":
            error.status = _STATUSES_BY_CAUSE[answer.effective_cause]
        raise error


def _validate_tool_calls(path: str, tool_calls: list[ModelToolCall], request: ModelRequest) -> Iterator[str]:
    schemas = {tool["name"]: tool["parameters"] for tool in request.tools}
    for call in tool_calls:
        name = call["name"]
        if name not in schemas:
            yield f"note: {path} called '{name}', which is not one of its tools{format_suggestion(name, schemas)}"
        elif message := format_validation_errors(validate_value(schemas[name], call["arguments"])):
            yield f"note: {path} called {name} with invalid arguments: {message}"
