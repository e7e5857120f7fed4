"""File values in a `shell` node: temporary paths in `command` and `env`, and bytes in `stdin`."""

import asyncio
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from perdure_activities.runtime.step import Step
from perdure_activities.tools.supervision.watchdog import get_worker_directory
from perdure_flow.conversation.messages import File, is_file
from perdure_flow.errors import StepError
from perdure_flow.templates.template import Segment, parse_template
from perdure_flow.truncation import truncate_for_message

_MAX_FILE_NAME_LENGTH = 60


class ShellFiles:
    """Resolves the file values in one attempt's templates. `remove_copies` deletes the temporary copies."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._directory: Path | None = None
        self._paths: dict[tuple[str, str], str] = {}

    async def render_arguments(self, source: str) -> list[list[Segment]]:
        """Render an entry of `command`. A list of files that is the entire entry becomes one argument per file."""
        segments = self._find_files(source)
        match segments:
            case [(_, files)] if files:
                return [[(await self._write_file(file), True)] for file in files]
        return [await self._substitute_paths(source, segments)]

    async def render_variable(self, source: str) -> str:
        segments = await self._substitute_paths(source, self._find_files(source))
        return "".join(text for text, _ in segments)

    async def render_stdin(self, source: str) -> tuple[list[Segment], bytes]:
        """Return the segments of `stdin`, and its content with the bytes of each file."""
        segments = self._find_files(source)
        chunks = []
        for (text, _), files in segments:
            if files:
                chunks += [await self._step.store.blobs.read_bytes(file["sha256"]) for file in files]
            else:
                chunks.append(text.encode(errors="replace"))
        return [segment for segment, _ in segments], b"".join(chunks)

    async def remove_copies(self) -> None:
        if self._directory is not None:
            await asyncio.to_thread(shutil.rmtree, self._directory, ignore_errors=True)

    def _find_files(self, source: str) -> list[tuple[Segment, list[File]]]:
        """Render `source`, and pair each segment with the files that it represents."""
        segments = self._step.scope.render_segments(source)
        if "tojson" in source or not any(is_value and '"sha256"' in text for text, is_value in segments):
            return [(segment, []) for segment in segments]
        # Matching against the files in scope keeps a string that resembles a file value as text.
        names = {str(path[0]) for path, _ in parse_template(source).references}
        values = [value for name in names for value in _walk_values(self._step.scope.get(name))]
        digests = {value["sha256"] for value in values if is_file(value)}
        strings = {value for value in values if isinstance(value, str)}
        return [
            ((text, is_value), _parse_files(text, digests) if is_value and text not in strings else [])
            for text, is_value in segments
        ]

    async def _substitute_paths(self, source: str, segments: list[tuple[Segment, list[File]]]) -> list[Segment]:
        if any(len(files) > 1 for _, files in segments):
            message = (
                f"{truncate_for_message(source)!r} evaluates to a list of files, "
                "which is allowed only in `stdin` or as an entire entry of `command`"
            )
            raise StepError("invalid_input", message)
        return [(await self._write_file(files[0]), True) if files else segment for segment, files in segments]

    async def _write_file(self, file: File) -> str:
        key = (file["sha256"], file["name"])
        if key not in self._paths:
            content = await self._step.store.blobs.read_bytes(file["sha256"])
            self._directory = self._directory or Path(tempfile.mkdtemp(dir=get_worker_directory()))
            # The name keeps its extension, and needs no quoting in any language.
            name = re.sub(r"[^\w.-]", "_", file["name"])[-_MAX_FILE_NAME_LENGTH:].strip(".") or "file"
            path = self._directory / str(len(self._paths)) / name
            path.parent.mkdir()
            await asyncio.to_thread(path.write_bytes, content)
            self._paths[key] = str(path)
        return self._paths[key]


def _walk_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            yield from _walk_values(item)


def _parse_files(text: str, digests: set[str]) -> list[File]:
    """Return the files in `text` if it is the JSON of a file, or of a list of files, with hashes in `digests`."""
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        return []
    items = value if isinstance(value, list) else [value]
    return items if all(is_file(item) and item["sha256"] in digests for item in items) else []
