"""The `http` node."""

import re
from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator

from perdure_flow.definition.base import Secret
from perdure_flow.definition.node import Node, ValidationErrors, register
lazy from perdure_flow.compiler.program import NodeSite


@register
class Http(Node):
    """Sends an HTTP request."""

    runner = "perdure_activities.runners.http"
    templated = ("url", "query", "headers", "json_", "body", "form", "multipart")
    gives = ("status", "headers", "text", "data", "file")

    type: Literal["http"] = "http"
    method: Literal["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"] = "GET"
    """The HTTP method. GET, HEAD and OPTIONS are idempotent by default."""
    url: str | Secret
    """The URL. Values that are interpolated into it are percent-encoded. `{env: NAME}` is a secret."""
    query: dict[str, JsonValue] = {}
    """Parameters to add to the URL's query. A list repeats its key, null is omitted, and `{env: NAME}` is a secret."""
    headers: dict[str, str | bool | int | float | Secret] = {}
    """The request headers. `{env: NAME}` is a secret."""
    json_: JsonValue = Field(None, alias="json")
    """A request body to send as JSON. A value in it that is `{env: NAME}` is a secret."""
    body: str | None = None
    """A request body of text, whose interpolated values are escaped for its Content-Type, or a single file value."""
    form: dict[str, JsonValue] | None = None
    """A request body to send as a URL-encoded form. Its values are like those of `query`."""
    multipart: dict[str, JsonValue] | None = None
    """A request body to send as multipart/form-data. It is like `form`, but also accepts file values."""
    ok_status: list[int] | None = None
    """The status codes that count as success. The default is 200 to 299."""

    @field_validator("method", mode="before")
    @classmethod
    def _normalize_method(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("query", "json_", "form", "multipart", mode="before")
    @classmethod
    def _serialize_secrets(cls, value: Any) -> Any:
        """Convert each `Secret` of a flow that is built in Python to the form that a file has."""
        if isinstance(value, dict):
            return {key: cls._serialize_secrets(item) for key, item in value.items()}
        if isinstance(value, list):
            return [cls._serialize_secrets(item) for item in value]
        return value.model_dump(exclude_defaults=True) if isinstance(value, Secret) else value

    @property
    def is_idempotent(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS") if self.idempotent is None else self.idempotent

    def faults(self, site: NodeSite) -> ValidationErrors:
        bodies = {"json": self.json_, "body": self.body, "form": self.form, "multipart": self.multipart}
        body_keys = [key for key, body in bodies.items() if body is not None]
        if len(body_keys) > 1:
            yield (), f"accepts `{body_keys[0]}` or `{body_keys[1]}`, not both"
        if self.multipart is not None and "content-type" in map(str.lower, self.headers):
            yield ("headers",), "`multipart` sets the Content-Type, with its boundary; remove that header"
        if body_keys and "method" not in self.model_fields_set:
            yield (), "has a body, so it needs a `method`, such as POST"
        if isinstance(self.url, Secret):
            return
        if not re.match(r"\s*(https?://|\{[{%#])", self.url, re.I):
            yield ("url",), "must begin with http://, https:// or a template"
        if re.search(r"\S.*\{\{[^}]*\|\s*urlencode\s*\}\}", self.url):
            yield ("url",), "values in a URL are percent-encoded already; remove `urlencode`"
