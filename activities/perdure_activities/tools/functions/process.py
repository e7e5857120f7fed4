"""The worker's handles on its fork server and on each function process."""

import asyncio
import codecs
import contextvars
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress

from perdure_activities.tools.functions.protocol import (
    EXIT_NOTICE,
    FRAME_HEADER,
    FrameType,
    FunctionRequest,
    ProcessContext,
    encode_json_frame,
)
from perdure_activities.tools.supervision.process_trees import ProcessTree
from perdure_activities.tools.supervision.watchdog import (
    build_python_command,
    get_worker_directory,
    start_detached_process,
)
from perdure_flow.errors import StepError

_EXIT_NOTICE_TIMEOUT_SECONDS = 5


class ForkServer:
    def __init__(self) -> None:
        self._control, server_end = socket.socketpair()
        with server_end:
            arguments = (str(server_end.fileno()), str(get_worker_directory()))
            command = build_python_command(
                "perdure_activities.tools.functions.fork_server", "run_fork_server", *arguments
            )
            start_detached_process(command, pass_fds=[server_end.fileno()])
        self.is_open = True
        self._loop = asyncio.get_running_loop()
        self._exit_codes: dict[int, asyncio.Future[int]] = {}
        self._loop.add_reader(self._control, self._read_exit_notice)

    def is_running(self) -> bool:
        """Return False if the server is closed or has exited, even if the event loop has not yet read its exit."""
        if not self.is_open:
            return False
        poller = select.poll()
        poller.register(self._control, select.POLLHUP)
        return not poller.poll(0)

    def fork(self) -> socket.socket:
        """Request a function process, and return the connection to it."""
        connection, child_end = socket.socketpair()
        with child_end, suppress(ConnectionError):
            socket.send_fds(self._control, [b"f"], [child_end.fileno()])
        return connection

    def get_exit_code(self, pid: int) -> asyncio.Future[int]:
        """Return a future for the exit code of a process. It is never resolved if the server exits first."""
        return self._exit_codes.setdefault(pid, self._loop.create_future())

    def discard_exit_code(self, pid: int) -> None:
        self._exit_codes.pop(pid, None)

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._loop.remove_reader(self._control)
            self._control.close()

    def _read_exit_notice(self) -> None:
        try:
            pid, exit_code = EXIT_NOTICE.unpack(self._control.recv(EXIT_NOTICE.size, socket.MSG_WAITALL))
        except OSError, struct.error:
            self.close()
        else:
            future = self.get_exit_code(pid)
            if not future.done():
                future.set_result(exit_code)


class FunctionProcess:
    def __init__(self, server: ForkServer, context: ProcessContext, on_exit: Callable[[FunctionProcess], None]) -> None:
        self.context = context
        self.tree = ProcessTree()
        self.module_names: set[str] = set()
        """The modules that the process has imported for a request."""
        self.is_connected = True
        self._server = server
        self._connection = server.fork()
        self._writer: asyncio.StreamWriter | None = None
        self._started = asyncio.Event()
        self._response: asyncio.Future[tuple[FrameType, bytes] | None] | None = None
        self._on_imported: Callable[[], None] = lambda: None
        self._exit_code: int | None = None
        self.task = asyncio.create_task(self._run(), context=contextvars.Context())
        """Ends when the process has exited."""
        self.task.add_done_callback(lambda _: on_exit(self))

    async def wait_until_started(self) -> None:
        await self._started.wait()
        if not self.tree.leader_pid:
            message = "cannot start a process for a Python function; the worker's stderr may show the cause"
            raise StepError("unavailable", message, retryable=True)

    async def execute(
        self, request: FunctionRequest, on_imported: Callable[[], None]
    ) -> tuple[FrameType, bytes] | None:
        """Return the response to `request`, or None if the process exits without one."""
        if self._writer is None or not self.is_connected:
            return None
        self._on_imported = on_imported
        self._response = asyncio.get_running_loop().create_future()
        self._writer.write(encode_json_frame(FrameType.REQUEST, vars(request)))
        return await self._response

    async def describe_exit(self) -> str:
        await asyncio.wait([self.task])
        if self._exit_code is None:
            return "exited"
        if self._exit_code >= 0:
            return f"exited with code {self._exit_code}"
        names = {number.value: number.name for number in signal.Signals}
        return f"was killed by {names.get(-self._exit_code, f'signal {-self._exit_code}')}"

    def close(self) -> None:
        """Make the process exit once it is idle."""
        self.is_connected = False
        self._shut_down(socket.SHUT_WR)

    def _shut_down(self, direction: int) -> None:
        with suppress(OSError):
            self._connection.shutdown(direction)

    async def _run(self) -> None:
        exit_code = None
        try:
            with suppress(asyncio.IncompleteReadError, OSError):
                reader, self._writer = await asyncio.open_unix_connection(sock=self._connection)
                configuration = {"context": self.context.to_dict(), "marker": self.tree.marker}
                self._writer.write(encode_json_frame(FrameType.CONFIGURE, configuration))
                _, pid = await _read_frame(reader)
                self.tree = ProcessTree(self.tree.marker, leader_pid=int(pid))
                exit_code = self._server.get_exit_code(int(pid))
                # A child that the function forked keeps the connection open after the process itself has exited.
                exit_code.add_done_callback(lambda _: self._shut_down(socket.SHUT_RD))
                self._started.set()
                await self._read_responses(reader)
        finally:
            self.is_connected = False
            self._started.set()
            self._set_response(None)
            stream = self._writer or self._connection
            stream.close()
        if exit_code is not None and self._server.is_open:
            await asyncio.wait([exit_code], timeout=_EXIT_NOTICE_TIMEOUT_SECONDS)
            self._exit_code = exit_code.result() if exit_code.done() else None
            self._server.discard_exit_code(self.tree.leader_pid)

    async def _read_responses(self, reader: asyncio.StreamReader) -> None:
        create_decoder = codecs.getincrementaldecoder("utf-8")
        decoders = {FrameType.STDOUT: create_decoder("replace"), FrameType.STDERR: create_decoder("replace")}
        while True:
            frame_type, payload = await _read_frame(reader)
            if frame_type is FrameType.IMPORTED:
                self._on_imported()
            elif frame_type in decoders:
                stream = sys.stdout if frame_type is FrameType.STDOUT else sys.stderr
                with suppress(OSError, ValueError):
                    print(decoders[frame_type].decode(payload), end="", file=stream, flush=True)
            else:
                self._set_response((frame_type, payload))

    def _set_response(self, response: tuple[FrameType, bytes] | None) -> None:
        if self._response is not None and not self._response.done():
            self._response.set_result(response)
        self._response = None


async def _read_frame(reader: asyncio.StreamReader) -> tuple[FrameType, bytes]:
    frame_type, length = FRAME_HEADER.unpack(await reader.readexactly(FRAME_HEADER.size))
    return FrameType(frame_type), await reader.readexactly(length)
