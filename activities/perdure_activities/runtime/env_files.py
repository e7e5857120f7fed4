"""Reading a `.env` file."""

import codecs
import io
from pathlib import Path

from dotenv import dotenv_values

from perdure_flow.errors import UsageError


def read_env_file(path: Path) -> dict[str, str]:
    """Return the variables in `path`, or none if there is no such file. Raises UsageError if it is unreadable."""
    try:
        content = path.read_bytes()
    except FileNotFoundError, NotADirectoryError, IsADirectoryError:  # A virtual environment may be named `.env`.
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in content:
        raise UsageError(f"cannot read {path}: its encoding is UTF-16 or it contains NUL bytes; save it as UTF-8")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        reason = f"line {line_number} is not UTF-8, but in an encoding such as Windows-1252 (cp1252)"
        raise UsageError(f"cannot read {path}: {reason}; save it as UTF-8") from None
    variables = dotenv_values(stream=io.StringIO(text, newline=None))
    return {name: value for name, value in variables.items() if value is not None}
