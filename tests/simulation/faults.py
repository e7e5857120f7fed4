"""The fault kinds and the operator actions that are injected at random events.

Each is an async generator of `(operator, fault, entry)`. The code before its `yield` injects the fault, and the code
after it restores what it broke, `fault.duration_seconds` later. `entry` is the request that triggered it, or None if a
command did. It raises NotApplicable if there is nothing to act on, and is then tried again at a later event.
"""

import asyncio
import resource
import signal
import sqlite3
from collections.abc import Callable
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import psutil
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.enums.v1 import EventType
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.service import RPCError

from simulation.ledger import ProviderFailure

FULL_DISK_BYTES = 20_000
"""A file size limit that a command's log stays under, and that the store's write-ahead log has already passed."""
_RPC_TIMEOUT = timedelta(seconds=5)


class NotApplicable(Exception):
    pass


@dataclass(frozen=True)
class FaultKind:
    inject: Callable
    weight: float
    has_duration: bool
    alters_response: bool


FAULT_KINDS: dict[str, FaultKind] = {}


def register_fault(weight, *, has_duration=False, alters_response=False):
    def register(function):
        kind = FaultKind(asynccontextmanager(function), weight, has_duration, alters_response)
        FAULT_KINDS[function.__name__] = kind
        return function

    return register


@register_fault(weight=8)
async def kill_worker(operator, fault, entry):
    _signal_commands(operator, fault, signal.SIGKILL)
    yield


@register_fault(weight=2)
async def stop_worker(operator, fault, entry):
    _signal_commands(operator, fault, signal.SIGTERM)
    yield


@register_fault(weight=1.5)
async def press_ctrl_c(operator, fault, entry):
    _signal_commands(operator, fault, signal.SIGINT)
    yield


@register_fault(weight=3, has_duration=True)
async def freeze_worker(operator, fault, entry):
    commands = _signal_commands(operator, fault, signal.SIGSTOP)
    try:
        yield
    finally:
        for command in commands:
            command.send_signal(signal.SIGCONT)


@register_fault(weight=1)
async def kill_temporal(operator, fault, entry):
    _signal_processes(_find_temporal_processes(operator), signal.SIGKILL)
    yield


@register_fault(weight=1.5, has_duration=True)
async def freeze_temporal(operator, fault, entry):
    processes = _find_temporal_processes(operator)
    _signal_processes(processes, signal.SIGSTOP)
    try:
        yield
    finally:
        _signal_processes(processes, signal.SIGCONT)


@register_fault(weight=2)
async def cancel(operator, fault, entry):
    """Cancel the run, the batch, or one row of the batch."""
    ids = [row.id for row in await operator.list_unfinished_runs()]
    operator.start_command("cancel", fault.choose([operator.target_id, *ids]))
    yield


@register_fault(weight=3)
async def pause(operator, fault, entry):
    operator.start_command("pause", operator.target_id)
    yield


@register_fault(weight=1)
async def kill_pause_after_signal(operator, fault, entry):
    operator.start_command("pause", operator.target_id, kill_after_signal=True)
    yield


@register_fault(weight=1)
async def resume(operator, fault, entry):
    """Resume the run or batch while another command may be working on it, or pausing it."""
    operator.start_command("resume", operator.target_id)
    yield


@register_fault(weight=1.5)
async def edit_python_file(operator, fault, entry):
    # It would be unknown which version a command has loaded. `run` has loaded it, since its run exists.
    commands = [command.log for command in operator.get_running_commands()]
    _require_applicable(all(log.code_version is None or log.arguments[0] == "run" for log in commands))
    operator.files.edit_python_file()
    yield


@register_fault(weight=1.5)
async def approve(operator, fault, entry):
    operator.answer_request(fault.choose(_require_applicable(await operator.list_open_requests())), approved=True)
    yield


@register_fault(weight=1)
async def reject(operator, fault, entry):
    operator.answer_request(fault.choose(_require_applicable(await operator.list_open_requests())), approved=False)
    yield


@register_fault(weight=3)
async def reset_workflow(operator, fault, entry):
    """Reset a workflow to one of its completed workflow tasks. It may be that of an earlier, finished run."""
    client = await operator.deployment.get_temporal_client()
    workflow_id = _choose_workflow_id(operator, fault, await operator.list_runs())
    with _skip_on_rpc_error():
        events = client.get_workflow_handle(workflow_id).fetch_history_events(rpc_timeout=_RPC_TIMEOUT)
        completed = EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED
        event_ids = [event.event_id async for event in events if event.event_type == completed]
        request = ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id),
            workflow_task_finish_event_id=fault.choose(_require_applicable(event_ids)),
            reason="simulated fault",
            request_id=f"{workflow_id}-{fault.trigger_index}",
        )
        await client.workflow_service.reset_workflow_execution(request)
    yield


@register_fault(weight=1)
async def terminate_workflow(operator, fault, entry):
    client = await operator.deployment.get_temporal_client()
    rows = await operator.list_unfinished_runs()
    with _skip_on_rpc_error():
        await client.get_workflow_handle(_choose_workflow_id(operator, fault, rows)).terminate()
    yield
    # `show` notices the termination immediately, where the running command would take up to 15 s.
    for row in rows:
        await operator.deployment.client.show(row.id)


@register_fault(weight=2.5, has_duration=True)
async def lock_store(operator, fault, entry):
    file = operator.deployment.home / "store.db"
    with closing(sqlite3.connect(file, timeout=1, autocommit=True, check_same_thread=False)) as connection:
        try:
            await asyncio.to_thread(connection.execute, "BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            raise NotApplicable from error
        yield


@register_fault(weight=2.5, has_duration=True)
async def fill_store(operator, fault, entry):
    """Make the running commands' writes to the store fail, by limiting the size of the files that they write."""
    _, hard_limit = original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    commands = _find_live_commands(operator)
    _limit_file_size(commands, (FULL_DISK_BYTES, hard_limit))
    try:
        yield
    finally:
        _limit_file_size([command for command in commands if command.is_running()], original_limits)
        # Child processes have inherited the limit.
        _limit_file_size(operator.deployment.find_processes(operator.deployment.directory), original_limits)


@register_fault(weight=3, alters_response=True)
async def fail_model_call(operator, fault, entry):
    _require_applicable(entry and entry.kind == "call" and entry.status == 200)
    entry.status = fault.choose([429, 429, 500, 500, 503, 503, 400, 401])
    yield


@register_fault(weight=2, alters_response=True)
async def start_short_outage(operator, fault, entry):
    """Fail a few consecutive model calls, which takes less time than `outage_timeout`."""
    _fail_provider(operator, entry, ProviderFailure(fault.choose([429, 503]), remaining_count=4))
    yield


@register_fault(weight=1, alters_response=True)
async def start_long_outage(operator, fault, entry):
    _fail_provider(operator, entry, ProviderFailure(fault.choose([429, 500, 503])))
    yield


@register_fault(weight=1, alters_response=True)
async def reject_api_key(operator, fault, entry):
    _fail_provider(operator, entry, ProviderFailure(401))
    yield


@register_fault(weight=1, alters_response=True)
async def exhaust_quota(operator, fault, entry):
    _fail_provider(operator, entry, ProviderFailure(402))
    yield


@register_fault(weight=1.5, alters_response=True)
async def fail_effect(operator, fault, entry):
    """Reject an effect or an undo without applying it."""
    _require_applicable(entry and entry.kind != "call" and entry.status == 200)
    entry.status = fault.choose([429, 503])
    yield


@register_fault(weight=2.5, alters_response=True)
async def drop_connection(operator, fault, entry):
    """Truncate a model's stream, or apply an `http` effect and send no response."""
    _require_applicable(
        entry and entry.status == 200 and operator.scenario.get_step(entry.operation).type in ("llm", "http")
    )
    entry.drops_connection = True
    yield


def _fail_provider(operator, entry, failure):
    _require_applicable(entry and entry.kind == "call" and not operator.ledger.provider_failure)
    operator.ledger.provider_failure = failure


def _require_applicable(value):
    if not value:
        raise NotApplicable
    return value


@contextmanager
def _skip_on_rpc_error():
    try:
        yield
    except RPCError as error:
        raise NotApplicable from error


def _choose_workflow_id(operator, fault, rows):
    """Choose among the workflows of `rows` and, for a batch, their parent workflow."""
    workflow_ids = _require_applicable([row.workflow for row in rows])
    return fault.choose([*workflow_ids, operator.target_id] if operator.scenario.row_count else workflow_ids)


def _signal_commands(operator, fault, signal_number):
    """Signal either all running commands or only the oldest, which leaves the others to take its run over."""
    commands = _find_live_commands(operator)
    commands = fault.choose([commands, commands[:1]])
    for command in commands:
        command.send_signal(signal_number)
    return commands


def _find_live_commands(operator):
    return _require_applicable([command for command in operator.get_running_commands() if not command.was_killed])


def _find_temporal_processes(operator):
    return _require_applicable(operator.deployment.find_processes(operator.deployment.home / "temporal"))


def _signal_processes(processes, signal_number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def _limit_file_size(processes, limits):
    for process in processes:
        with suppress(ProcessLookupError):
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)
