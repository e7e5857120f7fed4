"""Comparing prompt texts and the template tags in them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import unified_diff

import jinja2

from perdure_flow.templates.jinja_environment import jinja_environment

_POSITIONAL_REFERENCE = re.compile(r"(?<!\$)\$\{\d+\}")
_BLOCK_OPENING_KEYWORDS = ("if", "for", "filter", "with", "macro", "call", "block")

type _Tokens = tuple[str, ...]
type _TagLocation = tuple[_Tokens, ...]
"""The tokens of each block that encloses a tag, followed by those of the tag itself."""


@dataclass(frozen=True)
class _Tag:
    source: str
    tokens: _Tokens
    """The tokens between the tag's delimiters, without whitespace."""
    is_statement: bool = False


def is_valid_unicode(text: str) -> bool:
    """Return whether `text` has no unpaired surrogates."""
    return text.encode(errors="replace").decode() == text


def is_same_text(first: str | None, second: str | None) -> bool:
    """Compare two prompts, ignoring trailing newlines, which a prompt loses when it is moved to its own file."""
    return first is not None and second is not None and first.rstrip("\n") == second.rstrip("\n")


def format_diff(old: str, new: str, old_label: str, new_label: str) -> str:
    """Return a unified diff, which is empty if the texts are the same."""
    return "\n".join(unified_diff(_split_lines(old), _split_lines(new), old_label, new_label, lineterm=""))


def list_template_tags(text: str) -> list[str]:
    """Return the source text of each template tag in a prompt."""
    return list(_locate_tags(text).values())


def variable_faults(original: str, rewritten: str) -> list[str]:
    """Return validation errors unless `rewritten` has exactly the tags of `original`, each inside the same blocks.

    `optimise.yaml` calls this function and sends the errors to the model. Stored runs of that flow contain the
    function's module and name, so neither may change.
    """
    if not rewritten.strip():
        return ["it is empty"]
    try:
        jinja_environment.parse(rewritten)
    except jinja2.TemplateSyntaxError as error:
        return [f"it is not a valid template: {error.message}"]
    old_tags = _locate_tags(original)
    new_tags = _locate_tags(rewritten)
    common_tokens = {location[-1] for location in old_tags} & {location[-1] for location in new_tags}
    errors = []
    for location, source in old_tags.items():
        if location not in new_tags:
            was_moved = location[-1] in common_tokens
            errors.append(f"{source} must stay inside the same blocks" if was_moved else f"{source} is missing")
    for location, source in new_tags.items():
        if location not in old_tags:
            was_moved = location[-1] in common_tokens
            errors.append(f"{source} is new there" if was_moved else f"{source} is new")
    return errors


def _split_lines(text: str) -> list[str]:
    return text.rstrip("\n").split("\n") if text else []


def _locate_tags(text: str) -> dict[_TagLocation, str]:
    """Return the source text of each distinct tag, by location."""
    sources_by_location: dict[_TagLocation, str] = {}
    open_blocks: list[_Tokens] = []
    for tag in _iter_tags(text):
        sources_by_location.setdefault((*open_blocks, tag.tokens), tag.source)
        keyword = tag.tokens[0] if tag.is_statement and tag.tokens else ""
        if keyword in _BLOCK_OPENING_KEYWORDS or (keyword == "set" and "=" not in tag.tokens):
            open_blocks.append(tag.tokens)
        elif keyword in ("elif", "else") and open_blocks:
            open_blocks[-1] += tag.tokens
        elif keyword.startswith("end") and open_blocks:
            open_blocks.pop()
    return sources_by_location


def _iter_tags(text: str) -> Iterator[_Tag]:
    token_stream = jinja_environment.lex(text)
    for _, token_type, token in token_stream:
        if token_type == "data":
            for reference in _POSITIONAL_REFERENCE.findall(token):
                yield _Tag(reference, (reference,))
        elif token_type in ("variable_begin", "block_begin"):
            remaining_tokens = []
            for _, next_type, next_token in token_stream:
                remaining_tokens.append(next_token)
                if next_type in ("variable_end", "block_end"):
                    break
            source = (token + "".join(remaining_tokens)).strip()
            inner_tokens = tuple(inner_token for inner_token in remaining_tokens[:-1] if inner_token.strip())
            yield _Tag(source, inner_tokens, is_statement=token_type == "block_begin")
