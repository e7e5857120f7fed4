"""The invariants of calls, effects, undos and records, which hold under every fault."""

import math
from itertools import pairwise

from simulation.evidence import ARRIVAL_LAG_SECONDS
from simulation.invariants.registry import register_invariant
from simulation.ledger import TOKENS_PER_RESPONSE, UNDO, find_receipts, get_lineage, get_operation, is_tool_call

FINISHED = ("completed", "failed", "cancelled")
CANCELLING_FAULTS = ("cancel", "press_ctrl_c", "terminate_workflow")


@register_invariant
def check_recorded_call_not_repeated(evidence):
    """No model call or effect is sent again once its result is in the records."""
    for attempts in evidence.group_attempts():
        for entry in attempts:
            if entry.already_recorded:
                yield f"{entry} repeats the recorded receipt {entry.already_recorded[0]}"


@register_invariant
def check_delivered_response_not_lost(evidence):
    """A delivered model response is requested again only if its attempt was interrupted before the commit.

    That takes a signal that ends the worker, a frozen worker, a workflow reset, or the step's own timeout. A store
    outage or a Temporal outage is no reason.
    """
    for attempts in evidence.group_attempts():
        for entry, repeat in pairwise(attempts):
            is_paid = entry.kind == "call" and entry.status == 200 and entry.delivered
            if is_paid and not repeat.already_recorded and not _was_interrupted(evidence, entry, repeat):
                yield f"{entry} was answered, and was sent again as receipt {repeat.receipt}"


@register_invariant
def check_effect_repeated_only_with_approval(evidence):
    """An effect or undo is applied twice in a row only after an approval, with two exceptions.

    An idempotent one may be repeated. So may one whose result is known or was given with `skip`, by a rerun or by the
    retry of a body.
    """
    for entries in evidence.group_applied_effects():
        used_requests = set()
        for entry, repeat in pairwise(entries):
            step = evidence.get_step(entry)
            is_new_run = evidence.get_run(entry) is not evidence.get_run(repeat)
            is_new_execution = is_new_run or (step.in_retried_body and entry.key != repeat.key)
            if entry.kind != repeat.kind or step.idempotent:
                continue
            if (
                entry.kind == "effect"
                and is_new_execution
                and (evidence.is_recorded(entry) or evidence.is_skipped(entry))
            ):
                continue
            approvals = evidence.get_decisions(entry, "uncertain", approved=True)
            approvals = [approval for approval in approvals if approval.time > entry.arrived]
            if entry.kind == "undo":
                approvals += evidence.get_decisions(entry, "undo", approved=True)
            requests = [(approval.run, approval.request) for approval in approvals if approval.time < repeat.arrived]
            if unused_requests := [request for request in requests if request not in used_requests]:
                used_requests.add(unused_requests[0])
            else:
                yield f"{entry} was applied again as receipt {repeat.receipt}, without an approval"


@register_invariant
def check_guarded_effect_approved(evidence):
    """A node or tool with `approve` sends nothing until a person has approved it in that run."""
    for entry in evidence.ledger.entries:
        if evidence.get_step(entry).needs_approval:
            approvals = [
                approval
                for kind in ("node", "tool")
                for approval in evidence.get_decisions(entry, kind, approved=True)
                if evidence.is_same_run(approval, entry) and approval.time < entry.arrived
            ]
            if not approvals:
                yield f"{entry} was sent without the approval that it requires"


@register_invariant
def check_idempotency_key_stable(evidence):
    """All attempts at a node in one run have the same idempotency key, unless an enclosing body is retried."""
    for run in evidence.runs:
        keys = {}
        for entry in evidence.get_entries(run):
            if is_tool_call(entry.operation) or evidence.get_step(entry).in_retried_body:
                continue
            if keys.setdefault(entry.operation, entry.key) != entry.key:
                yield f"{entry} has the key {entry.key}, but an earlier attempt had {keys[entry.operation]}"


@register_invariant
def check_effect_not_concurrent(evidence):
    """A non-idempotent effect is not repeated while the process of its previous attempt is still connected."""
    for entries in evidence.group_applied_effects():
        for entry, repeat in pairwise(entries):
            overlaps = repeat.arrived + ARRIVAL_LAG_SECONDS < (entry.closed or math.inf)
            if entry.kind == repeat.kind and overlaps and not evidence.get_step(entry).idempotent:
                yield f"{entry} was still in progress when receipt {repeat.receipt} repeated it"


@register_invariant
def check_effect_not_forgotten(evidence):
    """Each applied effect or undo is recorded, uncertain or skipped, unless it is idempotent and has no undo."""
    for attempts in evidence.group_attempts():
        step = evidence.get_step(attempts[0])
        if step.type == "llm" or (step.idempotent and not step.has_undo):
            continue
        if evidence.get_run(attempts[-1])["status"] not in FINISHED:
            continue
        if step.idempotent and any(map(evidence.is_recorded, attempts)):
            continue
        if evidence.is_skipped(attempts[-1]):
            continue
        for entry in attempts:
            if entry.status == 200 and not evidence.is_recorded(entry) and not evidence.is_reported_uncertain(entry):
                statuses = sorted(evidence.get_statuses(evidence.get_run(entry), entry.operation))
                yield f"{entry} was applied, but is neither recorded nor uncertain; its node is {statuses}"


@register_invariant
def check_abandoned_effect_undone(evidence):
    """An effect in a failed or cancelled run or body is undone, unless the record or a person says otherwise."""
    for entries in evidence.group_applied_effects():
        for entry in entries:
            run = evidence.get_run(entry)
            if not evidence.get_step(entry).has_undo or run["status"] not in FINISHED:
                continue
            later = [other for other in entries if other.receipt > entry.receipt and evidence.get_run(other) is run]
            is_superseded = evidence.is_recorded(entry) and any(other.key != entry.key for other in later)
            if evidence.get_enclosing_statuses(entry) == {"completed"} and not is_superseded:
                continue
            is_undone = any(other.kind == "undo" for other in later)
            has_failed = evidence.get_statuses(run, entry.operation + UNDO) & {"failed", "uncertain"}
            rejections = evidence.get_decisions(entry, "undo", approved=False)
            is_declined = any(evidence.is_same_run(decision, entry) for decision in rejections)
            if not (is_undone or has_failed or is_declined):
                yield f"{entry} was not undone, and its run is {run['status']}"


@register_invariant
def check_undo_justified(evidence):
    """An undo follows its effect or an approval, and never undoes work that the record shows as completed."""
    for entries in evidence.group_applied_effects():
        first = entries[0]
        if first.kind == "undo" and not evidence.get_decisions(first, "undo", approved=True):
            yield f"{first} undoes an effect that was never applied"
        last = entries[-1]
        if last.kind == "undo" and evidence.get_enclosing_statuses(last) == {"completed"}:
            statuses = evidence.get_statuses(evidence.get_run(last), last.operation.removesuffix(UNDO))
            if statuses == {"completed"}:
                yield f"{last} undoes an effect that is part of a completed run"


@register_invariant
def check_run_finishes(evidence):
    """Every run finishes once its requests are answered, and leaves no node, request or undo open."""
    if evidence.ledger.stall:
        yield evidence.ledger.stall
    for run in evidence.runs:
        if run["status"] not in FINISHED:
            yield f"{run['id']} is still {run['status']}"
            continue
        for path, step in run["steps"].items():
            if step["status"] in ("running", "waiting", "interrupted"):
                yield f"{run['id']} is {run['status']}, but its node {path} is {step['status']}"
        if run["requests"] or run.get("pending_undos"):
            yield f"{run['id']} is {run['status']}, but has open requests or pending undos"


@register_invariant
def check_no_internal_error(evidence):
    """No fault surfaces as a traceback, a crash, an `internal` error, or a cancellation that nobody requested."""
    for command in evidence.ledger.commands:
        has_crashed = command.signalled is None and command.exit_code not in (0, 1, 2, 3)
        # SIGINT can arrive before the command has installed its handler.
        has_traceback = "Traceback (most" in command.output and "KeyboardInterrupt" not in command.output
        if has_crashed or has_traceback:
            yield f"{command} exited with {command.exit_code}: {command.output[-300:]}"
    kinds = {fault.kind for fault in evidence.ledger.faults}
    has_cancelled_pause = any(command.action == "cancel" for command in evidence.ledger.commands)
    for run in evidence.runs:
        errors = {path: step["error"] for path, step in run["steps"].items()}
        # A batch reports the rows of a terminated workflow as failed.
        if "terminate_workflow" not in kinds:
            errors["the run"] = run["error"]
        for path, error in errors.items():
            if error and error["type"] == "internal":
                yield f"{run['id']} has an internal error at {path}: {error['message']}"
        if run["status"] == "cancelled" and kinds.isdisjoint(CANCELLING_FAULTS) and not has_cancelled_pause:
            yield f"{run['id']} is cancelled, but nobody cancelled it"


@register_invariant
def check_outputs_match_ledger(evidence):
    """A completed node's output is a response to that node, and later nodes receive only recorded responses."""
    entries = evidence.ledger.entries
    for run in evidence.runs:
        for path, step in run["steps"].items():
            operation = get_operation(path)
            if step["status"] != "completed" or operation.rpartition(".")[2] not in evidence.scenario.steps:
                continue
            receipts = find_receipts([step["output"].get("text"), step["output"].get("value")])
            sources = [entries[receipt] for receipt in receipts if entries[receipt].delivered]
            if [(get_lineage(entry.run), entry.operation) for entry in sources] != [
                (get_lineage(run["id"]), operation)
            ]:
                yield f"{run['id']} {path} is completed with the receipts {receipts}, which were not delivered to it"
    for entry in entries:
        for source in (entries[receipt] for receipt in entry.quoted_receipts):
            if get_lineage(source.run) != get_lineage(entry.run) or not evidence.is_recorded(source):
                yield f"{entry} used {source}, which is not a recorded result of its run"


@register_invariant
def check_usage_matches_ledger(evidence):
    """A run's usage counts every recorded model response, and no more responses than were delivered."""
    for run in evidence.runs:
        responses = [entry for entry in evidence.get_entries(run) if entry.kind == "call" and entry.status == 200]
        recorded_count = sum(map(evidence.is_recorded, responses))
        delivered_count = sum(entry.delivered for entry in responses)
        billed_count = run["usage"]["prompt_tokens"] // TOKENS_PER_RESPONSE
        if not recorded_count <= billed_count <= delivered_count:
            counts = f"{recorded_count} were recorded and {delivered_count} delivered"
            yield f"the usage of {run['id']} counts {billed_count} responses, but {counts}"


def _was_interrupted(evidence, entry, repeat):
    ledger = evidence.ledger
    intervals = [(command.signalled, command.ended) for command in ledger.commands if command.signalled]
    intervals += [
        (fault.started, fault.ended) for fault in ledger.faults if fault.kind in ("freeze_worker", "reset_workflow")
    ]
    sent = entry.arrived - ARRIVAL_LAG_SECONDS
    if any(start <= repeat.arrived and (end or math.inf) >= sent for start, end in intervals):
        return True
    return any(error["type"] == "timeout" for call in evidence.get_calls(entry) for error in call["errors"])
