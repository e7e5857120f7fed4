"""Resolving the references to `run.callback_urls` in templates."""

from collections.abc import Mapping, Sequence

from perdure_flow.compiler.program import Symbol
from perdure_flow.errors import format_suggestion
from perdure_flow.nodes import Wait

CALLBACK_URLS_FIELD = "callback_urls"


def resolve_wait_names(keys: Sequence[str | int], symbols: Mapping[str, Symbol]) -> list[str]:
    """Return the `wait` nodes that `run.callback_urls`, followed by `keys`, refers to. Raise ValueError if none."""
    wait_names = [name for name, symbol in symbols.items() if isinstance(symbol.node, Wait)]
    if not keys:
        if not wait_names:
            raise ValueError("run.callback_urls is empty, because there is no `wait` node in scope")
        return wait_names
    name = str(keys[0])
    if name in wait_names:
        return [name]
    node = symbols[name].node if name in symbols else None
    if node is not None:
        raise ValueError(
            f"run.callback_urls.{name}: only a `wait` has a callback URL, and '{name}' is a {node.type} node"
        )
    suggestion = format_suggestion(name, wait_names)
    raise ValueError(f"run.callback_urls.{name}: there is no `wait` node '{name}' in scope{suggestion}")
