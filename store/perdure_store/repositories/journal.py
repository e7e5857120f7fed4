"""`JournalRepository`: the state of each node, and the result of each call under its key."""

import time
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, Protocol

from sqlalchemy import Connection, Text, bindparam, case, func, null, or_, select, text, update

from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.payloads import Packed
from perdure_store.database import MAX_IN_LIST_LENGTH, Database, ResultRow, Write
from perdure_store.expressions import USAGE_COLUMNS, USAGE_SUMS, has_direct_claim, has_prefix, is_inside
from perdure_store.repositories.approval_requests import read_unsettled_requests
from perdure_store.repositories.threads import delete_staged_exchanges
from perdure_store.rows import (
    OPEN_NODE_STATUSES,
    StoredCall,
    StoredNode,
    StoredNodeUsage,
    StoredRequest,
    StoredRunState,
    get_row_columns,
)
from perdure_store.schema import build_upsert, calls, nodes, requests, stops

RUN_STOP_KEY = ""
"""The key in `stops` that marks the entire run as ending, so that only its undos may start."""
_COST_DECIMAL_PLACES = 10

_UNCLAIMED_COLUMNS = {"claims": 0, "claimant": None, "effect": None, "fingerprint": None, "idempotency_key": None}
_UPDATED_CALL_COLUMNS = [
    column.name for column in calls.columns if not column.primary_key and column.name not in _UNCLAIMED_COLUMNS
]
# An attempt that was presumed lost may record its result just as the next attempt begins.
_REPLACES_CALL = "excluded.rank >= calls.rank AND (calls.result IS NULL OR excluded.result IS NOT NULL)"
_UPSERT_CALL = build_upsert(calls, *_UPDATED_CALL_COLUMNS, where=_REPLACES_CALL)
# A node that completes after it was reported as cancelled has still completed. A reused result, whose rank is negative,
# is never stale. Neither a reused node nor a node of a finished run is reopened.
_REPLACES_NODE = (
    "(excluded.rank >= nodes.rank OR excluded.rank < 0"
    " OR (excluded.status = 'completed' AND nodes.status = 'cancelled'))"
    " AND (excluded.finished IS NOT NULL OR nodes.finished IS NULL"
    " OR (nodes.rank >= 0 AND EXISTS (SELECT 1 FROM runs WHERE runs.id = nodes.run AND runs.finished IS NULL)))"
)
_UPSERT_NODE = build_upsert(
    nodes, "type", "status", "rank", "attempts", "finished", "output", "error", where=_REPLACES_NODE
)
_INSERT_RUN_STOPS = text(
    'INSERT INTO stops (run, "key") SELECT id, :key FROM runs'
    " WHERE (id = :id OR batch = :id) AND finished IS NULL ON CONFLICT DO NOTHING"
)

_SELECT_RUN_AND_CALL = text(
    "SELECT runs.status, runs.finished, runs.workflow, runs.host, runs.origin, runs.restored,"
    " stops.run IS NOT NULL AS is_ending,"
    f" calls.failures, calls.restarts, calls.claims, {', '.join(f'calls.{name}' for name in USAGE_COLUMNS)},"
    " calls.result, calls.errors, calls.detail, calls.idempotency_key FROM runs"
    f""" LEFT JOIN stops ON stops.run = runs.id AND stops."key" = '{RUN_STOP_KEY}'"""
    ' LEFT JOIN calls ON calls.run = runs.id AND calls."key" = :key WHERE runs.id = :run'
)
_RUN_ID = bindparam("run", type_=Text)
_NODE_COLUMNS = get_row_columns(StoredNode, nodes)
_SELECT_NODES = select(*_NODE_COLUMNS).where(nodes.c.run == _RUN_ID).order_by(nodes.c.started, nodes.c.rank)
_SELECT_TOP_LEVEL_NODES_AND_UNDOS = _SELECT_NODES.where(
    or_(~nodes.c.path.like("%.%") & ~nodes.c.path.like("%[%"), nodes.c.path.like(f"%{UNDO_SUFFIX}"))
)
_SELECT_OUTPUTS = select(nodes.c.path, nodes.c.output).where(
    nodes.c.run == _RUN_ID, nodes.c.path.in_(bindparam("paths", expanding=True))
)
_SELECT_CALLS = select(*get_row_columns(StoredCall, calls)).where(calls.c.run == _RUN_ID)
_SELECT_RUN_USAGE = select(*USAGE_SUMS).where(calls.c.run == _RUN_ID)
_SELECT_NODE_USAGE = (
    select(calls.c.path, func.count(case((has_direct_claim(calls), 1))), *USAGE_SUMS)
    .where(calls.c.run == _RUN_ID)
    .group_by(calls.c.path)
)


class UsageColumns(Protocol):
    """A row that has the usage columns."""

    @property
    def prompt_tokens(self) -> int | None: ...
    @property
    def completion_tokens(self) -> int | None: ...
    @property
    def cost(self) -> float | None: ...
    @property
    def unpriced(self) -> int | None: ...


@dataclass
class UsageTotals:
    """The tokens and cost of several model calls."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cost: float = 0
    unpriced: int = 0
    """The number of calls with an unknown price, which `cost` excludes."""

    @classmethod
    def from_columns(cls, values: Sequence[Any]) -> UsageTotals:
        """Convert the values of the four usage columns, in field order. NULL counts as 0."""
        prompt_tokens, completion_tokens, cost, unpriced = values
        return cls(int(prompt_tokens or 0), int(completion_tokens or 0), float(cost or 0), int(unpriced or 0))

    @classmethod
    def from_row(cls, row: UsageColumns) -> UsageTotals:
        return cls.from_columns((row.prompt_tokens, row.completion_tokens, row.cost, row.unpriced))

    def add_call(self, prompt_tokens: int, completion_tokens: int, cost: float | None) -> None:
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        if cost is None:
            self.unpriced += 1
        else:
            self.cost += cost

    def __add__(self, other: UsageTotals) -> UsageTotals:
        return UsageTotals.from_columns([getattr(self, name) + getattr(other, name) for name in USAGE_COLUMNS])

    def __sub__(self, other: UsageTotals) -> UsageTotals:
        return UsageTotals.from_columns([getattr(self, name) - getattr(other, name) for name in USAGE_COLUMNS])

    def to_public_dict(self) -> dict[str, Any]:
        """Return the fields of the public usage record, in which `cost` is None if any price is unknown."""
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "cost": None if self.unpriced else round(self.cost, _COST_DECIMAL_PLACES),
        }


@dataclass
class CallState:
    """A model call or side effect over all its attempts. The fields are bound to the columns of `calls`."""

    run: str
    key: str
    path: str
    rank: int
    failures: int = 0
    restarts: int = 0
    claims: int = 0
    claimant: str | None = None
    idempotency_key: str | None = None
    """The idempotency key that the side effect was claimed with."""
    usage: UsageTotals = field(default_factory=UsageTotals)
    result: dict[str, Any] | None = None
    """`{"done": StepResult}`, or `{"failed": Failure}` when no attempt remains."""
    errors: list[dict[str, Any]] = field(default_factory=list)
    detail: Packed | None = None
    request_digest: str | None = None


@dataclass(frozen=True)
class RunDetails:
    nodes: list[StoredNode]
    """The top-level nodes and all undos, in the order in which they started."""
    node_usage: list[StoredNodeUsage]
    unsettled_requests: list[StoredRequest]


class JournalRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def build_node_write(
        self,
        run_id: str,
        path: str,
        node_type: str,
        status: str,
        *,
        rank: int,
        attempts: int = 1,
        started: float | None = None,
        output: Packed | None = None,
        error: dict[str, Any] | None = None,
    ) -> Write:
        """Return the write that saves a node's state. It has no effect if the stored state has a higher `rank`."""
        now = time.time()
        return _UPSERT_NODE, {
            "run": run_id,
            "path": path,
            "type": node_type,
            "status": status,
            "rank": rank,
            "attempts": attempts,
            "started": started or now,
            "finished": None if status in OPEN_NODE_STATUSES else now,
            "output": self._database.encode_json(output),
            "error": self._database.encode_json(error),
        }

    def build_node_copy_write(self, node: StoredNode, run_id: str, path: str, rank: int) -> Write:
        """Return the write that copies `node` to `path` in the run `run_id`, with a new `rank`."""
        return build_upsert(nodes), {**vars(node), "run": run_id, "path": path, "rank": rank}

    def build_call_write(self, call: CallState) -> Write:
        """Return the write that saves `call`. It leaves the stored claim as it is."""
        return _UPSERT_CALL, {
            **vars(call),
            **vars(call.usage),
            **_UNCLAIMED_COLUMNS,
            "result": self._database.encode_json(call.result),
            "errors": self._database.encode_json(call.errors or None),
            "detail": self._database.encode_json(call.detail),
        }

    def build_stop_write(self, run_id: str, key: str) -> Write:
        """Return the write which records that the call `key` is cancelled."""
        return build_upsert(stops), {"run": run_id, "key": key}

    async def record_cancellation(self, execution_id: str) -> None:
        """Record that a run, or each unfinished row of a batch, is cancelled, so that only its undos can start."""
        await self._database.write([(_INSERT_RUN_STOPS, {"id": execution_id, "key": RUN_STOP_KEY})])

    async def list_stops(self) -> list[tuple[str, str]]:
        """Return the run id and key of every cancelled call."""
        return [(run_id, key) for run_id, key in await self._database.fetch_all(select(stops))]

    async def cancel_open_nodes(self, run_id: str, path: str, writes: Iterable[Write] = ()) -> Sequence[str]:
        """Commit `writes`, cancel the unfinished nodes inside `path`, and return their paths.

        The same transaction closes their requests and deletes their staged exchanges. An empty `path` means the
        entire run, whose exchanges are kept for reruns.
        """
        return await self._database.transact(lambda connection: _cancel_open_nodes(connection, run_id, path), writes)

    async def load_run_state(self, run_id: str) -> StoredRunState | None:
        row = await self._database.fetch_one(_SELECT_RUN_AND_CALL, run=run_id, key="")
        return None if row is None else _to_run_state(row)

    async def load_call_state(self, call: CallState) -> StoredRunState | None:
        """Fill `call` with what its earlier attempts recorded, and return the state of its run from the same query."""
        row = await self._database.fetch_one(_SELECT_RUN_AND_CALL, run=call.run, key=call.key)
        if row is None:
            return None
        if row.claims is not None:
            call.failures = row.failures
            call.restarts = row.restarts
            call.claims = row.claims
            call.idempotency_key = row.idempotency_key
            call.usage = UsageTotals.from_row(row)
            call.result = self._database.decode_json(row.result)
            call.errors = self._database.decode_json(row.errors) or []
            call.detail = self._database.decode_json(row.detail)
        return _to_run_state(row)

    async def discard_failure(self, call: CallState, before_rank: int) -> None:
        """Let a failed call run again, unless it has been attempted since `before_rank`. Its claims are kept."""
        statement = update(calls).where(calls.c.run == call.run, calls.c.key == call.key, calls.c.rank < before_rank)
        await self._database.write([(statement.values(result=None, failures=0, restarts=0), {})])

    async def load_outputs(self, run_id: str, paths: list[str]) -> list[Packed | None]:
        """Return the output of the node at each of `paths`, or None where there is none."""
        outputs: dict[str, bytes] = {}
        for group in batched(paths, MAX_IN_LIST_LENGTH, strict=False):
            rows = await self._database.fetch_all(_SELECT_OUTPUTS, run=run_id, paths=group)
            outputs.update((row.path, row.output) for row in rows)
        return [self._database.decode_json(outputs.get(path)) for path in paths]

    async def load_run_details(self, run_id: str, *, with_requests: bool) -> RunDetails:
        def read_details(connection: Connection) -> RunDetails:
            parameters = {"run": run_id}
            return RunDetails(
                [StoredNode(*row) for row in connection.execute(_SELECT_TOP_LEVEL_NODES_AND_UNDOS, parameters)],
                [StoredNodeUsage(*row) for row in connection.execute(_SELECT_NODE_USAGE, parameters)],
                read_unsettled_requests(connection, run_id) if with_requests else [],
            )

        return await self._database.read(read_details)

    async def list_nodes(self, run_id: str, *, path: str | None = None, with_outputs: bool = True) -> list[StoredNode]:
        """Return all nodes of the run in the order in which they started, or only the node at `path`."""
        query = _SELECT_NODES if path is None else _SELECT_NODES.where(nodes.c.path == path)
        if not with_outputs:
            columns = (null() if column is nodes.c.output else column for column in _NODE_COLUMNS)
            query = query.with_only_columns(*columns)
        return await self._database.fetch_all_as(StoredNode, query, run=run_id)

    async def has_nodes(self, run_id: str) -> bool:
        """Return whether the run has recorded a node, apart from those that it reuses."""
        query = select(nodes.c.path).where(nodes.c.run == run_id, nodes.c.rank >= 0).limit(1)
        return await self._database.fetch_one(query) is not None

    async def get_call(self, run_id: str, key: str) -> StoredCall | None:
        rows = await self._database.fetch_all_as(StoredCall, _SELECT_CALLS.where(calls.c.key == key), run=run_id)
        return rows[0] if rows else None

    async def list_calls(self, run_id: str, path: str) -> list[StoredCall]:
        """Return the calls of the node at `path`, oldest first."""
        query = _SELECT_CALLS.where(calls.c.path == path).order_by(calls.c.rank)
        return await self._database.fetch_all_as(StoredCall, query, run=run_id)

    async def list_node_usage(self, run_id: str) -> list[StoredNodeUsage]:
        """Return the usage of each node that has made a call."""
        return await self._database.fetch_all_as(StoredNodeUsage, _SELECT_NODE_USAGE, run=run_id)

    async def sum_usage_by_run(self, run_ids: Collection[str]) -> dict[str, UsageTotals]:
        def read_totals(connection: Connection) -> dict[str, UsageTotals]:
            return {
                run_id: UsageTotals.from_columns(connection.execute(_SELECT_RUN_USAGE, {"run": run_id}).one())
                for run_id in run_ids
            }

        return await self._database.read(read_totals)

    async def sum_other_calls_usage(self, call: CallState) -> UsageTotals:
        """Return the total usage of the other calls of the node that `call` belongs to."""
        query = _SELECT_RUN_USAGE.where(
            calls.c.path == call.path, calls.c.key != call.key, has_prefix(calls.c.key, call.path)
        )
        (row,) = await self._database.fetch_all(query, run=call.run)
        return UsageTotals.from_columns(row)


def _to_run_state(row: ResultRow) -> StoredRunState:
    status, finished, workflow, host, origin, restored, is_ending, *_ = row
    return StoredRunState(status, finished, workflow, host, origin, restored, bool(is_ending))


def _cancel_open_nodes(connection: Connection, run_id: str, path: str) -> Sequence[str]:
    if path:
        delete_staged_exchanges(connection, run_id, path)
    is_affected_request = or_(is_inside(requests.c.path, path), requests.c.path == path)
    connection.execute(update(requests).where(requests.c.run == run_id, is_affected_request).values(status="closed"))
    statement = (
        update(nodes)
        .where(nodes.c.run == run_id, is_inside(nodes.c.path, path), nodes.c.status.in_(OPEN_NODE_STATUSES))
        .values(status="cancelled", finished=time.time(), rank=nodes.c.rank + 1)
    )
    return connection.scalars(statement.returning(nodes.c.path)).all()
