"""The records that describe named tokens."""

from datetime import datetime

from pydantic import Field

from perdure.access.permissions import Role
from perdure.records import Record


class TokenRecord(Record):
    name: str
    role: Role
    flows: list[str] | None
    """The flows that the token is limited to; null for all flows."""
    directory: str | None
    """The served directory that the token is limited to; null for every server on this store."""
    created: datetime
    actor: str
    """Who created the token."""


class CreatedToken(TokenRecord):
    token: str = Field(repr=False)
    """The secret to send as `Authorization: Bearer TOKEN`. It is not stored, so it cannot be shown again."""
