"""Termination of the commands and functions that were in progress when their worker died.

Each worker locks a directory, and registers every process tree in progress there as an empty file. A watchdog process
terminates those trees as soon as the worker exits. The watchdog may be slow or may have been killed too, so every
worker also terminates the trees in unlocked directories before it starts a command or a function.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
lazy import asyncio

from perdure_activities.tools.supervision.process_trees import MARKER_PREFIX, ProcessTree, terminate_process_trees
lazy from perdure_flow.errors import StepError

# `read` returns when the worker's end of the pipe closes. Python starts only if there is something to clean up.
_WATCHDOG_SCRIPT = 'read line; rmdir "$0" || exec "$@"'


@dataclass(frozen=True)
class _Watchdog:
    directory: Path
    lock_fd: int
    pipe_fd: int


_watchdog: _Watchdog | None = None
_start_lock = threading.Lock()


def build_python_command(module: str, function: str, *arguments: str) -> list[str]:
    """Return a command that calls `function(*arguments)` in a new interpreter with this process's `sys.path`."""
    code = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {module} as m; m.{function}(*sys.argv[2:])"
    return [sys.executable, "-P", "-c", code, json.dumps([os.path.abspath(entry) for entry in sys.path]), *arguments]


def start_detached_process(command: list[str], **options: Any) -> None:
    """Start `command` in a new session, which signals to the worker's process group do not reach, and reap it."""
    process = subprocess.Popen(command, start_new_session=True, **options)
    threading.Thread(target=process.wait, name="perdure-reaper", daemon=True).start()


def get_worker_directory() -> Path:
    """Return this process's private temporary directory, which is deleted when the process exits."""
    global _watchdog
    with _start_lock:
        if _watchdog is None or not _watchdog.directory.is_dir():
            _close_watchdog()
            with _convert_os_errors():
                _watchdog = _start_watchdog()
        return _watchdog.directory


@contextmanager
def register_process_tree(tree: ProcessTree) -> Iterator[None]:
    """Register `tree`, so that it is terminated if this process dies inside the block."""
    path = f"{get_worker_directory()}/{tree.marker} {tree.start_time} {tree.leader_pid}"
    with _convert_os_errors():
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            os.unlink(path)


def list_registered_trees(directory: str) -> list[ProcessTree]:
    trees = []
    with suppress(FileNotFoundError):
        for name in os.listdir(directory):
            if name.startswith(MARKER_PREFIX):
                marker, start_time, leader_pid = name.split()
                trees.append(ProcessTree(marker, float(start_time), int(leader_pid)))
    return trees


async def terminate_orphans() -> None:
    """Terminate the process trees that dead workers registered, and wait until they have exited."""
    worker_directory = get_worker_directory()
    root = str(worker_directory.parent)
    for name in os.listdir(root):
        if name != worker_directory.name and not name.startswith(".") and _is_abandoned(f"{root}/{name}"):
            await asyncio.to_thread(clean_up_directory, f"{root}/{name}")


def clean_up_directory(directory: str) -> None:
    """Terminate the process trees that a dead worker registered in `directory`, and delete it."""
    with _open_directory(os.path.dirname(directory)) as root_fd:
        # Without this lock, a watchdog and a worker could each send SIGTERM.
        fcntl.flock(root_fd, fcntl.LOCK_EX)
        trees = list_registered_trees(directory)
        terminate_process_trees([tree if tree.has_original_leader() else replace(tree, leader_pid=0) for tree in trees])
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _convert_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot register a process in the temporary directory: {error}"
        raise StepError("unavailable", message, retryable=True) from error


def _is_abandoned(directory: str) -> bool:
    try:
        with _open_directory(directory) as directory_fd:
            fcntl.flock(directory_fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError, FileNotFoundError, NotADirectoryError:
        return False
    return True


@contextmanager
def _open_directory(directory: str) -> Iterator[int]:
    directory_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield directory_fd
    finally:
        os.close(directory_fd)


def _start_watchdog() -> _Watchdog:
    root = Path(tempfile.gettempdir(), f"perdure-workers-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise StepError("unavailable", f"{root} is writable by another user; delete it, or set TMPDIR")
    # Other workers ignore a name that starts with a dot, so they never see the directory unlocked.
    hidden_directory = Path(tempfile.mkdtemp(prefix=".", dir=root))
    lock_fd = os.open(hidden_directory, os.O_RDONLY)
    fcntl.flock(lock_fd, fcntl.LOCK_EX)
    directory = hidden_directory.rename(root / hidden_directory.name[1:])
    read_fd, write_fd = os.pipe()
    cleanup_command = build_python_command(__name__, clean_up_directory.__name__, str(directory))
    command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, str(directory), *cleanup_command]
    start_detached_process(command, stdin=read_fd, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/")
    os.close(read_fd)
    return _Watchdog(directory, lock_fd, write_fd)


def _close_watchdog() -> None:
    global _watchdog
    if _watchdog is not None:
        os.close(_watchdog.lock_fd)
        os.close(_watchdog.pipe_fd)
        _watchdog = None


# A forked child that kept the lock and the pipe would hide the worker's death.
os.register_at_fork(after_in_child=_close_watchdog)
