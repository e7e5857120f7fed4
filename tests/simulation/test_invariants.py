"""Each invariant accepts a correct history, and reports a ledger or a record that was altered to violate it."""

import pytest

from simulation.generator import MapNode, Step
from simulation.history import History
from simulation.invariants import INVARIANTS, find_violations
from simulation.ledger import INVALID_EDIT, VALID_EDIT, AppliedFault, CommandLog, Pause


def repeat_recorded_call(history):
    history.add_entry("call", "draft", arrived=40, recorded=False, already_recorded=[history.call.receipt])


def lose_response(history):
    history.add_entry("call", "draft", arrived=40, recorded=False)


def lose_response_in_store_outage(history):
    lose_response(history)
    history.ledger.faults.append(AppliedFault("fill_store", "", 9, 12))


def lose_response_after_earlier_kill(history):
    lose_response(history)
    history.ledger.commands.append(CommandLog(["run"], 0, signalled=5, ended=5, exit_code=-9))


def lose_response_in_kill(history):
    lose_response(history)
    history.ledger.commands.append(CommandLog(["run"], 0, signalled=11, ended=11, exit_code=-9))


def repeat_call_in_rerun(history):
    history.add_rerun()
    history.add_entry("call", "draft", arrived=50, request_digest="changed")


def repeat_undone_effect_in_rerun(history):
    history.add_rerun()
    history.add_entry("effect", "pay", arrived=50)


def repeat_uncertain_effect(history):
    history.interrupt_effect()
    history.add_rerun()
    history.add_entry("effect", "pay", arrived=50)


def repeat_effect_after_approval(history):
    repeat_uncertain_effect(history)
    history.add_decision("uncertain", approved=True, time=45)


def repeat_effect_before_approval(history):
    repeat_uncertain_effect(history)
    history.add_decision("uncertain", approved=True, time=55)


def repeat_effect_after_rejection(history):
    repeat_uncertain_effect(history)
    history.add_decision("uncertain", approved=False, time=45)


def repeat_effect_twice_with_one_approval(history):
    repeat_effect_after_approval(history)
    history.add_decision("uncertain", approved=True, time=55)
    history.add_entry("effect", "pay", arrived=60)


def repeat_idempotent_effect(history):
    repeat_uncertain_effect(history)
    history.scenario.steps["pay"].idempotent = True


def repeat_undo(history):
    history.add_entry("undo", "pay~undo", arrived=40)


def apply_rejected_effect(history):
    history.scenario.steps["pay"].needs_approval = True
    history.add_decision("node", approved=False, time=15)


def apply_approved_effect(history):
    history.scenario.steps["pay"].needs_approval = True
    history.add_decision("node", approved=True, time=15)


def change_idempotency_key(history):
    history.add_entry("call", "draft", arrived=40, key="another")


def repeat_effect_concurrently(history):
    repeat_effect_after_approval(history)
    history.effect.closed = 60


def report_uncertain_effect(history):
    history.interrupt_effect()


def forget_effect(history):
    history.interrupt_effect(reported=False)


def omit_undo(history):
    history.remove_undo()


def undo_rejected_effect(history):
    history.effect.status = 503


def undo_completed_run(history):
    history.run["status"] = "completed"


def stall(history):
    history.ledger.stall = "no progress"


def leave_run_running(history):
    history.run["status"] = "running"


def leave_node_running(history):
    history.run["steps"]["draft"]["status"] = "running"


def leave_undo_pending(history):
    history.run["pending_undos"] = ["pay"]


def print_traceback(history):
    history.ledger.commands[0].output = "Traceback (most recent call last):"


def crash_command(history):
    history.ledger.commands[0].exit_code = -11


def fail_internally(history):
    history.run["error"] = {"type": "internal", "message": "KeyError"}


def cancel_without_request(history):
    history.ledger.faults.clear()


def swap_output(history):
    history.run["steps"]["draft"]["output"] = {"text": f"receipt-{history.effect.receipt}"}


def quote_unrecorded_response(history):
    lose_response_in_kill(history)
    history.effect.quoted_receipts = [history.ledger.entries[-1].receipt]


def undercount_usage(history):
    history.run["usage"]["prompt_tokens"] = 0


def overcount_usage(history):
    history.run["usage"]["prompt_tokens"] *= 2


def fail_run_in_outage(history):
    history.scenario.steps["review"] = Step("llm")
    history.add_entry("call", "review", arrived=25, recorded=False, status=503)
    error = {"type": "unavailable", "message": "503", "node": "review"}
    history.run["steps"]["review"] = {"status": "failed", "output": None, "error": error}
    history.run |= {"status": "failed", "error": error}


def fail_run_in_outage_by_default(history):
    fail_run_in_outage(history)
    history.scenario.steps["review"].has_default_policy = True


def fail_run_at_rejected_key_by_default(history):
    fail_run_in_outage_by_default(history)
    history.ledger.entries[-1].status = 401


def start_step_in_pause(history):
    history.run["pause_events"].append({"type": "run_paused", "time": 15})


def start_step_after_resume(history):
    start_step_in_pause(history)
    history.ledger.commands.append(CommandLog(["resume"], 18, exit_code=1))


def undo_in_pause(history):
    history.ledger.pauses.append(Pause("seed1", 22))
    history.ledger.faults[0].started = 35


def resume_step(history, key="first"):
    history.scenario.steps["review"] = Step("llm", in_retried_body=True)
    history.add_entry("call", "review", arrived=2, recorded=False, status=503, key="first")
    history.ledger.pauses.append(Pause("seed1", 4, ["review"]))
    history.ledger.commands.append(CommandLog(["resume"], 5, exit_code=1))
    history.add_entry("call", "review", arrived=6, key=key)


def resume_step_with_new_key(history):
    resume_step(history, key="second")


def lose_skip(history):
    history.ledger.commands.append(CommandLog(["skip", "seed1", "review"], 2, ended=3, exit_code=3))
    history.ledger.pauses.append(Pause("seed1", 4, ["review"]))
    history.ledger.commands.append(CommandLog(["resume"], 5, exit_code=1))


def accept_invalid_edit(history):
    history.ledger.commands.append(CommandLog(["resume"], 2, INVALID_EDIT, ended=3, exit_code=3))


def execute_invalid_edit(history):
    history.scenario.steps["draft"].in_invalid_edit = True


def reject_valid_edit(history):
    history.ledger.commands.append(CommandLog(["resume"], 2, VALID_EDIT, ended=3, exit_code=2))


def execute_edited_code(history):
    history.ledger.commands[0].code_version = 0
    history.effect.code_version = 1


def execute_edited_code_after_flow_edit(history):
    execute_edited_code(history)
    history.ledger.commands.append(CommandLog(["resume", "seed1"], 15, VALID_EDIT, code_version=1, exit_code=1))


def add_map(history):
    """Add a map whose item 0 has completed and whose item 1 has failed, and return its outputs."""
    history.scenario.maps["each"] = MapNode(item_count=2, max_failures=1, result_node="draft")
    history.scenario.dependencies["each"] = []
    call = history.add_entry("call", "each[0].draft", arrived=12)
    outputs = {"results": [{"index": 0, "response": f"receipt-{call.receipt}"}, None], "failures": [{"index": 1}]}
    history.run["steps"]["each[1].draft"] = {"status": "failed", "output": None, "error": {"type": "bad_request"}}
    history.run["steps"]["each"] = {"status": "completed", "output": outputs, "error": None}
    return outputs


def omit_map_failure(history):
    add_map(history)["failures"].clear()


def exceed_max_failures(history):
    add_map(history)
    history.scenario.maps["each"].max_failures = 0


def swap_map_result(history):
    add_map(history)["results"][0]["response"] = f"receipt-{history.call.receipt}"


def report_completed_item_as_failed(history):
    add_map(history)
    del history.run["steps"]["each[1].draft"]


def repeat_nested_call(history, from_path=None):
    add_map(history)
    history.add_rerun()
    history.add_entry("call", "each[0].draft", arrived=50)
    if from_path:
        arguments = ["rerun", "seed1", "--id", "seed1-rerun1", "--from", from_path]
        history.ledger.commands.append(CommandLog(arguments, 39, exit_code=0))


def repeat_selected_call(history):
    repeat_nested_call(history, "each[0].draft")


def repeat_call_of_unselected_item(history):
    repeat_nested_call(history, "each[1].draft")


def repeat_nested_effect(history):
    history.scenario.steps["notify"] = Step("http")
    history.add_entry("effect", "each[0].notify", arrived=12)
    history.add_rerun()
    history.add_entry("effect", "each[0].notify", arrived=50)


EXPECTED_VIOLATIONS = {
    repeat_recorded_call: "recorded_call_not_repeated",
    lose_response: "delivered_response_not_lost",
    lose_response_in_store_outage: "delivered_response_not_lost",
    lose_response_after_earlier_kill: "delivered_response_not_lost",
    repeat_call_in_rerun: "rerun_reuses_results",
    repeat_uncertain_effect: "effect_repeated_only_with_approval",
    repeat_effect_before_approval: "effect_repeated_only_with_approval",
    repeat_effect_after_rejection: "effect_repeated_only_with_approval",
    repeat_effect_twice_with_one_approval: "effect_repeated_only_with_approval",
    repeat_undo: "effect_repeated_only_with_approval",
    apply_rejected_effect: "guarded_effect_approved",
    change_idempotency_key: "idempotency_key_stable",
    repeat_effect_concurrently: "effect_not_concurrent",
    forget_effect: "effect_not_forgotten",
    omit_undo: "abandoned_effect_undone",
    undo_rejected_effect: "undo_justified",
    undo_completed_run: "undo_justified",
    stall: "run_finishes",
    leave_run_running: "run_finishes",
    leave_node_running: "run_finishes",
    leave_undo_pending: "run_finishes",
    print_traceback: "no_internal_error",
    crash_command: "no_internal_error",
    fail_internally: "no_internal_error",
    cancel_without_request: "no_internal_error",
    swap_output: "outputs_match_ledger",
    quote_unrecorded_response: "outputs_match_ledger",
    undercount_usage: "usage_matches_ledger",
    overcount_usage: "usage_matches_ledger",
    fail_run_in_outage_by_default: "provider_failure_undoes_nothing",
    fail_run_at_rejected_key_by_default: "provider_failure_undoes_nothing",
    start_step_in_pause: "paused_run_idle",
    undo_in_pause: "paused_run_idle",
    resume_step_with_new_key: "resumed_step_keeps_key",
    lose_skip: "skip_not_lost",
    accept_invalid_edit: "flow_edit_validated",
    execute_invalid_edit: "flow_edit_validated",
    reject_valid_edit: "flow_edit_validated",
    execute_edited_code: "python_code_pinned",
    omit_map_failure: "map_results_match_ledger",
    exceed_max_failures: "map_results_match_ledger",
    swap_map_result: "map_results_match_ledger",
    report_completed_item_as_failed: "map_results_match_ledger",
    repeat_nested_call: "finished_step_not_repeated",
    repeat_call_of_unselected_item: "finished_step_not_repeated",
    repeat_nested_effect: "finished_step_not_repeated",
}


@pytest.mark.parametrize(("alter", "expected"), EXPECTED_VIOLATIONS.items())
def test_altered_history_violates_one_invariant(alter, expected):
    history = History()
    assert find_violations(history) == []
    alter(history)
    assert {violation.invariant for violation in find_violations(history)} == {expected}


@pytest.mark.parametrize(
    "alter",
    [
        add_map,
        apply_approved_effect,
        execute_edited_code_after_flow_edit,
        fail_run_in_outage,
        repeat_selected_call,
        resume_step,
        start_step_after_resume,
        lose_response_in_kill,
        repeat_undone_effect_in_rerun,
        repeat_effect_after_approval,
        repeat_idempotent_effect,
        report_uncertain_effect,
    ],
)
def test_permitted_loss_or_repeat_passes(alter):
    history = History()
    alter(history)
    assert find_violations(history) == []


def test_histories_cover_all_invariants():
    assert set(EXPECTED_VIOLATIONS.values()) == set(INVARIANTS)
