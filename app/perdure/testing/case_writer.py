"""Appending a case to a case file without changing the file's existing content."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import LiteralScalarString

from perdure.prompts.file_edits import FileEdit
from perdure_flow.errors import FlowError, UsageError
from perdure_flow.loader.document import parse_document

_UNLIMITED_LINE_WIDTH = 1_000_000


def append_case(path: Path, case: dict[str, Any]) -> None:
    """Append `case` to the file at `path`, as block-style YAML if that round-trips, and otherwise as JSON."""
    original_content = path.read_bytes() if path.exists() else b""
    source = original_content.decode("utf-8-sig")
    expected_cases = [*(parse_document(source).data or []), case]
    newline = "\r\n" if "\r\n" in source else "\n"
    for case_text in (_dump_yaml(case), f"- {json.dumps(case)}\n"):
        # A blank line can change the value of a block scalar at the end of the file.
        for separator in (_get_blank_line(source, newline), ""):
            suffix = separator + case_text.replace("\n", newline)
            with suppress(FlowError):
                if parse_document(source + suffix).data == expected_cases:
                    path.touch()
                    FileEdit(path.resolve(), original_content, original_content + suffix.encode()).apply()
                    return
    raise UsageError(f"cannot append to {path}: each of its cases must start a line with `- `")


def _get_blank_line(source: str, newline: str) -> str:
    """Return the line endings that put one blank line after `source`."""
    if not source:
        return ""
    return newline if source.endswith("\n") else newline * 2


def _dump_yaml(case: dict[str, Any]) -> str:
    yaml = YAML()
    yaml.width = _UNLIMITED_LINE_WIDTH
    yaml.default_flow_style = False
    stream = io.StringIO()
    yaml.dump([_use_block_scalars(case)], stream)
    return stream.getvalue()


def _use_block_scalars(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _use_block_scalars(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_use_block_scalars(item) for item in value]
    if isinstance(value, str) and "\n" in value.strip():
        return LiteralScalarString(value)
    return value
