"""Replacing secret values in text by their names."""

import base64
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from html.entities import codepoint2name
from typing import Any, NamedTuple
from urllib.parse import unquote

MIN_SECRET_LENGTH = 8
"""Replacing a shorter value, such as "1" or "true", would corrupt ordinary text."""
_MIN_BASE64_SECRET_LENGTH = 4

_URL_CREDENTIALS = re.compile(r"://(?P<user>[^\s:/?#]*)(?::(?P<password>[^\s/]*))?@")
# A query parameter, or a field of a connection string.
_CREDENTIAL_FIELD = re.compile(
    r"(?:^|[?&; ])[\w-]{0,30}?(?:password|pwd|secret|token|key|sig|signature)=([^\s&;]+)", re.I
)
_AUTHORIZATION = re.compile(r"\b(?:bearer|basic)(?: |%20)([\w.~+/=-]{8,})$", re.I)
# A segment of a URL's path that looks generated, as the last one of a chat service's webhook does.
_PATH_TOKEN = re.compile(r"(?<=[^/]/)(?=[\w:-]{0,200}\d)(?=[\w:-]{0,200}[A-Za-z])(?![a-z_-]+\d*\b)[\w:-]{20,}")
_BASE64_LINE = re.compile(r"[A-Za-z0-9+/=]{40,}")
_JSON_ESCAPES = {"\n": "n", "\r": "r", "\t": "t", "\b": "b", "\f": "f"}


class _SecretEncoding(NamedTuple):
    """One way in which a secret can appear in text."""

    anchor: str
    """A substring of every match, which is much faster to search for than `pattern`."""
    pattern: str
    length: int


class Redactor:
    """Replaces each value of `secrets`, which map names to values, by `[secret NAME]`.

    A value is also found when it is percent-encoded, escaped for JSON or HTML, or in Base64, and so is a password or
    token that is a part of it. A value that occurs twice takes its name from the earlier mapping.
    """

    def __init__(self, *secrets: Mapping[str, str], min_length: int = MIN_SECRET_LENGTH) -> None:
        self._placeholders: dict[_SecretEncoding, str] = {}
        for mapping in secrets:
            for name, value in mapping.items():
                for encoding in _list_encodings(value.strip(), min_length):
                    self._placeholders.setdefault(encoding, f"[secret {name}]")
        self._encodings = sorted(self._placeholders, key=lambda encoding: encoding.length, reverse=True)

    def redact(self, value: Any) -> Any:
        """Return `value` with the secrets replaced in every string inside it, keys included."""
        if not self._encodings:
            return value
        # One search through all the strings costs far less than one search for each.
        text = "\0".join(_list_strings(value))
        encodings = [encoding for encoding in self._encodings if encoding.anchor in text]
        return self._replace_secrets(value, encodings) if encodings else value

    def redact_text(self, text: str) -> str:
        return str(self.redact(text))

    def _replace_secrets(self, value: Any, encodings: list[_SecretEncoding]) -> Any:
        if isinstance(value, dict):
            return {
                self._replace_secrets(key, encodings): self._replace_secrets(item, encodings)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._replace_secrets(item, encodings) for item in value]
        if isinstance(value, str):
            for encoding in encodings:
                if encoding.anchor in value:
                    value = re.sub(encoding.pattern, self._placeholders[encoding].replace("\\", r"\\"), value)
        return value

    def find_placeholder(self, text: str) -> str | None:
        """Return a placeholder of one of the secrets that occurs in `text`."""
        return next((placeholder for placeholder in self._placeholders.values() if placeholder in text), None)


def has_embedded_credentials(value: str) -> bool:
    """Return whether `value` is a URL, a connection string or a header with a password or token in it."""
    return next(_find_embedded_credentials(value), None) is not None


def _list_strings(value: Any) -> list[str]:
    strings = []
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, dict):
            pending += item.keys()
            pending += item.values()
        elif isinstance(item, list):
            pending += item
    return strings


def _find_embedded_credentials(value: str) -> Iterator[str]:
    for match in _URL_CREDENTIALS.finditer(value):
        user = match["user"]
        password = match["password"]
        if password:
            yield f"{user}:{password}@"
            # A development default such as postgres:postgres is also an ordinary word.
            if password not in (user, "password"):
                yield password
        elif len(user) >= 2 * MIN_SECRET_LENGTH:
            yield user
    yield from _CREDENTIAL_FIELD.findall(value)
    yield from _AUTHORIZATION.findall(value)


@lru_cache(maxsize=1024)
def _list_encodings(value: str, min_length: int) -> tuple[_SecretEncoding, ...]:
    parts = [value]
    for credential in _find_embedded_credentials(value):
        parts += [credential, unquote(credential)]
    if value.startswith(("http://", "https://")):
        parts += _PATH_TOKEN.findall(value)
    if "\n" in value:
        # A private key is often shown indented, or one line at a time.
        parts += _BASE64_LINE.findall(value)
    encodings = []
    for part in dict.fromkeys(parts):
        if len(part) >= min_length:
            anchor = max(re.findall(r"[A-Za-z0-9]+", part), key=len, default="")
            encodings.append(_SecretEncoding(anchor, "".join(map(_build_character_pattern, part)), len(part)))
        if len(part) >= max(min_length, _MIN_BASE64_SECRET_LENGTH):
            encodings += [_SecretEncoding(encoded, re.escape(encoded), len(part)) for encoded in _encode_base64(part)]
    return tuple(encodings)


@lru_cache(maxsize=1024)
def _build_character_pattern(character: str) -> str:
    """Build a pattern for `character` and its escapes. Encoders differ in which characters they escape."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    utf16 = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode(errors="surrogatepass")),
        "".join(rf"\\{{1,2}}x{byte:02x}" for byte in character.encode(errors="surrogatepass")),
        "".join(rf"\\{{1,2}}u{unit}" for unit in utf16),
        f"&#0*{code};|&#x0*{code:x};",
    ]
    entity_name = "apos" if character == "'" else codepoint2name.get(code)
    if entity_name:
        escapes.append(f"&{entity_name};")
    if character == " ":
        escapes.append(r"\+")
    if character in _JSON_ESCAPES:
        escapes.append(rf"\\{{1,2}}{_JSON_ESCAPES[character]}")
    # Up to three backslashes, for JSON inside a JSON string.
    return rf"(?:(?i:{'|'.join(escapes)})|\\{{0,3}}{re.escape(character)})"


def _encode_base64(text: str) -> Iterator[str]:
    """Yield the Base64 characters that depend on `text` alone, for each of its three alignments in longer data."""
    text_bytes = text.encode(errors="surrogatepass")
    for offset, start in enumerate((0, 2, 3)):
        end = (offset + len(text_bytes)) * 8 // 6
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(bytes(offset) + text_bytes).decode()[start:end]
