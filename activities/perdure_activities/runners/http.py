"""The runner of the `http` node."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from perdure_activities.runtime.step import Step
from perdure_activities.tools.http_requests.client import HttpResult, list_fields, send_request
from perdure_activities.tools.http_requests.request_body import FORM_TYPE, parse_content_type, render_body
from perdure_activities.tools.http_requests.response_body import get_media_type, identify_file, is_text_type
from perdure_activities.tools.http_requests.url_builder import build_url
from perdure_flow.contracts.plan import UNATTENDED_VERSION
from perdure_flow.conversation.messages import File, is_file
from perdure_flow.definition.base import Secret
from perdure_flow.definition.embedded_secrets import iter_secrets, parse_secret
from perdure_flow.errors import StepError
from perdure_flow.nodes import Http
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.templates.template import is_template, map_strings, parse_template
from perdure_flow.truncation import truncate_for_message

_ENCODED_PLACEHOLDER = re.compile(r"%5Bsecret(?:\+|%20)(\w+)%5D")


async def run(node: Http, step: Step) -> dict[str, Any]:
    headers = step.texts(node.headers)
    body = build_body(node, step, headers)
    content: str | bytes | None
    if is_file(body):
        content = await step.store.blobs.read_bytes(body["sha256"])
        headers = _add_content_type(headers, body["media_type"])
    else:
        content = _encode_text(body, _get_content_type(headers) or "") if body else body
    if node.form is not None:
        headers = _add_content_type(headers, FORM_TYPE)
    result = await send_request(
        node.method,
        render_url(node, step),
        query=_render_without_files(node, step, "query"),
        headers=headers,
        json_body=_render_without_files(node, step, "json_"),
        body=content,
        parts=await _load_parts(render_fields(node, step, "multipart") or {}, step),
        ok_status=node.ok_status,
        idempotency_key=step.idempotency_key,
        url_secret_name=node.url.env if isinstance(node.url, Secret) else None,
        has_secret_body=_has_secret_body(node),
    )
    file = _store_file(result, step)
    return {"status": result.status, "headers": result.headers, "text": result.text, "data": result.data, "file": file}


def render_url(node: Http, step: Step) -> str:
    if isinstance(node.url, Secret):
        return _read_secret(node.url, step).strip()
    return build_url(step.scope.render_segments(node.url))


def render_fields(node: Http, step: Step, field: str, render_source: Callable[[str], Any] | None = None) -> Any:
    """Render the templates and secrets in `field`. A rendered value is never a secret, whatever it contains."""
    has_secrets = step.site.program.version >= UNATTENDED_VERSION

    def render_item(item: Any) -> Any:
        secret = parse_secret(item) if has_secrets else None
        return render_children(item) if secret is None else _read_secret(secret, step)

    def render_children(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: render_item(item) for key, item in value.items()}
        if isinstance(value, list):
            return [render_item(item) for item in value]
        return map_strings(value, render_source or step.scope.render)

    return render_children(node.get_templated_field(field))


def build_body(node: Http, step: Step, headers: Mapping[str, str]) -> Any:
    """Render the node's `form` or `body`: as text, or as a file value. It is None if the node has neither."""
    if node.form is not None:
        return _encode_form(render_fields(node, step, "form"))
    if node.body is None:
        return None
    content_type = _get_content_type(headers) or ""
    if not is_template(node.body) or not parse_template(node.body).is_expression:
        return render_body(node.body, step.scope, content_type)
    value = step.field("body")
    if is_file(value):
        return value
    if isinstance(value, list) and any(map(is_file, value)):
        raise StepError("invalid_input", "`body` accepts one file, not a list; send several in `multipart`")
    if isinstance(value, dict) and parse_content_type(content_type).get_content_type() == FORM_TYPE:
        return _encode_form(value)
    # For null, `step.text` raises an error that names the expression.
    return step.text("body") if value is None else to_text(value)


def render_escaped_fields(node: Http, step: Step) -> dict[str, Any]:
    """Return `url` and `body` as they will be sent, for an approval. An edited value is sent unescaped."""
    fields: dict[str, Any] = {}
    # A secret input's placeholder is not a valid base URL or host.
    with suppress(StepError):
        if isinstance(node.url, str):
            fields["url"] = render_url(node, step)
    if node.body is not None:
        headers = {name: value for name, value in node.headers.items() if name.lower() == "content-type"}
        fields["body"] = build_body(node, step, step.texts(headers))
    displayed_fields: dict[str, Any] = map_strings(fields, lambda text: _ENCODED_PLACEHOLDER.sub(r"[secret \1]", text))
    return displayed_fields


def _render_without_files(node: Http, step: Step, field: str) -> Any:
    """Render `field`. An expression that evaluates to a file is an error, since only its metadata would be sent."""

    def render_source(source: str) -> Any:
        value = step.scope.render(source)
        if is_file(value) or (isinstance(value, list) and any(map(is_file, value))):
            expression = truncate_for_message(source.strip())
            message = f"`{field.rstrip('_')}` cannot contain the file {expression}; send it in `body` or `multipart`"
            raise StepError("invalid_input", message)
        return value

    return render_fields(node, step, field, render_source)


def _read_secret(secret: Secret, step: Step) -> str:
    """Return the value of `secret` without the final line break that one copied from a file has."""
    return step.texts({secret.env: secret})[secret.env].rstrip("\r\n")


def _has_secret_body(node: Http) -> bool:
    return any(key_path for body in (node.json_, node.form, node.multipart) for key_path, _ in iter_secrets(body))


def _encode_text(text: str, content_type: str) -> bytes:
    charset = parse_content_type(content_type).get_content_charset("utf-8")
    try:
        return text.encode(charset)
    except LookupError:
        return text.encode()
    except UnicodeError as error:
        raise StepError("invalid_input", f"`body` cannot be encoded in its charset, {charset}: {error}") from None


def _encode_form(form: Mapping[str, Any]) -> str:
    fields = list_fields(form)
    for name, value in fields:
        if is_file(value):
            raise StepError("invalid_input", f"the form field {name} is a file; send it in `multipart`")
    return urlencode([(name, to_text(value)) for name, value in fields], errors="replace")


async def _load_parts(multipart: Mapping[str, Any], step: Step) -> list[tuple[str, Any]]:
    """Return each field in the format of httpx's `files`: `(name, (file name, content, media type))`."""
    parts: list[tuple[str, Any]] = []
    for name, value in list_fields(multipart):
        if is_file(value):
            content = await step.store.blobs.read_bytes(value["sha256"])
            # A media type is written into the part's headers, and it is untrusted input.
            parts.append((name, (value["name"], content, " ".join(value["media_type"].split()))))
        else:
            parts.append((name, (None, to_text(value).encode(errors="replace"), None)))
    return parts


def _get_content_type(headers: Mapping[str, str]) -> str | None:
    return next((value for name, value in headers.items() if name.lower() == "content-type"), None)


def _add_content_type(headers: dict[str, str], default: str) -> dict[str, str]:
    return headers if _get_content_type(headers) is not None else {**headers, "Content-Type": default}


def _store_file(result: HttpResult, step: Step) -> File | None:
    """Store a body that is not text. Text of a type such as application/octet-stream is stored as a file too."""
    if not result.content:
        return None
    if not result.is_binary:
        media_type = get_media_type(result.headers)
        # The stored bytes are not redacted.
        if not media_type or is_text_type(media_type) or step.redact(result.text) != result.text:
            return None
    name, media_type = identify_file(result.content, result.headers, result.url_path)
    return step.add_file(result.content, name, media_type)
