"""`DeploymentRepository`: the last valid version of each served flow that has triggers."""

from dataclasses import dataclass

from sqlalchemy import bindparam, delete, select, update

from perdure_store.database import Database, ResultRow
from perdure_store.rows import get_row_columns
from perdure_store.schema import build_upsert
from perdure_store.schema.deployments import deployments


@dataclass(frozen=True)
class StoredDeployment:
    scope: str
    flow: str
    directory: str
    file: str
    snapshot: str
    updated: float
    error: str | None


_HAS_KEY = (deployments.c.scope == bindparam("scope_key"), deployments.c.flow == bindparam("flow_name"))
_SELECT_DEPLOYMENTS = select(*get_row_columns(StoredDeployment, deployments))
_SELECT_DEPLOYMENT = _SELECT_DEPLOYMENTS.where(*_HAS_KEY)


class DeploymentRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, scope: str, flow: str) -> StoredDeployment | None:
        row = await self._database.fetch_one(_SELECT_DEPLOYMENT, scope_key=scope, flow_name=flow)
        return None if row is None else self._decode_row(row)

    async def list_all(self, scope: str | None = None) -> list[StoredDeployment]:
        """Return the deployments of `scope`, or of every scope, by flow name."""
        query = _SELECT_DEPLOYMENTS.order_by(deployments.c.flow, deployments.c.scope)
        if scope is not None:
            query = query.where(deployments.c.scope == scope)
        return [self._decode_row(row) for row in await self._database.fetch_all(query)]

    async def save(self, deployment: StoredDeployment) -> None:
        row = {**vars(deployment), "error": self._database.encode_json(deployment.error)}
        await self._database.write(
            [(build_upsert(deployments, "directory", "file", "snapshot", "updated", "error"), row)]
        )

    async def set_error(self, scope: str, flow: str, error: str) -> None:
        parameters = {"scope_key": scope, "flow_name": flow, "error": self._database.encode_json(error)}
        await self._database.write([(update(deployments).where(*_HAS_KEY), parameters)])

    async def delete(self, scope: str, flow: str) -> None:
        await self._database.write([(delete(deployments).where(*_HAS_KEY), {"scope_key": scope, "flow_name": flow})])

    def _decode_row(self, row: ResultRow) -> StoredDeployment:
        return StoredDeployment(**{**row._asdict(), "error": self._database.decode_json(row.error)})
