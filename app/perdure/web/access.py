"""How a route declares the role that it needs, and `Caller`, the token that a request was made with.

    @router.post("/{id}/cancel", openapi_extra=require_role("operator"))

The middleware enforces the declaration before it reads the body. A route that has none admits only an editor of all
flows.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from re import Pattern
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.routing import APIRoute, iter_route_contexts
from starlette.routing import BaseRoute

from perdure.access.permissions import Permissions, Role
from perdure_flow.errors import PerdureError, UsageError

PUBLIC_ROUTE: dict[str, Any] = {"security": []}
"""The `openapi_extra` of a route that needs no token. Its path must also be one of the middleware's public paths."""
_ROLE_KEY = "x-minimum-role"
_ALL_FLOWS_KEY = "x-requires-all-flows"


class Forbidden(UsageError):
    """The token is valid, but does not permit the operation."""


class TokenRevoked(PerdureError):
    """The token was revoked while its request was waiting."""


def require_role(role: Role, *, all_flows: bool = False) -> dict[str, Any]:
    """Return the `openapi_extra` of a route that needs `role` and, with `all_flows`, a token for all flows."""
    return {_ROLE_KEY: role, _ALL_FLOWS_KEY: all_flows}


@dataclass(frozen=True)
class Caller:
    name: str
    permissions: Permissions
    token_digest: str | None = None
    """Identifies a named token. It is None for the server's own token."""

    @property
    def actor(self) -> str:
        return f"token:{self.name}"

    def check_role(self, role: Role, operation: str = "this operation") -> None:
        """Raise Forbidden unless the token has `role` or a higher one."""
        if not self.permissions.has_role(role):
            raise Forbidden(
                f"{operation} needs the role {role}, and the token {self.name} has the role {self.permissions.role}"
            )

    def check_all_flows(self, operation: str = "this operation") -> None:
        """Raise Forbidden if the token is limited to some flows."""
        if self.permissions.flows is not None:
            raise Forbidden(f"{operation} needs a token for all flows, and the token {self.name} is limited to some")


@dataclass(frozen=True)
class RoutePolicy:
    role: Role = "editor"
    requires_all_flows: bool = True

    def check_caller(self, caller: Caller) -> None:
        caller.check_role(self.role)
        if self.requires_all_flows:
            caller.check_all_flows()


class RoutePolicies:
    """The policies of an application's API routes, in the order in which its router tries them."""

    def __init__(self, routes: list[BaseRoute]) -> None:
        self._policies_by_method: dict[str, list[tuple[Pattern[str], RoutePolicy]]] = {}
        for route in iter_route_contexts(routes):
            if isinstance(route.original_route, APIRoute):
                for method in route.methods or ():
                    entry = route.path_regex, _parse_policy(route.openapi_extra or {})
                    self._policies_by_method.setdefault(method, []).append(entry)

    def find_policy(self, method: str, path: str) -> RoutePolicy | None:
        """Return the policy of the route that will handle the request, or None if no API route will."""
        methods: Iterable[str] = ("HEAD", "GET") if method == "HEAD" else (method,)
        entries = (entry for name in methods for entry in self._policies_by_method.get(name, ()))
        return next((policy for pattern, policy in entries if pattern.match(path)), None)


def _parse_policy(openapi_extra: Mapping[str, Any]) -> RoutePolicy:
    if _ROLE_KEY not in openapi_extra:
        return RoutePolicy()
    return RoutePolicy(openapi_extra[_ROLE_KEY], openapi_extra[_ALL_FLOWS_KEY])


def get_caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def _provide_caller(request: Request) -> Caller:
    return get_caller(request)


CallerDep = Annotated[Caller, Depends(_provide_caller)]
