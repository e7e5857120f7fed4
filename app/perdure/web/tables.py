"""Writes a table from a request to a temporary file, for the operations that read tables from files."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from perdure.web.context import ServerContext
from perdure.web.errors import create_field_error
from perdure.web.input_validation import validate_file_references
from perdure.web.schemas import FileValue, InlineTable
from perdure_flow.errors import UsageError
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

_MAX_SUFFIX_LENGTH = 16


@asynccontextmanager
async def create_temporary_table(context: ServerContext, table: FileValue | InlineTable) -> AsyncIterator[Path]:
    """Yield the path of a temporary copy of `table`. In an error, that path is replaced by the client's file name."""
    if isinstance(table, InlineTable):
        content = table.base64
    else:
        await validate_file_references(context, dict(table), "table")
        content = await context.client.read_file(table.sha256)
    suffix = os.path.splitext(table.name)[1][:_MAX_SUFFIX_LENGTH]
    if not suffix.removeprefix(".").isalnum():
        suffix = ""
    with TemporaryDirectory(prefix="perdure-") as directory:
        path = Path(directory, f"table{suffix}")
        await asyncio.to_thread(path.write_bytes, content)
        try:
            yield path
        except UsageError as error:
            if str(path) not in str(error):
                raise
            message = str(error).replace(str(path), truncate_for_message(table.name, MAX_DETAIL_LENGTH))
            raise create_field_error(message, "table") from None
