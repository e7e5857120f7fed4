"""`EventReceiver`: validates the event of a `wait` node, and stores it."""

import hmac
from itertools import islice
from typing import Any

from perdure.access.actors import build_action_write
from perdure.lazy_resource import LazyResource
from perdure_flow.callback_tokens import TOKEN_PATTERN
from perdure_flow.compiler.site_lookup import resolve_site
from perdure_flow.errors import Fault, FlowError, NotFound, StepError
from perdure_flow.isolation.computation import call_suspendable
from perdure_flow.nodes import Wait
from perdure_flow.schemas.validation import validate_value
from perdure_flow.surrogates import serialize_json
from perdure_store.repositories.callbacks import EventOutcome, StoredCallback
from perdure_store.rows import StoredRun
from perdure_store.store import Store
lazy from perdure_activities.runtime.services import Services

MAX_EVENT_BYTES = 10_000_000
_MAX_FAULTS = 20
_OUTCOME_PRECEDENCE: tuple[EventOutcome, ...] = ("accepted", "duplicate", "late")


class EventReceiver:
    """It needs no Temporal server: an event is sent to its workflow afterwards, from the store."""

    def __init__(self, store: Store, activity_services: LazyResource[Services]) -> None:
        self._store = store
        self._activity_services = activity_services

    async def find_callbacks(self, token: str) -> list[StoredCallback]:
        """Return the callbacks that have `token`, which is none if it was replaced. Raise NotFound if it is unknown."""
        match = TOKEN_PATTERN.fullmatch(token)
        repository = self._store.callbacks
        callbacks = await repository.list_by_key(match["key"]) if match else []
        if not callbacks:
            raise NotFound("there is no such callback URL")
        return [callback for callback in callbacks if hmac.compare_digest(repository.get_token(callback), token)]

    async def receive_callback(self, token: str, data: Any) -> EventOutcome:
        """Store an event in each run that has the URL with `token`: the run that issued it, and its reruns.

        Raise FlowError if no run takes the event, and an unfinished one finds it invalid.
        """
        outcomes: set[EventOutcome] = {"late"}
        validation_error = None
        visited: set[tuple[str, str]] = set()
        # A rerun that is created meanwhile may have copied the callback before it had the event.
        while callbacks := [item for item in await self.find_callbacks(token) if (item.run, item.path) not in visited]:
            for callback in callbacks:
                visited.add((callback.run, callback.path))
                run = await self._store.runs.get(callback.run)
                if run is None:
                    continue
                if callback.event is not None:
                    outcomes.add("late" if callback.is_late else "duplicate")
                    continue
                try:
                    outcomes.add(await self.store_event(run, callback.path, data, secret=callback.secret))
                except FlowError as error:
                    validation_error = error if run.finished is None else validation_error
        if validation_error is not None and "accepted" not in outcomes:
            raise validation_error
        return min(outcomes, key=_OUTCOME_PRECEDENCE.index)

    async def store_event(self, run: StoredRun, path: str, data: Any, *, secret: bytes | None = None) -> EventOutcome:
        """Store `data` as the event of the wait at `path`, unless it has one. Raise FlowError if `data` is invalid.

        `secret` is the stored secret of the URL at which the event arrived.
        """
        node = await self._find_wait(run, path)
        if node is None:
            return "late"
        packer = self._store.blobs.create_packer()
        try:
            if secret is None and len(serialize_json(data)) > MAX_EVENT_BYTES:  # The route limits a callback.
                raise StepError("limit", f"is larger than the limit of {MAX_EVENT_BYTES:,} bytes")
            event = packer.pack({"data": data})
            faults = await call_suspendable(_list_faults, node, data) if node.schema_ else []
        except (StepError, ValueError) as error:
            faults = [Fault(str(error), ("data",))]
        if faults:
            raise FlowError(faults)
        return await self._store.callbacks.record_event(
            run.id,
            path,
            event,
            secret=secret,
            blob_writes=packer.build_writes(),
            writes_if_accepted=[build_action_write(self._store, "signal", run, path)],
        )

    async def _find_wait(self, run: StoredRun, path: str) -> Wait | None:
        """Return the node at `path`, or None if an edit of the flow has removed that wait."""
        activity_services = await self._activity_services.get()
        try:
            node = resolve_site(await activity_services.get_compiled_flow(run.snapshot), path).node
        except ValueError:
            return None
        return node if isinstance(node, Wait) else None


def _list_faults(node: Wait, data: Any) -> list[Fault]:
    errors = validate_value(node.schema_ or {}, data)
    return [Fault(message, ("data", *key_path)) for key_path, message in islice(errors, _MAX_FAULTS)]
