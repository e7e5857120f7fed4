"""The protocol of Google's Gemini API."""

import base64
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from perdure_activities.models.conversation import MediaPart, PromptTurn
from perdure_activities.models.generation_settings import THINKING_TOKENS
from perdure_activities.models.protocol import Prompt, Protocol, merge_adjacent_messages, omit_empty_fields
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.schema_conversion import SchemaSubset
from perdure_activities.models.types import JsonObject
from perdure_flow.surrogates import serialize_json

# Google documents this value for the signature of a tool call that another model made.
_PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"
_TO_STANDARD_BASE64 = str.maketrans("-_", "+/")  # Google's JSON may use either base64 alphabet.


class Gemini(Protocol):
    default_profile = "gemini"
    key_header = "x-goog-api-key"
    version_path = "/v1beta"
    listing_path = "/models?pageSize=1000"
    media = ("image/*", "audio/*", "video/*", "application/pdf")
    subset = SchemaSubset(
        keywords=("minimum", "maximum", "minItems", "maxItems", "format"),
        requires_closed_objects=False,
        supports_patterns=False,
    )
    has_finish_reason = True

    def __init__(self, prompt: Prompt, draft: ResponseDraft) -> None:
        super().__init__(prompt, draft)
        self._native_parts: list[JsonObject] = []
        self._text_fragments: list[str] = []
        """Text that has not yet been added to `_native_parts`."""
        self._continuation_token: str | None = None
        self._sent_token: str | None = None
        self._has_output_after_token = False

    @classmethod
    def parse_model_names(cls, body: JsonObject) -> Iterable[str]:
        for model in body.get("models") or ():
            if "generateContent" in model.get("supportedGenerationMethods", ["generateContent"]):
                yield model["name"].removeprefix("models/")

    def path(self) -> str:
        action = "streamGenerateContent?alt=sse" if self.prompt.stream else "generateContent"
        return f"/models/{quote(self.prompt.model.removeprefix('models/'), safe='')}:{action}"

    def body(self) -> JsonObject:
        prompt = self.prompt
        functions = [
            omit_empty_fields(
                name=tool["name"], description=tool.get("description"), parametersJsonSchema=tool["parameters"]
            )
            for tool in prompt.tools
        ]
        return omit_empty_fields(
            contents=merge_adjacent_messages(_encode_contents(prompt.turns), "parts"),
            systemInstruction={"parts": [{"text": prompt.system}]} if prompt.system else None,
            tools=[{"functionDeclarations": functions}] if functions else None,
            generationConfig=self._build_generation_config(),
        )

    def _build_generation_config(self) -> JsonObject:
        config = self.prompt.config
        sampling = self.prompt.settings.sampling
        json_mode = self.prompt.json
        speech_config = {"voiceConfig": {"prebuiltVoiceConfig": {"voiceName": config.voice}}} if config.voice else None
        return omit_empty_fields(
            temperature=sampling.get("temperature"),
            topP=sampling.get("top_p"),
            frequencyPenalty=sampling.get("frequency_penalty"),
            presencePenalty=sampling.get("presence_penalty"),
            maxOutputTokens=config.max_tokens,
            thinkingConfig=self._build_thinking_config(),
            responseMimeType="application/json" if json_mode.schema or json_mode.any_object else None,
            responseJsonSchema=json_mode.schema,
            responseModalities=[modality.upper() for modality in config.modalities or ()],
            speechConfig=speech_config,
        )

    def _build_thinking_config(self) -> JsonObject:
        effort = self.prompt.settings.effort
        thinking_config: JsonObject = {"includeThoughts": True} if self.prompt.settings.is_reasoning else {}
        if effort and self.prompt.profile.thinking == "budget":
            thinking_config["thinkingBudget"] = THINKING_TOKENS[effort]
        elif effort:
            thinking_config["thinkingLevel"] = effort.upper()
        return thinking_config

    def build_continuation(self, body: JsonObject) -> JsonObject | None:
        # An interrupted stream resumes from its last checkpoint, unless that would repeat output.
        is_at_checkpoint = self.draft.finish is None and not self._has_output_after_token
        can_continue = self.draft.finish == "CONTINUATION" or is_at_checkpoint
        if not can_continue or self._continuation_token == self._sent_token:
            return None
        self._sent_token = self._continuation_token
        return {**body, "continuationToken": self._continuation_token}

    def read_headers(self, headers: Mapping[str, str]) -> None:
        self.draft.set_price_context(service_tier=headers.get("x-gemini-service-tier"))

    def read_whole(self, answer: JsonObject) -> None:
        self.read_event(answer)

    def read_event(self, event: JsonObject) -> None:
        if usage := event.get("usageMetadata"):
            self._read_usage(usage)
        if block_reason := (event.get("promptFeedback") or {}).get("blockReason"):
            self.draft.refusal = f"the prompt was blocked ({block_reason})"
            self.draft.finish = "stop"
        if candidates := event.get("candidates"):
            self._read_candidate(candidates[0])

    def _read_candidate(self, candidate: JsonObject) -> None:
        for part in (candidate.get("content") or {}).get("parts") or ():
            self._read_part(part)
            self._has_output_after_token = True
        if token := candidate.get("continuationToken"):
            self._continuation_token = token
            self._has_output_after_token = False
        if finish_reason := candidate.get("finishReason"):
            self.draft.finish = "length" if finish_reason == "MAX_TOKENS" else finish_reason

    def _read_part(self, part: JsonObject) -> None:
        draft = self.draft
        is_thought = part.get("thought")
        function_call = part.get("functionCall")
        inline_data = part.get("inlineData")
        if "text" in part:
            fragments = draft.thought if is_thought else draft.text
            fragments.append(part["text"])
        if function_call:
            call = draft.open_call(function_call.get("id") or "", function_call["name"])
            draft.add_arguments(call, serialize_json(function_call.get("args")).decode())
        if inline_data and not is_thought:
            data = base64.b64decode(inline_data["data"].translate(_TO_STANDARD_BASE64))
            self._add_file(inline_data["mimeType"], data)
        elif function_call or "thoughtSignature" in part:
            self._flush_text_part()
            self._native_parts.append(part)
        elif not is_thought:
            self._text_fragments.append(part.get("text") or "")

    def _add_file(self, media_type: str, data: bytes) -> None:
        files = self.draft.files
        # Speech is streamed as many chunks of one recording.
        if files and files[-1][0] == media_type and "rate=" in media_type:
            _, previous_data = files.pop()
            data = previous_data + data
        files.append((media_type, data))

    def _flush_text_part(self) -> None:
        if text := "".join(self._text_fragments):
            self._native_parts.append({"text": text})
        self._text_fragments.clear()

    def _read_usage(self, usage: JsonObject) -> None:
        input_counts = _get_counts_by_modality(usage.get("promptTokensDetails"))
        output_counts = _get_counts_by_modality(usage.get("candidatesTokensDetails"))
        cached_counts = _get_counts_by_modality(usage.get("cacheTokensDetails"))
        self.draft.set_price_context(service_tier=usage.get("serviceTier"))
        self.draft.count(
            input_tokens=usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0),
            output_tokens=usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0),
            cache_read_tokens=usage.get("cachedContentTokenCount"),
            input_audio_tokens=input_counts.get("AUDIO"),
            input_image_tokens=input_counts.get("IMAGE", 0) + input_counts.get("DOCUMENT", 0),
            input_video_tokens=input_counts.get("VIDEO"),
            cache_audio_read_tokens=cached_counts.get("AUDIO"),
            cache_image_read_tokens=cached_counts.get("IMAGE", 0) + cached_counts.get("DOCUMENT", 0),
            cache_video_read_tokens=cached_counts.get("VIDEO"),
            output_audio_tokens=output_counts.get("AUDIO"),
            output_image_tokens=output_counts.get("IMAGE"),
        )

    def conclude(self) -> None:
        self._flush_text_part()
        if not self.draft.files and any("thoughtSignature" in part for part in self._native_parts):
            self.draft.native = self._native_parts


def _get_counts_by_modality(details: list[JsonObject] | None) -> dict[str | None, int]:
    return {item.get("modality"): item.get("tokenCount") or 0 for item in details or ()}


def _encode_contents(turns: list[PromptTurn]) -> Iterable[JsonObject]:
    native_call_ids: set[str] = set()
    for turn in turns:
        if turn.role == "tool":
            call = turn.calls[0]
            # Gemini matches results to calls by their order, and by id only if it generated the id.
            call_id = call["id"] if call["id"] in native_call_ids else None
            result = omit_empty_fields(id=call_id, name=call["name"], response={"output": turn.text})
            yield {"role": "user", "parts": [{"functionResponse": result}]}
            continue
        native_call_ids = {part.get("functionCall", {}).get("id") for part in turn.native or ()}
        call_parts: list[JsonObject] = [
            {"functionCall": {"name": call["name"], "args": call["arguments"]}} for call in turn.calls
        ]
        if call_parts:
            call_parts[0]["thoughtSignature"] = _PLACEHOLDER_SIGNATURE
        parts = turn.native or [*(_encode_part(part) for part in turn.parts if part), *call_parts]
        yield {"role": "model" if turn.role == "assistant" else "user", "parts": parts}


def _encode_part(part: str | MediaPart) -> JsonObject:
    if isinstance(part, str):
        return {"text": part}
    if part.url:
        return {"fileData": {"mimeType": part.media_type, "fileUri": part.url}}
    return {"inlineData": {"mimeType": part.media_type, "data": part.data}}
