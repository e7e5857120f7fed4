"""Detects a prompt that Ollama would silently truncate.

Ollama's compatible endpoints drop old messages, and then the start of the prompt, until the rest fits in the context.
Only its native API can disable that, so a prompt that may be too long is sent there first, to generate one token. This
also fills the server's prompt cache, so the real request does not repeat the work.
"""

from urllib.parse import urlsplit

from perdure_activities.models.conversation import MediaPart, PromptTurn
from perdure_activities.models.endpoint import Endpoint
from perdure_activities.models.protocol import Prompt, omit_empty_fields
from perdure_activities.models.response_reader import fetch_json
from perdure_activities.models.types import JsonObject, ModelError
from perdure_flow.surrogates import serialize_json

# A token is at least one byte, and Ollama's smallest default context is 2,048 tokens.
_MAX_UNCHECKED_BYTES = 1800


async def check_prompt_length(endpoint: Endpoint, prompt: Prompt) -> None:
    """Raise a `context_length` ModelError if `prompt` does not fit in the model's context."""
    turns = [PromptTurn("system", [prompt.system]), *prompt.turns] if prompt.system else prompt.turns
    tools = [{"type": "function", "function": tool} for tool in prompt.tools]
    messages = [_encode_turn(turn) for turn in turns]
    options = {"truncate": False, "stream": False, "options": {"num_predict": 1}}
    body = serialize_json({**omit_empty_fields(model=prompt.model, messages=messages, tools=tools), **options})
    if len(body) <= _MAX_UNCHECKED_BYTES:
        return
    url_parts = urlsplit(endpoint.base_url)
    url = url_parts._replace(path=url_parts.path.rstrip("/").removesuffix("/v1") + "/api/chat").geturl()
    try:
        await fetch_json(url, endpoint.headers, body)
    except ModelError as error:
        if error.type == "context_length":
            advice = "shorten the prompt, or start Ollama with a larger OLLAMA_CONTEXT_LENGTH"
            raise ModelError("context_length", f"has a context that is too small for the prompt; {advice}") from error
        # The real request reports any permanent error, but a transient one must not let the prompt skip the check.
        if error.retryable:
            raise


def _encode_turn(turn: PromptTurn) -> JsonObject:
    images = [part.data for part in turn.parts if isinstance(part, MediaPart)]
    calls = [{"function": {"name": call["name"], "arguments": call["arguments"]}} for call in turn.calls]
    return {
        "role": turn.role,
        "content": turn.text,
        **omit_empty_fields(images=images, tool_calls=calls if turn.role == "assistant" else None),
    }
