"""Lookup of a TCP socket and its owner. See sock_diag(7); /proc/net/tcp takes ten times as long."""

import os
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass

type Address = tuple[str, int]

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 0x1
_NLM_F_DUMP = 0x300
_ANY_COOKIE = b"\xff" * 8
_ESTABLISHED = 1
_SYN_SENT = 2
_SYN_RECEIVED = 3
_CLOSE_WAIT = 8
_LISTEN = 10
_STATE_MASK = sum(1 << state for state in (_ESTABLISHED, _SYN_SENT, _SYN_RECEIVED, _CLOSE_WAIT, _LISTEN))

_HEADER = struct.Struct("=IHH8x")  # struct nlmsghdr: length, type and flags.
_REQUEST = struct.Struct("=BB2xI48s")  # struct inet_diag_req_v2: family, protocol, states and socket id.
_RESPONSE = struct.Struct("=xB2x48s12xII")  # struct inet_diag_msg: state, socket id, uid and inode.
_SOCKET_ID = struct.Struct("!HH4s12x4s12x4x8s")  # struct inet_diag_sockid for IPv4: ports, hosts and cookie.
# A dump is not a snapshot: it can skip a socket while others open and close.
_DUMP_ATTEMPTS = 3
_BUFFER_BYTES = 2**16


@dataclass(frozen=True)
class TcpSocket:
    local_address: Address
    remote_address: Address
    is_listening: bool


def find_socket(inode: int) -> TcpSocket | None:
    """Return the IPv4 socket with `inode`, unless it has been reset."""
    for _ in range(_DUMP_ATTEMPTS):
        for state, socket_id, _, socket_inode in _query_sockets(_NLM_F_DUMP, b""):
            if socket_inode == inode:
                local_port, remote_port, local_host, remote_host, _ = _SOCKET_ID.unpack(socket_id)
                local_address = socket.inet_ntoa(local_host), local_port
                remote_address = socket.inet_ntoa(remote_host), remote_port
                return TcpSocket(local_address, remote_address, state == _LISTEN)
    return None


def find_trusted_client(client_address: Address, server_address: Address) -> int | None:
    """Return the inode of a connection's client socket if it belongs to this account or to root.

    Those are the accounts that can read the data directory.
    """
    hosts = socket.inet_aton(client_address[0]), socket.inet_aton(server_address[0])
    socket_id = _SOCKET_ID.pack(client_address[1], server_address[1], *hosts, _ANY_COOKIE)
    for state, _, uid, inode in _query_sockets(0, socket_id):
        # A closed socket has inode 0 and may be reported as root's. Without a match, the kernel may return a listener.
        if inode and state != _LISTEN and uid in (os.geteuid(), 0):
            return inode
    return None


def check_lookup_support() -> None:
    """Raise `OSError` if the kernel cannot report sockets."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        if find_socket(os.fstat(listener.fileno()).st_ino) is None:
            raise OSError("the kernel has no TCP socket monitoring (CONFIG_INET_DIAG)")


def _query_sockets(flags: int, socket_id: bytes) -> Iterator[tuple[int, bytes, int, int]]:
    """Yield the fields of `_RESPONSE` for each socket."""
    header = _HEADER.pack(_HEADER.size + _REQUEST.size, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST | flags)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.send(header + _REQUEST.pack(socket.AF_INET, socket.IPPROTO_TCP, _STATE_MASK, socket_id))
        while True:
            messages = netlink.recv(_BUFFER_BYTES)
            offset = 0
            while offset < len(messages):
                length, message_type, _ = _HEADER.unpack_from(messages, offset)
                if message_type != _SOCK_DIAG_BY_FAMILY:
                    return  # The end of the dump, or no such socket.
                yield _RESPONSE.unpack_from(messages, offset + _HEADER.size)
                offset += length
            if flags != _NLM_F_DUMP:
                return
