"""Secrets that are written as `{env: NAME}` inside JSON data, such as the body of an HTTP request."""

import re
from collections.abc import Iterator
from typing import Any

from perdure_flow.definition.base import KeyPath, Secret

# A name in lower case is data, as in `{env: production}`.
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")


def parse_secret(value: Any) -> Secret | None:
    """Return the secret that `value`, which is part of a flow's source, refers to. Return None if it is data."""
    match value:
        case Secret():
            return value
        case {"env": str(name), **other_keys} if _VARIABLE_NAME.fullmatch(name) and other_keys.keys() <= {"prefix"}:
            prefix = other_keys.get("prefix", "")
            return Secret(env=name, prefix=prefix) if isinstance(prefix, str) else None
    return None


def iter_secrets(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Secret]]:
    """Yield each secret in `value`, with its path appended to `key_path`."""
    if secret := parse_secret(value):
        yield key_path, secret
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iter_secrets(item, (*key_path, key))
