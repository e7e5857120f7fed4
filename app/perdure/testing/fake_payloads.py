"""The requests that a scripted step records for `expect.sent`, and the outputs that it returns."""

import json
from typing import Any

from pydantic_core import to_jsonable_python

from perdure.testing.cases import Answer
from perdure_activities.models import ModelRequest
from perdure_activities.runtime.step import Step
from perdure_flow.conversation.messages import Message
from perdure_flow.definition.approval_answers import get_displayed_fields
from perdure_flow.definition.node import Node
from perdure_flow.errors import StepError
from perdure_flow.nodes import Http, Shell
from perdure_flow.templates.jinja_environment import MAIN_FIELDS
lazy from perdure_activities.runners.http import build_body, render_url
lazy from perdure_activities.tools.http_requests.client import SUCCESS_STATUSES, create_status_error


def summarize_model_request(request: ModelRequest) -> dict[str, Any]:
    messages = list(request.messages)
    return {
        **request.config.model_dump(mode="json", exclude_defaults=True),
        "system": "\n\n".join(_get_text(message) for message in messages if message["role"] == "system"),
        "prompt": next((_get_text(message) for message in reversed(messages) if message["role"] == "user"), ""),
        "messages": messages,
        "tools": [tool["name"] for tool in request.tools],
        "schema": request.schema,
    }


def render_node_request(node: Node, step: Step) -> dict[str, Any]:
    """Render the fields of `node` as its runner would, so that an invalid template also fails in a test."""
    special_fields = _render_special_fields(node, step)
    attribute_names = dict(get_displayed_fields(node))
    attribute_names |= {type(node).model_fields[name].alias or name: name for name in node.templated}
    other_fields = {
        key: step.field(name) if name in node.templated else getattr(node, name)
        for key, name in attribute_names.items()
        if key not in special_fields
    }
    request: dict[str, Any] = to_jsonable_python(other_fields | special_fields)
    return request


def build_outputs(node: Node, step: Step, answer: Answer) -> dict[str, Any]:
    """Return the scripted outputs with defaults. Raise `StepError` for an exit code or status that `node` rejects."""
    output_names = [name for name in node.get_output_schemas(step.site) if name != "*"]
    main_output = next((name for name in (*MAIN_FIELDS, *output_names) if name in output_names), "text")
    outputs: dict[str, Any] = {main_output: answer.text} if answer.output is None else answer.output
    if isinstance(node, Shell):
        outputs = {"text": "", "stderr": "", "exit_code": 0, **outputs}
        if outputs["exit_code"] not in node.ok_exit_codes:
            raise StepError("command", f"the scripted command exited with code {outputs['exit_code']}", retryable=True)
    elif isinstance(node, Http):
        text = json.dumps(outputs["data"], ensure_ascii=False) if "data" in outputs else ""
        outputs = {"status": 200, "headers": {}, "text": text, **outputs}
        if outputs["status"] not in (node.ok_status or SUCCESS_STATUSES):
            raise create_status_error(outputs["status"], {}, f"the scripted request returned HTTP {outputs['status']}")
    return dict.fromkeys(output_names) | outputs


def _render_special_fields(node: Node, step: Step) -> dict[str, Any]:
    """Render the fields that the runner of `node` converts to text or escapes."""
    if isinstance(node, Shell):
        command = list(step.texts(dict(enumerate(node.command))).values())
        return {"command": command, "env": step.texts(node.env), "stdin": step.text("stdin"), "cwd": step.text("cwd")}
    if isinstance(node, Http):
        headers = step.texts(node.headers)
        return {
            "method": node.method,
            "url": render_url(node, step),
            "headers": headers,
            "body": build_body(node, step, headers),
        }
    return {}


def _get_text(message: Message) -> str:
    content = message["content"]
    if isinstance(content, str):
        return content
    return "\n\n".join(part["text"] for part in content if part["type"] == "text")
