"""Inputs declared with `secret: true`: their values and placeholders.

Records, events and history contain a placeholder. Only the fields of a side effect, and `when`, can read the value.
"""

import re
from collections.abc import Mapping
from typing import Any

from perdure_flow.definition.base import KeyPath, Schema

_PLACEHOLDER = re.compile(r"\[secret \w+\]")


def list_secret_names(declarations: Mapping[str, Schema]) -> list[str]:
    return [name for name, schema in declarations.items() if schema.get("secret") is True]


def format_placeholder(name: str) -> str:
    return f"[secret {name}]"


def is_placeholder(value: Any) -> bool:
    return isinstance(value, str) and _PLACEHOLDER.fullmatch(value) is not None


def split_secrets(
    declarations: Mapping[str, Schema], values: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return `values` with a placeholder for each secret input, and the secret values by name."""
    secrets = {name: values[name] for name in list_secret_names(declarations) if values.get(name)}
    return {**values, **{name: format_placeholder(name) for name in secrets}}, secrets


def validate_secret_values(declarations: Mapping[str, Schema], values: Mapping[str, Any]) -> list[tuple[KeyPath, str]]:
    """Reject a placeholder that was copied from a record or a results file, which would be sent as the secret."""
    message = "this is the placeholder of a secret, not its value"
    return [((name,), message) for name in list_secret_names(declarations) if is_placeholder(values.get(name))]
