"""Formatting and truncation of a tool's output, for models and for error messages."""

from perdure_flow.conversation.messages import File

MAX_MODEL_CHARACTERS = 50_000
_MAX_DETAIL_CHARACTERS = 1500


def truncate_for_model(text: str, max_characters: int = MAX_MODEL_CHARACTERS) -> str:
    """Replace the middle of `text` with a note if it is longer than `max_characters`.

    The end is preserved because a command usually prints its result last.
    """
    if len(text) <= max_characters:
        return text
    head = text[: max_characters * 3 // 4]
    tail = text[len(text) - max_characters // 4 :]
    omitted_count = len(text) - len(head) - len(tail)
    return f"{head}\n[Output truncated: {omitted_count:,} of {len(text):,} characters are left out here.]\n{tail}"


def format_command_output(stdout: str, stderr: str, exit_code: int | None) -> str:
    """Return a command's output and exit code as the text of a tool result."""
    sections = []
    if stdout:
        sections.append(stdout)
    if stderr:
        sections.append(f"[stderr]\n{stderr}")
    if exit_code:
        sections.append(f"[exit code {exit_code}]")
    return "\n".join(section.removesuffix("\n") for section in sections) or "[No output.]"


def describe_file(file: File) -> str:
    """Return a description of a response that is a file, because a tool result can contain only text."""
    return f"[The response is the file {file['name']} ({file['media_type']}, {file['size']:,} bytes), not text.]"


def format_error_detail(text: str, max_characters: int = _MAX_DETAIL_CHARACTERS) -> str:
    """Return the end of a program's or server's output as a suffix for an error message.

    The text is truncated at whitespace, because redaction would not recognize a partial secret.
    """
    text = text.strip()
    if len(text) > max_characters:
        parts = text[-max_characters:].split(maxsplit=1)
        text = f"... {parts[1]}" if len(parts) == 2 else f"({len(text):,} characters)"
    return f": {text}" if text else ""
