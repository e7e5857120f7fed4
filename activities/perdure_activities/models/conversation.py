"""Converts the messages of a context to protocol-independent turns, and loads their media."""

import base64
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

from perdure_activities.http.media_types import detect_media_type, guess_media_type
from perdure_activities.models.prefix_cache import CachedPrefix, find_prefix, store_prefix
from perdure_activities.models.types import ModelError, ModelRequest
from perdure_flow.conversation.messages import ContentPart, Message, ModelToolCall
from perdure_flow.models.profiles import ModelProfile

_TEXT_MEDIA_TYPE = re.compile(r"text/.*|.*[/+-](json|ndjson|xml|yaml|toml|sql|javascript|sh)")
_PLAIN_CALL_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_UTF16_BOMS = (b"\xff\xfe", b"\xfe\xff")
_FINGERPRINT_LENGTH = 16


class Base64Text(str):
    """A file's content in base64. Strings of this type are omitted from the recorded request."""


@dataclass(frozen=True)
class MediaPart:
    kind: str
    """`image`, `audio`, `video` or `pdf`."""
    media_type: str
    name: str
    data: Base64Text | None = None
    url: str | None = None

    @property
    def source_url(self) -> str:
        """`url`, or a data URL that contains `data`."""
        return self.url or Base64Text(f"data:{self.media_type};base64,{self.data}")


@dataclass(slots=True)
class PromptTurn:
    role: str
    parts: list[str | MediaPart]
    calls: list[ModelToolCall] = field(default_factory=list)
    """The tool calls of an assistant turn, or the one call whose result a tool turn contains."""
    native: Any = None
    """The `ResponseDraft.native` of the response that produced this turn."""
    encoded: Any = field(default=None, compare=False)
    """The protocol's encoding of this turn, cached for later requests in a long conversation."""

    @property
    def text(self) -> str:
        return "\n\n".join([part for part in self.parts if isinstance(part, str)])


def compute_fingerprint(text: str | MediaPart, calls: Sequence[ModelToolCall]) -> str:
    """Return a hash that detects edits to a turn. An edited turn must not be replaced by its `native` form."""
    serialized = json.dumps([text, calls], sort_keys=True, default=str)
    return hashlib.sha256(serialized.encode()).hexdigest()[:_FINGERPRINT_LENGTH]


@dataclass
class ConversationReader:
    request: ModelRequest
    profile: ModelProfile
    media_patterns: Sequence[str]
    """Glob patterns of the media types that the protocol supports."""
    source: dict[str, str]
    """The provider, model and protocol. A message's `provider_data` is sent only if it has the same values."""
    uses_prefix_cache: bool = False
    """Share turns with the earlier and later requests of a long conversation."""
    has_files: bool = field(default=False, init=False)
    """Set by `read` if a turn contains file data."""

    async def read(self) -> tuple[list[str], list[PromptTurn]]:
        """Return the system prompts and the other turns of the request. Raise ModelError if they are invalid."""
        messages = self.request.messages
        cache_namespace = (
            *self.source.values(),
            self.profile.plain_call_ids,
            self.profile.reasoning_field,
            bool(self.request.tools),
        )
        prefix = find_prefix(cache_namespace, messages) if self.uses_prefix_cache else CachedPrefix()
        new_system_prompts, new_turns = await self._read_messages(messages[len(prefix.messages) :])
        if not prefix.messages and not any(turn.calls or turn.text.strip() or _get_media(turn) for turn in new_turns):
            raise ModelError("invalid_input", "there is nothing to send: the prompt is empty")
        for turn in new_turns:
            if turn.native:
                turn.native = self._get_native_data(turn)
        call_ids = set(prefix.call_ids)
        system_prompts = [*prefix.system_prompts, *new_system_prompts]
        turns = [*prefix.turns, *self._pair_calls_with_results(new_turns, call_ids)]
        if self.uses_prefix_cache:
            store_prefix(cache_namespace, prefix, messages, system_prompts, turns, call_ids)
        return system_prompts, turns

    async def _read_messages(self, messages: Sequence[Message]) -> tuple[list[str], list[PromptTurn]]:
        system_prompts: list[str] = []
        turns: list[PromptTurn] = []
        for message in messages:
            role = message["role"]
            content = message["content"]
            parts: list[str | MediaPart]
            parts = [content] if isinstance(content, str) else [await self._load_part(part, role) for part in content]
            if role == "system":
                system_prompts.append(PromptTurn(role, parts).text)
            elif "tool_call_id" not in message:
                turns.append(PromptTurn(role, parts, [], message.get("provider_data")))
            elif role == "assistant" and turns and turns[-1].role == role and turns[-1].calls:
                turns[-1].parts += filter(None, parts)
                turns[-1].calls.append(_get_tool_call(message))
            else:
                turns.append(PromptTurn(role, parts, [_get_tool_call(message)], message.get("provider_data")))
        return system_prompts, turns

    def _get_native_data(self, turn: PromptTurn) -> Any:
        """Return the native form in the turn's `provider_data`, if it is from this model and the turn is unedited."""
        fingerprint = compute_fingerprint(turn.parts[0] if turn.parts else "", turn.calls)
        expected_fields = {**self.source, "fingerprint": fingerprint}
        return turn.native.get("native") if expected_fields.items() <= turn.native.items() else None

    def _pair_calls_with_results(self, turns: list[PromptTurn], used_call_ids: set[str]) -> list[PromptTurn]:
        """Order the results of a turn's tool calls directly after it, as all providers require.

        The id of each call is added to `used_call_ids`.
        """
        paired_turns: list[PromptTurn] = []
        index = 0
        while index < len(turns):
            turn = turns[index]
            index += 1
            if turn.role == "tool":
                raise ModelError("invalid_input", f"the tool result '{turn.calls[0]['id']}' does not follow its call")
            paired_turns.append(turn)
            if not turn.calls:
                continue
            result_turns = turns[index : index + len(turn.calls)]
            index += len(result_turns)
            results_by_id = {result.calls[0]["id"]: result for result in result_turns if result.role == "tool"}
            for call in turn.calls:
                result = results_by_id.pop(call["id"], None)
                if result is None:
                    message = f"the call '{call['id']}' to {call['name']} has no result after it"
                    raise ModelError("invalid_input", message)
                if self.profile.plain_call_ids and not turn.native:
                    call["id"] = _normalize_call_id(call["id"], used_call_ids)
                used_call_ids.add(call["id"])
                paired_turns.append(PromptTurn("tool", [result.text], [call]))
            # In some protocols, a tool result can contain only text.
            result_media = [media for result in result_turns for media in _get_media(result)]
            if result_media:
                paired_turns.append(PromptTurn("user", ["The files that the tools returned:", *result_media]))
        return paired_turns

    async def _load_part(self, part: ContentPart, role: str) -> str | MediaPart:
        if part["type"] == "text":
            return part["text"]
        if part["type"] == "file":
            name = part["file"]["name"]
            media_type = part["file"]["media_type"]
        else:
            name = urlsplit(part["url"]).path.rpartition("/")[2] or "file"
            media_type = part.get("media_type") or guess_media_type(name)
        if role == "assistant":
            return f"[generated {name}]"
        if part["type"] == "file" and self.request.read_file:
            data = await self.request.read_file(part["file"])
        elif part["type"] == "url" and _get_media_kind(media_type) in self.profile.urls and role != "system":
            self._check_media_type(name, media_type)
            return MediaPart(_get_media_kind(media_type), media_type, name, url=part["url"])
        elif part["type"] == "url" and self.request.fetch_url:
            data, response_media_type = await self.request.fetch_url(part["url"])
            media_type = part.get("media_type") or response_media_type
        else:
            raise ModelError("invalid_input", f"{self.request.config.model} cannot fetch {name}; attach it as a file")
        media_type = detect_media_type(data, media_type)
        if _TEXT_MEDIA_TYPE.fullmatch(media_type):
            return f"<file name={json.dumps(name, ensure_ascii=False)}>\n{_decode_text(name, data)}\n</file>"
        if role == "system":
            raise ModelError("invalid_input", f"a system message can contain only text, not {name}")
        self._check_media_type(name, media_type)
        self.has_files = True
        return MediaPart(_get_media_kind(media_type), media_type, name, Base64Text(base64.b64encode(data), "ascii"))

    def _check_media_type(self, name: str, media_type: str) -> None:
        patterns = [pattern for pattern in self.media_patterns if _get_media_kind(pattern) in self.profile.inputs]
        if not any(fnmatchcase(media_type, pattern) for pattern in patterns):
            supported_types = ", ".join(["text", *patterns])
            message = f"{self.request.config.model} does not accept {name} ({media_type}); it accepts {supported_types}"
            raise ModelError("invalid_input", message)


def _get_media_kind(media_type: str) -> str:
    return "pdf" if media_type == "application/pdf" else media_type.partition("/")[0]


def _get_media(turn: PromptTurn) -> list[MediaPart]:
    return [part for part in turn.parts if isinstance(part, MediaPart)]


def _get_tool_call(message: Message) -> ModelToolCall:
    return {
        "id": message["tool_call_id"],
        "name": message.get("tool_name", ""),
        "arguments": message.get("arguments", {}),
    }


def _normalize_call_id(call_id: str, used_call_ids: set[str]) -> str:
    """Return `call_id` if it is unused and has only plain characters, or else a deterministic replacement."""
    if call_id not in used_call_ids and _PLAIN_CALL_ID.fullmatch(call_id):
        return call_id
    return "call_" + compute_fingerprint(f"{len(used_call_ids)} {call_id}", ())


def _decode_text(name: str, data: bytes) -> str:
    try:
        return data.decode("utf-16" if data.startswith(_UTF16_BOMS) else "utf-8-sig")
    except UnicodeDecodeError:
        raise ModelError("invalid_input", f"{name} is not UTF-8 text; save it as UTF-8") from None
