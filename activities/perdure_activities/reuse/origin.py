"""Loading the origin of a rerun or of a retried row: the finished run whose results are reused."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from perdure_activities.reuse.digests import compute_approval_digest
from perdure_activities.reuse.legacy import FINGERPRINT_PREFIX
from perdure_activities.reuse.paths import (
    SEGMENT,
    find_next_turn_path,
    format_turn_path,
    is_item_list_path,
    is_turn_path,
    iter_node_paths,
    remove_attempt_numbers,
)
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.node_paths import UNDO_SUFFIX, get_top_level_node
from perdure_flow.contracts.plan import RECOVERY_VERSION
from perdure_flow.definition.node import find_node_type
from perdure_flow.json_values import is_json_equal
from perdure_store.repositories.callbacks import CallbackRecipient, StoredCallback
from perdure_store.rows import RecordedCall, ReusableStep, StoredExchange, StoredNode, StoredRun
from perdure_store.store import Store

UNDONE_STATUS = "undone"
DISCARDED_STATUS = "discarded"
"""The status of a tombstone whose step was not undone."""


@dataclass
class OriginRun:
    """A finished run. Its paths have no attempt numbers, and of a node that was retried it has the last attempt."""

    run: StoredRun
    compiled_flow: CompiledFlow
    nodes: dict[str, StoredNode] = field(default_factory=dict)
    steps: dict[str, ReusableStep] = field(default_factory=dict)
    """The results that have not been undone, of this run and of its ancestors."""
    tombstones: dict[str, ReusableStep] = field(default_factory=dict)
    """The last finished step at each path that has none in `steps`. Its digest shows whether a request is new."""
    current_paths: set[str] = field(default_factory=set)
    """The paths of those `steps` whose request follows from this run's flow, inputs and `nodes`."""
    claimed_calls: dict[str, RecordedCall] = field(default_factory=dict)
    """The side effects that may have started."""
    exchanges: dict[str, StoredExchange] = field(default_factory=dict)
    """The exchanges that the run saved to its thread."""
    callbacks: dict[str, StoredCallback] = field(default_factory=dict)
    """The callbacks that have a URL, by the path of their wait."""
    callback_recipients: list[CallbackRecipient] = field(default_factory=list)
    unfinished_source_ids: list[str] = field(default_factory=list)
    """The ancestors that executed some of `steps`, and that are now running their undos."""

    def discard_step(self, path: str, status: str = DISCARDED_STATUS) -> None:
        """Replace the step at `path`, if there is one, with its tombstone."""
        if step := self.steps.pop(path, None):
            self.tombstones[path] = ReusableStep(path, self.run.id, path, status, request_digest=step.request_digest)


async def load_origin(services: Services, run: StoredRun) -> OriginRun:
    return await _OriginLoader(services, OriginRun(run, await services.get_compiled_flow(run.snapshot))).load()


class _OriginLoader:
    def __init__(self, services: Services, origin: OriginRun) -> None:
        self._services = services
        self._store: Store = services.store
        self._origin = origin
        self._last_attempts: dict[str, int] = {}
        """The number of the last attempt of each node that was retried."""

    async def load(self) -> OriginRun:
        origin = self._origin
        run = origin.run
        rows = [row for row in await self._store.journal.list_nodes(run.id) if UNDO_SUFFIX not in row.path]
        self._last_attempts = _find_last_attempts(row.path for row in rows)
        origin.nodes = {remove_attempt_numbers(row.path): row for row in rows if self._is_in_last_attempt(row.path)}
        if run.thread is not None:
            exchanges = await self._store.threads.list_run_exchanges(run.thread, run.id)
            origin.exchanges = {remove_attempt_numbers(exchange.path): exchange for exchange in exchanges}
        await self._add_inherited_steps()
        calls = await self._store.reusable_steps.list_recorded_calls(run.id)
        self._add_own_steps(rows, calls)
        await self._add_answers()
        await self._remove_undone_steps()
        callbacks = await self._store.callbacks.list_for_run(run.id)
        origin.callbacks = {remove_attempt_numbers(callback.path): callback for callback in callbacks if callback.key}
        if origin.callbacks:
            origin.callback_recipients = await self._store.callbacks.list_recipients(run.id)
        return origin

    def _is_in_last_attempt(self, path: str) -> bool:
        return not self._last_attempts or all(
            int(segment["attempt"] or 1) == self._last_attempts.get(path[: segment.end("name")], 1)
            for segment in SEGMENT.finditer(path)
            if segment.end("name") < len(path)
        )

    async def _add_inherited_steps(self) -> None:
        origin = self._origin
        if origin.compiled_flow.program.version >= RECOVERY_VERSION:
            for step in await self._store.reusable_steps.list_for_run(origin.run.id):
                path = step.path
                (origin.tombstones if step.status in (UNDONE_STATUS, DISCARDED_STATUS) else origin.steps)[path] = step
                if step.snapshot == origin.run.snapshot and self._is_in_last_attempt(path):
                    origin.current_paths.add(path)
        else:
            await self._add_steps_of_old_rerun()
        origin.current_paths.update(path for path, row in origin.nodes.items() if row.rank < 0 and path in origin.steps)

    async def _add_steps_of_old_rerun(self) -> None:
        """Add the steps in the top-level nodes that a rerun by an earlier release reused. It has only their rows."""
        origin = self._origin
        reused_rows = {path: row for path, row in origin.nodes.items() if row.rank < 0}
        if not reused_rows:
            return
        ancestor_run = await self._find_ancestor(origin.run.origin or "")
        if ancestor_run is not None:
            ancestor = await load_origin(self._services, ancestor_run)
            origin.steps = {
                path: step for path, step in ancestor.steps.items() if get_top_level_node(path) in reused_rows
            }
            origin.current_paths = origin.steps.keys() & ancestor.current_paths
            origin.unfinished_source_ids += ancestor.unfinished_source_ids
            return
        for path, row in reused_rows.items():
            # The steps inside a node that failed may have been undone.
            if all(reused_rows.get(node_path, row).status == "completed" for node_path in iter_node_paths(path)):
                self._add_step(ReusableStep(path, origin.run.id, row.path, row.status, output=row.output), row.path)

    def _add_own_steps(self, rows: list[StoredNode], calls: list[RecordedCall]) -> None:
        """Add the results that the run itself produced. They replace inherited ones, and those of earlier attempts."""
        origin = self._origin
        calls_by_path: dict[str, list[RecordedCall]] = defaultdict(list)
        for call in calls:
            calls_by_path[call.path].append(call)
        for row in sorted(rows, key=lambda row: row.rank):
            if row.type == "item":
                continue
            path = remove_attempt_numbers(row.path)
            node_calls = calls_by_path.get(row.path, [])
            effect_call = None
            if node_calls and (node_type := find_node_type(row.type)) and node_type.kind == "model":
                self._add_turns(path, node_calls)
            elif node_calls:
                effect_call = node_calls[0]
                if effect_call.is_claimed and self._is_in_last_attempt(row.path):
                    origin.claimed_calls[path] = effect_call
            is_uncertain = effect_call is not None and effect_call.is_claimed and row.status in ("failed", "cancelled")
            is_tool_failure = row.status == "failed" and find_next_turn_path(path) is not None
            has_result = row.output is not None and (row.status in ("completed", "skipped") or is_tool_failure)
            if is_uncertain:
                origin.discard_step(path)
            elif has_result and row.rank >= 0:
                step = ReusableStep(path, row.run, row.path, row.status, output=row.output, error=row.error)
                step.request_digest = _get_effect_digest(effect_call) if effect_call else None
                self._add_step(step, row.path)

    def _add_turns(self, node_path: str, calls: list[RecordedCall]) -> None:
        for call in calls:
            if "done" in (self._store.database.decode_json(call.result) or {}):
                turn_index = int(call.key.partition("#")[2].partition(".")[0] or 0)
                path = format_turn_path(node_path, turn_index)
                step = ReusableStep(path, self._origin.run.id, call.key, "completed", output=call.result)
                step.request_digest = call.request_digest
                self._add_step(step, call.path)

    def _add_step(self, step: ReusableStep, original_path: str) -> None:
        self._origin.steps[step.path] = step
        self._origin.tombstones.pop(step.path, None)
        if self._is_in_last_attempt(original_path):
            self._origin.current_paths.add(step.path)
        else:
            self._origin.current_paths.discard(step.path)

    async def _add_answers(self) -> None:
        """Add the digest of each `approval` node's request, and each edit of a tool call's arguments."""
        run_id = self._origin.run.id
        database = self._store.database
        requests = await self._store.approval_requests.list_for_run(run_id)
        bodies = await self._store.blobs.unpack_all(database.decode_json(request.body) for request in requests)
        for request, body in zip(requests, bodies, strict=True):
            step = self._origin.steps.get(remove_attempt_numbers(request.path))
            if step is None or (step.source, step.source_key) != (run_id, request.path):
                continue
            answer: dict[str, Any] = database.decode_json(request.answer) or {}
            edited_arguments = answer.get("arguments", body.get("arguments"))
            if body["kind"] == "approval":
                step.request_digest = compute_approval_digest(body["message"], body["schema"])
            elif body["kind"] == "tool" and not is_json_equal(edited_arguments, body["arguments"]):
                step.argument_edit = database.encode_json({"original": body["arguments"], "edited": edited_arguments})

    async def _remove_undone_steps(self) -> None:
        """Remove the steps that were undone, alone or with an enclosing node, by their own run or by this one."""
        origin = self._origin
        run_id = origin.run.id
        undone_paths = {run_id: set(await self._store.reusable_steps.list_undone_paths(run_id))}
        for source_id in {step.source for step in origin.steps.values()} - {run_id}:
            source_run = await self._find_ancestor(source_id)
            if source_run is not None:
                undone_paths[source_id] = set(await self._store.reusable_steps.list_undone_paths(source_id))
                if source_run.finished is None:
                    origin.unfinished_source_ids.append(source_id)
                    undone_paths[source_id].update(await self._store.effects.list_pending_undo_paths(source_id))
        if not any(undone_paths.values()):
            return
        own_undone_paths = {remove_attempt_numbers(path) for path in undone_paths[run_id]}
        for path, step in list(origin.steps.items()):
            if is_turn_path(path) or is_item_list_path(path):
                continue
            is_undone = not undone_paths.get(step.source, set()).isdisjoint(iter_node_paths(step.source_key))
            if is_undone or (step.source != run_id and not own_undone_paths.isdisjoint(iter_node_paths(path))):
                origin.discard_step(path, UNDONE_STATUS)

    async def _find_ancestor(self, run_id: str) -> StoredRun | None:
        """Return the run, unless it has been pruned. A newer run may then have its id."""
        run = await self._store.runs.get(run_id)
        return run if run is not None and run.created < self._origin.run.created else None


def _get_effect_digest(call: RecordedCall) -> str | None:
    return call.request_digest or (call.fingerprint and FINGERPRINT_PREFIX + call.fingerprint)


def _find_last_attempts(paths: Iterable[str]) -> dict[str, int]:
    last_attempts: dict[str, int] = {}
    for path in paths:
        for segment in SEGMENT.finditer(path) if "~" in path else ():
            if segment["attempt"]:
                node_path = path[: segment.end("name")]
                last_attempts[node_path] = max(last_attempts.get(node_path, 1), int(segment["attempt"]))
    return last_attempts
