"""Provides the bearer token that HTTP clients must send."""

import os
import re
import secrets
from pathlib import Path

from filelock import FileLock

from perdure_flow.data_directories import create_private_directory
from perdure_flow.errors import UsageError

_TOKEN_BYTES = 32


def pop_environment_token() -> str | None:
    """Return PERDURE_TOKEN and remove it from the environment, so that a flow's commands do not inherit it."""
    token = os.environ.pop("PERDURE_TOKEN", "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise UsageError("PERDURE_TOKEN must be printable ASCII without spaces, because it is sent in an HTTP header")
    return token or None


def load_or_create_token(home: Path, directory_key: str) -> str:
    """Return a served directory's stored token, generating it on first use.

    Each directory has its own token, so that the clients of one cannot run the flows of another.
    """
    create_private_directory(home)
    token_file = create_private_directory(home / "tokens") / directory_key
    with FileLock(token_file.with_suffix(".lock")):
        token_file.touch(mode=0o600)
        token = token_file.read_text(encoding="ascii").strip()
        if not token:
            token = secrets.token_urlsafe(_TOKEN_BYTES)
            token_file.write_text(token, encoding="ascii")
    return token
