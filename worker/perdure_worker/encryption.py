"""AES-256-GCM encryption of stored values and Temporal payloads.

Encrypted data consists of a marker, the id of the key, a nonce and the ciphertext.
"""

import hmac
import os
from pathlib import Path

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM
lazy from filelock import FileLock

from perdure_flow import data_directories
from perdure_flow.errors import SetupError

ENCRYPTION_KEY_VARIABLE = "PERDURE_ENCRYPTION_KEY"
MIN_KEY_LENGTH = 32
LOCAL_KEY_FILE = "local.key"
_LOCAL_KEY_BYTES = 32
_MARKER = b"\x89perdure"
_KEY_ID_BYTES = 8
_PLAINTEXT_KEY_ID = b"\0" * _KEY_ID_BYTES
_HEADER_BYTES = len(_MARKER) + _KEY_ID_BYTES
_NONCE_BYTES = 12


class Keyring:
    """Encrypts with the first of the comma-separated `secrets`, and decrypts with any of them.

    Without secrets it leaves data unencrypted.
    """

    def __init__(self, secrets: str | None) -> None:
        self._ciphers: dict[bytes, AESGCM] = {}
        for secret in _parse_secrets(secrets):
            key_id = _derive_bytes(secret, b"name")[:_KEY_ID_BYTES]
            self._ciphers[key_id] = AESGCM(_derive_bytes(secret, b"key"))
        self.key_ids = [key_id.hex() for key_id in self._ciphers]
        """They identify the keys without revealing anything about them."""

    def encrypt(self, data: bytes) -> bytes:
        if self._ciphers:
            key_id, cipher = next(iter(self._ciphers.items()))
            header = _MARKER + key_id
            nonce = os.urandom(_NONCE_BYTES)
            return header + nonce + cipher.encrypt(nonce, data, header)
        # A user's file may itself begin with the marker, so that case is escaped.
        return _MARKER + _PLAINTEXT_KEY_ID + data if data.startswith(_MARKER) else data

    def decrypt(self, data: bytes) -> bytes:
        """Return the plaintext of `data`. Raise `SetupError` if its key is missing or it fails authentication."""
        if not data.startswith(_MARKER):
            return data
        key_id = data[len(_MARKER) : _HEADER_BYTES]
        if key_id == _PLAINTEXT_KEY_ID:
            return data[_HEADER_BYTES:]
        if key_id not in self._ciphers:
            raise self.create_missing_key_error("this data")
        nonce_end = _HEADER_BYTES + _NONCE_BYTES
        try:
            return self._ciphers[key_id].decrypt(data[_HEADER_BYTES:nonce_end], data[nonce_end:], data[:_HEADER_BYTES])
        except InvalidTag, ValueError:
            raise SetupError("cannot decrypt: the encrypted data has been damaged or altered") from None

    def create_missing_key_error(self, subject: str) -> SetupError:
        """Return the error for `subject`, such as "the store", being encrypted with a key that is not here."""
        if not self._ciphers:
            return SetupError(f"{subject} is encrypted; set {ENCRYPTION_KEY_VARIABLE} to its key")
        return SetupError(
            f"{subject} is encrypted with a key that is not in {ENCRYPTION_KEY_VARIABLE}; "
            "to change keys, set it to NEW,OLD"
        )


def get_local_key(home: Path) -> str:
    """Return the random key of the data directory `home`, creating it on first use. `Keyring` accepts it."""
    path = home / LOCAL_KEY_FILE
    if not path.exists():
        with FileLock(data_directories.create_private_directory(home) / "local.lock"):
            if not path.exists():
                data_directories.write_private_file(path, os.urandom(_LOCAL_KEY_BYTES).hex())
    key = path.read_text(encoding="ascii", errors="replace").strip()
    if len(key) < MIN_KEY_LENGTH:
        raise SetupError(
            f"the key in {path} has fewer than {MIN_KEY_LENGTH} characters; restore the file from a backup"
        )
    return key


def _parse_secrets(text: str | None) -> list[bytes]:
    if not text:
        return []
    secrets = [secret.strip().encode(errors="surrogateescape") for secret in text.split(",")]
    if any(len(secret) < MIN_KEY_LENGTH for secret in secrets):
        raise SetupError(
            f"each key in {ENCRYPTION_KEY_VARIABLE} needs at least {MIN_KEY_LENGTH} characters; "
            "generate one with `openssl rand -hex 32`"
        )
    return secrets


def _derive_bytes(secret: bytes, label: bytes) -> bytes:
    """Derive 32 bytes from `secret`. The labels are part of the stored format."""
    return hmac.digest(secret, b"perdure " + label, "sha256")
