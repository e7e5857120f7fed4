"""Runs the `perdure` command as a subprocess, with redirected output or on a pseudo-terminal."""

import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress

from support.flows import wait_until

PERDURE_COMMAND = [sys.executable, "-m", "perdure"]
FORKED_PYTHON = "forked"
"""As `program`, the equivalent of `[sys.executable]` for arguments that start with `-c` or `-m`."""
_TERMINAL_SCRIPT = """
import os, runpy, sys
os.login_tty(0)
sys.stdout.reconfigure(line_buffering=True)
runpy.run_module("perdure", run_name="__main__", alter_sys=True)
"""
_PATCHED_COMMAND_SCRIPT = """
import pkgutil, runpy
for target, value in {constants!r}.items():
    module_name, _, name = target.rpartition(".")
    module = pkgutil.resolve_name(module_name)
    assert hasattr(module, name), target
    setattr(module, name, value)
runpy.run_module("perdure", run_name="__main__", alter_sys=True)
"""

fork_server = None
"""The tests set this to a `ForkServer`. Benchmarks do not, because they measure commands as users start them."""


def start_python(arguments, stream_fds, cwd, environment):
    """Start `python ARGUMENTS`, from the fork server if possible. `stream_fds` are its stdin, stdout and stderr."""
    if fork_server and fork_server.supports_environment(environment):
        return fork_server.fork_process(arguments, stream_fds, cwd, environment)
    return _spawn_process([sys.executable, *arguments], stream_fds, cwd, environment)


def _spawn_process(command, stream_fds, cwd, environment):
    stdin_fd, stdout_fd, stderr_fd = stream_fds
    return subprocess.Popen(command, stdin=stdin_fd, stdout=stdout_fd, stderr=stderr_fd, cwd=cwd, env=environment)


class Command:
    """A subprocess that starts immediately. Exiting a `with` block kills it if it is still running.

    It is forked with Perdure already imported, unless `program` is given. `program=PERDURE_COMMAND` is a cold start.
    In a forked process, `constants={"package.module.NAME": value}` replaces constants, such as a size or an interval.
    """

    def __init__(self, *arguments, cwd=None, env=None, program=None, constants=None):
        self._stdout_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._stderr_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = [str(argument) for argument in arguments]
        environment = os.environ | (env or {})
        with open(os.devnull, "rb") as stdin_file:
            stream_fds = [file.fileno() for file in (stdin_file, self._stdout_file, self._stderr_file)]
            if program == FORKED_PYTHON:
                self.process = start_python(arguments, stream_fds, cwd, environment)
            elif program:
                self.process = _spawn_process([*program, *arguments], stream_fds, cwd, environment)
            else:
                script = _PATCHED_COMMAND_SCRIPT.format(constants=constants)
                options = ["-c", script] if constants else PERDURE_COMMAND[1:]
                self.process = start_python([*options, *arguments], stream_fds, cwd, environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    @property
    def stdout(self):
        return _read_output(self._stdout_file.name)

    @property
    def stderr(self):
        return _read_output(self._stderr_file.name)

    @property
    def status(self):
        return self.process.returncode

    @property
    def json(self):
        assert self.stdout, self.stderr
        return json.loads(self.stdout)

    def wait(self, timeout_seconds=120):
        try:
            self.process.wait(timeout_seconds)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"no exit within {timeout_seconds} s:\n{self.stderr[-3000:]}") from None
        return self

    def expect(self, text):
        """Wait until stderr contains `text`."""
        wait_until(lambda: text in self.stderr or self.process.poll() is not None)
        assert text in self.stderr, self.stderr

    def kill(self):
        self.process.kill()
        self.process.wait()


def _read_output(path):
    with open(path, encoding="utf-8", errors="replace", newline="") as file:
        return file.read()


def run_cli(*arguments, **options):
    """Run a command, and wait for it to exit."""
    return Command(*arguments, **options).wait()


class TerminalCommand(Command):
    """A command on a pseudo-terminal that the test types into. `screen` is all of its output."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._master_fd, slave_fd = pty.openpty()
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"} | (env or {})
        self.process = start_python(["-c", _TERMINAL_SCRIPT, *map(str, arguments)], [slave_fd] * 3, cwd, environment)
        os.close(slave_fd)
        self._output = bytearray()
        self._reader_thread = threading.Thread(target=self._read_until_closed, daemon=True)
        self._reader_thread.start()

    @property
    def screen(self):
        return self._output.decode(errors="replace")

    @property
    def stderr(self):
        return self.screen

    def type(self, text):
        os.write(self._master_fd, text.encode())

    def answer(self, prompt, text):
        """Type a line when the last line of the screen contains `prompt`."""
        wait_until(lambda: prompt in self.screen.rpartition("\n")[2] or self.process.poll() is not None)
        assert self.process.poll() is None, self.screen
        output_length = len(self._output)
        self.type(f"{text}\n")
        wait_until(lambda: b"\n" in self._output[output_length:])

    def wait(self, timeout_seconds=120):
        super().wait(timeout_seconds)
        self._reader_thread.join(10)
        return self

    def __exit__(self, *_):
        self.kill()
        self._reader_thread.join(10)
        os.close(self._master_fd)

    def _read_until_closed(self):
        with suppress(OSError):
            while data := os.read(self._master_fd, 65_536):
                self._output += data
