"""Compensation: running the undos of completed nodes in reverse order."""

import asyncio
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from perdure_flow.contracts import ops
from perdure_flow.contracts.node_paths import UNDO_SUFFIX, get_child_path_prefixes
from perdure_flow.contracts.payloads import Packed, StepResult
from perdure_flow.contracts.plan import PlannedNode
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.errors import ExecutionCancelled, ExecutionFailed
from perdure_workflows.state import NodeFrame, NodeOutcome, UndoEntry
lazy from perdure_workflows.interpreter.run_executor import RunExecutor


class CompensationLog:
    """The undos that one run has registered and not yet run, in `RunState.undo`."""

    def __init__(self, run: RunExecutor) -> None:
        self._run = run
        self._entries = run.state.undo

    def register_compensation(self, context: NodeContext, output: Packed) -> None:
        entry = context.create_undo_entry(output)
        if entry is not None and not context.frame.work.is_reused:
            self._entries.append(entry)

    def add_pending_undos(self, result: StepResult) -> None:
        """Register the pending undos that a `record` or `finish` activity has read from the store."""
        pending_undos = ops.PENDING_UNDOS.get_control(result).get("undos")
        if not pending_undos:
            return
        registered_paths = {entry.path for entry in self._entries}
        for serialized_entry in reversed(pending_undos):
            entry = UndoEntry.model_validate(serialized_entry)
            if entry.path not in registered_paths:
                self._entries.append(entry)

    async def compensate_subtree(self, path: str, token: CancellationToken) -> None:
        """Undo the nodes nested under `path`, last first.

        If `token` is cancelled, finish the current undo and raise ExecutionCancelled. The enclosing scope runs the
        remaining ones. Uncertain steps are undone last and concurrently, so that no undo waits for their requests.
        """
        prefixes = get_child_path_prefixes(path)
        entries = [entry for entry in reversed(self._entries) if entry.path.startswith(prefixes)]
        for entry in entries:
            if not entry.is_uncertain:
                token.raise_if_cancelled()
                await self._run_undo(entry, token)
        uncertain_entries = [entry for entry in entries if entry.is_uncertain]
        if uncertain_entries:
            await asyncio.gather(*(self._run_undo(entry, token) for entry in uncertain_entries))
            token.raise_if_cancelled()

    async def _run_undo(self, entry: UndoEntry, token: CancellationToken) -> None:
        """Run one undo. `token` only withdraws the request about an uncertain step, which is reopened later."""
        entry.frame = entry.frame or NodeFrame()
        undo_path = entry.path + UNDO_SUFFIX
        context = NodeContext(
            run=self._run,
            node=self._undo_nodes[entry.ref],
            name=undo_path,
            path=undo_path,
            scope=ChainMap(entry.names),
            frame=entry.frame,
            token=CancellationToken(),
            is_compensation=True,
        )
        with suppress(ExecutionFailed):  # The failure is recorded, and the other undos must still be tried.
            try:
                is_confirmed = not entry.is_uncertain or await self._confirm_undo(replace(context, token=token), entry)
            except ExecutionCancelled:
                entry.frame = None
                return
            if is_confirmed:
                await self._run.execute_node(context)
        self._remove_entry(entry)

    async def _confirm_undo(self, context: NodeContext, entry: UndoEntry) -> bool:
        """Ask a person whether to undo an uncertain step, and for those of its outputs that the undo reads."""
        question: ops.Question = {"kind": "undo", "fields": None}
        if entry.name in context.node.waits:
            question["fields"] = context.node.uses.get(entry.name) or []
        result = await self._run.approvals.request_approval(context, "undo", question, values={})
        control = ops.SETTLE.get_control(result)
        if "output" not in control:
            return False
        entry.names[entry.name] = NodeOutcome(value=control["output"])
        return True

    def _remove_entry(self, entry: UndoEntry) -> None:
        """Remove `entry` by identity. The search starts at the end, where it usually is."""
        index = next(index for index in reversed(range(len(self._entries))) if self._entries[index] is entry)
        del self._entries[index]

    @cached_property
    def _undo_nodes(self) -> dict[str, PlannedNode]:
        """Every undo in the plan, by ref."""
        plan = self._run.plan
        top_level_nodes = [node for body in (plan.root, *plan.subflows.values()) for node in body.nodes.values()]
        return {node.ref: node for node in _iter_undo_nodes([*top_level_nodes, *plan.tools.values()])}


def _iter_undo_nodes(nodes: Iterable[PlannedNode]) -> Iterator[PlannedNode]:
    for node in nodes:
        if node.undo is not None:
            yield node.undo
        if node.body is not None:
            yield from _iter_undo_nodes(node.body.nodes.values())
