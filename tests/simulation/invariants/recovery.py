"""The invariants of provider failures, pauses, edits and `max_failures`."""

import math

from simulation.evidence import ARRIVAL_LAG_SECONDS
from simulation.invariants.durability import CANCELLING_FAULTS
from simulation.invariants.registry import register_invariant
from simulation.ledger import INVALID_EDIT, VALID_EDIT, find_receipts, get_lineage, get_node_name, get_operation

_PROVIDER_ERROR_TYPES = ("auth", "quota", "rate_limit", "unavailable")
_CONTINUING_COMMANDS = ("resume", "skip", "retry", "cancel", "batch")


@register_invariant
def check_provider_failure_undoes_nothing(evidence):
    """By default, a provider's failure fails no run or body, since that would undo its finished work."""
    for run in evidence.runs:
        entries = evidence.get_entries(run)
        for path, step in run["steps"].items():
            attempts = [entry for entry in entries if entry.operation == get_operation(path)]
            if step["status"] != "failed" or step["error"]["type"] not in _PROVIDER_ERROR_TYPES or not attempts:
                continue
            if not _must_pause(evidence, attempts):
                continue
            failed_paths = [
                other_path
                for other_path, other in run["steps"].items()
                if path.startswith((f"{other_path}.", f"{other_path}["))
                and other["status"] == "failed"
                and step["error"]["message"] in other["error"]["message"]
            ]
            if run["status"] == "failed" and run["error"].get("node") == path:
                failed_paths.append("its run")
            if failed_paths:
                yield f"{attempts[-1]} got the status {attempts[-1].status}, which failed {failed_paths[0]}"


@register_invariant
def check_paused_run_idle(evidence):
    """No call, effect or undo is sent from the time that a run is paused until a command continues it."""
    for run in evidence.runs:
        for started, ended in _list_paused_intervals(evidence, run):
            for entry in evidence.get_entries(run):
                if started + ARRIVAL_LAG_SECONDS * _was_sent_earlier(evidence, started) < entry.arrived < ended:
                    yield f"{entry} was sent {entry.arrived - started:.1f} s after its run had paused"


@register_invariant
def check_resumed_step_keeps_key(evidence):
    """A step at which a run paused succeeds with the key of its failed attempt, also in a tool or a retried body."""
    for pause in evidence.ledger.pauses:
        for path in pause.failed_steps:
            run = evidence.get_run_at(pause.id, pause.time)
            attempts = [entry for entry in evidence.get_entries(run) if entry.operation == get_operation(path)]
            failed = next((entry for entry in reversed(attempts) if entry.arrived < pause.time), None)
            if failed is None or failed.status == 200:
                continue
            step = evidence.get_step(failed)
            if step.needs_approval and step.in_retried_body:
                continue  # The step may have paused at a rejection, so that `failed` is of the body's earlier attempt.
            receipts = find_receipts([call["output"] for call in run["calls"].get(path, [])])
            for entry in attempts:
                if entry.receipt in receipts and entry.arrived > pause.time and entry.key != failed.key:
                    yield f"{entry} has the key {entry.key}, but had {failed.key} before the pause"


@register_invariant
def check_skip_not_lost(evidence):
    """A run never pauses again at a step that `skip` has accepted."""
    for command in evidence.ledger.commands:
        if command.arguments[0] != "skip" or command.exit_code not in (0, 1, 3):
            continue
        run_id, path = command.arguments[1:3]
        for pause in evidence.ledger.pauses:
            if pause.id != run_id or path not in pause.failed_steps or pause.time < command.started:
                continue
            if evidence.get_run_at(run_id, pause.time) is evidence.get_run_at(run_id, command.started):
                yield f"{run_id} is paused at {path} after {command}"


@register_invariant
def check_flow_edit_validated(evidence):
    """An invalid edit exits with code 2 and is never executed. A valid edit is accepted."""
    ledger = evidence.ledger
    for entry in ledger.entries:
        if evidence.get_step(entry).in_invalid_edit:
            yield f"{entry} exists only in an invalid edit"
    for run in evidence.runs:
        if any(step.in_invalid_edit and name in run["nodes"] for name, step in evidence.scenario.steps.items()):
            yield f"{run['id']} has the nodes of an invalid edit"
    has_unapplied_edit = False
    for command in ledger.commands:
        ended = command.ended or math.inf
        has_fault = any(
            fault.started <= ended and (fault.ended or math.inf) >= command.started for fault in ledger.faults
        )
        is_rejected = command.exit_code == 2
        if command.action == INVALID_EDIT and not is_rejected and not has_fault:
            yield f"{command} exited with {command.exit_code}, although its edit is invalid"
        if command.action == VALID_EDIT:
            if is_rejected and not has_fault and not has_unapplied_edit:
                yield f"{command} rejected a valid edit: {command.output[-300:]}"
            # The file keeps the edit, which may invalidate work that finishes later.
            has_unapplied_edit |= is_rejected or command.signalled is not None


@register_invariant
def check_python_code_pinned(evidence):
    """A run executes only the Python code that was present when it started, or at a `resume --flow`."""
    for entry in evidence.ledger.entries:
        if entry.code_version is None:
            continue
        run = evidence.get_run(entry)
        versions = [
            command.code_version
            for command in evidence.ledger.commands
            if command.code_version is not None
            and command.started < entry.arrived
            and (
                evidence.scenario.row_count
                or command.started <= run["created"] <= (command.ended or math.inf)
                or (command.action == VALID_EDIT and run["id"] in command.arguments)
            )
        ]
        if entry.code_version not in versions:
            yield f"{entry} executed version {entry.code_version} of the Python file, but its run loaded {versions}"


@register_invariant
def check_map_results_match_ledger(evidence):
    """Each item of a completed map either has its own response as its result, or has failed and is in `failures`."""
    for run in evidence.runs:
        for path, step in run["steps"].items():
            map_node = evidence.scenario.maps.get(get_node_name(get_operation(path)))
            if map_node is None or step["status"] != "completed":
                continue
            results = step["output"]["results"]
            failed_indexes = [failure["index"] for failure in step["output"].get("failures") or []]
            null_indexes = [index for index, result in enumerate(results) if result is None]
            has_valid_counts = len(results) == map_node.item_count and len(failed_indexes) <= map_node.max_failures
            if failed_indexes != null_indexes or not has_valid_counts:
                yield f"{run['id']} {path} has the results {results} and the failures {failed_indexes}"
                continue
            for index, result in enumerate(results):
                item_path = f"{get_operation(path)}[{index}]"
                if not _is_item_consistent(evidence, run, item_path, map_node, index, result):
                    yield f"{run['id']} {item_path} has the result {result}, which differs from its steps"


def _must_pause(evidence, attempts):
    """Return whether the last of a step's `attempts` is a provider's failure that the default policy covers."""
    entry = attempts[-1]
    # A batch fails only the row if a probe succeeds, and a 500 is specific to its request on the same condition.
    needs_outage = entry.status == 500 or (evidence.scenario.row_count and entry.kind == "call")
    if not evidence.get_step(entry).has_default_policy or (needs_outage and not entry.in_outage):
        return False
    if entry.status not in (401, 402):
        return entry.status in (429, 500, 503)
    earlier_entries = [other for other in evidence.get_entries(evidence.get_run(entry)) if evidence.is_recorded(other)]
    return any(
        other.receipt in entry.quoted_receipts or other.closed + ARRIVAL_LAG_SECONDS < attempts[0].arrived
        for other in earlier_entries
    )


def _list_paused_intervals(evidence, run):
    """Return the intervals from a `run_paused` event, or a paused record, until the next continuing command."""
    ledger = evidence.ledger
    commands = [
        command
        for command in ledger.commands
        if command.arguments[0] in _CONTINUING_COMMANDS and command.action != INVALID_EDIT
    ]
    cancel_times = [fault.started for fault in ledger.faults if fault.kind in CANCELLING_FAULTS]
    cancel_times += [command.started for command in commands if command.arguments[0] == "cancel"]
    cancelled = min((time for time in cancel_times if time > run["created"]), default=math.inf)
    start_times = [
        pause.time for pause in ledger.pauses if run["id"].split("~")[0] == pause.id or run.get("batch") == pause.id
    ]
    start_times += [event["time"] for event in run["pause_events"] if event["type"] == "run_paused"]
    resume_times = [event["time"] for event in run["pause_events"] if event["type"] == "run_resumed"]
    intervals = []
    for started in start_times:
        ended = min([cancelled, *(command.started for command in commands if command.started > started)])
        earlier_commands = [command for command in commands if command.started <= started]
        # A command that was killed may have sent a signal that no worker has processed yet.
        has_pending_signal = any(command.exit_code not in (0, 1, 3) for command in earlier_commands[-1:])
        is_overlapped = any((command.ended or math.inf) > started for command in earlier_commands)
        is_resumed = is_overlapped and any(started < time < ended for time in resume_times)
        if not has_pending_signal and not is_resumed:
            intervals.append((started, ended))
    return intervals


def _was_sent_earlier(evidence, time):
    """Return whether a process that was killed just before `time` may have a request in transit."""
    return any(0 <= time - (command.signalled or 0) < ARRIVAL_LAG_SECONDS for command in evidence.ledger.commands)


def _is_item_consistent(evidence, run, item_path, map_node, index, result):
    # Steps are in start order, so the last attempt at a retried body wins.
    steps = {get_operation(path): step for path, step in run["steps"].items()}
    if result is None:
        return any(path.startswith(f"{item_path}.") and step["error"] for path, step in steps.items())
    operation = f"{item_path}.{map_node.result_node}"
    receipts = find_receipts(result)
    sources = [evidence.ledger.entries[receipt] for receipt in receipts]
    if any((get_lineage(source.run), source.operation) != (get_lineage(run["id"]), operation) for source in sources):
        return False
    is_completed = operation in steps and steps[operation]["status"] == "completed"
    return result["index"] == index and bool(receipts) == is_completed and all(map(evidence.is_recorded, sources))
