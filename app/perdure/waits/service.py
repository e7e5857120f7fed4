"""`WaitService`: the client's operations that send an event to a `wait` node."""

from typing import Any

from perdure.executions.lifecycle import Execution, ExecutionLifecycle
from perdure.records import RunRecord
from perdure_flow.errors import Conflict, NotFound, UsageError
from perdure_flow.json_values import is_json_equal
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.rows import OPEN_NODE_STATUSES, StoredRequest, StoredRun
from perdure_store.store import Store
lazy from perdure.runs.controller import RunController
lazy from perdure.runs.reader import RunReader
lazy from perdure.runs.service import RunService
lazy from perdure.waits.events import EventReceiver
lazy from perdure_activities.reuse.paths import SEGMENT, format_item_list_path, remove_attempt_numbers
lazy from perdure_flow.compiler.program import NodeSite
lazy from perdure_flow.compiler.site_lookup import resolve_sites, strip_indexes
lazy from perdure_flow.nodes import Loop

_MAX_LISTED_PATHS = 20
_INDEX_EXAMPLES = {"map": "[0]", "loop": "[0]", "model": "[1:0]"}
"""By the kind of an enclosing node, the form of the index that follows its name in a path."""


class WaitService:
    def __init__(
        self,
        *,
        store: Store,
        lifecycle: ExecutionLifecycle,
        reader: RunReader,
        controller: RunController,
        receiver: EventReceiver,
        runs: RunService,
    ) -> None:
        self._store = store
        self._lifecycle = lifecycle
        self._reader = reader
        self._controller = controller
        self._receiver = receiver
        self._runs = runs

    async def send_signal(self, id: str, node: str, data: Any = None) -> None:
        """Send `data` as the event of a `wait` node, without waiting for the run. An early event is kept.

        `node` is the wait's path, whose indexes may be omitted while only one such wait is open. Repeating an event has
        no effect. Raise Conflict if the wait has another event, or has ended without one.
        """
        run = await self._reader.get_run(id)
        path = await self.resolve_path(run, node)
        await self._controller.check_resumable(run)
        outcome = await self._receiver.store_event(run, path, data)
        if outcome == "late":
            raise Conflict(f"the wait {path} of run {id} has ended or will not start, and takes no event")
        if outcome == "duplicate" and not is_json_equal(await self._load_data(run, path), data):
            raise Conflict(f"the wait {path} of run {id} already has another event")
        if run.finished is None:
            await self._lifecycle.redeliver_answers(Execution.from_run(run))
            # An early event must not restart a run that a person has interrupted.
            if run.status == "waiting" or await self._store.approval_requests.list_undelivered(run_id=id):
                await self._controller.take_over(run)

    async def signal(self, id: str, node: str, data: Any = None) -> RunRecord:
        """Send `data` as the event of the `wait` node `node`, as `send_signal` does, and wait for the run."""
        await self.send_signal(id, node, data)
        return await self._runs.wait(id)

    async def resolve_path(self, run: StoredRun, node: str) -> str:
        """Return the complete path of the wait that `node` names. Raise UsageError unless it names exactly one."""
        requests = await self._store.approval_requests.list_unsettled(run.id, is_wait=True)
        matches = [request for request in requests if _is_match(request, node)]
        paths = [request.path for request in matches if request.status == "open"] or [item.path for item in matches]
        if len(paths) > 1:
            listing = ", ".join(paths[:_MAX_LISTED_PATHS])
            raise UsageError(f"run {run.id} has {len(paths):,} such waits; specify one by its path: {listing}")
        return paths[0] if paths else await self._resolve_unopened_path(run, node)

    async def _resolve_unopened_path(self, run: StoredRun, node: str) -> str:
        try:
            sites = resolve_sites(await self._runs.get_compiled_flow(run.id), node)
        except ValueError as error:
            name = truncate_for_message(node, MAX_IDENTIFIER_LENGTH)
            raise NotFound(f"run {run.id} has no wait {name!r}: {error}") from None
        if sites[-1].node.kind != "wait":
            hint = "; use `approve` or `reject`" if sites[-1].node.kind == "approval" else ""
            raise UsageError(f"{strip_indexes(node)} has the type {sites[-1].node.type}, not wait{hint}")
        prefix = ""
        for site, text in zip(sites[:-1], node.split("."), strict=False):
            index = _parse_index(site, text)
            if index is None:
                example = ".".join(site.name + _INDEX_EXAMPLES.get(site.node.kind, "") for site in sites)
                raise UsageError(f"{strip_indexes(node)} is not open, so specify its complete path, such as {example}")
            prefix += site.name
            index_limit = await self._find_index_limit(run, site, prefix)
            if index_limit is not None and int(index.strip("[]")) >= index_limit:
                raise NotFound(f"run {run.id} has no {prefix}{index}: its indexes are less than {index_limit:,}")
            prefix += f"{await self._find_attempt_suffix(run, site, prefix)}{index}."
        return prefix + sites[-1].name

    async def _find_index_limit(self, run: StoredRun, site: NodeSite, path: str) -> int | None:
        """Return the `max` of the loop at `path`, or the item count of the map there. Return None if it is unknown."""
        if isinstance(site.node, Loop):
            return site.node.max if isinstance(site.node.max, int) else None
        store = self._store
        # Until the map starts, a rerun has the list of its origin.
        rows = await store.journal.list_nodes(run.id, path=path, with_outputs=False)
        if site.node.kind != "map" or not any(row.status in OPEN_NODE_STATUSES for row in rows):
            return None
        item_list = await store.reusable_steps.get(run.id, format_item_list_path(remove_attempt_numbers(path)))
        if item_list is None:
            return None
        return len(await store.blobs.unpack(store.database.decode_json(item_list.output)))

    async def _find_attempt_suffix(self, run: StoredRun, site: NodeSite, path: str) -> str:
        """Return the suffix, such as `~2`, of the paths inside the latest attempt at the node at `path`."""
        if not site.planned_node.retries:
            return ""
        inner_paths = await self._store.callbacks.list_node_paths(run.id, f"{path}~")
        segments = (SEGMENT.match(inner_path, len(path) - len(site.name)) for inner_path in inner_paths)
        attempt = max((int(segment["attempt"] or 1) for segment in segments if segment), default=1)
        return f"~{attempt}" if attempt > 1 else ""

    async def _load_data(self, run: StoredRun, path: str) -> Any:
        callback = await self._store.callbacks.get(run.id, path)
        if callback is None or callback.event is None:
            return None
        return (await self._store.blobs.unpack(self._store.database.decode_json(callback.event)))["data"]


def _is_match(request: StoredRequest, node: str) -> bool:
    return node in (request.id, request.path, remove_attempt_numbers(request.path), strip_indexes(request.path))


def _parse_index(site: NodeSite, text: str) -> str | None:
    """Return the index in `text`, which is the part of a path for the node at `site`, or None if it is not valid."""
    kind = site.node.kind
    if kind not in _INDEX_EXAMPLES:
        return None if "[" in text else ""
    segment = SEGMENT.search(text.replace(site.name, "node", 1))
    if segment is None or segment["index"] is None or bool(segment["call"]) != (kind == "model"):
        return None
    return f"[{int(segment['index'])}{segment['call'] or ''}]"
