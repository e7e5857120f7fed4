"""Building run records from the store. This needs neither a worker nor a Temporal server."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from pydantic_core import from_json, to_json

from perdure.access.action_records import list_run_actions
from perdure.executions.ids import is_printable_ascii
from perdure.executions.liveness import WorkerLiveness
from perdure.records import CallRecord, NodeRecord, Request, RunRecord, RunSummary
from perdure.runs.advice import build_advice
from perdure.runs.filters import RunFilter
from perdure.runs.scope import RunScope
from perdure.triggers.keys import TriggerKey
from perdure_flow.compiler.snapshot import parse_snapshot
from perdure_flow.contracts.node_paths import OUTPUTS_PATH, UNDO_SUFFIX, get_top_level_node
from perdure_flow.contracts.payloads import Packed
from perdure_flow.errors import NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.effects import INCOMPLETE_STATUSES
from perdure_store.repositories.journal import UsageTotals
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import (
    OPEN_NODE_STATUSES,
    StoredCall,
    StoredNode,
    StoredNodeUsage,
    StoredRequest,
    StoredRun,
    StoredRunSummary,
)
from perdure_store.store import Store

_MAX_CACHED_SNAPSHOTS = 256
_PATH_SEGMENT_END = re.compile(r"[.\[~]|$")
_MIN_FILTERED_PAGE_SIZE = 1000


class _RootModule(NamedTuple):
    node_types: dict[str, str]
    """The type of each top-level node, by name."""
    flow_file: str | None


class RunReader:
    """Every operation finds its runs through this class, so it is the only one that applies `scope`."""

    def __init__(self, store: Store, liveness: WorkerLiveness, scope: RunScope | None = None) -> None:
        self._store = store
        self._liveness = liveness
        self._scope = scope
        self._decode_json = store.database.decode_json
        self._root_modules: LRUCache[str, _RootModule] = LRUCache(_MAX_CACHED_SNAPSHOTS)

    @property
    def is_for_server(self) -> bool:
        """Whether the reader belongs to `perdure serve`, which is the only client that has a scope."""
        return self._scope is not None

    async def get_run(self, run_id: str) -> StoredRun:
        """Return the stored run. Raise NotFound if it does not exist or is outside the scope."""
        run = await self._store.runs.get(run_id) if is_printable_ascii(run_id) else None
        if run is None or (self._scope is not None and not await self._scope.contains(run.snapshot)):
            raise NotFound(f"there is no run {truncate_for_message(run_id, MAX_IDENTIFIER_LENGTH)!r}")
        return run

    async def build_record(self, run: StoredRun) -> RunRecord:
        details = await self._store.journal.load_run_details(run.id, with_requests=run.finished is None)
        served_queues = await self._list_served_queues([run])
        status = self._derive_status(run, {request.status for request in details.unsettled_requests}, served_queues)
        node_records = await self._build_node_records(details.nodes, details.node_usage, status)
        if status == "waiting":
            _mark_waiting_nodes(node_records, details.unsettled_requests)
        inputs, outputs = await self.unpack_copies([self._decode_json(run.inputs), self._decode_json(run.outputs)])

        uncertain_paths: list[str] = []
        if any(usage.claims for usage in details.node_usage):
            uncertain_paths = await self._store.effects.list_uncertain_paths(run.id)
        pending_undo_paths: list[str] = []
        if status in INCOMPLETE_STATUSES:
            pending_undo_paths = await self._store.effects.list_pending_undo_paths(run.id)

        root_module = await self._get_root_module(run.snapshot)
        node_types = root_module.node_types
        pause = self._store.runs.get_pause(run)
        total_usage = sum(map(UsageTotals.from_row, details.node_usage), UsageTotals())
        open_requests = [request for request in details.unsettled_requests if request.status == "open"]
        record = RunRecord(
            **self._get_summary_fields(run, status, total_usage),
            inputs=inputs,
            outputs=outputs or {},
            nodes={name: node_records.get(name) or NodeRecord(type=node_types[name]) for name in node_types},
            undos={
                path.removesuffix(UNDO_SUFFIX): node_record
                for path, node_record in node_records.items()
                if path.endswith(UNDO_SUFFIX)
            },
            uncertain=uncertain_paths,
            pending_undos=pending_undo_paths,
            requests=await self._build_requests(open_requests),
            failed_steps=[path for path in pause.paths if path != OUTPUTS_PATH] if pause else [],
            actions=await list_run_actions(self._store, run.id),
        )
        if status in ("running", "interrupted") and (batch_pause := await self.find_batch_pause(run)) is not None:
            record.status = "paused"
            record.reason = f"its batch is paused: {batch_pause}"
        if record.status in ("paused", "failed"):
            work_counts = await self._store.runs.count_finished_work(run.id)
            record.advice = build_advice(record, work_counts, root_module.flow_file)
        return record

    async def find_batch_pause(self, run: StoredRun) -> str | None:
        """Return the message of the pause of the run's batch, or None if it has no batch or that is not paused."""
        budget = None if run.batch is None else await self._store.budgets.get(run.batch)
        return None if budget is None or budget.pause is None else str(self._decode_json(budget.pause)["message"])

    async def list_steps(
        self, run: StoredRun, *, path: str | None = None, outputs: bool = True
    ) -> dict[str, NodeRecord]:
        """Return the record of each started node by path, or only that of `path`. `outputs=False` omits outputs."""
        served_queues = await self._list_served_queues([run])
        nodes = await self._store.journal.list_nodes(run.id, path=path, with_outputs=outputs)
        node_usage = await self._store.journal.list_node_usage(run.id)
        return await self._build_node_records(nodes, node_usage, self._derive_status(run, set(), served_queues))

    async def list_calls(self, run_id: str, path: str, *, rejected_as_output: bool = False) -> list[CallRecord]:
        """Return the calls of the node at `path`.

        A response that was rejected and requested again is reported as an error, or as the call's output if
        `rejected_as_output`.
        """
        calls = await self._store.journal.list_calls(run_id, path)
        return [await self._build_call_record(call, rejected_as_output=rejected_as_output) for call in calls]

    async def list_summaries(self, run_filter: RunFilter, *, limit: int, before: str | None) -> list[RunSummary]:
        """Return up to `limit` matching runs, newest first, starting after the run whose id is `before`."""
        snapshot_filter = await self._build_snapshot_filter()
        last_run: StoredRunSummary | None = None if before is None else await self.get_run(before)
        page_size = max(limit, _MIN_FILTERED_PAGE_SIZE) if run_filter.reads_encrypted_columns else limit
        matching_runs: list[StoredRunSummary] = []
        statuses: dict[str, str] = {}
        while len(matching_runs) < limit:
            runs = await self._store.runs.list_summaries(
                flow=run_filter.flow,
                status=run_filter.status,
                thread=run_filter.thread,
                batch=run_filter.batch,
                limit=page_size,
                before=last_run,
                snapshot_filter=snapshot_filter,
                active_since=run_filter.since_timestamp,
            )
            # The store cannot distinguish running, waiting and interrupted runs: that depends on which hosts are alive.
            statuses |= await self._derive_statuses(runs)
            matching_runs += [run for run in runs if run_filter.matches(self._store, run, statuses[run.id])]
            if len(runs) < page_size:
                break
            last_run = runs[-1]
        del matching_runs[limit:]
        current_usage = await self._store.journal.sum_usage_by_run(
            [run.id for run in matching_runs if run.finished is None]
        )
        return [
            RunSummary(**self._get_summary_fields(run, statuses[run.id], current_usage.get(run.id)))
            for run in matching_runs
        ]

    async def list_open_requests(self, limit: int, *, is_wait: bool = False) -> list[Request]:
        snapshot_filter = await self._build_snapshot_filter()
        requests = await self._store.approval_requests.list_open(limit, snapshot_filter, is_wait=is_wait)
        return await self._build_requests(requests)

    async def list_unsettled_requests(self, run_id: str) -> list[StoredRequest]:
        """Return the run's requests for a person that are open, or whose answer the workflow has not processed."""
        return await self._store.approval_requests.list_unsettled(run_id, is_wait=False)

    async def unpack_copies(self, packed_values: list[Packed | None]) -> list[Any]:
        """Unpack values, and copy those that the store caches so that the caller can modify them."""
        values = await self._store.blobs.unpack_all(packed_values)
        return [
            from_json(to_json(value)) if _has_blob_reference(packed) else value
            for packed, value in zip(packed_values, values, strict=True)
        ]

    async def _build_snapshot_filter(self) -> SnapshotFilter | None:
        return None if self._scope is None else await self._scope.build_snapshot_filter()

    async def _list_served_queues(self, runs: Iterable[StoredRunSummary]) -> set[str]:
        return await self._liveness.list_served_queues(run for run in runs if run.finished is None)

    async def _derive_statuses(self, runs: Sequence[StoredRunSummary]) -> dict[str, str]:
        served_queues = await self._list_served_queues(runs)
        waiting_ids = [run.id for run in runs if run.status == "waiting"]
        request_statuses = await self._store.approval_requests.get_unsettled_statuses(waiting_ids)
        return {run.id: self._derive_status(run, request_statuses.get(run.id, set()), served_queues) for run in runs}

    def _derive_status(self, run: StoredRunSummary, request_statuses: set[str], served_queues: set[str]) -> str:
        """Return the status to report, which for an unfinished run depends on its requests and its worker."""
        if run.status not in OPEN_NODE_STATUSES:
            return run.status
        if run.status == "waiting" and request_statuses == {"open"}:
            return "waiting"
        return "running" if self._liveness.has_worker(run, served_queues) else "interrupted"

    def _get_summary_fields(self, run: StoredRunSummary, status: str, usage: UsageTotals | None) -> dict[str, Any]:
        """Return the fields of a RunSummary. `usage` defaults to the totals that were stored when the run finished."""
        usage = usage or UsageTotals.from_row(run)
        pause = self._store.runs.get_pause(run)
        return {
            "id": run.id,
            "flow": run.flow,
            "status": status,
            "error": pause.error if pause else self._decode_json(run.error),
            "reason": pause.reason if pause else None,
            "usage": usage.to_public_dict(),
            "created": run.created,
            "finished": run.finished,
            "thread": run.thread,
            "batch": run.batch,
            "origin": run.origin,
            "trigger": run.trigger and TriggerKey.parse(run.trigger).name,
            "triggered": run.triggered,
        }

    async def _build_node_records(
        self, nodes: Sequence[StoredNode], node_usage: Sequence[StoredNodeUsage], run_status: str
    ) -> dict[str, NodeRecord]:
        usage_by_path = _sum_usage_by_path(node_usage)
        claimed_paths = {usage.path for usage in node_usage if usage.claims}
        outputs = await self.unpack_copies([self._decode_json(node.output) for node in nodes])
        records = {}
        for node, output in zip(nodes, outputs, strict=True):
            usage = usage_by_path.get(node.path)
            records[node.path] = NodeRecord.model_validate(
                {
                    "type": node.type,
                    "status": _derive_node_status(node, run_status, has_claim=node.path in claimed_paths),
                    "attempts": node.attempts,
                    "output": output,
                    "error": self._decode_json(node.error),
                    "usage": None if usage is None else usage.to_public_dict(),
                    "reused": node.rank < 0,
                    "started": node.started,
                    "finished": node.finished,
                }
            )
        return records

    async def _build_call_record(self, call: StoredCall, *, rejected_as_output: bool) -> CallRecord:
        stored_result = self._decode_json(call.result) or {}
        step_result = stored_result.get("done") or {}
        request, output = await self.unpack_copies([self._decode_json(call.detail), step_result.get("output")])
        errors = self._decode_json(call.errors) or []
        control = step_result.get("control") or {}
        was_rejected = "attempts" in control
        if was_rejected and rejected_as_output:
            errors = [error for error in errors if error["attempts"] != control["attempts"]]
        elif was_rejected:
            output = None
        usage = UsageTotals.from_row(call).to_public_dict()
        return CallRecord.model_validate(
            {"key": call.key, "request": request, "output": output, "errors": errors, "usage": usage}
        )

    async def _build_requests(self, requests: Sequence[StoredRequest]) -> list[Request]:
        bodies = await self.unpack_copies([self._decode_json(request.body) for request in requests])
        return [
            Request(id=request.id, run=request.run, node=request.path, created=request.created, **body)
            for request, body in zip(requests, bodies, strict=True)
        ]

    async def _get_root_module(self, snapshot_digest: str) -> _RootModule:
        root_module = self._root_modules.get(snapshot_digest)
        if root_module is None:
            module = parse_snapshot(await self._store.snapshots.load(snapshot_digest) or b"").root
            # An HTTP server's records do not reveal its directories.
            directory = module.directory if self._scope is None else ""
            flow_file = module.file_name and os.path.join(directory, module.file_name)
            root_module = self._root_modules[snapshot_digest] = _RootModule(module.node_types, flow_file)
        return root_module


def _has_blob_reference(packed: Packed | None) -> bool:
    return packed is not None and any(key.startswith("@") for key in packed)


def _mark_waiting_nodes(node_records: dict[str, NodeRecord], requests: Iterable[StoredRequest]) -> None:
    """Report each running top-level node that contains one of `requests` as waiting."""
    for request in requests:
        node_record = node_records.get(get_top_level_node(request.path))
        if node_record is not None and node_record.status == "running":
            node_record.status = "waiting"


def _derive_node_status(node: StoredNode, run_status: str, *, has_claim: bool) -> str:
    if has_claim and node.status in INCOMPLETE_STATUSES:
        return "uncertain"
    if node.status == "running" and run_status == "interrupted":
        return "interrupted"
    return node.status


def _sum_usage_by_path(node_usage: Iterable[StoredNodeUsage]) -> dict[str, UsageTotals]:
    """Return the usage of each node that has any, including that of the nodes inside it."""
    usage_by_path: dict[str, UsageTotals] = {}
    for row in node_usage:
        usage = UsageTotals.from_row(row)
        if usage == UsageTotals():
            continue
        for segment_end in _PATH_SEGMENT_END.finditer(row.path):
            path = row.path[: segment_end.start()]
            usage_by_path[path] = usage_by_path.get(path, UsageTotals()) + usage
    return usage_by_path
