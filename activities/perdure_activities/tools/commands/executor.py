"""Execution of a command, whose descendants are terminated if its task is cancelled or the worker dies."""

import asyncio
import errno
import os
import shutil
import signal
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import cast

from perdure_activities.tools.output_format import format_error_detail
from perdure_activities.tools.supervision.process_trees import ProcessTree, terminate_process_trees
from perdure_activities.tools.supervision.watchdog import register_process_tree, terminate_orphans
from perdure_flow.errors import StepError

MAX_OUTPUT_BYTES = 64 * 2**20
_PIPE_CLOSE_TIMEOUT_SECONDS = 1.0
_SIGNAL_EXIT_CODES = [128 + number for number in (signal.SIGABRT, signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM)]
"""The exit codes with which a shell reports that one of its commands crashed or was killed."""
_STDIN_FD = 0
_STDOUT_FD = 1
_STDERR_FD = 2


@dataclass(frozen=True)
class ProcessResult:
    """The outputs of a `shell` node. `text` is the command's stdout."""

    text: str
    stderr: str
    exit_code: int


def build_script_command(script: str) -> list[str]:
    return [shutil.which("bash") or "/bin/sh", "-c", script]


async def run_process(
    command: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path,
    stdin: str | bytes | None = None,
    ok_exit_codes: Collection[int] | None = (0,),
) -> ProcessResult:
    """Run `command` without a shell and with exactly the variables in `env`, and return its output.

    Raise `StepError` if it cannot start, exceeds `MAX_OUTPUT_BYTES` or exits with a code that is not in
    `ok_exit_codes`. With `ok_exit_codes=None`, every exit code is accepted.
    """
    if not command or not command[0]:
        raise StepError("invalid_input", "`command` has no program name")
    await terminate_orphans()
    stdin_bytes = stdin.encode(errors="replace") if isinstance(stdin, str) else stdin
    tree = ProcessTree()
    with ExitStack() as registrations:
        # The marker alone covers the interval in which the command is running and its pid is not yet available.
        registrations.enter_context(register_process_tree(tree))
        try:
            transport, collector = await _start_process(
                command, {**env, tree.marker: "1"}, cwd, has_stdin=stdin_bytes is not None
            )
            registrations.callback(transport.close)
            tree = ProcessTree(tree.marker, leader_pid=transport.get_pid())
            with suppress(StepError):
                registrations.enter_context(register_process_tree(tree))
            if stdin_bytes is not None:
                pipe = cast(asyncio.WriteTransport, transport.get_pipe_transport(_STDIN_FD))
                pipe.write(stdin_bytes)
                pipe.write_eof()
            await collector.wait_for_exit()
        except StepError:
            raise
        except BaseException:
            await asyncio.to_thread(terminate_process_trees, [tree])
            raise
        exit_code = transport.get_returncode()
        if collector.has_overflowed or exit_code is None:
            await asyncio.to_thread(terminate_process_trees, [tree])
            message = f"{command[0]} wrote more than {MAX_OUTPUT_BYTES // 2**20} MB; redirect its output to a file"
            raise StepError("limit", message, uncertain=True)
        if exit_code < 0 and exit_code not in (ok_exit_codes or ()):
            # The command was killed, so its descendants must not run concurrently with a retry.
            await asyncio.to_thread(terminate_process_trees, [tree])
    result = ProcessResult(
        text=collector.output[_STDOUT_FD].decode(errors="replace"),
        stderr=collector.output[_STDERR_FD].decode(errors="replace"),
        exit_code=exit_code,
    )
    if ok_exit_codes is not None and exit_code not in ok_exit_codes:
        raise _create_exit_error(command[0], result)
    return result


def _create_exit_error(program: str, result: ProcessResult) -> StepError:
    exit_code = result.exit_code
    reason = f"exited with code {exit_code}" if exit_code >= 0 else f"was terminated by signal {-exit_code}"
    message = f"{Path(program).name} {reason}{format_error_detail(result.stderr or result.text)}"
    return StepError("command", message, retryable=True, uncertain=exit_code < 0 or exit_code in _SIGNAL_EXIT_CODES)


class _OutputCollector(asyncio.SubprocessProtocol):
    """Collects stdout and stderr. Unlike `Process.wait`, it distinguishes the exit from the closing of the pipes."""

    def __init__(self) -> None:
        self.output = {_STDOUT_FD: bytearray(), _STDERR_FD: bytearray()}
        self.has_overflowed = False
        self._finished = asyncio.Event()
        self._pipes_closed = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if len(self.output[fd]) + len(data) <= MAX_OUTPUT_BYTES:
            self.output[fd] += data
            return
        self.has_overflowed = True
        self._finished.set()
        self._pipes_closed.set()

    def process_exited(self) -> None:
        self._finished.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipes_closed.set()

    async def wait_for_exit(self) -> None:
        await self._finished.wait()
        # A background process may keep the pipes open indefinitely.
        with suppress(TimeoutError):
            async with asyncio.timeout(_PIPE_CLOSE_TIMEOUT_SECONDS):
                await self._pipes_closed.wait()


async def _start_process(
    command: Sequence[str], env: Mapping[str, str], cwd: Path, *, has_stdin: bool
) -> tuple[asyncio.SubprocessTransport, _OutputCollector]:
    _reject_nul_bytes(command, env)
    try:
        # A new session does not receive the terminal's Ctrl-C, so the run controls cancellation.
        return await asyncio.get_running_loop().subprocess_exec(
            _OutputCollector, *command, env=env, cwd=cwd, stdin=PIPE if has_stdin else DEVNULL, start_new_session=True
        )
    except ValueError as error:
        raise StepError("invalid_input", f"cannot run {command[0]}: {error}") from error
    except OSError as error:
        if error.errno == errno.E2BIG:
            message = "the arguments and environment exceed the system limit; pass large text as stdin"
            raise StepError("limit", f"cannot run {command[0]}: {message}") from error
        if not os.path.isdir(cwd):
            raise StepError("command", f"cannot run {command[0]}: no such directory: {cwd}") from error
        reason = "no such program" if error.errno == errno.ENOENT else error.strerror
        raise StepError("command", f"cannot run {command[0]}: {reason}") from error


def _reject_nul_bytes(command: Sequence[str], env: Mapping[str, str]) -> None:
    values_by_label = {f"argument {index}": argument for index, argument in enumerate(command)}
    values_by_label |= {f"the environment variable {name}": value for name, value in env.items()}
    for label, value in values_by_label.items():
        if "\0" in value:
            raise StepError("invalid_input", f"{label} contains a NUL byte, which is allowed only in stdin")
