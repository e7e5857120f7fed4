"""The protocol of OpenAI's Responses API, used without server-side state."""

import base64

from perdure_activities.models.conversation import MediaPart, PromptTurn
from perdure_activities.models.error_classification import classify_error
from perdure_activities.models.openai_chat import IMAGE_MEDIA_TYPES, STRICT_SCHEMA_SUBSET
from perdure_activities.models.protocol import Prompt, Protocol, omit_empty_fields
from perdure_activities.models.response_draft import ResponseDraft, ToolCallDraft
from perdure_activities.models.types import JsonObject
from perdure_flow.models.profiles import PENALTY_PARAMETERS
from perdure_flow.surrogates import serialize_json

_REASONING_EVENTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_TERMINAL_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class OpenAIResponses(Protocol):
    default_profile = "openai"
    lacks = (*PENALTY_PARAMETERS, "audio")
    media = (*IMAGE_MEDIA_TYPES, "application/pdf")
    subset = STRICT_SCHEMA_SUBSET
    has_finish_reason = True

    def __init__(self, prompt: Prompt, draft: ResponseDraft) -> None:
        super().__init__(prompt, draft)
        self._output_items: list[JsonObject] = []
        self._calls_by_index: dict[int | None, ToolCallDraft] = {}
        self._has_streamed_text = False
        self._has_streamed_reasoning = False

    def path(self) -> str:
        return "/responses"

    def body(self) -> JsonObject:
        prompt = self.prompt
        settings = prompt.settings
        tools = [{"type": "function", **tool, "strict": False} for tool in prompt.tools]
        if "image" in (prompt.config.modalities or ()):
            tools.append({"type": "image_generation"})
        # JSON mode requires the word "JSON" in a message, and does not look for it in `instructions`.
        items: list[JsonObject] = [{"role": "system", "content": prompt.system}] if prompt.system else []
        for turn_items in self.encode_turns(_encode_turn, ("user",)):
            items += turn_items
        return {
            "model": prompt.model,
            "input": items,
            "stream": prompt.stream,
            "store": False,
            **settings.sampling,
            **omit_empty_fields(
                max_output_tokens=prompt.config.max_tokens,
                reasoning=omit_empty_fields(effort=settings.effort, summary="auto" if settings.is_reasoning else None),
                include=["reasoning.encrypted_content"] if settings.is_reasoning else None,
                tools=tools,
                text=omit_empty_fields(format=self._build_text_format()),
            ),
        }

    def _build_text_format(self) -> JsonObject | None:
        json_mode = self.prompt.json
        if json_mode.schema:
            return {"type": "json_schema", "name": "answer", "schema": json_mode.schema, "strict": json_mode.strict}
        return {"type": "json_object"} if json_mode.any_object else None

    def read_event(self, event: JsonObject) -> None:
        event_type = event.get("type")
        if event_type == "response.output_text.delta":
            self._has_streamed_text = True
            self.draft.text.append(event["delta"])
        elif event_type in _REASONING_EVENTS:
            self._has_streamed_reasoning = True
            self.draft.thought.append(event["delta"])
        elif event_type == "response.reasoning_summary_part.added" and self._has_streamed_reasoning:
            self.draft.thought.append("\n\n")
        elif event_type == "response.output_item.added" and event["item"]["type"] == "function_call":
            call = self.draft.open_call(event["item"]["call_id"], event["item"]["name"])
            self._calls_by_index[event.get("output_index")] = call
        elif event_type == "response.function_call_arguments.delta":
            if event.get("output_index") in self._calls_by_index:
                self.draft.add_arguments(self._calls_by_index[event.get("output_index")], event["delta"])
        elif event_type == "response.output_item.done":
            self._output_items.append(event["item"])
        elif event_type in _TERMINAL_EVENTS:
            self.read_whole({"status": event_type.removeprefix("response."), **event["response"]})
            self.draft.ended = True
        elif event_type == "error":
            raise classify_error(event)

    def read_whole(self, answer: JsonObject) -> None:
        self._read_usage(answer)
        status = answer.get("status") or "completed"
        if status == "failed" or answer.get("error"):
            raise classify_error(answer.get("error"))
        self._output_items = self._output_items or answer["output"]
        finish_reason = (answer.get("incomplete_details") or {}).get("reason") or status
        max_tokens = self.prompt.config.max_tokens
        # Ollama reports a response as completed even if it stopped at the token limit.
        is_at_limit = max_tokens is not None and self.draft.tokens.get("output_tokens") == max_tokens
        is_truncated = finish_reason == "max_output_tokens" or (finish_reason == "completed" and is_at_limit)
        self.draft.finish = "length" if is_truncated else finish_reason

    def _read_usage(self, response: JsonObject) -> None:
        usage = response.get("usage") or {}
        input_details = usage.get("input_tokens_details") or {}
        items = self._output_items or response.get("output") or ()
        web_actions = [item.get("action") or {} for item in items if item["type"] == "web_search_call"]
        self.draft.count(
            input_tokens=usage.get("input_tokens"),
            output_tokens=usage.get("output_tokens"),
            cache_read_tokens=input_details.get("cached_tokens"),
            cache_write_tokens=input_details.get("cache_write_tokens"),
            # Opening a page or searching within it is not billed as a search.
            web_searches=sum(action.get("type", "search") == "search" for action in web_actions),
        )
        self.draft.set_price_context(service_tier=response.get("service_tier"))
        self.read_reported_cost(usage)

    def conclude(self) -> None:
        items = self._output_items
        for item in items:
            self._read_item(item)
        has_native_data = any(item.get("encrypted_content") or item.get("phase") for item in items)
        if has_native_data and not self.draft.files:
            # The server stores nothing, so a reasoning item that has only an id cannot be sent back.
            self.draft.native = [item for item in items if item["type"] != "reasoning" or item.get("encrypted_content")]

    def _read_item(self, item: JsonObject) -> None:
        draft = self.draft
        item_type = item["type"]
        if item_type == "message":
            for part in item["content"]:
                if part["type"] == "refusal":
                    draft.refusal = part["refusal"]
                elif not self._has_streamed_text:
                    draft.text.append(part.get("text") or "")
        elif item_type == "reasoning" and not self._has_streamed_reasoning:
            draft.thought.append("\n\n".join(part["text"] for part in item.get("summary") or item.get("content") or ()))
        elif item_type == "function_call":
            streamed_call = next((call for call in self._calls_by_index.values() if call.id == item["call_id"]), None)
            if streamed_call:
                streamed_call.arguments = [item["arguments"]]
            else:
                draft.add_arguments(draft.open_call(item["call_id"], item["name"]), item["arguments"])
        elif item_type == "image_generation_call" and item.get("result"):
            draft.files.append((f"image/{item.get('output_format') or 'png'}", base64.b64decode(item["result"])))


def _encode_turn(turn: PromptTurn) -> list[JsonObject]:
    """Return the input items for `turn`."""
    if turn.role == "tool":
        return [{"type": "function_call_output", "call_id": turn.calls[0]["id"], "output": turn.text}]
    if turn.native:
        return list(turn.native)
    is_text_only = all(isinstance(part, str) for part in turn.parts)
    content = turn.text if is_text_only else [_encode_part(part) for part in turn.parts if part]
    call_items = [
        {
            "type": "function_call",
            "call_id": call["id"],
            "name": call["name"],
            "arguments": serialize_json(call["arguments"]).decode(),
        }
        for call in turn.calls
    ]
    return [{"role": turn.role, "content": content}, *call_items] if content else call_items


def _encode_part(part: str | MediaPart) -> JsonObject:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.kind == "image":
        return {"type": "input_image", "image_url": part.source_url, "detail": "auto"}
    if part.url:
        return {"type": "input_file", "file_url": part.url}
    return {"type": "input_file", "filename": part.name, "file_data": part.source_url}
