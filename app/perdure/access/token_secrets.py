"""Generating and hashing the secret of a named token."""

import hashlib
import secrets

SERVER_TOKEN_NAME = "server"
"""The name of PERDURE_TOKEN and of a server's generated token."""
SECRET_PREFIX = "perdure_"
"""Lets secret scanners, and Perdure's own redaction, recognise a token under any variable name."""
_SECRET_BYTES = 24


def generate_secret() -> str:
    return SECRET_PREFIX + secrets.token_hex(_SECRET_BYTES)


def hash_secret(secret: bytes) -> str:
    """Return the digest to store. A secret has 192 random bits, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(secret).hexdigest()
