"""The headers and the OpenAPI description of binary content."""

from typing import Any
from urllib.parse import quote

OPENAPI_BINARY_CONTENT: dict[str, Any] = {
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
}


def build_attachment_headers(file_name: str) -> dict[str, str]:
    """Return headers that make a browser download the content, instead of rendering it in the server's origin."""
    disposition = f"attachment; filename*=UTF-8''{quote(file_name, safe='')}"
    return {"content-type": "application/octet-stream", "content-disposition": disposition}
