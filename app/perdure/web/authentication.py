"""`Authenticator`, which finds the caller of a bearer token and the part of the server that the caller sees."""

import hmac
from dataclasses import replace

from cachetools import LRUCache

from perdure.access.permissions import Permissions
from perdure.access.token_secrets import SERVER_TOKEN_NAME, hash_secret
from perdure.client.facade import AsyncClient
from perdure.web.access import Caller
from perdure.web.context import ServerContext
from perdure.web.scope import CatalogScope, RestrictedCatalog

_MAX_CACHED_CONTEXTS = 256


class Authenticator:
    def __init__(self, context: ServerContext, server_token: str) -> None:
        self._context = context
        self._server_token = server_token.encode()
        self._restricted_contexts: LRUCache[frozenset[str], ServerContext] = LRUCache(_MAX_CACHED_CONTEXTS)

    async def find_caller(self, secret: bytes) -> Caller | None:
        """Return the caller, or None if `secret` is not a token for this server's directory.

        A named token is read from the store on every request, so that its revocation takes effect at once.
        """
        directory = str(self._context.catalog.directory)
        if hmac.compare_digest(secret, self._server_token):
            return Caller(SERVER_TOKEN_NAME, Permissions("editor", directory=directory))
        token = await self._context.components.store.tokens.find_by_digest(hash_secret(secret))
        if token is None:
            return None
        permissions = Permissions.from_token(token)
        return Caller(token.name, permissions, token.digest) if permissions.allows_directory(directory) else None

    async def get_context(self, caller: Caller) -> ServerContext:
        """Return a context whose catalog, scope and client see only the caller's flows."""
        flows = caller.permissions.flows
        if flows is None:
            return self._context
        if flows not in self._restricted_contexts:
            catalog = RestrictedCatalog(self._context.catalog, flows)
            scope = CatalogScope(catalog, self._context.components.store)
            # The server's own client closes the session that this one shares.
            client = AsyncClient.from_session(self._context.client.session, scope=scope)
            self._restricted_contexts[flows] = replace(
                self._context, catalog=catalog, scope=scope, client=client, components=await client.get_components()
            )
        return self._restricted_contexts[flows]
