"""One turn of a model node: one model call, and the decision about what follows it."""

from typing import Any

from perdure_activities.models import ModelError, ModelRequest, ModelResponse, ModelUsage, extract_json
from perdure_activities.reuse.digests import compute_model_digest
from perdure_activities.reuse.invalidation import APPROVAL_KIND, invalidate_dependents
from perdure_activities.reuse.nodes import mark_if_reused
from perdure_activities.runners.llm import history
from perdure_activities.runners.llm.attachments import PromptBuilder
from perdure_activities.runners.llm.config import list_candidate_configs
from perdure_activities.runners.llm.state import AgentLoopState
from perdure_activities.runners.llm.tool_calls import build_rejection_messages, prepare_tool_calls
from perdure_activities.runners.llm.tool_resolution import resolve_tools
from perdure_activities.runners.llm.tool_results import build_result_messages, extract_tool_outputs
from perdure_activities.runners.llm.turn_reuse import find_reusable_turn, get_turn_index
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, StepResult
from perdure_flow.conversation.messages import File, Message, get_message_text, normalize_messages
from perdure_flow.errors import StepError
from perdure_flow.models.config import ModelConfig
from perdure_flow.nodes import Llm
from perdure_flow.templates.jinja_environment import to_text
from perdure_store.repositories.journal import UsageTotals

MAX_CORRECTION_REQUESTS = 2


async def run(node: Llm, step: Step) -> dict[str, Any] | StepResult:
    """Call the model, and return the node's outputs, or the state and the tool calls for another turn."""
    configs = list_candidate_configs(node, step.site, step.environment, step.scope.render)
    prompt_builder = PromptBuilder(step)
    state = await _load_state(node, step, prompt_builder)
    tools = await resolve_tools(node, step)
    system_prompt = step.text("system")
    system_messages: list[Message] = [{"role": "system", "content": system_prompt}] if system_prompt else []
    config = _select_config(step, state, configs)
    request = ModelRequest(
        config=config,
        providers=step.site.module.flow.providers,
        environment=step.environment,
        messages=[*system_messages, *history.apply_window(node, state["context"]), *state.get("corrections", [])],
        tools=[tool.definition for tool in tools.values()],
        schema=node.get_response_schema(step.site),
        format=node.format,
        allows_truncated_text=node.on_length == "continue",
        read_file=prompt_builder.read_file,
        fetch_url=prompt_builder.fetch_url,
    )
    reused_turn = await find_reusable_turn(step, request, configs, state["context"]) if step.run.has_origin else None
    if reused_turn is None:
        response = await _call_model(step, request)
    else:
        response = reused_turn.response
        config = configs[reused_turn.candidate_index]
    step.response_text = response.text
    if response.tool_calls and node.tool_mode == "auto":
        turn_count = state["turns"] + 1
        if turn_count >= node.max_turns:
            step.has_fallback = False
            raise StepError("limit", f"the model was still calling tools after {turn_count:,} turns")
        invocations, pending_calls = prepare_tool_calls(node, step, tools, response.tool_calls)
        state["context"] = [*state["context"], *response.messages]
        state["pending"] = pending_calls
        state["turns"] = turn_count
        state["corrections"] = []
        return ops.RUN.create_result({"calls": invocations}, step.packer.pack(state))
    if rejections := build_rejection_messages(tools, response.tool_calls):
        return _request_correction(step, state, [*response.messages, *rejections], get_message_text(rejections[0]))
    data = None
    if request.expects_json and not response.tool_calls:
        try:
            data = extract_json(response, request.schema)
        except StepError as error:
            if error.type != "invalid_output":  # Validation itself failed, so the response may be valid.
                raise
            if response.finish_reason == "length":
                raise StepError("invalid_output", f"{error.message} Raise max_tokens.") from None
            correction: Message = {"role": "user", "content": f"{error.message} Answer again, with only the JSON."}
            return _request_correction(step, state, [*response.messages, correction], error.message)
    usage = await _sum_usage(step)
    outputs = _build_outputs(node, step, config, response, state, data, usage)
    if reused_turn is None or usage != UsageTotals():
        return outputs
    # The outputs of a reused node are those of the earlier run. Only its record shows that it cost nothing.
    result = step.complete({**outputs, "usage": response.usage})
    await mark_if_reused(step, result)
    return result


async def _load_state(node: Llm, step: Step, prompt_builder: PromptBuilder) -> AgentLoopState:
    """Return the previous turn's state with its tool results added, or the initial state for the first turn."""
    extra = ops.RUN.get_extra(step.input)
    if "carry" in extra:
        state: AgentLoopState = await step.store.blobs.unpack(extra["carry"])
        result_messages = await build_result_messages(step, state.get("pending", []), extra["results"])
        return {**state, "context": [*state["context"], *result_messages], "pending": []}
    context = await history.prepend_thread_history(node, step, normalize_messages(step.field("context")))
    start_index = len(context)
    if content := await prompt_builder.build_content(node):
        context.append({"role": "user", "content": content})
    elif not context or context[-1]["role"] not in ("user", "tool"):
        raise StepError("invalid_input", "the prompt is empty, and the context does not end in a human or tool message")
    return {"context": context, "start": start_index, "turns": 0}


def _select_config(step: Step, state: AgentLoopState, configs: list[ModelConfig]) -> ModelConfig:
    """Return the config that the workflow has selected. A change of model resets the corrections in `state`."""
    candidate_index = ops.RUN.get_extra(step.input).get("candidate", 0)
    # Any failure from now on is specific to this model, so a fallback may succeed.
    step.has_fallback = candidate_index + 1 < len(configs)
    has_model_changed = candidate_index != state.get("candidate", 0)
    state["candidate"] = candidate_index
    if has_model_changed:
        if not step.call.failures:
            step.emit("restart", text=f"falling back to {configs[candidate_index].model}")
        state["corrections"] = []
        state["reasks"] = 0
    return configs[candidate_index]


async def _call_model(step: Step, request: ModelRequest) -> ModelResponse:
    """Send `request` within the run's budget, and add its usage and body to the call's record, even if it fails."""

    def record_call(usage: ModelUsage | None, request_body: dict[str, Any] | None) -> None:
        if usage is not None:
            step.call.usage.add_call(usage["prompt_tokens"], usage["completion_tokens"], usage["cost"])
        step.call.detail = request_body and step.packer.pack(request_body)

    async def serve_local_model(repository: str) -> tuple[str, str]:
        with step.suspend_timeout():
            return await step.services.ensure_local_model(repository)

    step.call.request_digest = compute_model_digest(request)
    if step.run.has_origin and not step.is_compensation:
        await invalidate_dependents(step, APPROVAL_KIND, path=f"{step.path}[{get_turn_index(step)}:]")
    request.serve_local_model = serve_local_model
    request.on_cancel = record_call
    async with step.services.budget_guard.guard_model_call(step, request):
        try:
            response = await step.services.call_model(step, request, lambda kind, text: step.emit(kind, text=text))
        except ModelError as error:
            record_call(error.usage, error.request)
            raise
        record_call(response.usage, response.request)
    for generated_file in response.files:
        step.packer.add_bytes(generated_file.data)
    return response


def _request_correction(
    step: Step, state: AgentLoopState, corrections: list[Message], validation_error: str
) -> StepResult:
    """Return the result that sends `corrections` in another turn. Raises StepError if there have been too many."""
    request_count = state.get("reasks", 0)
    if request_count >= MAX_CORRECTION_REQUESTS:
        message = f"{validation_error} (the model was asked {MAX_CORRECTION_REQUESTS + 1} times)"
        raise StepError("invalid_output", message)
    step.record_error(Failure(type="invalid_output", message=step.redact(validation_error), attempts=step.attempts))
    step.emit("restart", text=validation_error)
    state["corrections"] = corrections
    state["reasks"] = request_count + 1
    return ops.RUN.create_result({"attempts": step.attempts}, step.packer.pack(state))


async def _sum_usage(step: Step) -> UsageTotals:
    """Return the usage of all the node's calls in this run."""
    if not step.input.turn:
        return step.call.usage
    return step.call.usage + await step.store.journal.sum_other_calls_usage(step.call)


def _build_outputs(
    node: Llm,
    step: Step,
    config: ModelConfig,
    response: ModelResponse,
    state: AgentLoopState,
    data: Any,
    usage: UsageTotals,
) -> dict[str, Any]:
    context = [*state["context"], *response.messages]
    node_messages = context[state["start"] :]
    history.stage_exchange(node, step, context, state["start"])
    return {
        # A value that is not an object is requested inside one, which the response's text would show.
        "text": response.text if data is None or isinstance(data, dict) else to_text(data),
        "data": data,
        "thought": response.thought,
        "finish_reason": response.finish_reason,
        "usage": usage.to_public_dict(),
        "config": config.model_dump(exclude_defaults=True),
        "files": _list_generated_files(node_messages),
        **extract_tool_outputs(node_messages),
        "context": context,
    }


def _list_generated_files(messages: list[Message]) -> list[File]:
    files = []
    for message in messages:
        if message["role"] == "assistant" and not isinstance(message["content"], str):
            files += [part["file"] for part in message["content"] if part["type"] == "file"]
    return files
