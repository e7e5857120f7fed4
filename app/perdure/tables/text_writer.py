"""Writing of CSV, TSV and JSONL files, and the escaping of text that a spreadsheet would evaluate as a formula."""

import codecs
import re
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from perdure.tables.number_parser import parse_number_candidates

_FORMULA_START = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
# A spreadsheet that splits on another delimiter must not find a formula either. `csv.writer` cannot quote for that.
_NEEDS_QUOTES = re.compile(r'["\r\n]|[,;\t] *[=+\-@]|^ ')


def escape_formula(text: str, *, reversible: bool = False) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it. A signed number is left unchanged.

    With `reversible`, signed numbers and text that already looks escaped are prefixed too, so that `unescape_formula`
    can always remove exactly one apostrophe.
    """
    if not _FORMULA_START.match(text.lstrip("'") if reversible else text):
        return text
    if not reversible and text[0] in "+-" and parse_number_candidates(text):
        return text
    return f"'{text}"


def unescape_formula(text: str) -> str:
    """Reverse `escape_formula(text, reversible=True)`."""
    return text.removeprefix("'") if _FORMULA_START.match(text.lstrip("'")) else text


def write_csv(
    path: Path,
    rows: Iterable[Iterable[str]],
    *,
    delimiter: str,
    with_bom: bool,
    quote_all: bool = False,
    line_terminator: str = "\n",
) -> None:
    """Write `rows`, whose formulas the caller has escaped."""

    def quote_cell(text: str) -> str:
        if quote_all or delimiter in text or _NEEDS_QUOTES.search(text):
            return '"' + text.replace('"', '""') + '"'
        return text

    prefix = codecs.BOM_UTF8.decode() if with_bom else ""
    lines = (delimiter.join(map(quote_cell, row)) + line_terminator for row in rows)
    write_lines(path, chain([prefix], lines))


def write_lines(path: Path, lines: Iterable[str]) -> None:
    # A lone surrogate, which a model can send, is written as its JSON escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.writelines(lines)
