"""A real MCP server. It uses stdio, or HTTP if its argument is the descriptor of a listening socket."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

server = MCPServer("shop")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def get_pid() -> int:
    return os.getpid()


@server.tool()
def get_credential(context: Context) -> str:
    request = context.request_context.request
    return request.headers["x-key"] if request else os.environ["SHOP_KEY"]


@server.tool()
def raise_error() -> str:
    raise ToolError("out of stock")


@server.tool()
async def hang() -> None:
    await anyio.sleep_forever()


@server.tool()
def crash() -> None:
    print("fatal error", file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        config = uvicorn.Config(server.streamable_http_app(), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
    else:
        server.run()
