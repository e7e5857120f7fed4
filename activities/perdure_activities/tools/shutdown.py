"""A registry of the functions that release the tools' connections and processes when a worker stops.

A module registers its function when it is imported, so stopping a worker never imports a tool that was not used.
"""

from collections.abc import Callable, Coroutine

type CloseFunction = Callable[[], Coroutine[None, None, None]]

_close_functions: list[CloseFunction] = []


def call_on_shutdown(function: CloseFunction) -> CloseFunction:
    """Register `function` to be awaited by `close_tool_resources`, and return it."""
    _close_functions.append(function)
    return function


async def close_tool_resources() -> None:
    """Close the MCP sessions, HTTP connections and function processes of the running event loop."""
    for close in _close_functions:
        await close()
