"""The main loop of a function process, which executes one request at a time."""

import asyncio
import faulthandler
import inspect
import io
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Buffer, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from perdure_activities.tools.functions.change_detection import (
    FunctionLoadError,
    find_newest_change,
    iter_file_changes,
    list_unknown_files,
)
from perdure_activities.tools.functions.invocation import (
    build_definition,
    convert_exceptions,
    invoke_function,
    load_function,
    serialize_result,
)
from perdure_activities.tools.functions.module_loader import install_importer
from perdure_activities.tools.functions.protocol import (
    FRAME_HEADER,
    FrameType,
    FunctionRequest,
    ProcessContext,
    encode_frame,
    encode_json_frame,
    get_error_arguments,
)
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle

_EXIT_TIMEOUT_SECONDS = 5
_STDOUT_FD = 1
_STDERR_FD = 2


def serve_requests(connection: socket.socket) -> None:
    """Execute the worker's requests until it closes `connection`."""
    os.setsid()
    connection.set_inheritable(False)
    channel = _Channel(connection)
    with closing(asyncio.Runner()) as async_runner, closing(connection):
        with suppress(ConnectionError, StopIteration):
            channel.send(encode_json_frame(FrameType.STARTED, os.getpid()))
            messages = channel.receive_messages()
            configuration = next(messages)
            context = ProcessContext.from_dict(configuration["context"])
            _apply_context(context, configuration["marker"], channel)
            handler = _RequestHandler(channel, context.code, async_runner)
            for message in messages:
                handler.handle_request(FunctionRequest(**message))
        # Exit handlers still run, but a thread that a function started cannot keep the process alive.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_EXIT_TIMEOUT_SECONDS)


def _apply_context(context: ProcessContext, marker: str, channel: _Channel) -> None:
    os.environ.clear()
    os.environ.update(context.environment)
    os.environ[marker] = "1"
    time.tzset()
    sys.path[:] = context.sys_path
    sys.argv[:] = context.sys_argv
    faulthandler.enable(_STDERR_FD)
    sys.stdout = _open_output(channel, FrameType.STDOUT, _STDOUT_FD)
    sys.stderr = _open_output(channel, FrameType.STDERR, _STDERR_FD)
    os.chdir(context.working_directory)


class _Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._send_lock = threading.RLock()
        self.owner_pid = os.getpid()

    def send(self, frame: bytes) -> None:
        with self._send_lock:
            self._connection.sendall(frame)

    def receive_messages(self) -> Iterator[Any]:
        with self._connection.makefile("rb") as reader:
            while len(header := reader.read(FRAME_HEADER.size)) == FRAME_HEADER.size:
                _, length = FRAME_HEADER.unpack(header)
                payload = reader.read(length)
                if len(payload) == length:
                    yield json.loads(payload)


class _RequestHandler:
    def __init__(self, channel: _Channel, code: CodeBundle, async_runner: asyncio.Runner) -> None:
        self._channel = channel
        self._code = code
        self._flow_directory = Path(code.directory)
        self._importer = install_importer(code)
        self._started_at = time.time()
        self._async_runner = async_runner
        self._working_directory = os.getcwd()
        self._module_names: set[str] = set()
        self._initial_directories = {*sys.path, code.directory}
        self._loaded_module_count = 0
        self._unknown_files: list[str] = []

    def handle_request(self, request: FunctionRequest) -> None:
        try:
            with convert_exceptions(request.target, self._flow_directory):
                value = serialize_result(request.target, self._execute(request))
            response = encode_frame(FrameType.RESULT, b"[%b,%b]" % (value, self._serialize_unknown_file_change()))
        except StepError as error:
            change = find_newest_change(
                self._code,
                request.target,
                error,
                process_started_at=self._started_at,
                added_directories=[str(entry) for entry in sys.path if entry not in self._initial_directories],
            )
            response = encode_json_frame(
                FrameType.ERROR,
                {
                    "arguments": get_error_arguments(error),
                    "change": change,
                    "is_load_error": isinstance(error, FunctionLoadError),
                },
            )
        for stream in (sys.stdout, sys.stderr):
            # The function may have closed or replaced the stream.
            with suppress(Exception):
                stream.flush()
        if os.getpid() != self._channel.owner_pid:
            # The function forked, and its child returned or called `sys.exit`.
            os._exit(0)
        self._channel.send(response)

    def _serialize_unknown_file_change(self) -> bytes:
        if self._loaded_module_count != len(sys.modules):
            self._unknown_files = list_unknown_files(self._code)
            self._loaded_module_count = len(sys.modules)
        return json.dumps(max(iter_file_changes(self._unknown_files), default=None)).encode()

    def _execute(self, request: FunctionRequest) -> Any:
        os.chdir(self._working_directory)
        function = load_function(request.target, self._flow_directory, self._importer.import_module)
        if request.module_name not in self._module_names:
            self._module_names.add(request.module_name)
            self._channel.send(encode_frame(FrameType.IMPORTED))
        if request.arguments is None:
            return build_definition(request.target, function)
        value = invoke_function(request.target, function, request.arguments, request.idempotency_key)
        return self._async_runner.run(value) if inspect.isawaitable(value) else value


class _ForwardedOutput(io.RawIOBase):
    """Sends output to the worker, whose own stream may be a notebook cell or a progress display and not a file."""

    def __init__(self, channel: _Channel, frame_type: FrameType, fd: int) -> None:
        self._channel = channel
        self._frame_type = frame_type
        self._fd = fd
        self.name = f"<{frame_type.name.lower()}>"

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, data: Buffer, /) -> int:
        content = bytes(data)
        if os.getpid() == self._channel.owner_pid:
            with suppress(OSError):
                self._channel.send(encode_frame(self._frame_type, content))
                return len(content)
        return os.write(self._fd, content)


def _open_output(channel: _Channel, frame_type: FrameType, fd: int) -> io.TextIOWrapper:
    buffer = io.BufferedWriter(_ForwardedOutput(channel, frame_type, fd))
    return io.TextIOWrapper(buffer, encoding="utf-8", errors="backslashreplace", line_buffering=True)
