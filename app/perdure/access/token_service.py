"""`TokenService`: the client's operations that create, list and revoke named tokens."""

import os
import re
import time
from collections.abc import Iterable
from pathlib import Path

from perdure.access.actors import build_action_write, get_actor
from perdure.access.permissions import ROLES, Role
from perdure_flow.errors import Conflict, NotFound, UsageError, format_suggestion
from perdure_flow.truncation import MAX_DETAIL_LENGTH, MAX_IDENTIFIER_LENGTH, truncate_for_message
lazy from perdure.access.records import CreatedToken, TokenRecord
lazy from perdure.access.token_secrets import SERVER_TOKEN_NAME, generate_secret, hash_secret
lazy from perdure_store.repositories.tokens import StoredToken
lazy from perdure_store.store import Store

MAX_NAME_LENGTH = 100
MAX_FLOW_COUNT = 1000
_NAME_PATTERN = f"[A-Za-z0-9][A-Za-z0-9_.@+-]{{0,{MAX_NAME_LENGTH - 1}}}"


class TokenService:
    def __init__(self, store: Store) -> None:
        self._store = store

    async def create_token(
        self,
        name: str,
        role: Role,
        *,
        flows: Iterable[str] | None = None,
        directory: str | os.PathLike[str] | None = None,
    ) -> CreatedToken:
        """Create a token for the HTTP API. Its secret is in the result's `token`, and cannot be read again.

        It is valid on every server that uses this store, or only on those that serve `directory`. With `flows`, it
        sees only the flows with these names. Raise Conflict if a token has this `name`.
        """
        validate_token_name(name)
        if role not in ROLES:
            raise UsageError(f"unknown role {truncate_for_message(role)!r}{format_suggestion(role, ROLES)}")
        secret = generate_secret()
        token = StoredToken(
            name=name,
            digest=hash_secret(secret.encode()),
            role=role,
            flows=None if flows is None else _normalize_flow_names(flows),
            directory=None if directory is None else _resolve_directory(directory),
            created=time.time(),
            actor=get_actor(),
        )
        action = build_action_write(self._store, "create_token", None, name, role=role, flows=token.flows)
        if not await self._store.tokens.create(token, [action]):
            raise Conflict(f"the token {name} already exists; revoke it first, or choose another name")
        return CreatedToken(**vars(token), token=secret)

    async def list_tokens(self) -> list[TokenRecord]:
        """Return the named tokens, sorted by name and without their secrets."""
        return [TokenRecord(**vars(token)) for token in await self._store.tokens.list_all()]

    async def revoke_token(self, name: str) -> None:
        """Delete a token. Servers refuse its next request, and end its open requests within a second."""
        await self.delete_token(select_token(await self._store.tokens.list_all(), name))

    async def delete_token(self, token: StoredToken) -> None:
        """Delete `token`, but not a later one with the same name."""
        action = build_action_write(self._store, "revoke_token", None, token.name)
        await self._store.tokens.delete(token.digest, [action])


def select_token(tokens: Iterable[StoredToken], name: str) -> StoredToken:
    """Return the one of `tokens` that is called `name`, or raise NotFound."""
    if name == SERVER_TOKEN_NAME:
        raise UsageError(f"the token {name} cannot be revoked; restart the server with another PERDURE_TOKEN")
    tokens_by_name = {token.name: token for token in tokens}
    if name not in tokens_by_name:
        # A person may pass the secret instead of the name, so the message does not quote it.
        raise NotFound(f"there is no token with that name{format_suggestion(name, tokens_by_name)}")
    return tokens_by_name[name]


def validate_token_name(name: str) -> None:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise UsageError(
            f"invalid token name {truncate_for_message(name)!r}: a name has up to {MAX_NAME_LENGTH} letters, digits"
            " and _.@+- and starts with a letter or digit"
        )
    if name.lower() == SERVER_TOKEN_NAME:
        raise UsageError(f"{SERVER_TOKEN_NAME} is the name of PERDURE_TOKEN and of generated tokens; choose another")


def _normalize_flow_names(flows: Iterable[str]) -> list[str]:
    if isinstance(flows, str):
        raise UsageError(f"flows must be a list of names, not the string {truncate_for_message(flows)!r}")
    names = sorted(set(flows))
    if not 1 <= len(names) <= MAX_FLOW_COUNT:
        raise UsageError(
            f"flows must have from 1 to {MAX_FLOW_COUNT:,} names, not {len(names):,}; omit it to allow all flows"
        )
    for name in names:
        if not 1 <= len(name) <= MAX_IDENTIFIER_LENGTH or not name.isprintable():
            raise UsageError(f"{truncate_for_message(name)!r} is not a flow's name")
    return names


def _resolve_directory(directory: str | os.PathLike[str]) -> str:
    # An unset shell variable must not select the working directory.
    if not os.fspath(directory).isprintable() or not os.path.isdir(directory):
        quoted_path = repr(truncate_for_message(os.fspath(directory), MAX_DETAIL_LENGTH))
        raise UsageError(f"{quoted_path} is not a directory; pass the directory that `perdure serve` is given")
    return str(Path(directory).resolve())
