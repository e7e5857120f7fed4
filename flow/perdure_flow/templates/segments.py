"""Separation of a template's output into interpolated values and literal text."""

from collections.abc import Iterable, Iterator
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.visitor import NodeTransformer

from perdure_flow.templates.jinja_environment import EscapedText, jinja_environment, to_text
lazy from perdure_flow.conversation.messages import File, is_file

_BLOCK_VARIABLE = "_filtered_block"


class _InterpolatedValue(str):
    """The text of an expression, with the value that it was converted from."""

    original: Any

    def __str__(self) -> str:
        return self


class _Block(str):
    """The output of a macro, a recursive loop or a `set` block."""

    chunks: list[str]


def _mark_value(_: Any, value: Any) -> _InterpolatedValue:
    text = _InterpolatedValue(to_text(value))
    text.original = value
    return text


def _join_block(chunks: Iterable[str]) -> _Block:
    chunk_list = list(chunks)
    block = _Block("".join(chunk_list))
    block.chunks = chunk_list
    return block


# A `finalize` that takes the context prevents Jinja from folding constant expressions into the literal text.
marking_environment = jinja_environment.overlay(finalize=jinja2.pass_context(_mark_value))
marking_environment.concat = _join_block  # type: ignore[method-assign]


def iter_segments(chunks: Iterable[str], *, for_escaping: bool) -> Iterator[tuple[str, bool]]:
    """Yield each text in the output of `marking_environment`, and whether it is an interpolated value.

    With `for_escaping`, a value that is already escaped counts as literal text, and so does a block's own text.
    """
    for chunk in chunks:
        original = chunk.original if for_escaping and isinstance(chunk, _InterpolatedValue) else chunk
        if isinstance(original, _Block):
            yield from iter_segments(original.chunks, for_escaping=for_escaping)
        elif isinstance(original, EscapedText) or hasattr(type(original), "__html__"):
            yield str.__str__(chunk[:]), not for_escaping
        else:
            yield str.__str__(chunk[:]), isinstance(chunk, _InterpolatedValue)


def iter_files(chunks: Iterable[str]) -> Iterator[File]:
    """Yield the file values that were interpolated, alone or in a list, in the output of `marking_environment`."""
    for chunk in chunks:
        original = chunk.original if isinstance(chunk, _InterpolatedValue) else chunk
        if isinstance(original, _Block):
            yield from iter_files(original.chunks)
        else:
            yield from filter(is_file, original if isinstance(original, list) else [original])


class FilterBlockRewriter(NodeTransformer):
    """Rewrites a `filter` block that contains values as an expression, because Jinja would output it unmarked."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        node = super().generic_visit(node, *args, **kwargs)
        if not isinstance(node, nodes.FilterBlock) or node.find(nodes.Name) is None:
            return node
        statements = (
            nodes.AssignBlock(nodes.Name(_BLOCK_VARIABLE, "store"), node.filter, node.body),
            nodes.Output([nodes.Name(_BLOCK_VARIABLE, "load")]),
        )
        return [statement.set_lineno(node.lineno).set_environment(jinja_environment) for statement in statements]
