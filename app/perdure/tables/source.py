"""The types, limits and text helpers that the readers of all table formats share."""

import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, Protocol

from perdure_flow.errors import UsageError
from perdure_flow.surrogates import replace_surrogates
from perdure_flow.truncation import truncate_for_message

MAX_ROW_CHARACTERS = 16_000_000
MAX_COLUMNS = 16_384
MAX_SHEET_ROWS = 1_048_575
MAX_JSON_DEPTH = 100
FORMATS_BY_SUFFIX = {".csv": "csv", ".tsv": "tsv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".xlsx": "xlsx"}
_MAX_QUOTED_LENGTH = 60
_ERROR_CONTEXT_CHARACTERS = 20
_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")

type TypedCell = tuple[float, str]
"""A workbook cell that is not text: its number (the serial number of a date) and its number format."""


class CellError(Exception):
    """An invalid cell, which fails only its row."""


@dataclass
class RawRow:
    """A row as it is in the file. Its dicts are keyed by column index, or by column name once the header is known."""

    line: int
    cells: dict[Any, Any]
    typed_cells: dict[Any, TypedCell] = field(default_factory=dict)
    cell_errors: dict[Any, str] = field(default_factory=dict)
    error: str | None = None


class TableReader(Protocol):
    delimiter: str | None
    header_line: int | None

    @property
    def columns(self) -> list[str]: ...

    def __iter__(self) -> Iterator[RawRow]: ...


def get_table_format(path: Path) -> str:
    """Return csv, tsv, jsonl or xlsx according to the suffix of `path`, or raise UsageError."""
    if path.suffix.lower() not in FORMATS_BY_SUFFIX:
        raise UsageError(f"{path}: a table's file name must end in .csv, .tsv, .jsonl or .xlsx")
    return FORMATS_BY_SUFFIX[path.suffix.lower()]


def normalize_name(name: str) -> str:
    """Return `name` case-folded and without whitespace or word separators, for matching columns to inputs."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold()) or name.strip()


def make_unique_name(name: str, existing_names: Collection[str]) -> str:
    """Return `name`, with a numeric suffix if it is one of `existing_names`."""
    unique_name = name
    number = 1
    while unique_name in existing_names:
        number += 1
        unique_name = f"{name}_{number}"
    return unique_name


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def to_text(value: object) -> str:
    """Return a string unchanged, None as an empty string, and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def quote_value(value: object) -> str:
    """Format `value` for an error message: truncated, quoted, and with control characters escaped."""
    return repr(truncate_for_message(to_text(value), _MAX_QUOTED_LENGTH))


def read_lines(path: Path) -> Iterator[str]:
    """Yield the file's lines, with the Markdown code fence around a table pasted from a chat blanked out."""
    lines = _read_utf8_lines(path)
    first_line = next(lines, "")
    if not re.fullmatch(r"```\w*\s*", first_line):
        yield first_line
        yield from lines
        return
    yield "\n"
    for line, next_line in pairwise(chain(lines, [""])):
        yield "\n" if line.strip() == "```" and not next_line else line


def parse_json(text: str) -> Any:
    """Parse JSON that can be stored and serialized again, or raise CellError. A lone surrogate becomes U+FFFD."""
    try:
        value = json.loads(text, object_pairs_hook=_build_object, parse_float=_parse_float, parse_constant=_parse_float)
        _check_depth(value, MAX_JSON_DEPTH)
    except json.JSONDecodeError as error:
        raise CellError(f"{quote_value(text.strip())} is not JSON: {error.msg} (character {error.pos + 1})") from error
    except RecursionError as error:
        raise CellError(f"the JSON exceeds the maximum nesting depth of {MAX_JSON_DEPTH}") from error
    except ValueError as error:
        raise CellError(f"{quote_value(text.strip())} contains a number with too many digits") from error
    return replace_surrogates(value) if "\\ud" in text or "\\uD" in text else value


def _read_utf8_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if match := _INVALID_CHARACTER.search(line):
                raise UsageError(f"{path}:{line_number}: {_describe_encoding_error(match)}")
            if len(line) > MAX_ROW_CHARACTERS:
                raise UsageError(
                    f"{path}:{line_number}: the line exceeds the limit of {MAX_ROW_CHARACTERS:,} characters; "
                    "put longer text in a file and use a `type: file` input"
                )
            # Concatenated files have a byte-order mark at the start of each part.
            yield line.removeprefix("\ufeff")


def _describe_encoding_error(match: re.Match[str]) -> str:
    start = max(0, match.start() - _ERROR_CONTEXT_CHARACTERS)
    context = match.string[start : match.end() + _ERROR_CONTEXT_CHARACTERS].strip().encode(errors="surrogateescape")
    cause = "there is a NUL character, as in UTF-16" if match[0] == "\0" else "the encoding is not UTF-8"
    return (
        f"{cause} (near {repr(context).removeprefix('b')}); save the file as UTF-8 ('CSV UTF-8' in Excel) or as .xlsx"
    )


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise CellError(f"the key {quote_value(key)} appears twice")
        result[key] = value
    return result


def _parse_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise CellError(f"{quote_value(text)} is not a finite number")
    return number


def _check_depth(value: object, remaining_depth: int) -> None:
    if not isinstance(value, list | dict):
        return
    if not remaining_depth:
        raise RecursionError
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        _check_depth(item, remaining_depth - 1)
