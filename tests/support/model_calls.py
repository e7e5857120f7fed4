"""Helpers that call the model layer directly, against a scripted server."""

import asyncio
import hashlib

import pytest

from perdure_activities.models import ModelRequest, send_model_request
from perdure_activities.runtime.environment import Environment
from perdure_flow.conversation.messages import normalize_messages
from perdure_flow.errors import StepError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import PROTOCOLS, Provider

parametrize_protocols = pytest.mark.parametrize("protocol", PROTOCOLS)
parametrize_streaming = pytest.mark.parametrize("stream", [True, False])
STOCK_TOOL = {
    "name": "stock",
    "description": "Returns the number of items in stock",
    "parameters": {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]},
}
_REQUEST_FIELDS = ("tools", "schema", "format", "fetch_url", "allows_truncated_text")
_contents_by_digest = {}


def create_file(name, media_type, data=b"bytes"):
    """Return a file value that a request from `build_request` can read."""
    digest = hashlib.sha256(data).hexdigest()
    _contents_by_digest[digest] = data
    return {"sha256": digest, "name": name, "media_type": media_type, "size": len(data)}


async def _read_file(file):
    return _contents_by_digest[file["sha256"]]


def build_request(server, protocol="openai-chat", messages="Hi", *, model="m", provider=None, **options):
    """Return a request to `server`. Each of `options` is a field of `ModelRequest` or of `ModelConfig`."""
    request_fields = {name: options.pop(name) for name in _REQUEST_FIELDS if name in options}
    return ModelRequest(
        config=ModelConfig(model=f"lab/{model}", **options),
        providers={"lab": Provider(**{**server.provider(protocol), **(provider or {})})},
        environment=Environment(),
        messages=normalize_messages(messages if isinstance(messages, list) else [build_user_message(messages)]),
        read_file=_read_file,
        **request_fields,
    )


def run_model_call(*arguments, deltas=None, **options):
    """Send `build_request(*arguments, **options)` and return the response. Each delta is appended to `deltas`."""
    on_delta = None if deltas is None else lambda *delta: deltas.append(delta)
    return asyncio.run(send_model_request(build_request(*arguments, **options), on_delta))


def capture_model_error(*arguments, **options):
    """Return the StepError that `run_model_call` raises."""
    with pytest.raises(StepError) as caught:
        run_model_call(*arguments, **options)
    return caught.value


def capture_request_body(server, *arguments, **options):
    """Call `run_model_call`, and return the request body that `server` received."""
    run_model_call(server, *arguments, **options)
    return server.requests[-1].body


def build_user_message(*parts):
    return {"role": "user", "content": parts[0] if len(parts) == 1 else list(parts)}


def build_tool_results(response):
    return [{"role": "tool", "tool_call_id": call["id"], "content": "3"} for call in response.tool_calls]


def join_deltas(deltas, kind):
    return "".join(text for delta_kind, text in deltas if delta_kind == kind)
