"""Validating a prompt's new text, and writing it to the flow's file or the prompt's own file."""

from dataclasses import dataclass, replace
from pathlib import Path

from perdure.prompts.prompt_fields import PromptField, find_prompt_field, get_flow_path, iter_prompt_fields
from perdure.prompts.texts import is_valid_unicode
from perdure.prompts.yaml_editor import replace_scalar
from perdure_flow.atomic_files import replace_atomically
from perdure_flow.compiler.compiler import check
from perdure_flow.errors import Conflict, FlowError, UsageError
from perdure_flow.loader.document import MAX_FLOW_BYTES, Document
from perdure_flow.loader.flow_loader import from_document
from perdure_flow.loader.prompt_files import replace_at_path

MAX_PROMPT_CHARACTERS = 400_000
_BYTE_ORDER_MARK = "\ufeff"
_WRITE_PERMISSION_BITS = 0o222


@dataclass
class FileEdit:
    """A replacement of a file's content. `path` must be resolved, so that a symbolic link to the file stays a link."""

    path: Path
    old_content: bytes
    new_content: bytes

    def apply(self) -> None:
        """Replace the file atomically. Raise Conflict if it no longer contains `old_content`."""
        try:
            with replace_atomically(self.path, before_replace=self._check_unchanged) as temporary_path:
                temporary_path.write_bytes(self.new_content)
        except OSError as error:
            raise UsageError(f"{self.path.name} cannot be written: {error.strerror}") from None

    def _check_unchanged(self) -> None:
        if self.path.read_bytes() != self.old_content:
            raise _create_concurrent_edit_error(self.path)


def validate_prompt_text(text: str) -> None:
    if not text.strip() or len(text) > MAX_PROMPT_CHARACTERS:
        raise UsageError(
            f"a prompt must have from 1 to {MAX_PROMPT_CHARACTERS:,} characters, not {len(text.strip()):,}"
        )
    if "\0" in text or not is_valid_unicode(text):
        raise UsageError("a prompt cannot contain a NUL character or an unpaired surrogate")


def plan_prompt_edit(field: PromptField, text: str) -> FileEdit:
    """Return the edit that sets the prompt to `text`. Raise UsageError if that is impossible or breaks the flow."""
    path = field.prompt_file.path if field.prompt_file else get_flow_path(field.flow)
    if path is None:
        raise UsageError(f"{field.flow.name} was built in Python, so its prompts must be changed in that code")
    validate_prompt_text(text)
    path = path.resolve()
    if not path.stat().st_mode & _WRITE_PERMISSION_BITS:
        raise UsageError(f"{path.name} is read-only")
    _check_no_new_errors(field, text)
    old_content = path.read_bytes()
    new_content = _replace_prompt(old_content.decode(), field, text).encode()
    if len(new_content) > MAX_FLOW_BYTES:
        raise UsageError(f"{path.name} would be larger than the limit of {MAX_FLOW_BYTES:,} bytes")
    if find_prompt_field(field.flow, field.name).text != field.text:
        raise _create_concurrent_edit_error(path)
    return FileEdit(path, old_content, new_content)


def _replace_prompt(file_text: str, field: PromptField, text: str) -> str:
    """Return `file_text` with `text` as the prompt. Preserve its byte order mark and its line endings."""
    byte_order_mark = _BYTE_ORDER_MARK if file_text.startswith(_BYTE_ORDER_MARK) else ""
    source = file_text.removeprefix(byte_order_mark)
    newline = "\r\n" if "\r\n" in source else "\n"
    if field.prompt_file is None:
        return byte_order_mark + replace_scalar(source, field.key_path, text, newline)
    trailing_newlines = source[len(source.rstrip("\r\n")) :]
    body = text.rstrip("\r\n").replace("\r\n", "\n").replace("\n", newline)
    return byte_order_mark + body + trailing_newlines


def _check_no_new_errors(field: PromptField, text: str) -> None:
    """Raise FlowError if `text` would add a validation error to any node that uses the prompt."""
    document = field.flow.document
    edited_data = document.data
    for affected_field in _list_affected_fields(field):
        edited_data = replace_at_path(edited_data, affected_field.key_path, text)
    edited_flow = from_document(Document(edited_data, document.file, document.lines), field.flow.directory)
    existing_errors = {(error.path, error.message) for error in check(field.flow)}
    new_errors = [error for error in check(edited_flow) if (error.path, error.message) not in existing_errors]
    if new_errors:
        raise FlowError([replace(error, message=f"with that text: {error.message}") for error in new_errors])


def _list_affected_fields(field: PromptField) -> list[PromptField]:
    """Return `field` and every other field that is read from the same prompt file."""
    if field.prompt_file is None:
        return [field]
    return [
        other_field
        for other_field in iter_prompt_fields(field.flow)
        if other_field.prompt_file and other_field.prompt_file.path.samefile(field.prompt_file.path)
    ]


def _create_concurrent_edit_error(path: Path) -> Conflict:
    return Conflict(f"{path.name} was modified during the edit; try again")
