"""Answering a run's requests, including those that a spent budget has opened."""

import time
from typing import Any, Literal

from perdure.access.actors import build_action_write, record_attempt
from perdure.executions.lifecycle import ExecutionLifecycle
from perdure.executions.options import BudgetLimits
from perdure.lazy_resource import LazyResource
from perdure.runs.reader import RunReader
from perdure_flow.contracts.payloads import ApprovalAnswer
from perdure_flow.errors import Conflict, NotFound, UsageError
from perdure_flow.truncation import truncate_for_message
from perdure_store.repositories.actions import format_answer_key
from perdure_store.rows import StoredRequest, StoredRun
from perdure_store.store import Store
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.definition.answer_details import describe_answer
lazy from perdure_flow.definition.approval_answers import validate_answer
lazy from perdure_flow.isolation.computation import call_suspendable

Outcome = Literal["open", "approved", "rejected", "expired", "withdrawn"]
_MAX_LISTED_REQUESTS = 20


async def get_outcome(store: Store, run: StoredRun, request: StoredRequest) -> Outcome:
    """Return what became of one of the requests of `run`."""
    if (answer_fields := store.database.decode_json(request.answer)) is not None:
        if answer_fields.get("expired"):
            return "expired"
        return "approved" if answer_fields["approved"] else "rejected"
    if request.status != "open" or run.finished is not None:
        return "withdrawn"
    return "expired" if _has_expired(await _load_body(store, request)) else "open"


async def _load_body(store: Store, request: StoredRequest) -> dict[str, Any]:
    body: dict[str, Any] = await store.blobs.unpack(store.database.decode_json(request.body))
    return body


def _has_expired(body: dict[str, Any]) -> bool:
    return body["expires"] is not None and body["expires"] < time.time()


class RequestAnswerer:
    def __init__(
        self, store: Store, activity_services: LazyResource[Services], lifecycle: ExecutionLifecycle, reader: RunReader
    ) -> None:
        self._store = store
        self._activity_services = activity_services
        self._lifecycle = lifecycle
        self._reader = reader

    async def answer_request(self, run: StoredRun, request_name: str | None, answer: ApprovalAnswer) -> None:
        """Store an answer and send it to the run's workflow.

        `request_name` is a request id, a node path, or None for the run's only request. Raise Conflict if the request
        has expired, was withdrawn, or already has a different answer.
        """
        request = await self._select_request(run, request_name)
        if request.status == "open":
            body = await _load_body(self._store, request)
            await self._validate_answer(run, request, body, answer)
            kind, details = describe_answer(request.id, body, answer)
            key = format_answer_key(request.id)
            action = build_action_write(self._store, kind, run, request.path, key=key, **details)
            answer_fields = answer.model_dump(mode="json", exclude_defaults=True)
            request = await self._store.approval_requests.record_answer(run.id, request.id, answer_fields, [action])
        if request.status == "answered":
            await self._lifecycle.deliver_answer(run.workflow, request)
        self._check_stored_answer(request, answer)

    async def raise_budget(self, run: StoredRun, limits: BudgetLimits) -> None:
        """Set a run's limits, and approve its budget requests so that the blocked calls are tried again."""
        if await self._store.budgets.get(run.id) is None:
            raise UsageError(f"run {run.id} was started without a budget of its own, so its budget cannot be changed")
        async with record_attempt(
            self._store, "set_budget", run, max_cost=limits.max_cost, max_tokens=limits.max_tokens
        ):
            await self._store.budgets.unpause(run.id, limits.max_cost, limits.max_tokens)
        record = await self._reader.build_record(run)
        for request in record.requests:
            if request.kind == "budget":
                await self.answer_request(run, request.id, ApprovalAnswer(approved=True))

    async def _select_request(self, run: StoredRun, request_name: str | None) -> StoredRequest:
        unsettled_requests = await self._reader.list_unsettled_requests(run.id)
        candidates = [request for request in unsettled_requests if request.status == "open"] or unsettled_requests
        listing = ", ".join(f"{request.id} ({request.path})" for request in candidates[:_MAX_LISTED_REQUESTS])
        if request_name is None:
            if not candidates:
                raise UsageError(f"run {run.id} has no open request{await self._format_signal_hint(run)}")
            if len(candidates) > 1:
                raise UsageError(f"run {run.id} has several requests; specify which request: {listing}")
            return candidates[0]
        if request_name.isalnum() and (request := await self._store.approval_requests.get(run.id, request_name)):
            return request
        path_matches = [request for request in candidates if request.path == request_name]
        if len(path_matches) != 1:
            hint = f"; it has {listing}" if listing else ""
            hint += await self._format_signal_hint(run)
            raise NotFound(f"run {run.id} has no request {truncate_for_message(request_name)!r}{hint}")
        return path_matches[0]

    async def _format_signal_hint(self, run: StoredRun) -> str:
        waits = await self._store.approval_requests.list_unsettled(run.id, is_wait=True)
        return f"; {waits[0].path} waits for an event, which `perdure signal` sends" if waits else ""

    async def _validate_answer(
        self, run: StoredRun, request: StoredRequest, body: dict[str, Any], answer: ApprovalAnswer
    ) -> None:
        activity_services = await self._activity_services.get()
        compiled_flow = await activity_services.get_compiled_flow(run.snapshot)
        node = compiled_flow.sites[body["ref"]].node
        if error_message := await call_suspendable(validate_answer, body, answer, node):
            raise UsageError(error_message)
        if _has_expired(body):
            raise Conflict(f"request {request.id} has expired; use `resume` to continue the run")

    def _check_stored_answer(self, request: StoredRequest, answer: ApprovalAnswer) -> None:
        """Raise Conflict unless the stored answer equals `answer`, ignoring comments."""
        stored_fields = self._store.database.decode_json(request.answer)
        if stored_fields is None:
            raise Conflict(f"request {request.id} has been withdrawn")
        if stored_fields.get("expired"):
            raise Conflict(f"request {request.id} has expired")
        stored_answer = ApprovalAnswer(**stored_fields)
        if stored_answer.model_dump(exclude={"comment"}) != answer.model_dump(mode="json", exclude={"comment"}):
            decision = "approved" if stored_answer.approved else "rejected"
            raise Conflict(f"request {request.id} has already been {decision}")
