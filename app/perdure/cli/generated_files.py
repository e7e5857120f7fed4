"""Saves the files that a run generated to a directory."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure.cli.output import print_message
from perdure_flow.errors import NotFound
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import RunRecord
lazy from perdure_flow.conversation.messages import File, is_file

_DEFAULT_PARENT_DIRECTORY = "perdure-files"
_MAX_FILE_NAME_LENGTH = 50
_DIGEST_PREFIX_LENGTH = 12


async def save_generated_files(client: AsyncClient, record: RunRecord, directory: Path | None = None) -> bool:
    """Save the run's files, except its inputs, to `directory` or perdure-files/ID. Return False if a write fails."""
    directory = directory or Path(_DEFAULT_PARENT_DIRECTORY, record.id)
    input_digests = {file["sha256"] for file in _find_files(record.inputs)}
    node_files = [(node.output or {}).get("files") for node in record.nodes.values()]
    files_by_digest = {file["sha256"]: file for file in _find_files([record.outputs, *node_files])}
    for digest, file in files_by_digest.items():
        if digest in input_digests:
            continue
        try:
            path = _save_file(directory, file, await client.read_file(file))
            print_message(f"Saved {path}")
        except NotFound:
            continue  # The value only has the shape of a file.
        except OSError as error:
            retry_command = f"perdure show {record.id} --files DIRECTORY"
            print_message(f"Cannot save in {directory}: {error.strerror}. Try: {retry_command}", "red")
            return False
    return True


def _save_file(directory: Path, file: File, content: bytes) -> Path:
    """Write `content` under a sanitised name and return its path.

    A model may have chosen the name, so it must not escape `directory`, be hidden or overwrite a different file.
    """
    base_name = file["name"].rpartition("/")[2]
    name = re.sub(r"[^\w.-]", "_", base_name)[-_MAX_FILE_NAME_LENGTH:].lstrip(".-") or "file"
    path = directory / name
    if path.is_symlink() or (path.exists() and path.read_bytes() != content):
        path = directory / f"{file['sha256'][:_DIGEST_PREFIX_LENGTH]}-{name}"
    directory.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def _find_files(value: Any) -> Iterator[File]:
    """Yield the file values in `value`, breadth first."""
    queue = [value]
    for item in queue:
        if is_file(item):
            yield item
        elif isinstance(item, dict):
            queue += item.values()
        elif isinstance(item, list):
            queue += item
