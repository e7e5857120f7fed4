"""Normalisation and validation of the attachments of an `llm` node."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure_flow.conversation.messages import is_file
from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import format_suggestion
from perdure_flow.templates.template import is_template
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

ATTACHMENT_SOURCE_KEYS = ("url", "path", "base64", "file")
_VALID_KEYS = (*ATTACHMENT_SOURCE_KEYS, "text", "type", "media_type", "name")


def normalize_attachment(entry: Any) -> Any:
    """Convert a literal URL or path to `{url}` or `{path}`. Return any other entry unchanged."""
    if not isinstance(entry, str) or is_template(entry) or entry.startswith("data:"):
        return entry
    is_url = entry.lower().startswith(("http://", "https://"))
    return {"url": entry} if is_url else {"path": entry}


def validate_attachment(entry: Any, directory: Path | None) -> Iterator[tuple[KeyPath, str]]:
    """Yield the errors of a normalised attachment. A path must exist under `directory`, unless that is None."""
    if isinstance(entry, str) or is_file(entry):
        return
    if not isinstance(entry, dict):
        yield (), "must be a path, a data URL, a template, or a mapping with `url`, `path` or `base64`"
        return
    unknown_keys = [key for key in entry if key not in _VALID_KEYS]
    for key in unknown_keys:
        yield (key,), f"unknown key{format_suggestion(key, _VALID_KEYS)}"
    if not unknown_keys and sum(key in entry for key in (*ATTACHMENT_SOURCE_KEYS, "text")) != 1:
        yield (), "needs exactly one of `url`, `path`, `base64`, `file` and `text`"
    for key, value in entry.items():
        if key != "file" and not isinstance(value, str):
            yield (key,), "must be text"
    path = entry.get("path")
    if not isinstance(path, str):
        return
    if is_template(path):
        yield ("path",), "cannot be a template; pass the file as an input of `type: file`"
    elif directory is not None and ("\0" in path or not (directory / Path(path).expanduser()).is_file()):
        yield (), f"there is no file {truncate_for_message(path, MAX_DETAIL_LENGTH)}"
