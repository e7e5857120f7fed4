"""Giving steps the value of `run.callback_urls`."""

import re
from collections.abc import Mapping
from typing import Any

from perdure_activities.runtime.public_urls import MISSING_PUBLIC_URL_MESSAGE
from perdure_flow.callback_tokens import TOKEN_PATTERN, find_token_keys, format_callback_url
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts import ops
from perdure_flow.errors import StepError
from perdure_flow.nodes import Subflow
from perdure_flow.surrogates import serialize_json
from perdure_flow.templates.template import map_strings
lazy from perdure_activities.runtime.services import Services
lazy from perdure_activities.runtime.step import Step

_OPS_WITHOUT_TEMPLATES = (ops.SKIP.name, ops.RECALL.name, ops.REMIND.name, ops.SETTLE.name)


def get_wait_paths(compiled_flow: CompiledFlow, reader_ref: str, body_path: str) -> dict[str, str]:
    """Return the path of each wait whose URL `reader_ref` reads, by name, when it runs in the body at `body_path`."""
    parts = body_path.split(".") if body_path else []
    return {
        name: ".".join((*parts[: len(parts) - distance], name))
        for name, distance in compiled_flow.callback_references.get(reader_ref, {}).items()
    }


def get_step_wait_paths(step: Step) -> dict[str, str]:
    """Return the paths of the waits whose URLs the step's op reads, which may be in the `outputs` of a body."""
    step_input = step.input
    if step_input.op in _OPS_WITHOUT_TEMPLATES:
        return {}
    child_prefix = f"{step.path}~{step_input.attempts + 1}" if step_input.attempts else step.path
    reader_ref = f"{step_input.ref}."
    if step_input.op == ops.MAP_ITEM.name:
        body_path = ops.MAP_ITEM.get_extra(step_input)["at"]
    elif step_input.op == ops.LOOP_END_PASS.name:
        body_path = f"{child_prefix}[{ops.LOOP_END_PASS.get_extra(step_input)['count'] - 1}]"
    elif step_input.op == ops.SUBFLOW_CLOSE.name and isinstance(step.node, Subflow):
        reader_ref = step.site.program.modules[step.site.module.get_subflow_key(step.node.file)].get_node_ref("")
        body_path = child_prefix
    else:
        reader_ref = step_input.ref
        body_path = step.path.rpartition(".")[0]
    return get_wait_paths(step.compiled_flow, reader_ref, body_path)


async def load_callback_urls(
    services: Services, compiled_flow: CompiledFlow, run_id: str, wait_paths: Mapping[str, str]
) -> dict[str, str]:
    """Return the URL of each of `wait_paths`, by name. Without a base URL, raise a StepError that pauses the run."""
    public_url = await services.get_public_url(compiled_flow.program, run_id)
    if public_url is None:
        raise StepError("invalid_input", MISSING_PUBLIC_URL_MESSAGE, pauses=True)
    return {
        name: format_callback_url(public_url, await services.store.callbacks.ensure_token(run_id, path))
        for name, path in wait_paths.items()
    }


def can_have_replaced_urls(step: Step) -> bool:
    """Return whether the run may have replaced a URL, which only a rerun or the retry of a body does."""
    flow = step.compiled_flow
    if not flow.callback_references:
        return False
    if "retries_bodies" not in step.site.cache:
        nodes = (site.planned_node for site in flow.sites.values())
        step.site.cache["retries_bodies"] = any(node.retries and (node.body or node.subflow) for node in nodes)
    return step.run.has_origin or step.site.cache["retries_bodies"]


async def refresh_tokens(step: Step, value: Any) -> Any:
    """Return `value` with the present token in each URL that the run has replaced since a node copied it."""
    content = serialize_json(value)
    tokens = {}
    for key in find_token_keys(content):
        if callback := await step.store.callbacks.find_by_key(step.run.id, key):
            tokens[key] = step.store.callbacks.get_token(callback)

    def get_present_token(match: re.Match[str]) -> str:
        return tokens.get(match["key"], match[0])

    if not tokens or all(get_present_token(match) == match[0] for match in TOKEN_PATTERN.finditer(content.decode())):
        return value
    refreshed_value = map_strings(value, lambda text: TOKEN_PATTERN.sub(get_present_token, text))
    return type(value)(refreshed_value)  # A node's outputs are a subclass of dict.
