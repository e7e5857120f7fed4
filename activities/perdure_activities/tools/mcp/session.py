"""One connection to an MCP server, shared by concurrent calls, and the conversion of its errors."""

import asyncio
import importlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TextIO

lazy import httpx2
lazy from mcp import Client, StdioServerParameters, stdio_client
lazy from mcp.client.streamable_http import streamable_http_client
lazy from mcp.shared.exceptions import ConnectionClosedError, MCPError
lazy from mcp.types import CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR, REQUEST_TIMEOUT

from perdure_activities.tools.http_requests.client import create_status_error, encode_headers
from perdure_activities.tools.mcp.surrogate_filter import JSON_LINES_ENCODING, SurrogateFilter
from perdure_activities.tools.output_format import format_error_detail
from perdure_flow.errors import StepError

_MAX_STDERR_BYTES = 8192
# The SDK sends each HTTP request in its caller's context, so concurrent calls see only their own errors.
_status_errors: ContextVar[list[StepError]] = ContextVar("status_errors")


@dataclass(frozen=True)
class McpServer:
    """A stdio server (`command`) or a Streamable HTTP endpoint (`url`), with its secrets resolved."""

    name: str
    command: Sequence[str] = ()
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    cwd: Path | None = None
    url: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


class McpSession:
    """A connection to one MCP server.

    A single task owns the connection, because the SDK's task groups must be exited by the task that entered them.
    """

    def __init__(self, server: McpServer) -> None:
        self.is_usable = True
        """False once the connection has failed. The session then closes when its last request ends."""
        self._server = server
        self._label = f"the MCP server {server.name}"
        self._client: Client | None = None
        self._error: Exception = ConnectionError("the session was closed")
        self._connect_errors: list[StepError] = []
        self._request_count = 0
        self._connect_finished = asyncio.Event()
        self._closing = asyncio.Event()
        # A server's stderr may contain its keys, so it is not logged. It appears only in errors, which are redacted.
        self._stderr: TextIO = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self._stderr_tail = ""
        self.task = asyncio.create_task(self._run_connection())

    async def send_request[T](self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Run `request` on the connected client. A StepError is `uncertain` if the server may have acted on it."""
        status_errors: list[StepError] = []
        self._request_count += 1
        try:
            client = await self._wait_for_client()
            try:
                with _status_errors.set(status_errors):
                    return await request(client)
            except Exception as error:
                raise self._convert_error(error, status_errors) from error
        finally:
            self._request_count -= 1
            if not self.is_usable and self._request_count == 0:
                self._closing.set()

    async def close(self) -> None:
        self.is_usable = False
        if not self._connect_finished.is_set():
            self.task.cancel()
        self._closing.set()
        await asyncio.wait([self.task])

    async def _wait_for_client(self) -> Client:
        await self._connect_finished.wait()
        if self._client is None:
            step_error = self._convert_error(self._error, self._connect_errors)
            step_error.uncertain = False
            raise step_error from self._error
        return self._client

    def _convert_error(self, error: BaseException, status_errors: list[StepError]) -> StepError:
        """Convert an SDK error, and mark the session unusable if the error concerns the connection."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, StepError):
            return error
        if isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError):
            if status_errors:
                # Servers report an expired session with various statuses.
                self.is_usable = False
                return status_errors[-1]
            # The SDK reports a missing or unreadable response with these codes.
            uncertain = error.code in (CONNECTION_CLOSED, INVALID_REQUEST, PARSE_ERROR, REQUEST_TIMEOUT)
            return StepError("exception", f"{self._label} returned an error: {error.message}", uncertain=uncertain)
        if isinstance(error, FileNotFoundError | PermissionError):
            return StepError("command", f"cannot start {self._label}: {error.filename}: {error.strerror}")
        if isinstance(error, ConnectionClosedError):
            self.is_usable = False
        reason = str(error.__cause__ or error) or type(error).__name__
        uncertain = not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ProxyError)
        message = f"{self._label} failed: {reason}{format_error_detail(self._read_stderr_tail())}"
        return StepError("unavailable", message, retryable=True, uncertain=uncertain)

    async def _inspect_response(self, response: httpx2.Response) -> None:
        """Record an error status, which the SDK does not report, and filter the body before the SDK parses it."""
        status = response.status_code
        if response.request.method == "POST":
            errors = _status_errors.get(self._connect_errors)
            errors.clear()
            if status >= HTTPStatus.BAD_REQUEST:
                errors.append(create_status_error(status, response.headers, f"{self._label} returned HTTP {status}"))
        if "content-encoding" not in response.headers:
            _filter_body(response)

    def _read_stderr_tail(self) -> str:
        if not self._stderr.closed:
            descriptor = self._stderr.fileno()
            offset = max(0, os.fstat(descriptor).st_size - _MAX_STDERR_BYTES)
            self._stderr_tail = os.pread(descriptor, _MAX_STDERR_BYTES, offset).decode(errors="replace")
        return self._stderr_tail

    async def _run_connection(self) -> None:
        try:
            # Importing the SDK takes most of a second.
            await asyncio.to_thread(importlib.import_module, "mcp")
            async with AsyncExitStack() as stack:
                self._client = await self._connect(stack)
                self._connect_finished.set()
                await self._closing.wait()
        except Exception as error:
            self._error = error
        finally:
            self.is_usable = False
            self._client = None
            self._read_stderr_tail()
            self._stderr.close()
            self._connect_finished.set()

    async def _connect(self, stack: AsyncExitStack) -> Client:
        server = self._server
        if server.url:
            headers = encode_headers({"Accept-Encoding": "identity", **server.headers})
            http_client = httpx2.AsyncClient(headers=headers, timeout=None)
            http_client.event_hooks["response"].append(self._inspect_response)
            await stack.enter_async_context(http_client)
            transport = streamable_http_client(server.url, http_client=http_client, keep_open_on_network_error=True)
        else:
            program, *arguments = server.command
            parameters = StdioServerParameters(
                command=program, args=arguments, env=dict(server.env), cwd=server.cwd, encoding=JSON_LINES_ENCODING
            )
            transport = stdio_client(parameters, errlog=self._stderr)
        # A result that violates the tool's output schema is still the result of a call that took effect.
        return await stack.enter_async_context(Client(transport, cache=None, validate_tool_results=False))


def _filter_body(response: httpx2.Response) -> None:
    """Replace lone surrogates in the body of `response` as it is read."""
    assert isinstance(response.stream, httpx2.AsyncByteStream)
    source: httpx2.AsyncByteStream = response.stream

    # Defined here so that httpx2 is imported only when a server is used.
    class FilteredStream(httpx2.AsyncByteStream):
        async def __aiter__(self) -> AsyncIterator[bytes]:
            surrogate_filter = SurrogateFilter()
            async for chunk in source:
                yield surrogate_filter.filter_chunk(chunk)
            yield surrogate_filter.filter_chunk(b"", final=True)

        async def aclose(self) -> None:
            await source.aclose()

    response.stream = FilteredStream()
