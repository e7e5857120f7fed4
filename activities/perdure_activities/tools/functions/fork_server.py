"""The program that forks a worker's function processes.

It has one thread and imports no user code, so forking it is safe, and its children share the memory of pydantic.
"""

import gc
import os
import select
import signal
import socket
from contextlib import suppress

from perdure_activities.tools.functions.invocation import invoke_function
from perdure_activities.tools.functions.protocol import EXIT_NOTICE
from perdure_activities.tools.functions.request_loop import serve_requests
from perdure_activities.tools.supervision.process_trees import kill_process_trees
from perdure_activities.tools.supervision.watchdog import list_registered_trees

_WAKEUP_BUFFER_BYTES = 4096


def run_fork_server(control_fd: str, worker_directory: str) -> None:
    """Fork a function process for each socket that arrives on `control_fd`, until the worker closes it or dies."""
    # One call loads the parts of pydantic that are imported on first use.
    invoke_function("warm_up", lambda path: path, {"path": ""}, None)
    gc.freeze()
    child_pids: set[int] = set()
    with socket.socket(fileno=int(control_fd)) as control:
        connection = _fork_on_request(control, child_pids)
    if connection is not None:
        serve_requests(connection)
    else:
        kill_process_trees([tree for tree in list_registered_trees(worker_directory) if tree.leader_pid in child_pids])


def _fork_on_request(control: socket.socket, child_pids: set[int]) -> socket.socket | None:
    """Return a connection to the worker in each child, and None in the server when `control` closes."""
    wakeup_reader, wakeup_writer = socket.socketpair()
    wakeup_writer.setblocking(False)
    signal.set_wakeup_fd(wakeup_writer.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(wakeup_reader, select.POLLIN)
    try:
        with suppress(ConnectionError):
            while True:
                if wakeup_reader.fileno() in dict(poller.poll()):
                    wakeup_reader.recv(_WAKEUP_BUFFER_BYTES)
                    _report_exits(control, child_pids)
                    continue
                message, fds, _, _ = socket.recv_fds(control, 1, 1)
                if not message:
                    break
                # If the fork fails, the worker sees the connection close.
                with suppress(OSError):
                    if (pid := os.fork()) == 0:
                        return socket.socket(fileno=fds[0])
                    child_pids.add(pid)
                os.close(fds[0])
        return None
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.set_wakeup_fd(-1)
        wakeup_reader.close()
        wakeup_writer.close()


def _report_exits(control: socket.socket, child_pids: set[int]) -> None:
    while child_pids:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == 0:
            return
        child_pids.discard(pid)
        control.sendall(EXIT_NOTICE.pack(pid, os.waitstatus_to_exitcode(status)))
