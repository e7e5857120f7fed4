"""`TokenRepository`: named tokens. Only the digest of a token's secret is stored."""

import asyncio
import json
from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import Connection, bindparam, delete, select

from perdure_store.database import Database, ResultRow, Write
from perdure_store.poller import Poller
from perdure_store.repositories.actions import record_restore_revocation
from perdure_store.schema import build_upsert
from perdure_store.schema.tokens import tokens
from perdure_store.writer import execute_all

_REVOCATION_POLL_SECONDS = 0.5
_SELECT_BY_DIGEST = select(tokens).where(tokens.c.digest == bindparam("digest"))


@dataclass(frozen=True)
class StoredToken:
    name: str
    digest: str
    role: str
    flows: list[str] | None
    directory: str | None
    created: float
    actor: str


class TokenRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._digests_by_waiter: dict[asyncio.Event, str] = {}
        self.poller = Poller(self._notify_revocations, _REVOCATION_POLL_SECONDS)

    async def find_by_digest(self, digest: str) -> StoredToken | None:
        row = await self._database.fetch_one(_SELECT_BY_DIGEST, digest=digest)
        return None if row is None else _parse_row(row)

    async def list_all(self) -> list[StoredToken]:
        return [_parse_row(row) for row in await self._database.fetch_all(select(tokens).order_by(tokens.c.name))]

    async def create(self, token: StoredToken, dependent_writes: Iterable[Write]) -> bool:
        """Commit `token`. If its name exists, skip `dependent_writes` and return False."""
        row = {**vars(token), "flows": None if token.flows is None else json.dumps(token.flows)}

        def write_dependents_if_inserted(connection: Connection) -> bool:
            if connection.execute(_SELECT_BY_DIGEST, {"digest": token.digest}).first() is None:
                return False
            execute_all(connection, dependent_writes)
            return True

        return await self._database.transact(write_dependents_if_inserted, [(build_upsert(tokens), row)])

    async def delete(self, digest: str, writes: Iterable[Write]) -> None:
        """Delete a token in one transaction with `writes`."""
        await self._database.write([(delete(tokens).where(tokens.c.digest == digest), {}), *writes])

    async def wait_for_revocation(self, digest: str) -> None:
        """Return when any process has deleted the token. All waiters share one query for each poll."""
        is_revoked = asyncio.Event()
        self._digests_by_waiter[is_revoked] = digest
        self.poller.start()
        try:
            await is_revoked.wait()
        finally:
            del self._digests_by_waiter[is_revoked]

    async def _notify_revocations(self) -> bool:
        digests_by_waiter = dict(self._digests_by_waiter)
        if not digests_by_waiter:
            return False
        query = select(tokens.c.digest).where(tokens.c.digest.in_(set(digests_by_waiter.values())))
        valid_digests = set(await self._database.fetch_scalars(query))
        for is_revoked, digest in digests_by_waiter.items():
            if digest not in valid_digests:
                is_revoked.set()
        return True


def revoke_restored_tokens(connection: Connection) -> list[str]:
    """Revoke every token of a restored store, which has no record of later revocations, and return their names."""
    token_names = sorted(connection.scalars(delete(tokens).returning(tokens.c.name)))
    for token_name in token_names:
        record_restore_revocation(connection, token_name)
    return token_names


def _parse_row(row: ResultRow) -> StoredToken:
    return StoredToken(**{**row._asdict(), "flows": None if row.flows is None else json.loads(row.flows)})
