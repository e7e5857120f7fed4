"""Running one attempt at a step, so that a call whose result is recorded is never repeated."""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio.exceptions import ApplicationError

from perdure_activities.reuse.calls import record_effect_request
from perdure_activities.reuse.nodes import mark_if_reused
from perdure_activities.runtime.activity_monitor import ActivityMonitor
from perdure_activities.runtime.budget_guard import CallPaused
from perdure_activities.runtime.dispatch import is_repeatable
from perdure_activities.runtime.effect_claims import claim_effect, is_uncertain
from perdure_activities.runtime.failures import classify_error, to_application_error, to_step_error
from perdure_activities.runtime.provider_failures import apply_provider_policy, emit_outage_wait, record_success
from perdure_activities.runtime.run_state import check_run_state
from perdure_activities.runtime.step import RANKS_PER_STEP, Step
from perdure_activities.tools.functions.change_errors import pause_if_code_changed
from perdure_flow.contracts import ops
from perdure_flow.contracts.node_paths import is_in_tool_call
from perdure_flow.contracts.payloads import RUN_CANCELLED, Failure, StepResult
from perdure_flow.errors import StepError
from perdure_flow.isolation.computation import run_suspendable
from perdure_store.database import StoreUnavailable
from perdure_store.rows import StoredRunState
lazy from perdure_activities.reuse.callbacks import register_recipient
lazy from perdure_activities.tools.functions.script_changes import record_script_writes

MAX_RESTARTS = 25
"""A step that has lost more workers than this is assumed to be what kills them."""
_FIRST_OPS = {op.name for op in (ops.RUN, ops.MAP_BEGIN, ops.LOOP_BEGIN, ops.SUBFLOW_BEGIN, ops.SLEEP_BEGIN)}
"""The ops with which a node starts."""
_LAST_OPS = {op.name for op in (ops.RUN, ops.MAP_CLOSE, ops.LOOP_END_PASS, ops.SUBFLOW_CLOSE, ops.SETTLE)}
"""The local ops that can complete a node."""
_WRONG_HOST_DELAY_STEP_SECONDS = 0.05
_MAX_WRONG_HOST_DELAY_SECONDS = 2


async def run_local_attempt(step: Step, attempt_number: int) -> StepResult:
    """Run a pure step. `attempt_number` is Temporal's, and starts at 1."""
    op_name = step.input.op
    if step.run.is_reset or op_name == ops.ASK.name:
        run_state = await step.store.journal.load_run_state(step.run.id)
        check_run_state(step.run.id, run_state, is_compensation=step.is_compensation or op_name == ops.RECALL.name)
    try:
        await step.load()
        if op_name in _FIRST_OPS:
            step.mark_started()
        result = await _call_op_handler(step)
        if op_name in _LAST_OPS and result.control is None:
            await mark_if_reused(step, result)
    except StoreUnavailable:
        raise
    except Exception as error:
        step.call.failures = attempt_number - 1
        failure, retry_delay_seconds = classify_error(step, await _convert_error(step, error))
        raise to_application_error(failure, retry_delay_seconds if step.node.kind == "quick" else None) from None
    if step.writes or step.packer:
        await step.packer.commit(step.writes, durable=step.needs_durable_commit)
    return result


async def run_remote_attempt(step: Step, attempt_number: int, monitor: ActivityMonitor) -> StepResult:
    """Make a model call or cause a side effect, unless its result is already recorded."""
    async with monitor.register_step(step):
        attempt = run_suspendable(_attempt_call(step, attempt_number), step.get_remaining_seconds)
        if step.node.kind != "effect":
            return await attempt
        # Neither Temporal's cancellation nor a worker's shutdown may interrupt a side effect immediately.
        task = asyncio.create_task(attempt)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            step.stop()
            await asyncio.wait([task])
            if task.exception() is not None:
                raise
            return task.result()


async def _attempt_call(step: Step, attempt_number: int) -> StepResult:
    call = step.call
    stored_state = await step.store.journal.load_call_state(call)
    run_state = check_run_state(step.run.id, stored_state, is_compensation=step.is_compensation)
    if step.input.resumed_seq and "done" not in (call.result or {}):
        await step.store.journal.discard_failure(call, before_rank=step.input.resumed_seq * RANKS_PER_STEP)
        await step.store.journal.load_call_state(call)
    if call.result is not None:
        return await _reuse_recorded_result(step, call.result)
    if run_state.host not in (None, step.services.host_id):
        # Runs that shared a process share its task queue, but only the run that was resumed may continue.
        delay_seconds = min(_WRONG_HOST_DELAY_STEP_SECONDS * attempt_number, _MAX_WRONG_HOST_DELAY_SECONDS)
        message = f"run {step.run.id} is hosted by another process"
        raise ApplicationError(message, type="elsewhere", next_retry_delay=timedelta(seconds=delay_seconds))
    step.run_variables["idempotency_key"] = call.idempotency_key or step.idempotency_key
    try:
        await step.services.budget_guard.check_batch_pause(step)
        result = await _run_with_timeout(step, attempt_number, run_state)
        if result.ask is None and not result.is_reused:
            record_success(step)
    except StoreUnavailable:
        raise
    except CallPaused as pause:
        return ops.create_question_result(pause.question)
    except asyncio.CancelledError:
        step.writes.clear()
        await _commit_call(step)  # The usage of an aborted call counts too.
        raise
    except Exception as error:
        return await _record_failure(step, error)
    finally:
        # These refer to the step, and those cycles would keep the request in memory.
        step.on_last_failure = None
        step.model_request = None
    if result.ask is None:
        call.result = {"done": result.model_dump(exclude_defaults=True)}
        await _commit_call(step)
    return result


async def _run_with_timeout(step: Step, attempt_number: int, run_state: StoredRunState) -> StepResult:
    await step.load()
    if step.node.kind == "effect":
        _ = step.environment  # An unreadable `.env` must fail the step before its side effect, not after.
        await record_effect_request(step)
    async with asyncio.timeout(step.site.planned_node.timeout or None) as step.timeout:
        try:
            approval_message = await _prepare_attempt(step, attempt_number, run_state)
            if approval_message is not None:
                return ops.create_question_result({"kind": "uncertain", "message": approval_message})
            if step.is_stopped:
                raise StepError("cancelled", "the step was cancelled before it started")
            return await _call_op_handler(step)
        finally:
            step.has_finished = True
            if step.node.kind == "effect" and step.site.program.code:
                record_script_writes(step)


async def _prepare_attempt(step: Step, attempt_number: int, run_state: StoredRunState) -> str | None:
    """Record the start of the attempt, or return the message of a request that a person must approve first."""
    call = step.call
    can_repeat = step.is_repeatable = await is_repeatable(step)
    if can_repeat and attempt_number > 1:
        call.restarts += 1
        if call.restarts - call.failures > MAX_RESTARTS:
            raise StepError("limit", f"the worker was lost {MAX_RESTARTS} times while it ran this step")
        step.store.database.schedule_write([step.store.journal.build_call_write(call)])
    # A repeatable side effect is claimed only so that its undo is not forgotten.
    needs_claim = not can_repeat or (step.node.kind == "effect" and step.input.undo is not None)
    if needs_claim and (approval_message := await claim_effect(step, run_state, can_repeat=can_repeat)):
        return approval_message
    if step.compiled_flow.callback_references and step.node.kind == "effect" and not step.is_compensation:
        await register_recipient(step)  # It needs the idempotency key that the step is claimed with.
    if step.node.kind == "model" and (attempt_number > 1 or call.errors):
        step.emit("restart")
    if not step.input.turn:
        step.mark_started()
    return None


async def _call_op_handler(step: Step) -> StepResult:
    handler = step.services.find_op_handler(step.node, step.input.op)
    result = await handler(step.node, step)
    step.has_returned = True
    if isinstance(result, StepResult):
        return result
    return step.complete(step.redact(result) if step.node.kind == "effect" else result)


async def _reuse_recorded_result(step: Step, recorded_result: dict[str, Any]) -> StepResult:
    """Return the result of an earlier attempt at the call, or raise its final failure."""
    if "failed" in recorded_result:
        raise to_application_error(Failure(**recorded_result["failed"]))
    result = StepResult(**recorded_result["done"])
    if result.control is None and not result.is_reused:
        # After a reset, the steps before this one have marked the node as running again.
        writes = [step.create_status_write("completed", output=result.output), *step.create_undo_writes()]
        await step.store.database.write(writes, durable=False)
    return result


async def _convert_error(step: Step, error: Exception) -> StepError:
    step_error = to_step_error(step, error)
    if step.is_compensation or is_in_tool_call(step.path):
        return step_error
    return await pause_if_code_changed(step_error, step.store, step.site.program, step.run)


async def _record_failure(step: Step, error: Exception) -> StepResult:
    """Record the failure and raise it. If it pauses the step's batch instead, return the pause."""
    call = step.call
    step_error = await _convert_error(step, error)
    failure, retry_delay_seconds = classify_error(step, step_error)
    if await apply_provider_policy(step, step_error, failure):
        retry_delay_seconds = None
    if failure.outage is not None:
        emit_outage_wait(step, failure, failure.outage)
    step.writes.clear()
    is_final = retry_delay_seconds is None and failure.outage is None
    if is_final and not failure.fallback and step.on_last_failure is not None:
        try:
            await step.on_last_failure(failure)
        except CallPaused as pause:
            call.failures = 0
            call.restarts = 0
            await _commit_call(step)
            return ops.create_question_result(pause.question)
    if step.node.kind == "effect" and is_uncertain(step, error):
        failure.message = f"{failure.message.rstrip('.')}; it may have taken effect"
    elif call.claimant is not None:
        step.writes.append(step.store.effects.build_release_write(call))
    if not step.is_stopped:
        step.record_error(failure)
        if is_final:
            call.result = {"failed": failure.model_dump(exclude_defaults=True)}
        elif retry_delay_seconds is not None:
            step.emit("retry", text=failure.message, data={"type": failure.type, "seconds": retry_delay_seconds})
        call.failures += 1
    elif step.is_run_ending:
        failure.type = RUN_CANCELLED
    await _commit_call(step)
    raise to_application_error(failure, retry_delay_seconds) from None


async def _commit_call(step: Step) -> None:
    """Commit the call's record and the step's writes. A cancellation is ignored, because the call has been made."""
    writes = [*step.writes, *step.accounting_writes, step.store.journal.build_call_write(step.call)]
    # The task starts eagerly, so that the event of the step's end is not committed before its result.
    commit_task = asyncio.create_task(step.packer.commit(writes), eager_start=True)
    try:
        await asyncio.shield(commit_task)
    except asyncio.CancelledError:
        await commit_task
