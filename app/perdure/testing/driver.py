"""The loop that drives a case's run: it releases steps, and decides on requests and pauses, in a fixed order."""

import asyncio

from perdure.client.facade import AsyncClient
from perdure.records import Request, RunRecord
from perdure.testing.cases import Decision
from perdure.testing.pause_handler import PauseHandler
from perdure.testing.scheduler import Priority, QueuePosition, get_failure_priority, get_queue_position
from perdure.testing.script import CaseState, UnscriptedError
from perdure_flow.compiler.site_lookup import resolve_site
from perdure_flow.errors import UsageError

STEP_TIMEOUT_SECONDS = 120
"""The maximum time between two steps of a case."""


class CaseDriver:
    def __init__(self, client: AsyncClient, run_id: str, state: CaseState) -> None:
        self._client = client
        self._run_id = run_id
        self._state = state
        self._pending_decisions: dict[str, tuple[Priority, Decision | UnscriptedError]] = {}
        """The decisions that were taken from the script, by request id. Each is applied at its priority."""
        self._unanswered_request_ids: set[str] = set()
        self._pause_handler = PauseHandler(client, run_id, state)
        self._is_blocked = False
        """Whether the run needs a decision that the case leaves open."""

    async def run(self) -> None:
        """Drive the run until it ends, or until it stays paused or waiting.

        Terminate it, and fail the case, if a step exceeds `STEP_TIMEOUT_SECONDS`.
        """
        try:
            await self._process_until_stopped()
        except TimeoutError:
            message = f"a step did not finish within {STEP_TIMEOUT_SECONDS} s"
            self._state.errors.append(message)
            components = await self._client.get_components()
            await components.gateway.terminate(self._run_id, message)

    async def _process_until_stopped(self) -> None:
        connection = await self._client.session.get_connection()
        workflow = connection.client.get_workflow_handle(self._run_id)
        scheduler = self._state.scheduler
        async with asyncio.timeout(STEP_TIMEOUT_SECONDS) as timeout:
            while not self._is_blocked and await scheduler.wait_until_idle(workflow):
                if await self._process_next():
                    timeout.reschedule(asyncio.get_running_loop().time() + STEP_TIMEOUT_SECONDS)
                else:
                    await scheduler.wait_for_change()

    async def _process_next(self) -> bool:
        """Release the first step, or process the first request or a pause. Return False if there is none."""
        scheduler = self._state.scheduler
        if not self._state.has_opened_request and scheduler.release_next():
            return True
        record = await self._client.show(self._run_id)
        if record.status == "paused":
            if self._pause_handler.is_outdated(record):
                return False
            self._is_blocked = not await self._pause_handler.apply_next_decision(record)
            return True
        request = self._find_first_request(record)
        if scheduler.release_next(before=None if request is None else self._get_position(request)):
            return True
        if request is None:
            self._is_blocked = record.status == "waiting"
            return False
        if request.id in self._pending_decisions:
            _, decision = self._pending_decisions[request.id]
            await self._resolve_request(request, decision)
        else:
            self._pending_decisions[request.id] = self._take_decision(request)
        return True

    def _find_first_request(self, record: RunRecord) -> Request | None:
        requests = (request for request in record.requests if request.id not in self._unanswered_request_ids)
        return min(requests, key=self._get_position, default=None)

    def _get_position(self, request: Request) -> QueuePosition:
        priority, _ = self._pending_decisions.get(request.id, (Priority.NORMAL, None))
        return get_queue_position(priority, request.node)

    def _take_decision(self, request: Request) -> tuple[Priority, Decision | UnscriptedError]:
        try:
            if request.kind == "wait":
                decision = self._state.events.take_entry(request.node).to_decision()
            else:
                decision = self._state.decisions.take_entry(request.node)
        except UnscriptedError as error:
            return Priority.UNSCRIPTED, error
        if decision.action == "cancel":
            return Priority.STOPS_RUN, decision
        if decision.action in ("approve", "wait") or self._continues_after_rejection(request):
            return Priority.NORMAL, decision
        error_type = "timeout" if decision.action == "expire" else "rejected"
        return get_failure_priority(self._state.compiled_flow, request.node, error_type), decision

    def _continues_after_rejection(self, request: Request) -> bool:
        if request.kind not in ("approval", "wait"):
            return False
        node = resolve_site(self._state.compiled_flow, request.node).node
        return getattr(node, "on_timeout" if request.kind == "wait" else "on_reject", "") != "fail"

    async def _resolve_request(self, request: Request, decision: Decision | UnscriptedError) -> None:
        """Apply `decision`. If it is missing or invalid, fail the case and end the request so that the run ends."""
        if isinstance(decision, UnscriptedError):
            message = str(decision)
        else:
            try:
                await self._apply_decision(request, decision)
                return
            except UsageError as error:
                message = f"{request.node}: {error}"
        self._state.errors.append(message)
        if request.kind == "wait":
            await self._expire_request(request)
        else:
            await self._apply_decision(request, Decision(action="reject"))

    async def _apply_decision(self, request: Request, decision: Decision) -> None:
        if decision.action == "cancel":
            await self._client.request_cancel(request.run)
        elif decision.action == "wait":
            self._unanswered_request_ids.add(request.id)
        elif decision.action == "expire":
            if request.node not in self._state.expirable_paths:
                raise UsageError("the request has no timeout, so it never expires")
            await self._expire_request(request)
        elif request.kind == "wait":
            await self._client.send_signal(request.run, request.id, decision.data)
        else:
            fields = decision.model_dump(exclude={"action"})
            await self._client.answer(request.run, request.id, approved=decision.action == "approve", **fields)

    async def _expire_request(self, request: Request) -> None:
        store = await self._client.session.get_store()
        await store.approval_requests.record_answer(request.run, request.id, {"approved": False, "expired": True})
        # The stored answer is authoritative, so the signal only has to wake the run.
        connection = await self._client.session.get_connection()
        await connection.client.get_workflow_handle(request.run).signal("reject", request.id)
