"""The built-in `glob` and `grep` tools. They block, so call them in a thread.

Their parameter names are the tools' argument names, and their results and errors are sent to the model.
"""

import math
import time
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path

import regex

from perdure_activities.tools.files.operations import format_listing, load_redacted_file, load_text_file
from perdure_activities.tools.files.workspace import Workspace
from perdure_flow.errors import StepError

SEARCH_TIMEOUT_SECONDS = 30.0
_MAX_REPEAT_COUNT = 100_000
_MAX_REPEAT_DIGITS = 9
_MAX_LINE_CHARACTERS = 1000
_MAX_SKIPPED_NAMES = 5


class _SensitivePathFilter:
    """Excludes sensitive paths from a recursive search, except under a sensitive `start`, which required approval."""

    def __init__(self, workspace: Workspace, start: Path) -> None:
        self._workspace = workspace
        self._approved_path = start if workspace.is_sensitive(start) else None
        self._skipped_paths: dict[Path, None] = {}

    def check_path(self, path: Path) -> bool:
        """Return whether `path` may be searched. If not, record it for `describe_skipped`."""
        if self._approved_path and self._workspace.resolve_path(path).is_relative_to(self._approved_path):
            return True
        if self._workspace.is_sensitive(path):
            self._skipped_paths[path.relative_to(self._workspace.root)] = None
            return False
        return True

    def describe_skipped(self) -> str:
        if not self._skipped_paths:
            return ""
        names = ", ".join(repr(str(path)) for path in islice(self._skipped_paths, _MAX_SKIPPED_NAMES))
        if len(self._skipped_paths) > _MAX_SKIPPED_NAMES:
            names += f" and {len(self._skipped_paths) - _MAX_SKIPPED_NAMES:,} more"
        return f"\n[Skipped as hidden or holding credentials: {names}. Give one as `path` to ask for approval.]"


def glob_files(workspace: Workspace, pattern: str, path: str = ".") -> str:
    """List the files under the directory `path` that match the glob `pattern`."""
    if pattern.startswith("/") or ".." in pattern.split("/"):
        raise StepError("invalid_input", f"{pattern} is outside the workspace; give a relative pattern without '..'")
    directory = workspace.resolve_path(path)
    if not directory.is_dir():
        raise StepError("invalid_input", f"{path} is not a directory")
    path_filter = _SensitivePathFilter(workspace, directory)
    files = _find_files(workspace, directory, pattern)
    # A directory listing shows the names of its files, so only the files in a sensitive directory are omitted.
    names = (str(file.relative_to(workspace.root)) for file in files if path_filter.check_path(file.parent))
    return format_listing(names, "[No file matches.]") + path_filter.describe_skipped()


def grep_files(workspace: Workspace, pattern: str, path: str = ".", glob: str = "*", ignore_case: bool = False) -> str:
    """List the lines that match the regular expression `pattern`, in the file or under the directory `path`."""
    start = workspace.resolve_path(path)
    path_filter = _SensitivePathFilter(workspace, start)
    if start.is_dir():
        files: Iterable[Path] = filter(path_filter.check_path, _find_files(workspace, start, f"**/{glob}"))
    else:
        # An unreadable file is an error if it is named, and is skipped only in a recursive search.
        load_text_file(start, path)
        files = [start]
    try:
        matches = _search_lines(workspace, files, _compile_pattern(pattern, ignore_case))
        return format_listing(matches, "[No line matches.]") + path_filter.describe_skipped()
    except TimeoutError as error:
        message = f"the search took more than {SEARCH_TIMEOUT_SECONDS:g} s; use a simpler pattern or a narrower path"
        raise StepError("timeout", message) from error


def _find_files(workspace: Workspace, directory: Path, pattern: str) -> Iterator[Path]:
    return (file for file in workspace.walk_files(directory) if _matches_glob(file.relative_to(directory), pattern))


def _matches_glob(path: Path, pattern: str) -> bool:
    """Return whether `path` matches `pattern`, without backtracking.

    `PurePath.full_match` takes exponential time on a pattern such as `*a*a*a*a*a*b`, and cannot be interrupted.
    """
    names = path.parts
    # The possible numbers of path components that the pattern has consumed so far.
    indexes = {0}
    for part in Path(pattern).parts:
        if not indexes:
            return False
        if part == "**":
            indexes = set(range(min(indexes), len(names) + 1))
        else:
            indexes = {index + 1 for index in indexes if index < len(names) and fnmatchcase(names[index], part)}
    return len(names) in indexes


def _compile_pattern(pattern: str, ignore_case: bool) -> regex.Pattern[str]:
    # Compilation has no timeout, and it unrolls counted repeats, whose sizes multiply when they are nested.
    repeat_counts = [int(digits[:_MAX_REPEAT_DIGITS]) or 1 for digits in regex.findall(r"\{\s*0*([0-9]+)", pattern)]
    if math.prod(repeat_counts) > _MAX_REPEAT_COUNT:
        raise StepError("limit", "the pattern's repeat counts are too large")
    try:
        return regex.compile(pattern, regex.IGNORECASE if ignore_case else 0)
    except (regex.error, RecursionError) as error:
        raise StepError("invalid_input", f"the pattern is not a regular expression: {error}") from error


def _search_lines(workspace: Workspace, files: Iterable[Path], pattern: regex.Pattern[str]) -> Iterator[str]:
    """Yield `path:number:line` for each matching line. Raise `TimeoutError` after `SEARCH_TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + SEARCH_TIMEOUT_SECONDS
    for file in files:
        relative_path = str(file.relative_to(workspace.root))
        try:
            lines = load_redacted_file(workspace, file, relative_path).splitlines()
        except (OSError, StepError) as error:
            if not isinstance(error, StepError) or error.type == "limit":
                yield f"[{relative_path} was not searched: it is unreadable or too large.]"
            continue
        for line_number, line_bytes in enumerate(lines, 1):
            line = line_bytes.decode(errors="replace").removeprefix("\ufeff")
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                raise TimeoutError
            if match := pattern.search(line, timeout=remaining_seconds, concurrent=True):
                yield f"{relative_path}:{line_number}:{_truncate_line(line, match.start())}"


def _truncate_line(line: str, match_index: int) -> str:
    if len(line) <= _MAX_LINE_CHARACTERS:
        return line
    start_index = max(0, match_index - _MAX_LINE_CHARACTERS // 2)
    return f"{line[start_index : start_index + _MAX_LINE_CHARACTERS]} [line truncated]"
