"""Opening a run's requests for an approval or an event, and waiting for their answers."""

import asyncio
import hashlib
import math
from dataclasses import dataclass, field

from temporalio import workflow

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import ApprovalAnswer, PackedValues, StepResult
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.runtime.cancellation import resolve_future
from perdure_workflows.runtime.item_slots import ItemSlot
from perdure_workflows.runtime.shared_timer import SharedTimer
from perdure_workflows.state import NodeFrame, RunState

_REQUEST_ID_LENGTH = 10


@dataclass
class ApprovalInbox:
    """The approval state that all the runs in one workflow share."""

    early_answers: dict[str, ApprovalAnswer] = field(default_factory=dict)
    """By request id. If the workflow task that opened a request is lost, its answer arrives before it is reopened."""
    item_timer: SharedTimer = field(default_factory=SharedTimer)
    """Expires the requests of map items."""
    wait_request_ids: set[str] = field(default_factory=set)
    """The requests of `wait` nodes, which a signal that names no request must not answer."""
    has_waited: bool = False
    """Whether any run has waited for an answer, or has been paused."""


class ApprovalRequests:
    """The approval requests of one run."""

    def __init__(self, state: RunState, inbox: ApprovalInbox) -> None:
        self._state = state
        self._inbox = inbox
        self._answers = state.requests
        self._waiters: dict[str, asyncio.Future[None]] = {}
        self._wakeup_times: dict[str, float] = {}
        """By request id, the time of its next reminder or of its deadline."""

    @property
    def open_request_ids(self) -> list[str]:
        return [request_id for request_id, answer in self._answers.items() if answer is None]

    @property
    def has_waiter(self) -> bool:
        """Whether any node is waiting for an answer."""
        return any(not waiter.done() for waiter in self._waiters.values())

    def has_due_timer(self, now: float) -> bool:
        return any(wakeup_time <= now for wakeup_time in self._wakeup_times.values())

    def deliver_answer(self, request_id: str, answer: ApprovalAnswer) -> bool:
        """Save `answer` unless the request already has one. Return whether the request belongs to this run."""
        if request_id not in self._answers:
            return False
        if self._answers[request_id] is None:
            self._answers[request_id] = answer
            if request_id in self._waiters:
                resolve_future(self._waiters[request_id])
        return True

    async def request_approval(
        self, context: NodeContext, name: str, question: ops.Question, *, values: PackedValues | None = None
    ) -> StepResult:
        """Open a request, wait for a valid answer, and return the result of the `settle` op.

        `name` distinguishes the requests of one node. It is hashed into the request's id, and so must never change.
        """
        memo = context.frame.memo
        ask_key = f"ask {name}"
        settle_key = f"settle {name}"
        if settle_key in memo:
            return memo[settle_key]
        request_id = self._compute_request_id(context, name)
        self._answers.setdefault(request_id, self._inbox.early_answers.pop(request_id, None))
        if question["kind"] == "wait":
            self._inbox.wait_request_ids.add(request_id)
        try:
            if ask_key not in memo:
                ask_extra: ops.AskExtra = {"request": request_id, **question}
                memo[ask_key] = await context.run_local_step(ops.ASK.create_call(ask_extra), values=values)
            ask_control = ops.ASK.get_control(memo[ask_key])
            if "answer" in ask_control:
                self.deliver_answer(request_id, ApprovalAnswer(**ask_control["answer"]))
            timeout_seconds = ask_control.get("timeout")
            while True:
                deadline = context.ensure_deadline(name, timeout_seconds) if timeout_seconds else None
                if reminder_interval := ask_control.get("reminder_interval"):
                    await self._send_reminders(context, request_id, reminder_interval, deadline or math.inf)
                await self._wait_for_answer(context, request_id, deadline)
                answer = self._answers[request_id] or ApprovalAnswer(approved=False, expired=True)
                self._answers[request_id] = answer
                extra: ops.SettleExtra = {"request": request_id, "answer": answer.model_dump(exclude_defaults=True)}
                result = await context.run_local_step(ops.SETTLE.create_call(extra), values=values)
                if "invalid" not in ops.SETTLE.get_control(result):
                    break
                self._answers[request_id] = None
        finally:
            del self._answers[request_id]
            self._inbox.wait_request_ids.discard(request_id)
        memo[settle_key] = result
        return result

    def discard_unsettled_requests(self, frame: NodeFrame) -> None:
        """Forget the node's rejected and expired requests, so that a retry opens new ones."""
        for name in [key.removeprefix("ask ") for key in frame.memo if key.startswith("ask ")]:
            if f"settle {name}" not in frame.memo:
                del frame.memo[f"ask {name}"]
        frame.deadlines.clear()

    def _compute_request_id(self, context: NodeContext, name: str) -> str:
        run = self._state.info
        path = context.path
        if context.frame.resume_count:
            name += f"\n{context.frame.resume_count}"
        # Each retry of a batch's row has different ids, except one that began before runs had a nonce.
        run_key = f"{run.id}~{run.retry}" if run.retry and run.nonce else run.id
        return hashlib.sha256(f"{run_key}\n{path}\n{name}".encode()).hexdigest()[:_REQUEST_ID_LENGTH]

    async def _send_reminders(self, context: NodeContext, request_id: str, interval: float, deadline: float) -> None:
        """Send reminders until the request is answered, or no other is due before `deadline`.

        Each interval starts at the previous reminder, so those that were missed without a worker become one.
        """
        deadline_name = f"remind {request_id}"
        while (due_time := context.ensure_deadline(deadline_name, interval)) < deadline:
            await self._wait_for_answer(context, request_id, due_time)
            if self._answers[request_id] is not None or workflow.time() >= deadline:
                return
            op_call = ops.REMIND.create_call({"request": request_id, "time": due_time, "interval": interval})
            # It takes no slot of its map, which other items may hold for a long time.
            step_input = context.create_step_input(op_call, values={})
            await context.run.invoker.execute_local_step(context.node, step_input, context.token)
            del context.frame.deadlines[deadline_name]

    async def _wait_for_answer(self, context: NodeContext, request_id: str, deadline: float | None) -> None:
        """Wait until the request has an answer, or until `deadline`."""
        if self._answers[request_id] is not None:
            return
        waiter: asyncio.Future[None] = asyncio.Future()
        self._waiters[request_id] = waiter
        self._wakeup_times[request_id] = deadline or math.inf
        context.run.start_status_reporter()
        try:
            if context.slot is None:
                await context.sleep_until(deadline, waiter)
            else:
                await self._wait_without_slot(context, context.slot, deadline, waiter)
        finally:
            del self._waiters[request_id]
            del self._wakeup_times[request_id]

    async def _wait_without_slot(
        self, context: NodeContext, slot: ItemSlot, deadline: float | None, waiter: asyncio.Future[None]
    ) -> None:
        if deadline is not None:
            if deadline <= workflow.time():
                return
            self._inbox.item_timer.resolve_at(deadline, waiter)
        with slot.yield_to_other_items():
            await context.token.wait_for(waiter)
