"""Starts Python processes by forking a server that has imported Perdure, which saves over a second of CPU time each.

A forked process has its own pid, standard streams, directory and environment. At exit it joins its threads and runs its
exit handlers, but does not deallocate its modules: that would copy every page that it shares with the server.
"""

import atexit
import os
import runpy
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

_STREAM_COUNT = 3
_STARTUP_VARIABLE_PREFIXES = ("PYTHON", "LANG", "LC_", "TZ")


class ForkServer:
    """The server starts on first use, and exits when this object is closed or its process dies."""

    def __init__(self):
        self._environment = dict(os.environ)
        self._socket = None
        self._process = None

    def close(self):
        if self._process:
            self._socket.close()
            self._process.wait()

    def supports_environment(self, environment):
        """Return False if `environment` changes a variable that the interpreter reads only when it starts."""
        changed_variables = environment.items() ^ self._environment.items()
        return not any(name.startswith(_STARTUP_VARIABLE_PREFIXES) for name, _ in changed_variables)

    def fork_process(self, arguments, stream_fds, cwd, environment):
        """Return the equivalent of `python ARGUMENTS`, where `arguments` starts with `-m MODULE` or `-c CODE`."""
        if not self._process:
            self._start()
        connection, server_connection = Pipe()
        with server_connection:
            socket.send_fds(self._socket, [b"f"], [server_connection.fileno(), *stream_fds])
        connection.send((arguments, os.path.abspath(cwd or "."), environment))
        return ForkedProcess(arguments, connection)

    def _start(self):
        self._socket, server_socket = socket.socketpair()
        with server_socket:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                stdin=server_socket,
                stdout=subprocess.DEVNULL,
                cwd=Path(__file__).parents[1],
                env=self._environment,
            )


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests use."""

    def __init__(self, arguments, connection):
        self.args = arguments
        self.pid = connection.recv()
        self.returncode = None
        self._connection = connection

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not self._connection.poll(timeout):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._connection:
                self.returncode = self._connection.recv()
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _serve_requests():
    """Fork a monitor for each request. Return a request's arguments only in the process that is to run them."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the monitors.
    with socket.socket(fileno=os.dup(0)) as requests:
        while fds := socket.recv_fds(requests, 1, 1 + _STREAM_COUNT)[1]:
            if os.fork() == 0:
                return _fork_monitored_process(*fds)
            for fd in fds:
                os.close(fd)
    os._exit(0)


def _fork_monitored_process(connection_fd, *stream_fds):
    """Return the arguments in a new child. This process reports the child's pid and exit code, and then exits."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with Connection(connection_fd) as connection:
        arguments, cwd, environment = connection.recv()
        os.chdir(cwd)
        if pid := os.fork():
            for fd in stream_fds:
                os.close(fd)
            with suppress(ConnectionError):
                connection.send(pid)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            os._exit(0)
    for stream_number, fd in enumerate(stream_fds):
        os.dup2(fd, stream_number)
        os.close(fd)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return arguments


def _run_python(option, target, *arguments):
    sys.argv[:] = [option, *arguments]
    sys.path[0] = os.getcwd()
    if option == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        exec(target, {"__name__": "__main__"})


def _exit_without_deallocation(exit_codes):
    """Exit with the code in `exit_codes`. After an uncaught exception there is none, and the shutdown continues."""
    if exit_codes:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


def main():
    # After Ctrl-C, the fixtures' teardown still needs the exit codes.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    exit_codes = []
    # Exit handlers run in reverse order of registration, so this one is the last.
    atexit.register(_exit_without_deallocation, exit_codes)
    import_module("support.preload")
    try:
        _run_python(*_serve_requests())
    except SystemExit as error:
        if isinstance(error.code, int | None):
            exit_codes.append(error.code or 0)
        raise
    exit_codes.append(0)


if __name__ == "__main__":
    main()
