"""The tokens in callback URLs.

A token is a prefix, a key that finds the wait, and a secret. Replacing a URL changes only the secret, so the old URL
can still be recognised. Tokens are alphanumeric, so that escaping for a URL, JSON or HTML leaves them searchable.
"""

import re
import secrets

_PREFIX = "pdcb"
_PART_BYTES = 16
_PART_PATTERN = f"[0-9a-f]{{{2 * _PART_BYTES}}}"
TOKEN_PATTERN = re.compile(f"{_PREFIX}(?P<key>{_PART_PATTERN})(?P<secret>{_PART_PATTERN})")
_TOKEN_BYTES_PATTERN = re.compile(TOKEN_PATTERN.pattern.encode())
_MASKED_TOKEN = _PREFIX.encode() + b"*" * (4 * _PART_BYTES)


def generate_token_part() -> str:
    return secrets.token_hex(_PART_BYTES)


def format_token(key: str, secret: str) -> str:
    return f"{_PREFIX}{key}{secret}"


def format_callback_url(public_url: str, token: str) -> str:
    return f"{public_url}/callbacks/{token}"


def find_token_keys(content: bytes) -> set[str]:
    return {match["key"].decode() for match in _TOKEN_BYTES_PATTERN.finditer(content)}


def mask_tokens(content: bytes) -> bytes:
    """Return `content`, at the same length, with every token made unusable."""
    return _TOKEN_BYTES_PATTERN.sub(_MASKED_TOKEN, content)
