"""Deciding from a variable's name and value whether it contains a secret."""

import re
from functools import lru_cache

from perdure_activities.secrets.redaction import has_embedded_credentials

_SECRET_NAME = re.compile(
    r"(^|_)((API|ACCESS|SECRET|PRIVATE)?KEY|PASS|PAT|PW|AUTH|AUTHORIZATION|CREDENTIAL|CRED|HEADER|COOKIE)S?\d*(_|$)"
    r"|(TOKEN|SECRET|PASSW(OR)?D|PASSPHRASE|MNEMONIC|_PWD)S?\d*(_|$)",
    re.I,
)
_SECRET_NAME_ENDING = re.compile(
    r"(KEY|TOKEN|SECRET|PASS|PASSW(OR)?D|PASSPHRASE|PWD?|CREDENTIAL|HEADER)S?[\d_]*$", re.I
)
_SECRET_URL_NAME = re.compile(r"(^|_)(DATABASE_URL|WEBHOOK(_URL)?)S?$|^TEMPORAL_GRPC_META_", re.I)
# As in TOKEN_FILE or AUTH_DOMAIN, such a last word means that the value only describes the secret.
_SETTING_NAME = re.compile(
    r"(^|_)(FILE|PATH|DIR|DIRECTORY|HOME|SOCK|HOST|DOMAIN|ADDRESS|PORT|REGION|NAME|NAMESPACE|USER|USERNAME|EMAIL|MODEL"
    r"|PROVIDER|TYPE|METHOD|MODE|ALGORITHM|PREFIX|ENV|ENVIRONMENT|LEVEL|VERSION|TIMEOUT|TTL|TZ|TIMEZONE|LANG|LOCALE)$",
    re.I,
)
_URL_NAME = re.compile(r"_(URL|URI|ENDPOINT)$", re.I)
# A word, a number, a path or a URL.
_SETTING_VALUE = re.compile(r"[a-z]{1,12}|[A-Z]{1,12}|[\d.]{1,12}|(\w+://|[.~]{0,2}/)[\w./:-]*")
_TOKEN = re.compile(r"[A-Za-z0-9]{20}")
# Tokens whose issuers mark them, and private keys.
_SECRET_VALUE = re.compile(
    r"([sr]k[-_]|whsec_|gh[opsur]_|github_pat_|glpat-|xox[abepr]-|xapp-|hf_|gsk_|xai-|npm_|pypi-|shpat_|AIza|SG\.)"
    r"(?=.*[A-Za-z0-9]{16})[\w.-]+|eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+|.*-----BEGIN [A-Z ]*PRIVATE KEY.*"
    r"|perdure_[0-9a-f]{48}",
    re.S,
)
# These name a field, a record or a header, unless the value looks generated.
_FIELD_NAME = re.compile(
    r"(^|_)((SORT|PARTITION|PRIMARY|FOREIGN|RANGE|GROUP|CACHE|CONFIG|PROJECT|ISSUE|OBJECT|ROUTING|ID)_KEY"
    r"|(CSV|TABLE|KEY|TOKEN)_HEADER|MAX(_[A-Z]+)*_TOKEN)S?[\d_]*$",
    re.I,
)
# The default passwords of development containers. Each is also an ordinary word or a program's name.
_DEFAULT_PASSWORDS = {"password", "postgres", "postgresql", "rabbitmq", "temporal", "keycloak", "wordpress"}
_IDENTIFIER_NAME = re.compile(r"(?<!SESSION)_(ID|ARN|CHANNEL|BUCKET)S?$", re.I)
_WORD = re.compile(r"[A-Z]{1,12}|[a-z]{1,16}|[a-z]{0,12}([A-Z][a-z]{2,12}){1,3}|\d{1,8}")
# As in `v2` or `x86`. A licence key consists of several.
_SHORT_CODE = re.compile(r"[A-Za-z0-9]{1,4}")
_WORD_SEPARATOR = re.compile(r"[,./:@_-]|(?: &)? ")
_MAX_WORD_COUNT = 8


@lru_cache(maxsize=4096)
def is_secret(name: str, value: str) -> bool:
    """Return whether the variable is evidently a secret, so that no output may contain its value."""
    if _SECRET_URL_NAME.search(name) or has_embedded_credentials(value) or _SECRET_VALUE.fullmatch(value):
        return True
    if not _SECRET_NAME.search(name) or _URL_NAME.search(name):
        return False
    if value in _DEFAULT_PASSWORDS or (_FIELD_NAME.search(name) and _is_plain_text(value)):
        return False
    # A weak password looks like a setting, but so does the value of USE_AUTH or MAX_TOKENS_PER_DAY.
    return bool(_SECRET_NAME_ENDING.search(name)) or not _is_setting(name, value)


def may_be_secret(name: str, value: str) -> bool:
    """Return whether a `.env` variable could be a secret under an ordinary name: its value looks generated."""
    return not (_is_setting(name, value) or _IDENTIFIER_NAME.search(name) or _is_plain_text(value))


def _is_plain_text(value: str) -> bool:
    """Return whether `value` is a few words and numbers, like a company, a repository or an email address."""
    words = [word for word in _WORD_SEPARATOR.split(value) if word]
    codes = [word for word in words if not _WORD.fullmatch(word) and (word.isascii() or not word.isalpha())]
    return len(words) <= _MAX_WORD_COUNT and len(codes) <= 1 and all(map(_SHORT_CODE.fullmatch, codes))


def _is_setting(name: str, value: str) -> bool:
    """Return whether the variable's name or value is that of a setting, and the value contains no token."""
    return bool(_SETTING_NAME.search(name) or _SETTING_VALUE.fullmatch(value)) and not _TOKEN.search(value)
