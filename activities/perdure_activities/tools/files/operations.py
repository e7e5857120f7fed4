"""The built-in tools that read, list, edit and write files. They block, so call them in a thread.

Their parameter names are the tools' argument names, and their results and errors are sent to the model.
"""

import threading
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from perdure_activities.tools.files.workspace import Workspace
from perdure_activities.tools.output_format import MAX_MODEL_CHARACTERS
from perdure_flow.atomic_files import replace_atomically
from perdure_flow.errors import StepError

MAX_FILE_BYTES = 64 * 2**20
MAX_RESULTS = 1000
# Below the limit for tool results, so that a page and its closing note are not truncated.
_MAX_PAGE_BYTES = MAX_MODEL_CHARACTERS - 1000
# The tool calls of one turn run concurrently, and two edits of one file must both be applied.
_write_lock = threading.Lock()


def read_file(workspace: Workspace, path: str, offset: int = 1, limit: int | None = None) -> str:
    """Return up to `limit` lines, starting at line number `offset`, with a note if more lines follow."""
    lines = load_redacted_file(workspace, workspace.resolve_path(path), path).splitlines(keepends=True)
    start_index = int(offset) - 1
    if start_index >= max(len(lines), 1):
        raise StepError("invalid_input", f"{path} has only {len(lines):,} lines")
    stop_index = start_index + int(limit) if limit else None
    page: list[bytes] = []
    page_bytes = 0
    for line in lines[start_index:stop_index]:
        page_bytes += len(line)
        if page and page_bytes > _MAX_PAGE_BYTES:
            break
        page.append(line)
    text = b"".join(page).decode("utf-8-sig", errors="replace")
    last_line_number = start_index + len(page)
    if last_line_number < len(lines):
        line_range = f"lines {start_index + 1} to {last_line_number} of {len(lines)}"
        return f"{text}[Truncated: {line_range}. Read on with offset={last_line_number + 1}.]"
    return text or "[The file is empty.]"


def list_directory(workspace: Workspace, path: str = ".") -> str:
    entries = filter(workspace.is_allowed, sorted(workspace.resolve_path(path).iterdir()))
    names = (f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)
    return format_listing(names, "[The directory is empty.]")


def edit_file(workspace: Workspace, path: str, old: str, new: str, replace_all: bool = False) -> str:
    """Replace `old` with `new`. Unless `replace_all` is true, `old` must occur exactly once."""
    file = workspace.resolve_path(path)
    _reject_placeholder(workspace, new)
    old_bytes = old.encode()
    new_bytes = new.encode()
    with _write_lock:
        content = load_text_file(file, path)
        if 0 < content.count(b"\r\n") == content.count(b"\n"):
            # Models write LF regardless of the file's line endings.
            old_bytes = _convert_to_crlf(old_bytes)
            new_bytes = _convert_to_crlf(new_bytes)
        count = content.count(old_bytes) if old_bytes else 0
        if count == 0:
            raise StepError("invalid_input", f"the old text does not occur in {path}; read the file and copy it")
        if count > 1 and not replace_all:
            raise StepError("invalid_input", f"the old text occurs {count} times in {path}; widen it or replace_all")
        _replace_content(file, content.replace(old_bytes, new_bytes))
    noun = "occurrences" if count > 1 else "occurrence"
    return f"Replaced {count} {noun} in {path}."


def write_file(workspace: Workspace, path: str, content: str) -> str:
    file = workspace.resolve_path(path)
    if file.exists() and not file.is_file():
        raise StepError("invalid_input", f"{path} is not a file")
    _reject_placeholder(workspace, content)
    file.parent.mkdir(parents=True, exist_ok=True)
    with _write_lock:
        _replace_content(file, content.encode())
    return f"Wrote {len(content):,} characters to {path}."


def load_text_file(file: Path, display_path: str) -> bytes:
    """Return the content of `file`. Raise `StepError` unless it is a regular text file within `MAX_FILE_BYTES`."""
    size_bytes = file.stat().st_size
    # Opening a named pipe would block indefinitely.
    if not file.is_file():
        raise StepError("invalid_input", f"{display_path} is not a file")
    if size_bytes > MAX_FILE_BYTES:
        raise StepError("limit", f"{display_path} is larger than {MAX_FILE_BYTES // 2**20} MB")
    content = file.read_bytes()
    if b"\0" in content:
        raise StepError("invalid_input", f"{display_path} is not UTF-8 text: it is binary or UTF-16")
    return content


def load_redacted_file(workspace: Workspace, file: Path, display_path: str) -> bytes:
    """Return the content of `file` with secrets redacted.

    Redaction precedes searching and paging, because a pattern could probe a secret and truncation could split it.
    """
    text = load_text_file(file, display_path).decode(errors="surrogateescape")
    return workspace.redactor.redact_text(text).encode(errors="surrogateescape")


def format_listing(lines: Iterable[str], empty_message: str) -> str:
    """Join the first `MAX_RESULTS` of `lines`, with a note if there are more."""
    first_lines = list(islice(lines, MAX_RESULTS + 1))
    if len(first_lines) > MAX_RESULTS:
        first_lines[-1] = f"[Truncated: there are more than {MAX_RESULTS:,} results. Ask for less.]"
    # A file name need not be valid Unicode.
    return "\n".join(first_lines).encode(errors="replace").decode() or empty_message


def _convert_to_crlf(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def _reject_placeholder(workspace: Workspace, text: str) -> None:
    """Raise `StepError` if `text` contains a redaction placeholder, which would overwrite the real secret."""
    if placeholder := workspace.redactor.find_placeholder(text):
        message = f"{placeholder} stands for a redacted value and cannot be written; edit only the text around it"
        raise StepError("invalid_input", message)


def _replace_content(file: Path, content: bytes) -> None:
    if file.exists():
        # Check the write permission, because a rename succeeds even if the file is read-only.
        file.open("ab").close()
    with replace_atomically(file) as temporary_path:
        temporary_path.write_bytes(content)
