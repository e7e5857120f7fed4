"""Prompts that are stored in separate files. They are read with the flow, so that its snapshot contains their text."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from perdure_flow.definition.base import KeyPath
from perdure_flow.errors import Fault
from perdure_flow.loader.document import Document
from perdure_flow.templates.jinja_environment import jinja_environment
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message

PROMPT_FIELDS = ("system", "prompt")
MAX_PROMPT_BYTES = 2_000_000
MAX_TOTAL_CHARACTERS = 20_000_000
_NOT_UTF8_MESSAGE = "is not UTF-8 text; save it as UTF-8"


@dataclass(frozen=True)
class PromptFile:
    path: Path
    display_path: str
    """The path as error messages show it."""
    text: str


@dataclass
class DocumentWithPrompts(Document):
    """A flow's document with its prompt files inlined. An error in such a prompt is located in the prompt's file."""

    prompts: dict[KeyPath, PromptFile] = field(default_factory=dict)

    def create_error(self, key_path: KeyPath, message: str) -> Fault:
        if prompt_file := self.prompts.get(key_path):
            return Fault(message, key_path, prompt_file.display_path, _find_error_line(prompt_file.text, message))
        return super().create_error(key_path, message)


def read_prompt(path: Path) -> str:
    """Return the text of a prompt file without its trailing line breaks, which editors add. Raises ValueError."""
    try:
        with path.open("rb") as stream:
            content = stream.read(MAX_PROMPT_BYTES + 1)
        if len(content) > MAX_PROMPT_BYTES:
            raise ValueError(f"is larger than the limit of {MAX_PROMPT_BYTES:,} bytes")
        text = content.decode("utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(_NOT_UTF8_MESSAGE) from None
    if "\0" in text:
        raise ValueError(_NOT_UTF8_MESSAGE)
    if not text.strip():
        raise ValueError("is empty")
    return re.sub(r"\r\n?", "\n", text).rstrip("\n")


def read_prompt_path(value: Any) -> Any:
    """Return the text of the file if `value` is a `Path`, and otherwise `value`.

    Only Python code can pass a `Path`, so external data cannot use this to read a file.
    """
    if not isinstance(value, os.PathLike):
        return value
    try:
        return read_prompt(Path(value))
    except ValueError as error:
        raise ValueError(f"{value} {error}") from None


def inline_prompt_files(document: Document, directory: Path) -> Document:
    """Return `document` with each `{file: PATH}` prompt replaced by the text of that file in `directory`."""
    references = [
        ((*key_path, name), node[name])
        for key_path, node in _iter_raw_nodes(document.data, ())
        for name in PROMPT_FIELDS
        if node.get("type") == "llm" and isinstance(node.get(name), dict)
    ]
    if not references:
        return document
    result = DocumentWithPrompts(document.data, document.file, document.lines, list(document.errors))
    display_directory = Path(document.file or "").parent
    character_count = 0
    for key_path, reference in references:
        try:
            if character_count > MAX_TOTAL_CHARACTERS:
                raise ValueError(f"the prompt files contain more than {MAX_TOTAL_CHARACTERS:,} characters in total")
            prompt_file = _read_prompt_file(reference, directory, display_directory)
        except ValueError as error:
            result.errors.append(document.create_error(key_path, str(error)))
            result.data = replace_at_path(result.data, key_path, "unreadable")
        else:
            character_count += len(prompt_file.text)
            result.prompts[key_path] = prompt_file
            result.data = replace_at_path(result.data, key_path, prompt_file.text)
    return result


def replace_at_path(data: Any, key_path: KeyPath, value: Any) -> Any:
    """Return the nested mappings `data` with `value` at `key_path`.

    Only the mappings on the path are copied. Nothing is modified, because YAML aliases may share any of them.
    """
    if not key_path:
        return value
    key = key_path[0]
    return {**data, key: replace_at_path(data.get(key, {}), key_path[1:], value)}


def _read_prompt_file(reference: dict[str, Any], directory: Path, display_directory: Path) -> PromptFile:
    name = reference.get("file")
    if len(reference) != 1 or not isinstance(name, str) or not name:
        raise ValueError("must be text or {file: PATH}")
    display_path = str(display_directory / name)
    try:
        return PromptFile(directory / name, display_path, read_prompt(directory / name))
    except ValueError as error:
        raise ValueError(f"{truncate_for_message(display_path, MAX_DETAIL_LENGTH)} {error}") from None


def _iter_raw_nodes(data: Any, key_path: KeyPath) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Yield every mapping that may be a node in `data`, which has not been validated yet."""
    if not isinstance(data, dict):
        return
    yield key_path, data
    for key in ("nodes", "tools"):
        if isinstance(data.get(key), dict):
            for name, child in data[key].items():
                yield from _iter_raw_nodes(child, (*key_path, key, name))
    for key in ("run", "undo"):
        yield from _iter_raw_nodes(data.get(key), (*key_path, key))


def _find_error_line(text: str, message: str) -> int:
    """Return the line of the syntax error in `text`, or else the line that uses the name that `message` quotes."""
    try:
        jinja_environment.parse(text)
    except jinja2.TemplateSyntaxError as error:
        return error.lineno
    except RecursionError:
        return 1
    quoted_references = re.findall(r"'(\w+)'|(\$\{\d+\})", message.partition(";")[0])
    if not quoted_references:
        return 1
    name, positional_reference = quoted_references[-1]
    with suppress(ValueError):
        if positional_reference:
            return text.count("\n", 0, text.index(positional_reference)) + 1
        for line, token_type, value in jinja_environment.lex(text):
            if token_type in ("name", "string") and value.strip("'\"") == name:
                return line
    return 1
