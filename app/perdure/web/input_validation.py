"""Validates the file references in a request. A client may send a file, but cannot make the server fetch one."""

import asyncio
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from perdure.batches.row_loader import open_row_source
from perdure.web.context import ServerContext
from perdure.web.file_access import find_readable_files, list_file_digests, walk_mappings
from perdure_flow.conversation.messages import File, is_file
from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import Fault, FlowError
lazy from perdure.prompts.evaluation import TrialBuilder
lazy from perdure.prompts.prompt_fields import find_prompt_field
lazy from perdure_flow.compiler.compiler import compile_flow

SHA256_PATTERN = r"^[0-9a-f]{64}$"
URL_NOT_ALLOWED_MESSAGE = "the server does not fetch URLs for clients; send the content as a data URL or an upload"
_MAX_FILES = 10_000


async def validate_file_references(context: ServerContext, value: Any, *field_path: str | int) -> None:
    """Raise FlowError if `value` contains a file that was never uploaded, or a message part with a URL to fetch."""
    errors = []
    paths_by_digest = {}
    for path, mapping in walk_mappings(value, field_path):
        if mapping.get("type") == "url" and isinstance(mapping.get("url"), str):
            errors.append(Fault(URL_NOT_ALLOWED_MESSAGE, path))
        elif is_file(mapping):
            if mapping.keys() == File.__annotations__.keys() and re.fullmatch(SHA256_PATTERN, mapping["sha256"]):
                paths_by_digest[mapping["sha256"]] = path
            else:
                errors.append(Fault("must be a file value exactly as the upload returned it", path))
    await _validate_digests(context, paths_by_digest, errors, field_path)


async def validate_table_files(context: ServerContext, flow: Flow, path: Path, **table_options: Any) -> None:
    """Raise FlowError if a cell of the table at `path` is a file that the caller's flows do not have."""

    def read_inputs() -> Iterable[Any]:
        return (row.inputs for row in open_row_source(path, flow, base_directory=None, **table_options).rows)

    await _validate_row_files(context, read_inputs)


async def validate_example_files(context: ServerContext, flow: Flow, prompt_name: str, path: Path) -> None:
    """Raise FlowError if an example in the table at `path` has a file that the caller's flows do not have."""

    def read_inputs() -> Iterable[Any]:
        field = find_prompt_field(flow, prompt_name)
        builder = TrialBuilder(field, compile_flow(field.flow).sites[field.node_ref])
        return (example.inputs for example in builder.read_examples(path, read_paths=False))

    await _validate_row_files(context, read_inputs)


async def _validate_row_files(context: ServerContext, read_inputs: Callable[[], Iterable[Any]]) -> None:
    """Validate the files in the inputs of each row that `read_inputs`, which blocks, returns."""
    if context.scope.flow_names is None:
        return
    digests = await asyncio.to_thread(lambda: {digest for row in read_inputs() for digest in list_file_digests(row)})
    valid_digests = (digest for digest in digests if re.fullmatch(SHA256_PATTERN, digest))
    await _validate_digests(context, dict.fromkeys(valid_digests, ("table",)), [], ("table",))


async def _validate_digests(
    context: ServerContext, paths_by_digest: dict[str, KeyPath], errors: list[Fault], field_path: KeyPath
) -> None:
    """Raise FlowError with `errors` and one more for each file that the caller cannot read, unless there is none."""
    if len(paths_by_digest) > _MAX_FILES:
        errors.append(Fault(f"contains more than {_MAX_FILES:,} files", field_path))
    elif paths_by_digest:
        stored_digests = await find_readable_files(context, paths_by_digest)
        for digest, path in paths_by_digest.items():
            if digest not in stored_digests:
                errors.append(Fault(f"no file with the sha256 {digest} has been uploaded", path))
    if errors:
        raise FlowError(errors)
