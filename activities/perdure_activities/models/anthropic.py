"""The protocol of Anthropic's Messages API."""

from contextlib import suppress

from perdure_activities.models.conversation import MediaPart, PromptTurn
from perdure_activities.models.generation_settings import THINKING_TOKENS, build_setting_error
from perdure_activities.models.json_parsing import parse_model_json
from perdure_activities.models.openai_chat import IMAGE_MEDIA_TYPES
from perdure_activities.models.protocol import Prompt, Protocol, merge_adjacent_messages, omit_empty_fields
from perdure_activities.models.response_draft import ResponseDraft, ToolCallDraft
from perdure_activities.models.schema_conversion import COMMON_FORMATS, SchemaSubset
from perdure_activities.models.types import JsonObject
from perdure_flow.models.profiles import PENALTY_PARAMETERS, ModelProfile
from perdure_flow.surrogates import serialize_json

_MIN_THINKING_TOKENS = 1024
_MAX_THINKING_FRACTION = 0.75
"""The fraction of `max_tokens` that the thinking budget may use."""


class Anthropic(Protocol):
    default_profile = "anthropic"
    key_header = "x-api-key"
    version_path = "/v1"
    listing_path = "/models?limit=1000"
    lacks = (*PENALTY_PARAMETERS, "image", "audio")
    media = (*IMAGE_MEDIA_TYPES, "application/pdf")
    subset = SchemaSubset(
        max_optional_properties=24, max_unions=16, supports_recursion=False, formats=(*COMMON_FORMATS, "uri")
    )
    has_finish_reason = True

    def __init__(self, prompt: Prompt, draft: ResponseDraft) -> None:
        super().__init__(prompt, draft)
        self._blocks: dict[int, JsonObject] = {}
        self._block_fragments: dict[int, list[str]] = {}
        self._calls_by_index: dict[int, ToolCallDraft] = {}
        self._usage: JsonObject = {}
        self._first_index = 0
        """The index in `_blocks` of the current response's first block."""
        self._container_id: str | None = None

    @classmethod
    def get_fixed_headers(cls, profile: ModelProfile) -> dict[str, str]:
        # The later version rejects sampling settings even for the models that support them.
        headers = {"anthropic-version": "2023-06-01"}
        if profile.binds_thinking:
            headers["anthropic-beta"] = "thinking-binding-controls-2026-08-01"
        return headers

    def path(self) -> str:
        return "/messages"

    def body(self) -> JsonObject:
        prompt = self.prompt
        settings = prompt.settings
        max_tokens = prompt.config.max_tokens or prompt.profile.default_max_tokens
        is_adaptive = prompt.profile.thinking == "adaptive" and settings.is_reasoning
        output_format = {"type": "json_schema", "schema": prompt.json.schema} if prompt.json.schema else None
        tools = [
            omit_empty_fields(name=tool["name"], description=tool.get("description"), input_schema=tool["parameters"])
            for tool in prompt.tools
        ]
        return {
            "model": prompt.model,
            "max_tokens": max_tokens,
            "messages": merge_adjacent_messages(self.encode_turns(_encode_turn), "content"),
            "stream": prompt.stream,
            **settings.sampling,
            **omit_empty_fields(
                system=prompt.system,
                thinking=self._build_adaptive_thinking() if is_adaptive else self._build_budgeted_thinking(max_tokens),
                tools=tools,
                output_config=omit_empty_fields(effort=settings.effort if is_adaptive else None, format=output_format),
            ),
        }

    def _build_adaptive_thinking(self) -> JsonObject:
        binding = {"prefix_mismatch_behavior": "drop_block"} if self.prompt.profile.binds_thinking else None
        return omit_empty_fields(type="adaptive", display="summarized", block_binding=binding)

    def _build_budgeted_thinking(self, max_tokens: int) -> JsonObject | None:
        effort = self.prompt.settings.effort
        if effort is None:
            return None
        if effort == "none":
            return {"type": "disabled"}
        if max_tokens <= _MIN_THINKING_TOKENS:
            reason = f"needs max_tokens above {_MIN_THINKING_TOKENS} with a reasoning_effort"
            raise build_setting_error(self.prompt.config, reason)
        budget_tokens = min(THINKING_TOKENS[effort], int(max_tokens * _MAX_THINKING_FRACTION))
        return {"type": "enabled", "budget_tokens": max(_MIN_THINKING_TOKENS, budget_tokens)}

    def build_continuation(self, body: JsonObject) -> JsonObject | None:
        """Send back a turn that the server paused while running its own tools, which makes it continue."""
        if self.draft.finish != "pause_turn":
            return None
        self._usage = {}
        self._first_index = max(self._blocks, default=-1) + 1
        paused_message = {"role": "assistant", "content": self._assemble_blocks()}
        messages = merge_adjacent_messages([*body["messages"], paused_message], "content")
        return {**omit_empty_fields(container=self._container_id), **body, "messages": messages}

    def read_event(self, event: JsonObject) -> None:
        event_type = event.get("type")
        if event_type == "content_block_delta":
            self._read_delta(self._first_index + event["index"], event["delta"])
        elif event_type == "content_block_start":
            self._read_block(self._first_index + event["index"], event["content_block"])
        elif event_type == "message_start":
            self._read_usage(event["message"].get("usage"))
        elif event_type == "message_delta":
            self._read_usage(event.get("usage"))
            self._read_stop_reason(event["delta"])
        elif event_type == "message_stop":
            self.draft.ended = True

    def read_whole(self, answer: JsonObject) -> None:
        for index, block in enumerate(answer["content"], self._first_index):
            self._read_block(index, block)
        self._read_usage(answer.get("usage"))
        self._read_stop_reason(answer)

    def _read_delta(self, index: int, delta: JsonObject) -> None:
        delta_type = delta["type"]
        if delta_type == "text_delta":
            self.draft.text.append(delta["text"])
            self._block_fragments[index].append(delta["text"])
        elif delta_type == "thinking_delta":
            self.draft.thought.append(delta["thinking"])
            self._block_fragments[index].append(delta["thinking"])
        elif delta_type == "signature_delta":
            self._blocks[index]["signature"] = (self._blocks[index].get("signature") or "") + delta["signature"]
        elif delta_type == "input_json_delta" and index in self._calls_by_index and delta["partial_json"]:
            self.draft.add_arguments(self._calls_by_index[index], delta["partial_json"])
        elif delta_type == "input_json_delta" and index in self._block_fragments:
            self._block_fragments[index].append(delta["partial_json"])
        elif delta_type == "citations_delta":
            self._blocks[index]["citations"] = [*(self._blocks[index].get("citations") or ()), delta["citation"]]

    def _read_block(self, index: int, block: JsonObject) -> None:
        block_type = block["type"]
        self._blocks[index] = block
        self._block_fragments[index] = []
        if block_type in ("text", "thinking"):
            self._read_delta(index, {"type": f"{block_type}_delta", block_type: block.get(block_type) or ""})
        elif block_type == "tool_use":
            call = self.draft.open_call(block["id"], block["name"])
            self._calls_by_index[index] = call
            if block.get("input"):
                self.draft.add_arguments(call, serialize_json(block["input"]).decode())

    def _read_stop_reason(self, message: JsonObject) -> None:
        if container := message.get("container"):
            self._container_id = container["id"]
        if reason := message.get("stop_reason"):
            self.draft.finish = "length" if reason == "max_tokens" else reason

    def _read_usage(self, usage: JsonObject | None) -> None:
        self._usage.update({name: count for name, count in (usage or {}).items() if count})
        cache_read_tokens = self._usage.get("cache_read_input_tokens", 0)
        cache_write_tokens = self._usage.get("cache_creation_input_tokens", 0)
        self.draft.count(
            input_tokens=self._usage.get("input_tokens", 0) + cache_read_tokens + cache_write_tokens,
            output_tokens=self._usage.get("output_tokens"),
            cache_read_tokens=cache_read_tokens,
            cache_write_tokens=cache_write_tokens,
            cache_write_1h_tokens=self._usage.get("cache_creation", {}).get("ephemeral_1h_input_tokens"),
            web_searches=self._usage.get("server_tool_use", {}).get("web_search_requests"),
        )
        self.draft.set_price_context(speed=self._usage.get("speed"))
        self.read_reported_cost(usage or {})

    def conclude(self) -> None:
        if any(block["type"].endswith("thinking") for block in self._blocks.values()):
            self.draft.native = self._assemble_blocks()

    def _assemble_blocks(self) -> list[JsonObject]:
        """Return the content blocks received so far, in the format of a request."""
        blocks: list[JsonObject] = []
        for index, block in self._blocks.items():
            block_type = block["type"]
            text = "".join(self._block_fragments[index])
            if block_type == "thinking":
                blocks.append({"type": block_type, "thinking": text, "signature": block.get("signature") or ""})
            elif block_type == "text":
                if text.strip():
                    blocks.append(omit_empty_fields(type=block_type, text=text, citations=block.get("citations")))
            elif call := self._calls_by_index.get(index):
                # `parse_tool_calls` reports malformed arguments later, which fails the model call.
                with suppress(ValueError):
                    arguments = parse_model_json("".join(call.arguments) or "{}")
                    blocks.append({"type": block_type, "id": call.id, "name": call.name, "input": arguments})
            else:
                blocks.append({**block, "input": parse_model_json(text)} if text else block)
        return blocks


def _encode_turn(turn: PromptTurn) -> JsonObject:
    if turn.role == "tool":
        return {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": turn.calls[0]["id"], "content": turn.text}],
        }
    blocks = [_encode_part(part) for part in turn.parts if isinstance(part, MediaPart) or part.strip()]
    for call in turn.calls:
        blocks.append({"type": "tool_use", "id": call["id"], "name": call["name"], "input": call["arguments"]})
    return {"role": turn.role, "content": turn.native or blocks}


def _encode_part(part: str | MediaPart) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    inline_source = {"type": "base64", "media_type": part.media_type, "data": part.data}
    source = {"type": "url", "url": part.url} if part.url else inline_source
    return {"type": "image" if part.kind == "image" else "document", "source": source}
