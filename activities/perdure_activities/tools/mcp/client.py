"""Functions that list and call the tools of MCP servers, over sessions that stay open between calls."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

lazy from mcp import Client
lazy from mcp.types import CallToolResult, ContentBlock

from perdure_activities.tools.mcp.session import McpServer, McpSession
from perdure_activities.tools.shutdown import call_on_shutdown
from perdure_flow.errors import StepError

__all__ = ["McpServer", "call_mcp_tool", "close_mcp_sessions", "list_mcp_tools"]

_MAX_PAGES = 100
_sessions: dict[tuple[asyncio.AbstractEventLoop, str], McpSession] = {}
_open_sessions: set[McpSession] = set()


async def list_mcp_tools(server: McpServer) -> list[dict[str, Any]]:
    """Return the server's tools as `{name, description, parameters, idempotent}`."""
    session, is_new = _get_session(server)
    try:
        return await _list_tools(session)
    except StepError:
        if is_new and not session.is_usable:
            raise
    # The error may be transient, or the server may have exited since the session's last request.
    session, _ = _get_session(server)
    return await _list_tools(session)


async def call_mcp_tool(server: McpServer, name: str, arguments: Mapping[str, Any]) -> str:
    """Call the tool `name` and return its result as text. A call that the server may have received is not retried."""
    try:
        # Listing has no side effect, so it detects a dead session before the call is sent.
        await list_mcp_tools(server)
    except StepError:
        session = _sessions[_get_session_key(server)]
        if not session.is_usable:
            raise
    session, _ = _get_session(server)
    result = await session.send_request(lambda client: client.call_tool(name, dict(arguments)))
    if result.is_error:
        raise StepError("exception", _format_result(result) or f"{name} failed")
    return _format_result(result)


@call_on_shutdown
async def close_mcp_sessions() -> None:
    """Close this event loop's sessions, and stop the servers that they started."""
    loop = asyncio.get_running_loop()
    await asyncio.gather(*(session.close() for session in list(_open_sessions) if session.task.get_loop() is loop))
    for key in list(_sessions):
        if key[0] is loop:
            del _sessions[key]


def _get_session_key(server: McpServer) -> tuple[asyncio.AbstractEventLoop, str]:
    # The key omits the name, so that two declarations of the same server share its session and state.
    return asyncio.get_running_loop(), json.dumps(asdict(server) | {"name": ""}, default=str, sort_keys=True)


def _get_session(server: McpServer) -> tuple[McpSession, bool]:
    """Return a usable session with `server`, and whether this call opened it."""
    key = _get_session_key(server)
    session = _sessions.get(key)
    if session is not None and session.is_usable:
        return session, False
    new_session = McpSession(server)
    _sessions[key] = new_session
    _open_sessions.add(new_session)
    new_session.task.add_done_callback(lambda _: _open_sessions.discard(new_session))
    return new_session, True


async def _list_tools(session: McpSession) -> list[dict[str, Any]]:
    try:
        return await session.send_request(_read_tool_pages)
    except StepError as error:
        error.uncertain = False
        raise


async def _read_tool_pages(client: Client) -> list[dict[str, Any]]:
    tools: list[dict[str, Any]] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            hints = tool.annotations
            is_idempotent = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
            definition = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            tools.append({**definition, "idempotent": is_idempotent})
        cursor = page.next_cursor
        if not cursor:
            return tools
    raise StepError("limit", f"the MCP server lists more than {_MAX_PAGES} pages of tools")


def _format_result(result: CallToolResult) -> str:
    """Return the result's content as text, followed by its structured content unless the text already has it."""
    texts = [_format_block(block) for block in result.content]
    structured = result.structured_content
    if structured is not None and not _is_serialized_in(structured, texts):
        texts.append(json.dumps(structured, ensure_ascii=False))
    return "\n".join(texts)


def _is_serialized_in(structured: Any, texts: list[str]) -> bool:
    if any(_is_serialized_as(structured, text) for text in texts):
        return True
    # The Python SDK wraps a value that is not an object in `result`, and sends a list as one block for each item.
    if not texts or not isinstance(structured, dict) or list(structured) != ["result"]:
        return False
    items = structured["result"] if isinstance(structured["result"], list) else [structured["result"]]
    return len(items) == len(texts) and all(map(_is_serialized_as, items, texts, strict=True))


def _is_serialized_as(value: Any, text: str) -> bool:
    try:
        return bool(value == text or value == json.loads(text))
    except ValueError, RecursionError:
        return False


def _format_block(block: ContentBlock) -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource":
        return getattr(block.resource, "text", f"[The binary resource {block.resource.uri} is not shown.]")
    if block.type == "resource_link":
        return f"[Resource {block.name}: {block.uri}]"
    return f"[Content of type {block.mime_type} is not shown.]"
