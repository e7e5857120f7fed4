"""Seccomp user notifications for `epoll_ctl(EPOLL_CTL_ADD)`. See seccomp_unotify(2).

They need no privilege, and unlike user namespaces they are allowed by Docker's and Ubuntu's default policies.
"""

import ctypes
import fcntl
import os
import re
import struct
import sys
from dataclasses import dataclass

_MINIMUM_KERNEL = (5, 9)  # For SECCOMP_IOCTL_NOTIF_ADDFD.
# The numbers of `seccomp` and `epoll_ctl`.
_SYSCALL_NUMBERS = {"x86_64": (317, 233), "aarch64": (277, 21)}

_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_SET_MODE_FILTER = 1
_SECCOMP_FILTER_FLAG_SPEC_ALLOW = 4  # Without it, kernels before 5.16 turn on slow speculation mitigations.
_SECCOMP_FILTER_FLAG_NEW_LISTENER = 8
_SECCOMP_RET_USER_NOTIF = 0x7FC00000
_SECCOMP_RET_ALLOW = 0x7FFF0000
_SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
_SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
_SECCOMP_IOCTL_NOTIF_ADDFD = 0x40182103
_SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
_SECCOMP_ADDFD_FLAG_SETFD = 1
_EPOLL_CTL_ADD = 1

_BPF_LOAD = 0x20
_BPF_JUMP_IF_EQUAL = 0x15
_BPF_RETURN = 0x06
_SYSCALL_NUMBER_OFFSET = 0
_SECOND_ARGUMENT_OFFSET = 24

# struct seccomp_notif, reduced to id, pid and the third argument of the system call.
_NOTIFICATION = struct.Struct("=QI36xQ24x")


@dataclass(frozen=True)
class Notification:
    """A thread is blocked in `epoll_ctl`, about to register `descriptor`."""

    id: int
    thread_id: int
    descriptor: int


def check_platform_support() -> None:
    """Raise `OSError` if the operating system, its version or the processor is not supported."""
    system = os.uname()
    kernel = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if sys.platform != "linux" or system.machine not in _SYSCALL_NUMBERS or kernel < _MINIMUM_KERNEL:
        raise OSError(f"{system.sysname} {system.release} on {system.machine} is not supported")


def install_filter() -> int:
    """Filter this process and its future children. Return the descriptor that receives the notifications."""
    seccomp_number, epoll_ctl_number = _SYSCALL_NUMBERS[os.uname().machine]
    # Each is (opcode, instructions to skip if true, instructions to skip if false, operand).
    instructions = [
        (_BPF_LOAD, 0, 0, _SYSCALL_NUMBER_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0, 3, epoll_ctl_number),
        (_BPF_LOAD, 0, 0, _SECOND_ARGUMENT_OFFSET),
        (_BPF_JUMP_IF_EQUAL, 0, 1, _EPOLL_CTL_ADD),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_USER_NOTIF),
        (_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *fields) for fields in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    flags = _SECCOMP_FILTER_FLAG_NEW_LISTENER | _SECCOMP_FILTER_FLAG_SPEC_ALLOW
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    listener: int = libc.syscall(*map(ctypes.c_long, (seccomp_number, _SECCOMP_SET_MODE_FILTER, flags)), program)
    if listener < 0:
        raise OSError(f"seccomp failed: {os.strerror(ctypes.get_errno())}")
    return listener


def receive_notification(listener: int) -> Notification:
    """Wait for the next notification.

    This and the functions below raise `FileNotFoundError` if a signal has interrupted the system call.
    """
    buffer = bytearray(_NOTIFICATION.size)
    fcntl.ioctl(listener, _SECCOMP_IOCTL_NOTIF_RECV, buffer)
    return Notification(*_NOTIFICATION.unpack(buffer))


def replace_descriptor(listener: int, notification: Notification, replacement: int) -> None:
    """Do `dup2(replacement, notification.descriptor)` in the blocked process."""
    request = struct.pack(
        "=QIIII", notification.id, _SECCOMP_ADDFD_FLAG_SETFD, replacement, notification.descriptor, os.O_CLOEXEC
    )
    fcntl.ioctl(listener, _SECCOMP_IOCTL_NOTIF_ADDFD, request)


def continue_syscall(listener: int, notification: Notification) -> None:
    response = struct.pack("=QqiI", notification.id, 0, 0, _SECCOMP_USER_NOTIF_FLAG_CONTINUE)
    fcntl.ioctl(listener, _SECCOMP_IOCTL_NOTIF_SEND, response)
