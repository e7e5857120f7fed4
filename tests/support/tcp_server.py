"""A TCP server for tests that control the bytes on a connection."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def run_tcp_server(handle_connection):
    """Yield the `host:port` of a server that calls `handle_connection(reader, writer)`."""

    async def serve_connection(reader, writer):
        with suppress(EOFError, OSError, asyncio.CancelledError):
            await handle_connection(reader, writer)
        writer.close()

    listener = await asyncio.start_server(serve_connection, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        listener.close()
