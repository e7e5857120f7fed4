"""The exit codes of the `perdure` command."""

import os
import sys
from contextlib import suppress
from enum import IntEnum
from typing import NoReturn

SIGNAL_EXIT_CODE_BASE = 128
"""A command that a signal stopped exits with this plus the signal's number, as in a shell."""


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILURE = 1
    USAGE_ERROR = 2
    WAITING = 3


def get_run_exit_code(status: str) -> ExitCode:
    exit_codes = {"completed": ExitCode.SUCCESS, "waiting": ExitCode.WAITING, "paused": ExitCode.WAITING}
    return exit_codes.get(status, ExitCode.FAILURE)


def get_batch_exit_code(status: str) -> ExitCode:
    exit_codes = {"completed": ExitCode.SUCCESS, "failed": ExitCode.FAILURE, "cancelled": ExitCode.FAILURE}
    return exit_codes.get(status, ExitCode.WAITING)


def exit_immediately(exit_code: int) -> NoReturn:
    """Exit without waiting for threads, such as a download or a flow's Python function, as `sys.exit` would."""
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)
