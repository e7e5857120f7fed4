"""The protocol of OpenAI's Chat Completions API, and of the many servers that are compatible with it."""

import base64
from typing import Any, Literal

from msgspec import Struct, json

from perdure_activities.models.conversation import MediaPart, PromptTurn
from perdure_activities.models.error_classification import classify_error
from perdure_activities.models.protocol import Prompt, Protocol, omit_empty_fields
from perdure_activities.models.response_draft import ResponseDraft, ToolCallDraft
from perdure_activities.models.schema_conversion import SchemaSubset
from perdure_activities.models.types import JsonObject
from perdure_flow.conversation.messages import ModelToolCall
from perdure_flow.surrogates import serialize_json

IMAGE_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
STRICT_SCHEMA_SUBSET = SchemaSubset(
    keywords=("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minItems", "maxItems"),
    accepts_any_schema=True,
)
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/x-wav": "wav", "audio/mpeg": "mp3", "audio/mp3": "mp3"}


class _TextOnlyDelta(Struct, forbid_unknown_fields=True, gc=False):
    content: str
    role: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    refusal: None = None
    tool_calls: None = None


class _TextOnlyChoice(Struct, gc=False):
    delta: _TextOnlyDelta
    index: Literal[0] = 0
    finish_reason: None = None


class _TextOnlyEvent(Struct, gc=False):
    """An event in which every other field that `read_event` or `find_embedded_error` reads is null."""

    choices: tuple[_TextOnlyChoice]
    object: Literal["chat.completion.chunk"] = "chat.completion.chunk"
    usage: None = None
    error: None = None
    base_resp: None = None


_decode_text_only_event = json.Decoder(_TextOnlyEvent).decode


class OpenAIChat(Protocol):
    media = (*IMAGE_MEDIA_TYPES, *_AUDIO_FORMATS, "video/*", "application/pdf")
    subset = STRICT_SCHEMA_SUBSET
    has_finish_reason = True

    def __init__(self, prompt: Prompt, draft: ResponseDraft) -> None:
        super().__init__(prompt, draft)
        self._calls_by_index: dict[int | None, ToolCallDraft] = {}
        self._call_extra_content: dict[str, Any] = {}
        self._reasoning_by_field: dict[str, list[str]] = {}
        self._reasoning_details: list[JsonObject] = []
        self._audio_chunks: list[bytes] = []

    def path(self) -> str:
        return "/chat/completions"

    def body(self) -> JsonObject:
        prompt = self.prompt
        config = prompt.config
        profile = prompt.profile
        system_messages = [{"role": "system", "content": prompt.system}] if prompt.system else []
        audio = {"voice": config.voice or "alloy", "format": "pcm16" if prompt.stream else "wav"}
        return {
            "model": prompt.model,
            "messages": [*system_messages, *self.encode_turns(self._encode_turn, ("user", "assistant"))],
            "stream": prompt.stream,
            **prompt.settings.sampling,
            **self._build_reasoning_fields(),
            **profile.body,
            **omit_empty_fields(
                **{profile.max_tokens_field: config.max_tokens},
                stream_options={"include_usage": True} if prompt.stream and profile.stream_usage else None,
                tools=[{"type": "function", "function": tool} for tool in prompt.tools],
                response_format=self._build_response_format(),
                modalities=config.modalities,
                audio=audio if "audio" in (config.modalities or ()) else None,
            ),
        }

    def _build_reasoning_fields(self) -> JsonObject:
        effort = self.prompt.settings.effort
        style = self.prompt.profile.thinking
        if effort is None:
            return {}
        if style == "object":
            return {"reasoning": {"effort": effort}}
        if style not in ("switch", "switch+effort"):
            return {"reasoning_effort": "xhigh" if effort == "max" else effort}
        if effort == "none":
            return {"thinking": {"type": "disabled"}}
        if style == "switch":
            return {"thinking": {"type": "enabled"}}
        return {"thinking": {"type": "enabled"}, "reasoning_effort": effort}

    def _build_response_format(self) -> JsonObject | None:
        json_mode = self.prompt.json
        if json_mode.schema:
            return {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": json_mode.schema, "strict": json_mode.strict},
            }
        return {"type": "json_object"} if json_mode.any_object else None

    def _encode_turn(self, turn: PromptTurn) -> JsonObject:
        if turn.role == "tool":
            return {"role": "tool", "tool_call_id": turn.calls[0]["id"], "content": turn.text}
        if turn.role == "user":
            if all(isinstance(part, str) for part in turn.parts):
                return {"role": "user", "content": turn.text}
            return {"role": "user", "content": [_encode_part(part) for part in turn.parts if part]}
        native = turn.native or {}
        text = f"<think>{native['thought']}</think>\n\n{turn.text}" if "thought" in native else turn.text
        message: JsonObject = {"role": "assistant", "content": text}
        if self.prompt.tools and (required_field := self.prompt.profile.reasoning_field):
            message[required_field] = ""
        # A model needs its plain-text reasoning only in a tool loop, and some servers reject it elsewhere.
        if "reasoning_details" in native:
            message["reasoning_details"] = native["reasoning_details"]
        elif self.prompt.tools:
            message.update(native.get("reasoning", {}))
        if turn.calls:
            extra_content = native.get("calls", {})
            message["tool_calls"] = [
                _encode_tool_call(call, extra_content.get(str(index))) for index, call in enumerate(turn.calls)
            ]
        return message

    def read_whole(self, answer: JsonObject) -> None:
        choice = answer["choices"][0]
        calls = [{**call, "index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
        self.read_event({**answer, "choices": [{**choice, "delta": {**choice["message"], "tool_calls": calls}}]})

    @staticmethod
    def parse_text_delta(data: bytes) -> str | None:
        try:
            return _decode_text_only_event(data).choices[0].delta.content
        except ValueError, RecursionError:
            return None

    def read_event(self, event: JsonObject) -> None:
        self.draft.set_price_context(service_tier=event.get("service_tier"))
        if usage := event.get("usage"):
            self._read_usage(usage)
        for choice in event.get("choices") or ():
            if choice.get("index"):
                continue
            if delta := choice.get("delta"):
                self._read_delta(delta)
            if finish_reason := choice.get("finish_reason"):
                if choice.get("error"):
                    raise classify_error(choice["error"])
                self.draft.finish = "length" if finish_reason == "max_tokens" else finish_reason

    def _read_delta(self, delta: JsonObject) -> None:
        draft = self.draft
        reasoning_field = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if thought := delta.get(reasoning_field):
            draft.thought.append(thought)
            self._reasoning_by_field.setdefault(reasoning_field, []).append(thought)
        for detail in delta.get("reasoning_details") or ():
            self._read_reasoning_detail(detail)
            if not thought:
                draft.thought.append(detail.get("text") or detail.get("summary") or "")
        if content := delta.get("content"):
            self._read_content(content, draft.text)
        if refusal := delta.get("refusal"):
            draft.refusal = (draft.refusal or "") + refusal
        for fragment in delta.get("tool_calls") or ():
            self._read_tool_call(fragment)
        for image in delta.get("images") or ():
            draft.files.append(_decode_data_url(image["image_url"]["url"]))
        if audio := delta.get("audio"):
            draft.text.append(audio.get("transcript") or "")
            self._audio_chunks.append(base64.b64decode(audio.get("data") or ""))

    def _read_content(self, content: str | list[JsonObject], fragments: list[str]) -> None:
        """Append the text of `content` to `fragments`, and any reasoning in it to the draft."""
        if isinstance(content, str):
            fragments.append(content)
            return
        for part in content:
            if part["type"] == "thinking":
                self._read_content(part["thinking"], self.draft.thought)
            else:
                fragments.append(part.get("text") or "")

    def _read_reasoning_detail(self, fragment: JsonObject) -> None:
        """Merge `fragment` into its block, since the block's signature covers its complete text."""
        block = self._reasoning_details[-1] if self._reasoning_details else {}
        if "data" in fragment or not block or any(block.get(key) != fragment.get(key) for key in ("type", "index")):
            self._reasoning_details.append(dict(fragment))
            return
        for key, value in fragment.items():
            if value:
                block[key] = (block.get(key) or "") + value if key in ("text", "summary") else value

    def _read_tool_call(self, fragment: JsonObject) -> None:
        index = fragment.get("index")
        call_id = fragment.get("id") or ""
        function = fragment.get("function") or {}
        name = function.get("name") or ""
        arguments = function.get("arguments")
        if not isinstance(arguments, str | None):
            arguments = serialize_json(arguments).decode()
        call = self._calls_by_index.get(index)
        # Indexes may be absent or all 0, and ids may be absent or repeated on every fragment.
        if call and call_id and call.id and call_id != call.id:
            calls_with_id = (other_call for other_call in self.draft.calls if other_call.id == call_id)
            call = next(calls_with_id, None if name else call)
        if call is None or (name and (arguments or "").startswith("{") and call.has_complete_arguments()):
            call = self.draft.open_call(call_id, name)
        self._calls_by_index[index] = call
        call.id = call.id or call_id
        call.name = call.name or name
        if arguments:
            self.draft.add_arguments(call, arguments)
        if extra_content := fragment.get("extra_content"):
            self._call_extra_content[str(self.draft.calls.index(call))] = extra_content

    def _read_usage(self, usage: JsonObject) -> None:
        prompt_tokens = usage.get("prompt_tokens") or 0
        prompt_details = usage.get("prompt_tokens_details") or {}
        self.draft.count(
            input_tokens=prompt_tokens,
            # Gemini includes reasoning tokens only in the total.
            output_tokens=max(usage.get("completion_tokens") or 0, (usage.get("total_tokens") or 0) - prompt_tokens),
            cache_read_tokens=prompt_details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens"),
            cache_write_tokens=prompt_details.get("cache_write_tokens"),
            input_audio_tokens=prompt_details.get("audio_tokens"),
            output_audio_tokens=(usage.get("completion_tokens_details") or {}).get("audio_tokens"),
        )
        self.read_reported_cost(usage)

    def conclude(self) -> None:
        if audio := b"".join(self._audio_chunks):
            self.draft.files.append(("audio/wav" if audio.startswith(b"RIFF") else "audio/pcm", audio))
        reasoning = {}
        if self.prompt.tools:
            reasoning = {field: "".join(fragments) for field, fragments in self._reasoning_by_field.items()}
        self.draft.native = omit_empty_fields(
            reasoning_details=self._reasoning_details, reasoning=reasoning, calls=self._call_extra_content
        )


def _encode_part(part: str | MediaPart) -> JsonObject:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.kind == "audio":
        return {"type": "input_audio", "input_audio": {"data": part.data, "format": _AUDIO_FORMATS[part.media_type]}}
    if part.kind == "pdf":
        return {"type": "file", "file": {"filename": part.name, "file_data": part.source_url}}
    return {"type": f"{part.kind}_url", f"{part.kind}_url": {"url": part.source_url}}


def _encode_tool_call(call: ModelToolCall, extra_content: Any) -> JsonObject:
    function = {"name": call["name"], "arguments": serialize_json(call["arguments"]).decode()}
    return omit_empty_fields(id=call["id"], type="function", function=function, extra_content=extra_content)


def _decode_data_url(url: str) -> tuple[str, bytes]:
    """Return the media type and the content of a base64 data URL."""
    prefix, _, data = url.partition(";base64,")
    if not data:
        raise ValueError("the image is not a base64 data URL")
    return prefix.removeprefix("data:"), base64.b64decode(data, validate=True)
