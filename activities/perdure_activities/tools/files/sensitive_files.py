"""Detection of the files that a model may read only with approval: hidden files and credential files."""

import re
from pathlib import Path

_DATA_SUFFIX = r"(\.(json|ya?ml|toml|ini|cfg|conf|xml|txt|csv|properties|enc))"
_CREDENTIAL_NAMES = (
    r".*\.(env|envrc)([._-].*)?",
    r"env\.(local|dev|development|test|staging|prod|production|sh|list)",
    r".*\.(pem|key|p8|p12|pfx|ppk|jks|keystore|keytab|kdbx|ovpn|secrets?|token|creds|kubeconfig)",
    r".*\.(tfvars|tfstate)(\..*)?",
    r"id_(rsa|dsa|ecdsa|ed25519)[^.]*",
    r"[._]?(netrc|pgpass|htpasswd|npmrc|pypirc|kubeconfig|token)",
    rf"kubeconfig([._-].*)?{_DATA_SUFFIX}|(.*[._-])?(pass|passwd|cookies)\.txt",
    rf"(.*[._-])?(credentials?|creds|secrets?|passwords?|api[_-]?keys?){_DATA_SUFFIX}?",
    rf"(.*[._-])?(credentials|secrets?|service[_-]?account)[._-].*{_DATA_SUFFIX}",
    r"(.*[._-])?(tokens?|auth|service[_-]?account(key)?)\.(json|txt)",
    r"wp-config\.php|local\.settings\.json|database\.yml|pgpass\.conf|rclone\.conf",
)
_CREDENTIAL_NAME = re.compile(rf"#?({'|'.join(_CREDENTIAL_NAMES)})(\.(bak|backup|old|orig|save|\d+)|[~#])*", re.S)
# Source trees have directories such as `reset-password` and `token`.
_CREDENTIAL_DIRECTORY_NAME = re.compile(r"(.*[._-])?(credentials|creds|secrets?|passwords)", re.S)
# The line of key material distinguishes a key from source code that only mentions the header.
_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]{0,20}PRIVATE KEY( BLOCK)?-----(\s|\\[nr]){1,40}([A-Za-z0-9+/]{16}|[\w-]+: )|^PuTTY-User-Key"
)
_MAX_SCANNED_BYTES = 65_536


def is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.fullmatch(name.casefold()) is not None


def is_sensitive_name(name: str, *, is_directory: bool) -> bool:
    """Return whether the file or directory `name` is hidden or is named like one that contains credentials."""
    pattern = _CREDENTIAL_DIRECTORY_NAME if is_directory else _CREDENTIAL_NAME
    return name.startswith(".") or pattern.fullmatch(name.casefold()) is not None


def has_private_key(path: Path) -> bool:
    """Return whether `path` is a regular file with a private key near its start."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return _PRIVATE_KEY.search(stream.read(_MAX_SCANNED_BYTES)) is not None
    except OSError:
        return False
