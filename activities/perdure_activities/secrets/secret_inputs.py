"""Storing the values of secret inputs, and revealing them to the steps that may read them."""

import html
import json
import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from pydantic_core import from_json

from perdure_activities.secrets.redaction import MIN_SECRET_LENGTH, Redactor
from perdure_flow.conversation.messages import is_file
from perdure_flow.definition.secret_inputs import format_placeholder
from perdure_flow.surrogates import serialize_json
from perdure_flow.templates.template import map_strings
from perdure_store.database import Cipher, Database

_FORM_BODY = re.compile(r"[\w.%+\[\]-]+=\S*")


class SecretVault:
    """Encrypts a run's secret inputs for the `secrets` column, whether or not the rest of the store is encrypted."""

    def __init__(self, database: Database, create_cipher: Callable[[], Cipher]) -> None:
        self._database = database
        self._create_cipher = create_cipher

    def encrypt(self, secrets: Mapping[str, str]) -> bytes | None:
        return self._database.encrypt(self._create_cipher().encrypt(serialize_json(secrets))) if secrets else None

    def decrypt(self, column_value: bytes | None) -> dict[str, str]:
        if column_value is None:
            return {}
        secrets: dict[str, str] = from_json(self._create_cipher().decrypt(self._database.decrypt(column_value)))
        return secrets


class StepSecrets:
    """The secret inputs of one run, as one step uses them."""

    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._secrets_by_placeholder = {format_placeholder(name): value for name, value in secrets.items()}
        self._secrets = secrets
        self._redactor = Redactor(secrets)
        self._revealed_secrets: dict[str, str] = {}

    def reveal(self, placeholder: Any) -> Any:
        """Return the value that `placeholder` stands for, or `placeholder` itself if it is not one."""
        if not isinstance(placeholder, str) or placeholder not in self._secrets_by_placeholder:
            return placeholder
        self._revealed_secrets[placeholder] = self._secrets_by_placeholder[placeholder]
        return self._secrets_by_placeholder[placeholder]

    def expand_placeholders(self, edits: dict[str, Any]) -> dict[str, Any]:
        """Return a person's `edits` of a step with the secrets that the step reads restored."""
        for placeholder, secret in self._revealed_secrets.items():
            encoded_secret = quote(secret, safe="")
            if isinstance(url := edits.get("url"), str):
                # As in a template, only a value at the start of a URL is not percent-encoded.
                edits = {**edits, "url": url[:1] + url[1:].replace(placeholder, encoded_secret)}
            if isinstance(body := edits.get("body"), str):
                edits = {**edits, "body": _expand_in_body(body, placeholder, secret)}
            for encoded_placeholder in (quote(placeholder), quote_plus(placeholder)):
                edits = _replace_text(edits, encoded_placeholder, encoded_secret)
            edits = _replace_text(edits, placeholder, secret)
        return edits

    def redact(self, value: Any) -> Any:
        """Redact a message, or a step's outputs.

        A short secret or a number could occur by chance, so it is replaced only in a step that reads it.
        """
        value = self._redactor.redact(value)
        if not self._revealed_secrets:
            return value
        short_secrets = {
            name: secret
            for name, secret in self._secrets.items()
            if format_placeholder(name) in self._revealed_secrets and len(secret.strip()) < MIN_SECRET_LENGTH
        }
        redactor = Redactor(short_secrets, min_length=1)
        if not isinstance(value, dict):
            return redactor.redact(value)
        return {name: self._redact_output(name, output, redactor) for name, output in value.items()}

    def _redact_output(self, name: str, output: Any, redactor: Redactor) -> Any:
        if name in ("status", "exit_code"):
            return output
        if is_file(output):
            return {**output, "name": redactor.redact(output["name"])}
        placeholders = {secret.strip(): placeholder for placeholder, secret in self._revealed_secrets.items()}
        return _replace_numbers(redactor.redact(output), placeholders)


def _replace_numbers(value: Any, placeholders: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _replace_numbers(item, placeholders) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_numbers(item, placeholders) for item in value]
    return placeholders.get(str(value), value) if type(value) in (int, float) else value


def _expand_in_body(body: str, placeholder: str, secret: str) -> str:
    """Replace `placeholder` by `secret`, escaped for the syntax of `body`: a form, JSON or XML."""
    if _FORM_BODY.fullmatch(body.replace(placeholder, "").strip()):
        return body.replace(placeholder, quote(secret, safe=""))
    if body.lstrip().startswith("<"):
        return body.replace(placeholder, html.escape(secret))
    try:
        json.loads(body)
    except ValueError, RecursionError:
        return body.replace(placeholder, secret)
    return body.replace(placeholder, json.dumps(secret)[1:-1])


def _replace_text(value: Any, old: str, new: str) -> Any:
    return map_strings(value, lambda text: text.replace(old, new))
