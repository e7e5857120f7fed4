"""`FlowFileRepository`: which files belong to a served flow."""

from collections.abc import AsyncGenerator, Collection, Iterable, Sequence
from contextlib import aclosing
from itertools import batched
from typing import Any

from pydantic_core import from_json
from sqlalchemy import ColumnElement, Select, select, tuple_

from perdure_flow.contracts.payloads import Packed
from perdure_store.database import MAX_IN_LIST_LENGTH, Database, ResultRow
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.schema import batch_rows, batches, build_upsert, nodes, runs
from perdure_store.schema.tokens import flow_files

_PAGE_ROW_COUNT = 500


class FlowFileRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def grant(self, directory_key: str, grants: Iterable[tuple[str, str]]) -> None:
        """Store each pair of a flow's name and the digest of a file that the flow's tokens may read."""
        rows = ({"digest": digest, "directory": directory_key, "flow": flow} for flow, digest in grants)
        await self._database.write((build_upsert(flow_files), row) for row in rows)

    async def find_granted(self, directory_key: str, flow_names: Collection[str], digests: Collection[str]) -> set[str]:
        """Return those of `digests` that have been granted to one of the flows."""
        query = select(flow_files.c.digest).where(
            flow_files.c.digest.in_(digests), flow_files.c.directory == directory_key, flow_files.c.flow.in_(flow_names)
        )
        return set(await self._database.fetch_scalars(query))

    async def iter_packed_values(
        self, snapshot_filter: SnapshotFilter, since_timestamp: float
    ) -> AsyncGenerator[tuple[str, Packed]]:
        """Yield each stored value in `snapshot_filter` that has a file or a reference to a blob, with its flow.

        Runs and batches that had finished by `since_timestamp` may be omitted.
        """
        async with aclosing(self._iter_bodies(snapshot_filter, since_timestamp)) as bodies:
            async for flow_name, body in bodies:
                content = self._database.decrypt(body)
                if b'"sha256"' in content or b'"@' in content:
                    yield flow_name, from_json(content)

    async def _iter_bodies(
        self, snapshot_filter: SnapshotFilter, since_timestamp: float
    ) -> AsyncGenerator[tuple[str, bytes]]:
        """Yield the inputs and outputs of the runs, steps and batch rows in `snapshot_filter`, each with its flow.

        Runs come in descending order of id, which for generated ids is newest first.
        """
        run_query = select(runs.c.flow, runs.c.inputs, runs.c.outputs).where(
            snapshot_filter.build_condition(runs.c.snapshot),
            runs.c.finished.is_(None) | (runs.c.finished >= since_timestamp),
        )
        async for run_rows in self._iter_pages(run_query, runs.c.id):
            for run in run_rows:
                for body in filter(None, (run.inputs, run.outputs)):
                    yield run.flow, body
            flows_by_run = {run.id: run.flow for run in run_rows}
            node_query = select(nodes.c.output).where(nodes.c.run.in_(flows_by_run), nodes.c.output.is_not(None))
            async for node_rows in self._iter_pages(node_query, nodes.c.run, nodes.c.path):
                for node in node_rows:
                    yield flows_by_run[node.run], node.output
        batch_query = select(batches.c.id).where(
            snapshot_filter.build_condition(batches.c.snapshot),
            HAS_UNFINISHED_ROWS | (batches.c.created >= since_timestamp),
        )
        row_query = (
            select(batches.c.flow, batch_rows.c.inputs)
            .join_from(batch_rows, batches, batches.c.id == batch_rows.c.batch)
            .where(batch_rows.c.inputs.is_not(None))
        )
        for batch_ids in batched(await self._database.fetch_scalars(batch_query), MAX_IN_LIST_LENGTH, strict=False):
            query = row_query.where(batch_rows.c.batch.in_(batch_ids))
            async for rows in self._iter_pages(query, batch_rows.c.batch, batch_rows.c.row):
                for row in rows:
                    yield row.flow, row.inputs

    async def _iter_pages(
        self, query: Select[*tuple[Any, ...]], *key_columns: ColumnElement[Any]
    ) -> AsyncGenerator[Sequence[ResultRow]]:
        """Yield the rows of `query` with `key_columns` appended, in descending order of that unique key."""
        first_query = query.add_columns(*key_columns).order_by(*(column.desc() for column in key_columns))
        first_query = first_query.limit(_PAGE_ROW_COUNT)
        page_query = first_query
        while rows := await self._database.fetch_all(page_query):
            yield rows
            page_query = first_query.where(tuple_(*key_columns) < tuple(rows[-1][-len(key_columns) :]))
