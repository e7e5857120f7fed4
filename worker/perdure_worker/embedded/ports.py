"""Allocation of loopback ports for daemons."""

import random
import socket
import time

from perdure_worker.guard import LOOPBACK

# Below the ephemeral range of outgoing connections, so that a port stays free while its daemon is down.
_PORT_RANGE = range(10_000, 32_000)
_CANDIDATE_COUNT = 100
_RELEASE_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 0.02

type Ports = tuple[int, ...]
"""A daemon's ports. The last is its HTTP port and the one before is the proxy to it. Its owner may use the others."""


def allocate_ports(requested_ports: Ports) -> Ports:
    """Return `requested_ports`, with a random free port in place of each one that is 0 or in use."""
    # A process that was just killed can still hold its ports.
    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    while not all(_is_port_free(port) for port in requested_ports if port) and time.monotonic() <= deadline:
        time.sleep(_POLL_SECONDS)
    candidates = random.SystemRandom().sample(_PORT_RANGE, _CANDIDATE_COUNT)
    free_ports = (port for port in candidates if port not in requested_ports and _is_port_free(port))
    return tuple(port if port and _is_port_free(port) else next(free_ports) for port in requested_ports)


def _is_port_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True
