"""The roles, and `Permissions`: what a token may do, and where."""

from dataclasses import dataclass
from typing import Literal, Self, cast, get_args

lazy from perdure_store.repositories.tokens import StoredToken

Role = Literal["viewer", "approver", "operator", "editor"]
ROLES: tuple[Role, ...] = get_args(Role)
"""Each role may do everything that the earlier ones may."""


@dataclass(frozen=True)
class Permissions:
    role: Role
    flows: frozenset[str] | None = None
    """The names of the accessible flows, or None for all."""
    directory: str | None = None
    """The resolved path of the accessible served directory, or None for all."""

    @classmethod
    def from_token(cls, token: StoredToken) -> Self:
        return cls(cast(Role, token.role), None if token.flows is None else frozenset(token.flows), token.directory)

    def has_role(self, role: Role) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)

    def allows_flow(self, flow_name: str) -> bool:
        return self.flows is None or flow_name in self.flows

    def allows_directory(self, directory: str) -> bool:
        return self.directory in (None, directory)

    def includes_flows(self, flows: frozenset[str] | None) -> bool:
        """Return whether these permissions allow each of `flows`, where None stands for all flows."""
        return self.flows is None or (flows is not None and flows <= self.flows)
