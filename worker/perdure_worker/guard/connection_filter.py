"""Approval of each TCP connection that a Go program accepts, on every port that it opens.

Go registers each new socket with epoll before it reads from it. The kernel blocks that call until the filter has
looked up the client. A rejected connection is closed by replacing its descriptor, and an approved one is never touched
again, so traffic has no overhead. If the filter's process dies, the call fails and no connection is accepted.
"""

import os
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from perdure_worker.guard import LOOPBACK, seccomp
from perdure_worker.guard.sockets import Address, find_socket, find_trusted_client


class ConnectionFilter:
    """Opens `owner_ports` to the daemon's owner, and all other ports only to the daemon's processes and the proxy."""

    def __init__(self, listener: int, owner_ports: Collection[int]) -> None:
        self._listener = listener
        self._owner_ports = owner_ports
        self._listening_addresses: set[Address] = set()
        self._process_ids = {os.getpid()}
        # Go interrupts a blocked thread every 10 ms, which restarts the call. Without the earlier decision, a lookup
        # that takes longer would never finish.
        self._undelivered_decisions: dict[str, bool] = {}

    def serve_forever(self) -> None:
        while True:
            with suppress(FileNotFoundError, ProcessLookupError, InterruptedError):
                self._handle_notification(seccomp.receive_notification(self._listener))

    def _handle_notification(self, notification: seccomp.Notification) -> None:
        path = f"/proc/{notification.thread_id}/fd/{notification.descriptor}"
        target = os.readlink(path)
        if target.startswith("socket:") and b"TCP" in os.getxattr(path, "system.sockprotoname"):
            if target not in self._undelivered_decisions:
                self._process_ids.add(_get_process_id(notification.thread_id))
                self._undelivered_decisions[target] = self._is_allowed(os.stat(path).st_ino)
            if not self._undelivered_decisions[target]:
                replacement_target = self._replace_socket(notification)
                del self._undelivered_decisions[target]
                target = replacement_target
                self._undelivered_decisions[target] = True
        seccomp.continue_syscall(self._listener, notification)
        self._undelivered_decisions.pop(target, None)

    def _replace_socket(self, notification: seccomp.Notification) -> str:
        """Substitute a socket with a pending ECONNREFUSED, which is also what a failed outgoing connection expects."""
        with socket.socket() as not_listening, socket.socket() as replacement:
            not_listening.bind((LOOPBACK, 0))
            replacement.setblocking(False)
            replacement.connect_ex(not_listening.getsockname())
            seccomp.replace_descriptor(self._listener, notification, replacement.fileno())
            return os.readlink(f"/proc/self/fd/{replacement.fileno()}")

    def _is_allowed(self, inode: int) -> bool:
        daemon_socket = find_socket(inode)
        if daemon_socket is None:
            return False  # A connection that was reset is not listed, but its data can still be read.
        if daemon_socket.is_listening:
            self._listening_addresses.add(daemon_socket.local_address)
            return True
        if daemon_socket.local_address not in self._listening_addresses:
            return True  # An outgoing connection.
        client_inode = find_trusted_client(daemon_socket.remote_address, daemon_socket.local_address)
        if client_inode is None:
            return False
        return daemon_socket.local_address[1] in self._owner_ports or self._is_internal(client_inode)

    def _is_internal(self, inode: int) -> bool:
        """Return whether the daemon or the guard has the socket `inode` open.

        The owner's uid is not enough for an HTTP port, because the owner's browser runs other people's pages.
        """
        self._process_ids = {pid for pid in self._process_ids if os.path.exists(f"/proc/{pid}")}
        for pid in self._process_ids:
            with suppress(OSError):
                for descriptor in os.listdir(f"/proc/{pid}/fd"):
                    with suppress(FileNotFoundError):
                        if os.readlink(f"/proc/{pid}/fd/{descriptor}") == f"socket:[{inode}]":
                            return True
        return False


def _get_process_id(thread_id: int) -> int:
    status = Path(f"/proc/{thread_id}/status").read_bytes()
    return int(status.partition(b"\nTgid:")[2].split()[0])
