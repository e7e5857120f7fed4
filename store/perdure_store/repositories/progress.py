"""`ProgressRepository`: how far a set of unfinished runs has come, aggregated over the runs."""

from collections.abc import AsyncIterator, Sequence
from itertools import batched

from sqlalchemy import Executable, bindparam, case, func, select

from perdure_flow.contracts.payloads import Packed, StepResult
from perdure_store.database import MAX_IN_LIST_LENGTH, Database, ResultRow
from perdure_store.expressions import has_direct_claim
from perdure_store.rows import OPEN_NODE_STATUSES
from perdure_store.schema import calls, nodes, requests

REPLACED_STATUS = "replaced"
"""The status that this repository reports for a failed node which a person skipped, and which therefore has outputs."""

_IS_IN_RUNS = nodes.c.run.in_(bindparam("run_ids", expanding=True))
_STATUS = case(((nodes.c.status == "skipped") & nodes.c.error.is_not(None), REPLACED_STATUS), else_=nodes.c.status)
_SELECT_STATUS_LISTS = (
    select(func.aggregate_strings(nodes.c.path + " " + _STATUS, "\n"))
    .where(_IS_IN_RUNS)
    .group_by(nodes.c.run)
    .distinct()
)
_CALLS_WITH_NODES = calls.join(nodes, (nodes.c.run == calls.c.run) & (nodes.c.path == calls.c.path))
_IS_CALL_IN_RUNS = calls.c.run.in_(bindparam("run_ids", expanding=True))
_SELECT_UNCERTAIN_PATHS = (
    select(calls.c.path)
    .select_from(_CALLS_WITH_NODES)
    .where(_IS_CALL_IN_RUNS, nodes.c.status != "completed", has_direct_claim(calls))
    .distinct()
)
_SELECT_TURNS = (
    select(calls.c.path, calls.c.key, calls.c.result)
    .select_from(_CALLS_WITH_NODES)
    .where(_IS_CALL_IN_RUNS, calls.c.result.is_not(None))
    .where(nodes.c.type == "llm", nodes.c.status.in_((*OPEN_NODE_STATUSES, "failed")))
    .order_by(calls.c.rank)
    .add_columns(calls.c.run)
)
_SELECT_REQUESTS = (
    select(requests.c.path, requests.c.body)
    .join_from(requests, nodes, (nodes.c.run == requests.c.run) & (nodes.c.path == requests.c.path))
    .where(requests.c.run.in_(bindparam("run_ids", expanding=True)), nodes.c.status.in_(OPEN_NODE_STATUSES))
)


class ProgressRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def iter_node_statuses(self, run_ids: Sequence[str]) -> AsyncIterator[dict[str, str]]:
        """Yield the status of each node by its path, once for a group of runs that have the same statuses."""
        async for (status_list,) in self._iter_rows(_SELECT_STATUS_LISTS, run_ids):
            yield dict(line.split(" ") for line in status_list.split("\n"))

    async def list_uncertain_paths(self, run_ids: Sequence[str]) -> set[str]:
        """Return the paths of the nodes that have not completed, and whose side effect may have happened."""
        return {row.path async for row in self._iter_rows(_SELECT_UNCERTAIN_PATHS, run_ids)}

    async def iter_turn_results(self, run_ids: Sequence[str]) -> AsyncIterator[tuple[str, str, str, StepResult]]:
        """Yield the run id, path, key and result of each successful turn of the open and the failed model nodes.

        The turns of a node are in order.
        """
        async for row in self._iter_rows(_SELECT_TURNS, run_ids):
            if result := self._database.decode_json(row.result).get("done"):
                yield row.run, row.path, row.key, StepResult(**result)

    async def iter_open_node_requests(self, run_ids: Sequence[str]) -> AsyncIterator[tuple[str, Packed]]:
        """Yield the path and body of each request, answered or not, whose node has not finished."""
        async for row in self._iter_rows(_SELECT_REQUESTS, run_ids):
            yield row.path, self._database.decode_json(row.body)

    async def _iter_rows(self, query: Executable, run_ids: Sequence[str]) -> AsyncIterator[ResultRow]:
        for group in batched(run_ids, MAX_IN_LIST_LENGTH, strict=False):
            for row in await self._database.fetch_all(query, run_ids=group):
                yield row
