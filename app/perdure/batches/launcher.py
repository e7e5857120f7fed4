"""Storing a new batch and its rows, or updating the existing batch with the same id."""

import json
import logging
from typing import Any

from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.executions.placement import PlacementSelector
from perdure.lazy_resource import LazyResource
from perdure_flow.compiler.snapshot import Snapshot, parse_snapshot
from perdure_flow.errors import Conflict
from perdure_store.rows import StoredBatch
from perdure_store.store import Store
lazy from perdure.batches.row_loader import store_rows
lazy from perdure.batches.spec import BatchSpec
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import recompile_flow

DEFAULT_CONCURRENCY = 20
_INERT_KEYS = ("notifications", "triggers")
_logger = logging.getLogger("perdure")


class BatchLauncher:
    def __init__(
        self,
        store: Store,
        activity_services: LazyResource[Services],
        placement_selector: PlacementSelector,
        lifecycle: ExecutionLifecycle,
    ) -> None:
        self._store = store
        self._activity_services = activity_services
        self._placement_selector = placement_selector
        self._lifecycle = lifecycle

    async def create_batch(self, spec: BatchSpec) -> None:
        """Store a batch and its budget, without its rows."""
        program = spec.compiled_flow.program
        await self._lifecycle.check_id_collision("batch", spec.id)
        priced = spec.limits.max_cost is not None
        placement = await self._placement_selector.select_placement(spec.compiled_flow, priced=priced)
        await self._lifecycle.check_no_orphan_workflow(spec.id)
        await self._store.snapshots.save(program.digest, program.snapshot)
        await self._store.batches.create(
            spec.id,
            flow=program.flow.name,
            snapshot=program.digest,
            table_digest=spec.source.digest,
            table_row_count=spec.source.layout.count,
            requested_row_count=spec.requested_row_count,
            concurrency=spec.concurrency or DEFAULT_CONCURRENCY,
            layout=spec.build_layout_column(),
            queue=placement.queue,
            host=placement.host,
            cluster=placement.cluster,
            max_cost=spec.limits.max_cost,
            max_tokens=spec.limits.max_tokens,
        )

    async def update_batch(self, batch: StoredBatch, spec: BatchSpec) -> None:
        """Apply `spec` to a stored batch. Raise Conflict if that would mix the results of different tables or flows."""
        program = spec.compiled_flow.program
        if batch.digest != spec.source.digest:
            raise Conflict(
                f"the table has changed since the batch {batch.id} was started; restore the table, or choose another id"
            )
        snapshot_digest = batch.snapshot
        if snapshot_digest != program.digest and await self._should_replace_snapshot(batch, spec):
            await self._store.snapshots.save(program.digest, program.snapshot)
            snapshot_digest = program.digest
        await self._store.batches.update(
            batch.id,
            snapshot=snapshot_digest,
            requested_row_count=max(spec.requested_row_count, batch.loaded),
            concurrency=spec.concurrency or batch.concurrency,
            layout=None if spec.output_path is None else spec.build_layout_column(),
            retry_failed=spec.retry_failed,
        )

    async def reopen_failed_rows(self, batch: StoredBatch) -> None:
        """Make the failed rows pending, and move the rows that have not started to the present code and rules."""
        activity_services = await self._activity_services.get()
        program = recompile_flow(await activity_services.get_compiled_flow(batch.snapshot)).program
        await self._store.snapshots.save(program.digest, program.snapshot)
        await self._store.batches.update(
            batch.id,
            snapshot=program.digest,
            requested_row_count=batch.wanted,
            concurrency=batch.concurrency,
            layout=None,
            retry_failed=True,
        )

    async def load_rows(self, batch: StoredBatch, spec: BatchSpec) -> None:
        """Copy the requested rows that are not yet stored from the table to the store."""
        activity_services = await self._activity_services.get()
        flow = spec.compiled_flow.program.flow
        await store_rows(self._store, activity_services.secret_vault, batch, flow, spec.source)

    async def _should_replace_snapshot(self, batch: StoredBatch, spec: BatchSpec) -> bool:
        """Return whether the rows that have not started move to the flow of `spec`. Started rows keep their own.

        Repeating a command only continues a batch. A command that retries rows or adds rows asks for new runs, and
        those use the present code. Changed receivers apply at once, unless that would also change the code or rules.
        """
        stored_snapshot = parse_snapshot(await self._store.snapshots.load(batch.snapshot) or b"")
        new_snapshot = parse_snapshot(spec.compiled_flow.program.snapshot)
        if not _has_same_definitions(stored_snapshot, new_snapshot):
            await self._check_flow_change(batch, spec)
            return True
        if spec.retry_failed:
            return True
        stored_receivers = stored_snapshot.root.definition.get("notifications")
        has_new_receivers = stored_receivers != new_snapshot.root.definition.get("notifications")
        if stored_snapshot.version != new_snapshot.version:
            if has_new_receivers:
                _warn_about_kept_snapshot(batch, "notifications")
            return False
        if spec.requested_row_count > batch.wanted:
            return True
        if [bundle["sources"] for bundle in stored_snapshot.code] != [
            bundle["sources"] for bundle in new_snapshot.code
        ]:
            _warn_about_kept_snapshot(batch, "Python code and notifications" if has_new_receivers else "Python code")
            return False
        return has_new_receivers

    async def _check_flow_change(self, batch: StoredBatch, spec: BatchSpec) -> None:
        """Raise Conflict unless the changed flow has the same inputs and outputs, and failed rows are being retried."""
        activity_services = await self._activity_services.get()
        stored_compiled_flow = await activity_services.get_compiled_flow(batch.snapshot)
        old_flow = stored_compiled_flow.program.flow
        new_flow = spec.compiled_flow.program.flow
        if old_flow.inputs != new_flow.inputs or list(old_flow.outputs) != list(new_flow.outputs):
            raise Conflict(
                f"the flow's inputs or outputs have changed since the batch {batch.id} was started; choose another id"
            )
        if not spec.retry_failed:
            raise Conflict(
                f"the flow or model has changed since the batch {batch.id} was started. Use `resume` to continue with"
                " the original, --retry-failed to run the failed and remaining rows with the current one, or another id"
            )


def _warn_about_kept_snapshot(batch: StoredBatch, kept_parts: str) -> None:
    _logger.warning(
        "The batch %s keeps the %s that it started with. Add --retry-failed to run its failed and remaining rows with"
        " the present code.",
        batch.id,
        kept_parts,
    )


def _has_same_definitions(stored_snapshot: Snapshot, new_snapshot: Snapshot) -> bool:
    """Return whether the flows and the start options are the same, whatever the Python code and the version."""
    definitions = [[_list_row_definitions(snapshot), snapshot.model] for snapshot in (stored_snapshot, new_snapshot)]
    if stored_snapshot.version == new_snapshot.version:
        has_same_policy = stored_snapshot.on_error == new_snapshot.on_error
    else:
        # `interrupt` was the default of earlier releases, so their snapshots omit it even where it was written.
        definitions = _remove_interrupt_policies(definitions)
        has_same_policy = new_snapshot.on_error != "pause"
    # The order of keys matters, as in `outputs`.
    return has_same_policy and json.dumps(definitions[0]) == json.dumps(definitions[1])


def _list_row_definitions(snapshot: Snapshot) -> list[Any]:
    """Return the snapshot's flows and their locations, without the keys that cannot affect a row's result."""
    return [
        [
            key,
            module.directory,
            module.file_name,
            {name: value for name, value in module.definition.items() if name not in _INERT_KEYS},
        ]
        for key, module in snapshot.modules.items()
    ]


def _remove_interrupt_policies(value: Any) -> Any:
    if isinstance(value, list):
        return [_remove_interrupt_policies(item) for item in value]
    if isinstance(value, dict):
        items = (item for item in value.items() if item != ("on_error", "interrupt"))
        return {key: _remove_interrupt_policies(item) for key, item in items}
    return value
