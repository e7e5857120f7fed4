"""`WebhookRequest`, and the parsing of its body and query."""

import hashlib
import re
from codecs import BOM_UTF8
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self
from urllib.parse import parse_qsl

from pydantic_core import from_json

from perdure_flow.definition.webhook_trigger import is_credential_header
from perdure_flow.surrogates import replace_lone_surrogates
from perdure_store.repositories.deliveries import StoredDelivery
from perdure_store.store import Store

MAX_BODY_BYTES = 10_000_000
MAX_FORM_FIELDS = 10_000
MAX_JSON_VALUES = 250_000
"""Parsing blocks the event loop for a time that depends on the number of values, more than on the size."""
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"
_MIN_EMBEDDED_SECRET_LENGTH = 8
"""A shorter secret could occur inside another value by chance."""


@dataclass(frozen=True)
class WebhookRequest:
    headers: dict[str, str]
    """By lowercase name."""
    query: dict[str, Any]
    content: bytes

    @cached_property
    def content_digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def remove_credentials(self, secrets: Collection[str]) -> Self:
        """Return the request without credential headers, and without headers and parameters that contain a secret."""

        def contains_secret(value: str | list[str]) -> bool:
            return any(
                secret in text if len(secret) >= _MIN_EMBEDDED_SECRET_LENGTH else secret == text
                for secret in secrets
                for text in (value if isinstance(value, list) else [value])
            )

        headers = {
            name: value
            for name, value in self.headers.items()
            if not is_credential_header(name) and not contains_secret(value)
        }
        query = {name: value for name, value in self.query.items() if not contains_secret(value)}
        return replace(self, headers=headers, query=query)

    def parse_body(self, *, has_payload_field: bool = False) -> Any:
        """Return the body's JSON value, its form fields or text, or None if it is empty. Raises ValueError otherwise.

        With `has_payload_field`, the value of a form with the field `payload` is the JSON in that field.
        """
        content = self.content.removeprefix(BOM_UTF8).strip()
        if not content:
            return None
        if self.headers.get("content-encoding", "identity").lower() != "identity":
            raise ValueError("the body has a Content-Encoding; send it uncompressed")
        media_type = self.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type.startswith("text/") or media_type.endswith(("/xml", "+xml")):
            return _parse_text(self.content)
        # `curl -d` labels any body as a form.
        if media_type != _FORM_MEDIA_TYPE or content.startswith((b"{", b"[", b'"')):
            return _parse_json(content, "the body")
        try:
            pairs = parse_qsl(
                content.decode().strip("&"), True, strict_parsing=True, errors="strict", max_num_fields=MAX_FORM_FIELDS
            )
        except ValueError:
            raise ValueError(f"the body is neither JSON nor a UTF-8 form of up to {MAX_FORM_FIELDS:,} fields") from None
        fields = group_fields(pairs)
        if has_payload_field and isinstance(payload := fields.get("payload"), str):
            return _parse_json(payload.encode(), "the form field `payload`")
        return fields


async def load_request(store: Store, delivery: StoredDelivery) -> WebhookRequest:
    """Return the request of a delivery that was not rejected."""
    assert delivery.request is not None
    content = await store.blobs.read_bytes(delivery.request["body_digest"])
    return WebhookRequest(delivery.request["headers"], delivery.request["query"], content)


def group_fields(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """Return form fields, query parameters or headers by name. A repeated field has the list of its values."""
    values_by_name: dict[str, list[str]] = {}
    for name, value in pairs:
        values_by_name.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in values_by_name.items()}


def _parse_text(content: bytes) -> Any:
    """Return `content` as text, unless it is a JSON object or array, which `fetch` labels as text by default."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"the body is not UTF-8 text: byte {error.start} is invalid") from None
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return _parse_json(text.encode(), "the body")
    return text


def _has_too_many_values(content: bytes) -> bool:
    """Count the values without parsing: each follows a comma or an opening bracket that is outside a string."""
    if _count_separators(content) <= MAX_JSON_VALUES:
        return False
    max_string_count = 2 * MAX_JSON_VALUES + 1  # A value can have a key.
    structure, string_count = _JSON_STRING.subn(b"", content, max_string_count)
    return string_count == max_string_count or _count_separators(structure) > MAX_JSON_VALUES


def _count_separators(content: bytes) -> int:
    return sum(map(content.count, b",[{"))


def _parse_json(content: bytes, label: str) -> Any:
    if _has_too_many_values(content):
        raise ValueError(f"{label} has more than the limit of {MAX_JSON_VALUES:,} JSON values")
    try:
        return from_json(replace_lone_surrogates(content), allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"{label} is not valid JSON in UTF-8: {error}") from None
