"""Cases that script outages, pauses and the decisions that end them."""

import json

import pytest

from perdure.testing.cases import get_cases_path
from support.effects import create_note_node

RESERVE = create_note_node("reserve", undo=json.loads(create_note_node("release")))
LETTER_FLOW = f"""
    nodes:
      reserve: {RESERVE}
      letter: {{type: llm, prompt: letter, after: reserve, retry_interval: 30}}
    outputs: {{text: "{{{{ letter.text }}}}"}}
"""
MAP_FLOW = """
    nodes:
      each:
        type: map
        over: [a, b, c]
        MAP_FIELDS
        nodes:
          draft: {type: llm, prompt: "{{ item }}"}
          check: {type: fail, when: draft.text == 'bad', message: "{{ item }} is bad", error_type: bad_draft}
        outputs: {text: "{{ draft.text }}"}
    outputs: {results: "{{ each.results }}"}
"""
OUTAGE = {"fail": "unavailable"}


def write_cases(flow, cases):
    """Write a case file, whose cases run concurrently, and return the path of its flow."""
    get_cases_path(flow).write_text(json.dumps([{"name": name, **case} for name, case in cases.items()]))
    return flow


def build_letter_case(letter, expect, **fields):
    return {"script": {"reserve": "", "reserve~undo": "", "letter": letter}, "expect": expect, **fields}


def build_results(*texts):
    return {"results": [text and {"text": text} for text in texts]}


def get_differences(flow_test, flow):
    """Return the differences of each case by its name."""
    with pytest.raises(AssertionError) as raised:
        flow_test(flow)
    return {text.split("  (")[0]: text for text in str(raised.value).split("✗ ")[1:]}


def test_provider_failures_follow_default_policy(flow_test, write_flow):
    done = {"outputs": {"text": "done"}, "pauses": [], "skipped": ["reserve~undo"]}
    timed_out = {"type": "unavailable", "message": {"$contains": "retried for 3,600 s"}}
    paused = {"failed_steps": ["letter"], "skipped": ["reserve~undo"]}
    failed = {"path": ["reserve", "letter", "reserve~undo"]}
    cases = {
        "count": build_letter_case([{**OUTAGE, "times": 6}, "done"], {**done, "sent": {"letter": [{}] * 7}}),
        "shorter": build_letter_case([{"fail": "rate_limit", "duration": 3599}, "done"], done),
        "longer": build_letter_case([{**OUTAGE, "duration": 3601}], {**paused, "error": timed_out}),
        "endless": build_letter_case(OUTAGE, {**paused, "error": timed_out}),
        "no connection": build_letter_case({**OUTAGE, "cause": "connection"}, paused),
        "quota": build_letter_case({"fail": "quota"}, {**paused, "error": {"type": "quota", "attempts": 1}}),
        "one request": build_letter_case({**OUTAGE, "cause": "request"}, {**failed, "error": {"attempts": 5}}),
        "timeout": build_letter_case({"fail": "timeout"}, {**failed, "error": {"type": "timeout"}}),
        "chat": build_letter_case(OUTAGE, {"error": {"message": {"$contains": "for 30 s"}}}, history=[]),
        # With 3 retries that are 30 s apart, the last attempt is after 90 s.
        "retries suffice": build_letter_case([{**OUTAGE, "duration": 90}, "done"], done, on_error="interrupt"),
        "retries end": build_letter_case(
            [{**OUTAGE, "duration": 91}], {**failed, "error": {"attempts": 4}}, on_error="interrupt"
        ),
    }
    report = flow_test(write_cases(write_flow(LETTER_FLOW), cases))
    assert [case.record.status for case in report.cases].count("paused") == 4


def test_first_call_fails_without_key_or_connection(flow_test, write_flow):
    flow = write_flow("nodes: {ask: {type: llm, prompt: Hi, on_error: {types: refused, output: {text: none}}}}")
    cases = {
        "key": {"script": {"ask": {"fail": "auth"}}, "expect": {"error": {"type": "auth"}}},
        "connection": {"script": {"ask": {**OUTAGE, "cause": "connection"}}, "expect": {"error": {"attempts": 4}}},
        "outage": {"script": {"ask": OUTAGE}, "expect": {"status": "paused"}},
        "handled type": {"script": {"ask": {"fail": "refused"}}, "expect": {"nodes": {"ask": {"text": "none"}}}},
    }
    assert len(flow_test(write_cases(flow, cases)).cases) == 4


def test_pause_decisions_continue_or_end_run(flow_test, write_flow):
    skip = {"action": "skip", "output": {"text": "by hand"}}
    cases = {
        "resume": build_letter_case(
            [{**OUTAGE, "duration": "unlimited"}, {"fail": "auth"}, "done"],
            {"pauses": [{"type": "unavailable"}, {"type": "auth", "failed_steps": ["letter"]}]},
            on_pause={"letter": ["resume", "resume"]},
        ),
        "skip": build_letter_case(
            {"fail": "refused"},
            {"outputs": {"text": "by hand"}, "path": ["reserve", "letter"], "sent": {"letter": [{}, {}]}},
            on_pause={"letter": ["resume", skip]},
            on_error="pause",
        ),
        "cancel": build_letter_case(
            {"fail": "auth"},
            {"status": "cancelled", "nodes": {"reserve~undo": {}}},
            on_pause={"letter": "cancel"},
        ),
        "forced": build_letter_case(
            {"fail": "exception", "pause": True}, {"status": "paused"}, on_pause={"letter": "wait"}
        ),
    }
    assert len(flow_test(write_cases(write_flow(LETTER_FLOW), cases)).cases) == 4


def test_unexpected_pause_fails_case_and_leaves_no_run(flow_test, write_flow):
    cases = {
        "released": build_letter_case(OUTAGE, {"error": {"type": "unavailable"}}),
        "released list": build_letter_case([OUTAGE] * 4, {"error": {"type": "unavailable"}}),
        "pauses again": build_letter_case({"fail": "auth"}, {}, on_pause={"letter": "resume"}),
        "unscripted": {"on_error": "pause", "on_pause": {"reserve": "resume"}},
        "never pauses": build_letter_case("done", {"pauses": [{}]}, on_pause={"letter": "resume"}),
    }
    differences = get_differences(flow_test, write_cases(write_flow(f"{LETTER_FLOW}    name: unfinished"), cases))
    assert "expected failed, but the run paused at letter (unavailable)" in differences["released"]
    assert "`on_error: interrupt`" in differences["released"]
    assert "letter was retried as in an outage" in differences["released list"]
    assert "`on_pause` has no decision left that continues letter" in differences["pauses again"]
    assert "`script` has no entry for reserve" in differences["unscripted"]
    assert "pauses: expected 1, got 0\n    letter used 0 of its 1 entries in `on_pause`" in differences["never pauses"]
    runs = flow_test._loop_thread.run(flow_test._runner._client.runs(flow="unfinished"))
    assert sorted(run.status for run in runs) == [*["cancelled"] * 3, "completed", "failed"]


def test_endless_outage_without_timeout_fails_case(flow_test, write_flow):
    flow = write_flow("outage_timeout: 0\nnodes: {get: {type: http, url: 'https://shop.example'}}")
    flow_test.case(flow, script={"get": [{**OUTAGE, "duration": 1_000_000}, "up"]})
    with pytest.raises(AssertionError, match="get would be retried forever"):
        flow_test.case(flow, script={"get": {"output": {"status": 503}}})


def test_resume_on_edited_flow_keeps_finished_work(flow_test, write_flow):
    text = "on_error: pause\nname: edited\nnodes:\n  a: {type: llm, prompt: A}\n"
    flow = write_flow(text + "outputs: {size: '{{ a.text | length // 0 }}'}")
    added_node = "  b: {type: llm, prompt: B, retries: 1, retry_interval: 9000}\n"
    write_flow(text + added_node + "outputs: {size: '{{ a.text | length }}', more: '{{ b.text }}'}", "fixed.yaml")
    write_flow(text.replace("prompt: A", "prompt: Other"), "conflicting.yaml")
    flow_test.case(
        flow,
        script={"a": ["four"], "b": [OUTAGE, "more"]},
        on_pause={"outputs": {"action": "resume", "flow": "fixed.yaml"}},
        expect={"outputs": {"size": 4, "more": "more"}, "pauses": [{"type": "template", "node": None}]},
    )
    with pytest.raises(AssertionError, match=r"on_pause: run .* cannot continue on the edited flow"):
        flow_test.case(flow, script={"a": ""}, on_pause={"outputs": {"action": "resume", "flow": "conflicting.yaml"}})


def test_several_failed_items_share_one_pause(flow_test, write_flow):
    rejected_once = [{"fail": "auth"}, "again"]
    script = {"each[0].draft": rejected_once, "each[1].draft": {"fail": "refused"}, "each[2].draft": rejected_once}
    skip = {"action": "skip", "output": {"text": "by hand"}}
    paths = [f"each[{index}].draft" for index in range(3)]
    cases = {
        "mixed": {
            "script": script,
            "on_pause": {"each.draft": ["resume"], "each[1].draft": skip},
            "expect": {"outputs": build_results("again", "by hand", "again"), "pauses": [{"failed_steps": paths}]},
        },
        "one stays": {
            "script": {"each.draft": {"fail": "refused"}},
            "on_pause": {"each.draft": skip, "each[1].draft": "wait"},
            "expect": {"failed_steps": ["each[1].draft"]},
        },
        "outage keeps order": {
            "script": {"each.draft": [{**OUTAGE, "times": 5}, "a", "b", "c"]},
            "expect": {"outputs": build_results("a", "b", "c")},
        },
        "body": {
            "script": {"each": [{"fail": "timeout"}, {"real": True}], "each.draft": "a"},
            "on_pause": {"each": "resume"},
        },
    }
    flow = write_flow(MAP_FLOW.replace("MAP_FIELDS", "on_error: pause"))
    assert len(flow_test(write_cases(flow, cases)).cases) == 4


def test_max_failures_tolerates_fail_node(flow_test, write_flow):
    failure = {"index": 1, "error": {"$contains": {"type": "bad_draft", "message": {"$contains": "b is bad"}}}}
    cases = {
        "one": {
            "script": {"each.draft": ["a", "bad", "c"]},
            "expect": {"outputs": build_results("a", None, "c"), "nodes": {"each": {"failures": [failure]}}},
        },
        "two": {
            "script": {"each.draft": [{"fail": "refused"}, "b", {"fail": "bad_request"}]},
            "expect": {"error": {"node": "each[2].draft", "message": {"$contains": "max_failures"}}},
        },
    }
    report = flow_test(write_cases(write_flow(MAP_FLOW.replace("MAP_FIELDS", "max_failures: 1")), cases))
    assert report.coverage.unreached_nodes == []


def test_waiting_item_holds_no_slot(flow_test, write_flow):
    send = create_note_node("{{ item }}", approve=True)
    flow = write_flow(f"nodes: {{each: {{type: map, over: [a, b, c], concurrency: 1, nodes: {{send: {send}}}}}}}")
    case = {"script": {"each.send": ["b", "c"]}, "approvals": {"each.send": "approve", "each[0].send": "wait"}}
    expect = {"status": "waiting", "nodes": {"each[2].send": {"text": "c"}}, "skipped": ["each[0].send"]}
    assert [request.node for request in flow_test.case(flow, **case, expect=expect).requests] == ["each[0].send"]
    with pytest.raises(AssertionError, match=r"the run is waiting for a decision on each\[0\]\.send"):
        flow_test.case(flow, **case)
