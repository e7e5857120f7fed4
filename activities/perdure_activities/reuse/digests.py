"""The digests by which a later run recognises a request. They are stored, so what they cover must never change."""

import hashlib
import json
import os
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from perdure_flow.compiler.callback_references import CALLBACK_URLS_FIELD
from perdure_flow.contracts.payloads import PackedValues
from perdure_flow.definition.approval_answers import get_displayed_fields
from perdure_flow.definition.tools import BuiltinCall, McpCall
from perdure_flow.errors import StepError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider
from perdure_flow.nodes import Http
from perdure_flow.surrogates import serialize_json
lazy from perdure_activities.models import ModelRequest
lazy from perdure_activities.runtime.step import Step

_DIGEST_LENGTH = 32
_MAX_CANONICAL_BYTES = 1_000_000
"""Sorting the keys of a larger request would block the event loop."""
_IGNORED_MODEL_FIELDS = {"timeout", "stream", "limits", "price", "fallback"}
_COMPARED_PROVIDER_FIELDS = {"protocol", "base_url", "profile"}
_RESPONSE_FIELDS = {"ok_status", "ok_exit_codes"}
_RUN_PLACEHOLDERS = {"id": "run.id", "idempotency_key": "run.idempotency_key", "url": "run.url"}


def compute_canonical_digest(value: Any) -> str:
    """Return a digest of `value` that does not depend on the order of keys, or on whether 1 is written as 1.0."""
    return _compute_digest(_canonicalize(to_json(value)))


def describe_model(config: ModelConfig, providers: Mapping[str, Provider]) -> object:
    """Return the settings of `config` and of its provider that can affect a response."""
    provider = providers.get((config.model or "").partition("/")[0])
    provider_fields = provider and provider.model_dump(include=_COMPARED_PROVIDER_FIELDS, exclude_defaults=True)
    return config.model_dump(exclude=_IGNORED_MODEL_FIELDS, exclude_defaults=True), provider_fields


def compute_model_digest(request: ModelRequest) -> str:
    model = describe_model(request.config, request.providers)
    return _compute_digest(serialize_json([model, request.messages, request.tools, request.schema, request.format]))


def compute_approval_digest(message: str | None, schema: Any) -> str:
    return compute_canonical_digest([message, schema])


async def compute_effect_digest(step: Step, values: PackedValues) -> str | None:
    """Return the digest of the side effect's fields as rendered from `values`, or None if they cannot be rendered."""
    content = await serialize_effect_request(step, values)
    if content is None:
        return None
    try:
        return _compute_digest(content if len(content) > _MAX_CANONICAL_BYTES else _canonicalize(content))
    except ValueError, RecursionError:
        return None


async def serialize_effect_request(step: Step, values: PackedValues) -> bytes | None:
    """Return the side effect's fields as rendered from `values`, or None if they cannot be rendered.

    The run's id, URL, idempotency keys and secrets, and the base of its callback URLs, are placeholders. An approver's
    edits are not applied.
    """
    node = step.site.node
    flow = step.site.module.flow
    run_variables: dict[str, Any] = {
        name: _RUN_PLACEHOLDERS.get(name, value) for name, value in step.run_variables.items()
    }
    if callback_urls := step.run_variables.get(CALLBACK_URLS_FIELD):
        run_variables[CALLBACK_URLS_FIELD] = {name: url.rpartition("/")[2] for name, url in callback_urls.items()}
    scope = await step.load_scope(values, run_variables)
    scope = scope.with_names(node.vars)
    names = [name for name in get_displayed_fields(node).values() if name not in _RESPONSE_FIELDS]
    fields = node.model_dump(mode="json", include={name for name in names if name not in node.templated})
    if isinstance(node, McpCall):
        fields["server"] = flow.tools[node.server].model_dump(include={"mcp": {"command", "url"}})
    elif isinstance(node, BuiltinCall):
        fields["workspace"] = flow.workspace
    is_remote = isinstance(node, Http) or (isinstance(node, McpCall) and not fields["server"]["mcp"]["command"])
    if not is_remote and (directory := os.path.dirname(step.site.module.key)):
        fields["flow_directory"] = directory  # It is relative to the root flow, so that a project can be moved.
    try:
        fields |= {name: scope.render(node.get_templated_field(name)) for name in names if name in node.templated}
        return serialize_json([node.type, fields])
    except StepError, ValueError, RecursionError:  # The runner reports the error.
        return None


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _canonicalize(content: bytes) -> bytes:
    return json.dumps(json.loads(content, parse_float=_parse_number), sort_keys=True).encode()


def _parse_number(text: str) -> int | float:
    number = float(text)
    return int(number) if number.is_integer() else number
