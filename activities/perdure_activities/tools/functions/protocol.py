"""The messages between a worker, its fork server and its function processes."""

import json
import os
import struct
import sys
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle

FRAME_HEADER = struct.Struct("!BQ")
"""A frame's type and the length of its payload."""
EXIT_NOTICE = struct.Struct("!ii")
"""From the fork server: a process id and its exit code, which is negative for a signal."""


class FrameType(IntEnum):
    CONFIGURE = 0
    """To a new process: its `ProcessContext` and the marker of its process tree."""
    REQUEST = 1
    STARTED = 2
    """From a new process: its id."""
    IMPORTED = 3
    """The request's module has been imported for the first time in this process."""
    STDOUT = 4
    STDERR = 5
    RESULT = 6
    """The function's value, and the newest change to the imported files that the bundle does not know."""
    ERROR = 7
    """The arguments of a `FunctionError`."""


@dataclass(frozen=True)
class FunctionRequest:
    target: str
    arguments: dict[str, Any] | None = None
    """None requests the function's tool definition instead of a call."""
    idempotency_key: str | None = None

    @property
    def module_name(self) -> str:
        return self.target.partition(":")[0]


@dataclass(frozen=True)
class ProcessContext:
    """The state that a function process copies from the worker. A process is reused only for an equal context."""

    code: CodeBundle
    working_directory: str
    sys_path: tuple[str, ...]
    sys_argv: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]

    @classmethod
    def capture(cls, code: CodeBundle) -> ProcessContext:
        sys_path = tuple(map(str, sys.path))
        return cls(code, os.getcwd(), sys_path, tuple(sys.argv), tuple(os.environ.items()))

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ProcessContext:
        return cls(**{**data, "code": CodeBundle.from_dict(data["code"])})

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "code": self.code.to_dict()}


def get_error_arguments(error: StepError) -> dict[str, Any]:
    """Return the arguments that construct a copy of `error`, as JSON data even if a user's code passed other types."""
    return {
        "type": error.type,
        "message": str(error.message),
        "retryable": bool(error.retryable),
        "retry_after_seconds": error.retry_after_seconds and float(error.retry_after_seconds),
        "uncertain": bool(error.uncertain),
        "pauses": bool(error.pauses),
    }


def encode_frame(frame_type: FrameType, payload: bytes = b"") -> bytes:
    return FRAME_HEADER.pack(frame_type, len(payload)) + payload


def encode_json_frame(frame_type: FrameType, value: Any) -> bytes:
    return encode_frame(frame_type, json.dumps(value).encode())
