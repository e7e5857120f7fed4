"""Translation of a schema's ECMA-262 pattern to the syntax of the validator's regular expression engine.

The validator's own translation skips patterns with lookaround, and rejects forms that browsers accept, such as
`[\\w-.]`. Syntax that ECMA-262 lacks, such as `(?i)`, `(?P<name>...)` and `\\Z`, keeps its Python meaning.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

_WORD_CHARACTERS = "0-9A-Za-z_"
_WORD_CLASS = f"[{_WORD_CHARACTERS}]"
_LINE_TERMINATORS = r"\n\r\u2028\u2029"
# The members of each set. Complements are explicit too, because the validator rejects a class inside a class.
_CLASS_ESCAPES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\x{10FFFF}",
    r"\w": _WORD_CHARACTERS,
    r"\W": r"\x00-/:-@\x5b-\x5e`\x7b-\x{10FFFF}",
    r"\s": r"\t-\r\x20\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff",
    r"\S": (
        r"\x00-\x08\x0e-\x1f\x21-\x9f\xa1-\u167f\u1681-\u1fff\u200b-\u2027\u202a-\u202e\u2030-\u205e\u2060-\u2fff"
        r"\u3001-\ufefe\uff00-\x{10FFFF}"
    ),
}
_ANY_CHARACTER = r"\x00-\x{10FFFF}"
_WORD_BOUNDARIES = {
    r"\b": f"(?:(?<={_WORD_CLASS})(?!{_WORD_CLASS})|(?<!{_WORD_CLASS})(?={_WORD_CLASS}))",
    r"\B": f"(?:(?<={_WORD_CLASS})(?={_WORD_CLASS})|(?<!{_WORD_CLASS})(?!{_WORD_CLASS}))",
}
_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\[pPux]\{[^{}]*\}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
    r"|\\c[A-Za-z]|\\0[0-7]{0,2}|\\k<\w+>|\\."
)
_TOKEN = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\\\]])*+\]?|\{{(?:[0-9]+(?:,[0-9]*)?|,[0-9]+)\}}|\(\?P?<\w+>|\(\?(?:<?[=!]|P=|.)|.", re.S
)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_CLASS_TOKEN = re.compile(f"{_ESCAPE}|.", re.S)
_BACKTRACKING_TOKEN = re.compile(r"\\[1-9bBk].*|\(\?(?:<?[=!]|P=|[>(])", re.S)
_UNICODE_PROPERTY_SIZE = 50
_CHARACTERS_PER_ATOM = 8
_MAX_COUNT_DIGITS = 12
_MAX_SIZE = 10**_MAX_COUNT_DIGITS


@dataclass(frozen=True)
class TranslatedPattern:
    source: str
    size: int
    """The number of atoms after counted repetitions are expanded."""
    needs_backtracking: bool
    """If false, a search takes time in proportion to `size` times the length of the text."""


@lru_cache(maxsize=1024)
def translate_pattern(pattern: str) -> TranslatedPattern:
    tokens = _TOKEN.findall(pattern)
    group_names: list[str] = []
    dot_matches_all = bool(re.search(r"\(\?[a-z]{0,5}s", pattern))
    parts = []
    for token in tokens:
        if token == "(" or (token.startswith(("(?<", "(?P<")) and token.endswith(">")):
            group_names.append(token.partition("<")[2][:-1])
        if token.startswith(r"\k<") and token[3:-1] in group_names:
            parts.append(rf"(?:\{group_names.index(token[3:-1]) + 1})")
        elif token.startswith("(?<") and token.endswith(">"):
            parts.append("(")
        elif token == "." and not dot_matches_all:
            parts.append(f"[^{_LINE_TERMINATORS}]")
        else:
            parts.append(_translate_token(token))
    source = "".join(parts)
    is_possessive = re.search(r"(?<!\\)[*+?}]\+", source) is not None
    needs_backtracking = is_possessive or any(_BACKTRACKING_TOKEN.fullmatch(token) for token in tokens)
    return TranslatedPattern(source, _measure_size(tokens), needs_backtracking)


def _translate_token(token: str) -> str:
    if token in ("{", "}", "]"):
        return f"\\{token}"
    if token.startswith("{,"):
        return f"{{0{token[1:]}"
    if token.startswith("[") and token.endswith("]"):
        return _translate_class(token[1:-1])
    if token in _CLASS_ESCAPES:
        return f"[{_CLASS_ESCAPES[token]}]"
    if token == r"\Z":
        return r"\z"
    return _WORD_BOUNDARIES.get(token) or _translate_escape(token)


def _translate_escape(token: str) -> str:
    if token[0] != "\\" or len(token) == 1:
        return token
    if token[1] == "0":
        return _escape_code_point(int(token[1:], 8))
    if token[1] == "c" and len(token) == 3:
        return _escape_code_point(ord(token[2]) % 32)
    if re.fullmatch(r"(\\u\w{4}){2}", token):
        return _escape_code_point(ord(bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")))
    if not (token[1].isascii() and token[1].isalnum()):
        return _escape_code_point(ord(token[1]))
    return _CLASS_ESCAPES.get(token, token)


def _translate_class(body: str) -> str:
    is_negated = body.startswith("^")
    tokens = _CLASS_TOKEN.findall(body.removeprefix("^"))
    if not tokens:
        return f"[{_ANY_CHARACTER}]" if is_negated else f"[^{_ANY_CHARACTER}]"
    parts = []
    index = 0
    while index < len(tokens):
        window = tokens[index : index + 3]
        if len(window) == 3 and window[1] == "-":
            parts.append(_translate_range(window[0], window[2]))
            index += 3
        else:
            parts.append(_translate_member(window[0]))
            index += 1
    return f"[{'^' if is_negated else ''}{''.join(parts)}]"


def _translate_range(start: str, end: str) -> str:
    # Next to a set such as \w, the hyphen is a literal.
    if any(token in _CLASS_ESCAPES or token.startswith((r"\p", r"\P")) for token in (start, end)):
        return rf"{_translate_member(start)}\-{_translate_member(end)}"
    # The engine has no surrogates, and in a value each lone one has become U+FFFD.
    starts_in_surrogates = _SURROGATE_ESCAPE.fullmatch(start)
    ends_in_surrogates = _SURROGATE_ESCAPE.fullmatch(end)
    if starts_in_surrogates and ends_in_surrogates:
        return r"\ufffd"
    first = r"\ue000" if starts_in_surrogates else _translate_member(start)
    last = r"\ud7ff" if ends_in_surrogates else _translate_member(end)
    return f"{first}-{last}"


def _translate_member(token: str) -> str:
    if token == r"\b":
        return _escape_code_point(ord("\b"))
    # The engine has nested classes and the set operators &&, -- and ~~.
    return _escape_code_point(ord(token)) if token in ("[", "&", "-", "~", "^") else _translate_escape(token)


def _escape_code_point(code_point: int) -> str:
    return rf"\x{{{code_point:x}}}"


def _measure_size(tokens: list[str]) -> int:
    group_sizes = [0]
    atom_size = 0
    for token in tokens:
        if token.startswith("("):
            group_sizes.append(0)
            continue
        if token == ")" and len(group_sizes) > 1:
            atom_size = group_sizes.pop()
        elif token.startswith("{") and len(token) > 1:
            repeat_count = max(int(bound[:_MAX_COUNT_DIGITS] or 1) for bound in token[1:-1].split(","))
            group_sizes[-1] -= atom_size
            atom_size = min(atom_size * max(repeat_count, 1), _MAX_SIZE)
        elif token in ("*", "+", "?"):
            continue
        else:
            atom_size = 1 + len(token) // _CHARACTERS_PER_ATOM + _UNICODE_PROPERTY_SIZE * token.lower().count(r"\p")
        group_sizes[-1] += atom_size
    return sum(group_sizes)
