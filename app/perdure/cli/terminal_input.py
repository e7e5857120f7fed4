"""Reads from the terminal without blocking the event loop."""

import asyncio
import os
import sys
import termios

from perdure.cli.output import escape_controls

_STDIN = 0
_STDERR = 2
_MAX_LINE_BYTES = 65_536


def has_terminal() -> bool:
    """Return whether this is a terminal's foreground job. Reading would suspend a background job, and its run."""
    try:
        return os.isatty(_STDERR) and os.tcgetpgrp(_STDIN) == os.getpgrp()
    except OSError:
        return False


def discard_pending_input() -> None:
    termios.tcflush(_STDIN, termios.TCIFLUSH)


async def read_line(prompt: str) -> str:
    """Print `prompt` and read one line. Raise EOFError on Ctrl-D."""
    loop = asyncio.get_running_loop()
    is_readable = asyncio.Event()
    print(escape_controls(prompt), end="", file=sys.stderr, flush=True)
    loop.add_reader(_STDIN, is_readable.set)
    line = b""
    try:
        await is_readable.wait()
        line = os.read(_STDIN, _MAX_LINE_BYTES)
    finally:
        loop.remove_reader(_STDIN)
        if not line.endswith(b"\n"):
            print(file=sys.stderr)
    if not line:
        raise EOFError
    return line.decode(errors="replace").removesuffix("\n")
