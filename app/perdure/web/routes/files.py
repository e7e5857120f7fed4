"""Routes for uploading and downloading files."""

import re
from pathlib import PureWindowsPath
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request, Response

from perdure.web.access import require_role
from perdure.web.dependencies import ContextDep
from perdure.web.downloads import OPENAPI_BINARY_CONTENT, build_attachment_headers
from perdure.web.errors import create_field_error
from perdure.web.file_access import find_readable_files, grant_upload
from perdure.web.input_validation import SHA256_PATTERN
from perdure.web.schemas import FileValue
from perdure_flow.errors import NotFound

router = APIRouter(prefix="/files", tags=["files"])
FileName = Annotated[str, Query(min_length=1, max_length=255)]
_MEDIA_TYPE = re.compile(r"[a-z0-9][\w.+-]{0,126}/[a-z0-9][\w.+-]{0,126}", re.ASCII)
_GENERIC_MEDIA_TYPES = ("application/octet-stream", "application/x-www-form-urlencoded")


@router.post("", status_code=201, openapi_extra=require_role("operator") | {"requestBody": OPENAPI_BINARY_CONTENT})
async def upload_file(request: Request, context: ContextDep, name: FileName = "file") -> FileValue:
    """Store the request body as a file. Without a specific Content-Type, the media type is inferred from `name`."""
    content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if content_type.startswith("multipart/"):
        message = "send the file's bytes as the body, as `curl --data-binary @FILE` does, instead of a multipart form"
        raise create_field_error(message, "body")
    is_specific = _MEDIA_TYPE.fullmatch(content_type) and content_type not in _GENERIC_MEDIA_TYPES
    base_name = PureWindowsPath(name).name or "file"
    file = await context.client.add_file(await request.body(), base_name, content_type if is_specific else None)
    await grant_upload(context, file["sha256"])
    return FileValue(**file)


@router.get(
    "/{sha256}", response_class=Response, responses={200: OPENAPI_BINARY_CONTENT}, openapi_extra=require_role("viewer")
)
async def download_file(
    sha256: Annotated[str, Path(pattern=SHA256_PATTERN)], context: ContextDep, name: FileName = "file"
) -> Response:
    """Download an uploaded file, or a file that a run generated."""
    if not await find_readable_files(context, [sha256]):
        raise NotFound(f"there is no such file in the store: {sha256!r}")
    return Response(await context.client.read_file(sha256), headers=build_attachment_headers(name))
