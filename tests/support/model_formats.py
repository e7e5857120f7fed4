"""Formats a scripted response as the body or the events of each protocol."""

import json

_STANDARD_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")


class ResponseFormat:
    """A subclass defines `build_body`, `build_opening_events`, `build_text_event` and `build_closing_events`."""

    path_pattern = ""
    """Matches the request paths of this protocol."""
    finish_reasons = ()
    """The protocol's equivalent of each of `_STANDARD_FINISH_REASONS`."""

    def __init__(self, request, response):
        self.model = request.model
        self.text = "".join(response.fragments)
        self.thought = response.thought
        self.prompt_tokens, self.completion_tokens = response.usage
        self.calls = [
            (f"call_{request.number}_{index}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
            for index, (name, arguments) in enumerate(response.tool_calls)
        ]
        finish_reason = response.finish or ("tool_calls" if self.calls else "stop")
        translations = dict(zip(_STANDARD_FINISH_REASONS, self.finish_reasons, strict=True))
        self.finish_reason = translations.get(finish_reason, finish_reason)

    def format_event(self, event):
        if isinstance(event, str):
            return f"data: {event}\n\n"
        type_line = f"event: {event['type']}\n" if "type" in event else ""
        return f"{type_line}data: {json.dumps(event, separators=(',', ':'))}\n\n"


class ChatFormat(ResponseFormat):
    path_pattern = r"/chat/completions"
    finish_reasons = _STANDARD_FINISH_REASONS

    def build_opening_events(self):
        yield self._build_delta(role="assistant", content="")
        if self.thought:
            yield self._build_delta(reasoning_content=self.thought)

    def build_text_event(self, text):
        return self._build_delta(content=text)

    def build_closing_events(self):
        for index, (call_id, name, arguments) in enumerate(self.calls):
            yield self._build_delta(tool_calls=[{"index": index, **self._build_call(call_id, name, arguments[:3])}])
            yield self._build_delta(tool_calls=[{"index": index, "function": {"arguments": arguments[3:]}}])
        yield self._build_delta(self.finish_reason)
        yield self._build_completion([], usage=self._build_usage())
        yield "[DONE]"

    def build_body(self):
        message = {"role": "assistant", "content": self.text}
        if self.thought:
            message["reasoning_content"] = self.thought
        if self.calls:
            message["tool_calls"] = [self._build_call(*call) for call in self.calls]
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        return self._build_completion([choice], "chat.completion", usage=self._build_usage())

    def _build_completion(self, choices, object_type="chat.completion.chunk", **fields):
        metadata = {"id": "chatcmpl-1", "object": object_type, "created": 1, "model": self.model}
        return {**metadata, "choices": choices, **fields}

    def _build_delta(self, finish_reason=None, **delta):
        return self._build_completion([{"index": 0, "delta": delta, "finish_reason": finish_reason}])

    def _build_usage(self):
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }

    def _build_call(self, call_id, name, arguments):
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


class ResponsesFormat(ResponseFormat):
    path_pattern = r"/responses"
    finish_reasons = (None, "max_output_tokens", None, "content_filter")

    def build_opening_events(self):
        yield {"type": "response.created", "response": {**self.build_body(), "status": "in_progress", "usage": None}}
        if self.thought:
            yield {"type": "response.reasoning_summary_text.delta", "summary_index": 0, "delta": self.thought}

    def build_text_event(self, text):
        return {"type": "response.output_text.delta", "item_id": "msg_1", "content_index": 0, "delta": text}

    def build_closing_events(self):
        body = self.build_body()
        for index, item in enumerate(body["output"]):
            yield {"type": "response.output_item.done", "output_index": index, "item": item}
        yield {"type": f"response.{body['status']}", "response": body}

    def build_body(self):
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": self.completion_tokens}
        return {
            "id": "resp_1",
            "object": "response",
            "model": self.model,
            "status": "incomplete" if self.finish_reason else "completed",
            "incomplete_details": {"reason": self.finish_reason} if self.finish_reason else None,
            "error": None,
            "output": list(self._build_output_items()),
            "usage": {**usage, "total_tokens": sum(usage.values())},
        }

    def _build_output_items(self):
        if self.thought:
            summary = [{"type": "summary_text", "text": self.thought}]
            yield {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "sealed"}
        if self.text:
            content = [{"type": "output_text", "text": self.text, "annotations": []}]
            yield {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content}
        for call_id, name, arguments in self.calls:
            call = {"call_id": call_id, "name": name, "arguments": arguments}
            yield {"type": "function_call", "id": f"fc_{call_id}", **call}


class AnthropicFormat(ResponseFormat):
    path_pattern = r"/messages"
    finish_reasons = ("end_turn", "max_tokens", "tool_use", "refusal")

    @property
    def _text_index(self):
        return 1 if self.thought else 0

    def build_opening_events(self):
        yield {"type": "message_start", "message": self._build_message([], None, 1)}
        if self.thought:
            block = {"type": "thinking", "thinking": "", "signature": ""}
            thinking_delta = {"type": "thinking_delta", "thinking": self.thought}
            signature_delta = {"type": "signature_delta", "signature": "sealed"}
            yield from self._build_block_events(0, block, [thinking_delta, signature_delta])
        if self.text:
            block = {"type": "text", "text": ""}
            yield {"type": "content_block_start", "index": self._text_index, "content_block": block}

    def build_text_event(self, text):
        return {"type": "content_block_delta", "index": self._text_index, "delta": {"type": "text_delta", "text": text}}

    def build_closing_events(self):
        first_call_index = self._text_index
        if self.text:
            yield {"type": "content_block_stop", "index": self._text_index}
            first_call_index += 1
        for index, (call_id, name, arguments) in enumerate(self.calls, first_call_index):
            block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in (arguments[:3], arguments[3:])]
            yield from self._build_block_events(index, block, deltas)
        delta = {"stop_reason": self.finish_reason, "stop_sequence": None}
        yield {"type": "message_delta", "delta": delta, "usage": {"output_tokens": self.completion_tokens}}
        yield {"type": "message_stop"}

    def build_body(self):
        content = []
        if self.thought:
            content.append({"type": "thinking", "thinking": self.thought, "signature": "sealed"})
        if self.text:
            content.append({"type": "text", "text": self.text})
        for call_id, name, arguments in self.calls:
            content.append({"type": "tool_use", "id": call_id, "name": name, "input": _parse_arguments(arguments)})
        return self._build_message(content, self.finish_reason, self.completion_tokens)

    def _build_message(self, content, stop_reason, output_tokens):
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": output_tokens}
        metadata = {"id": "msg_1", "type": "message", "role": "assistant", "model": self.model}
        return {**metadata, "content": content, "stop_reason": stop_reason, "stop_sequence": None, "usage": usage}

    def _build_block_events(self, index, block, deltas):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}


class GeminiFormat(ResponseFormat):
    path_pattern = r":(streamG|g)enerateContent"
    finish_reasons = ("STOP", "MAX_TOKENS", "STOP", "SAFETY")

    def build_opening_events(self):
        return [self._build_chunk([part]) for part in self._build_thought_parts()]

    def build_text_event(self, text):
        return self._build_chunk([{"text": text}])

    def build_closing_events(self):
        return [self._build_chunk(self._build_final_parts(), is_final=True)]

    def build_body(self):
        parts = [*self._build_thought_parts(), {"text": self.text}, *self._build_final_parts()]
        return self._build_chunk(parts, is_final=True)

    def _build_chunk(self, parts, *, is_final=False):
        candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
        usage = {"promptTokenCount": self.prompt_tokens}
        if is_final:
            candidate["finishReason"] = self.finish_reason
            usage["candidatesTokenCount"] = self.completion_tokens
        return {"candidates": [candidate], "usageMetadata": {**usage, "totalTokenCount": sum(usage.values())}}

    def _build_thought_parts(self):
        return [{"text": self.thought, "thought": True}] if self.thought else []

    def _build_final_parts(self):
        parts = [
            {"functionCall": {"name": name, "args": _parse_arguments(arguments)}} for _, name, arguments in self.calls
        ]
        if not parts:
            parts.append({"text": ""})
        if self.thought:
            parts[0]["thoughtSignature"] = "c2VhbGVk"
        return parts


def _parse_arguments(arguments):
    """Return the parsed JSON, or `arguments` itself if it is malformed."""
    try:
        return json.loads(arguments or "{}")
    except ValueError:
        return arguments


RESPONSE_FORMATS = {
    "openai-chat": ChatFormat,
    "openai-responses": ResponsesFormat,
    "anthropic": AnthropicFormat,
    "gemini": GeminiFormat,
}
