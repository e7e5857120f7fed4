"""Routes: a receiver as it is stored, and the rules for which process may resolve it to a URL.

The value of a variable is never stored, and each process has its own variables. So a route records whose environment
is the right one, and a fingerprint by which any other process recognises the same values.
"""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

lazy from standardwebhooks import Webhook

from perdure_activities.runtime.env_files import read_env_file
from perdure_activities.runtime.environment import Environment
from perdure_flow.definition.base import Secret
from perdure_flow.definition.notifications import Notification, validate_receiver_url
from perdure_flow.errors import UsageError

type VariableLookup = Callable[[str], str | None]

_DIGEST_LENGTH = 24
_FINGERPRINT_BYTES = 4
_SCRYPT_COST = 2**10


class MissingVariable(UsageError):
    """A receiver's `url` or `secret` names a variable that is not set."""


@dataclass(frozen=True)
class Destination:
    """The values of a receiver's `url` and `secret`."""

    url: str = field(repr=False)
    secret: str | None = field(repr=False)


@dataclass(frozen=True)
class Route:
    receiver: Notification
    label: str
    """Names the receiver in listings and logs, without revealing its URL."""
    directory: str
    """The flow's directory."""
    queue: str | None = None
    """The shared task queue of the run, if it has one."""
    fingerprint: str | None = None
    """Identifies the destination that the run's process had. None if it is unknown."""

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        return cls(**{**data, "receiver": Notification.model_validate(data["receiver"])})

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "receiver": self.receiver.model_dump()}

    @property
    def key(self) -> str:
        return compute_digest(identify_receiver(self.receiver), self.directory, self.queue, self.fingerprint)

    def bind(self, environment: Environment) -> Self:
        """Return the route with the fingerprint of the values in `environment`, if it has them."""
        destination = _find_destination(self.receiver, environment.get)
        fingerprint = None if destination is None else _compute_fingerprint(destination, self.directory)
        return replace(self, fingerprint=fingerprint)


class RouteResolver:
    """Decides which of this process's variables may be used for a route."""

    def __init__(self, get_environment: Callable[[str], Environment]) -> None:
        self._get_environment = get_environment
        self._directories: set[str] = set()
        self._queues: set[str] = set()

    def adopt(self, *, directory: str | None = None, queue: str | None = None) -> bool:
        """Record that this process executes the runs of the shared `queue`, or else those of the flows in `directory`.

        Return whether that is new.
        """
        names = self._directories if queue is None else self._queues
        name = queue or directory or ""
        is_new = name not in names
        names.add(name)
        return is_new

    def is_owner(self, route: Route) -> bool:
        """Return whether this process's environment is the one that the route's run has, or would have."""
        if route.queue is not None:
            return route.queue in self._queues
        return route.directory in self._directories or route.directory == os.getcwd()

    def resolve(self, route: Route) -> Destination | None:
        """Return the route's destination, or None if another process must deliver it.

        Raise UsageError if this process is the owner and lacks a variable, or if a `.env` file is unreadable.
        """
        environment = self._get_environment(route.directory)
        file_destination = _find_destination(route.receiver, read_env_file(Path(route.directory, ".env")).get)
        for destination in (_find_destination(route.receiver, environment.get), file_destination):
            if destination and _compute_fingerprint(destination, route.directory) == route.fingerprint:
                return destination
        if self.is_owner(route):  # The URL has been set or corrected since.
            return read_destination(route.receiver, environment.get)
        return file_destination if route.fingerprint is None and route.queue is None else None


def compute_digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_DIGEST_LENGTH]


def identify_receiver(receiver: Notification) -> str:
    return receiver.model_dump_json(exclude={"events"})


def list_routes(receivers: list[Notification], directory: str) -> list[Route]:
    """Return a route for each distinct receiver, with the events of all its entries."""
    routes: dict[str, Route] = {}
    for index, receiver in enumerate(receivers):
        label = receiver.url.env if isinstance(receiver.url, Secret) else f"notifications.{index}"
        route = routes.setdefault(identify_receiver(receiver), Route(receiver.model_copy(), label, directory))
        route.receiver.events = list(dict.fromkeys([*route.receiver.events, *receiver.events]))
    return list(routes.values())


def read_destination(receiver: Notification, get_variable: VariableLookup) -> Destination:
    """Return the receiver's values. Raise MissingVariable if one is not set."""

    def read_secret(secret: Secret) -> str:
        value = (get_variable(secret.env) or "").strip()
        if not value:
            raise MissingVariable(f"the environment variable {secret.env} is not set")
        return secret.prefix + value

    url = read_secret(receiver.url) if isinstance(receiver.url, Secret) else receiver.url
    return Destination(url, None if receiver.secret is None else read_secret(receiver.secret))


def validate_destination(receiver: Notification, destination: Destination) -> str | None:
    """Return why nothing can be sent to `destination`, or None. It may import Apprise, so call it on a thread."""
    if message := validate_receiver_url(destination.url, destination.secret is not None):
        return (
            f"the value of {receiver.url.env} {message}" if isinstance(receiver.url, Secret) else f"the URL {message}"
        )
    if receiver.secret is not None and destination.secret is not None:
        try:
            Webhook(destination.secret)
        except Exception:  # The library's errors have no common base class.
            return f"the value of {receiver.secret.env} must be Base64, optionally after `whsec_`"
    return None


def _find_destination(receiver: Notification, get_variable: VariableLookup) -> Destination | None:
    try:
        return read_destination(receiver, get_variable)
    except MissingVariable:
        return None


@lru_cache(maxsize=256)
def _compute_fingerprint(destination: Destination, salt: str) -> str:
    """Return a digest that is too short and too slow to recover a password from."""
    material = json.dumps([destination.url, destination.secret]).encode()
    return hashlib.scrypt(material, salt=os.fsencode(salt), n=_SCRYPT_COST, r=8, p=1, dklen=_FINGERPRINT_BYTES).hex()
