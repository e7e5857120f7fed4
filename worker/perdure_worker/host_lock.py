"""Liveness of hosts. Each host holds a file lock, which the operating system releases however the process exits."""

import uuid
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from perdure_flow.data_directories import create_private_directory

_HOST_ID_LENGTH = 16


class HostLock:
    """Generates a host `id`, and locks the file `hosts/<id>` in the data directory `home` until `release`."""

    def __init__(self, home: Path, id_prefix: str = "") -> None:
        self.id = id_prefix + uuid.uuid4().hex[:_HOST_ID_LENGTH]
        self._lock = FileLock(create_private_directory(home / "hosts") / self.id, thread_local=False)
        self._lock.acquire()

    def release(self) -> None:
        release_and_delete(self._lock)


def release_and_delete(lock: BaseFileLock) -> None:
    Path(lock.lock_file).unlink(missing_ok=True)
    lock.release()


def try_lock_task_queue(home: Path, task_queue: str) -> BaseFileLock | None:
    """Return the acquired lock that makes `task_queue` one server's own, or None if another server holds it."""
    lock = FileLock(create_private_directory(home / "queues") / task_queue, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        return None
    return lock


def list_live_hosts(home: Path) -> list[str]:
    return [path.name for path in home.glob("hosts/*") if is_host_alive(home, path.name)]


def is_host_alive(home: Path, host_id: str | None) -> bool:
    """Return whether a process holds the lock of `host_id`. The lock file of a dead host is deleted."""
    if not host_id:
        return False
    lock_path = home / "hosts" / host_id
    if not lock_path.is_file():
        return False
    try:
        with FileLock(lock_path, timeout=0):
            lock_path.unlink(missing_ok=True)
    except Timeout:
        return True
    return False
