"""A map's `max_failures` and its slots, and the `fail` node."""

import json
import random
import threading

import pytest

import perdure
from perdure_workflows.runtime import activity_scheduler
from support.effects import create_note_node, read_notes
from support.flows import wait_until
from support.long_runs import fetch_histories
from support.model_server import ScriptedResponse

RESERVE = create_note_node("reserve {{ item }}", undo=json.loads(create_note_node("release {{ item }}")))


def build_failing_map(max_failures, failing_items, flow_fields=""):
    return f"""
        {flow_fields}
        nodes:
          each:
            type: map
            over: [0, 1, 2, 3, 4]
            concurrency: 1
            max_failures: {max_failures}
            nodes:
              reserve: {RESERVE}
              check: {{type: fail, message: "no stock of {{{{ item }}}}", error_type: sold_out, after: reserve,
                      when: "item in {failing_items}"}}
            outputs: {{item: "{{{{ item }}}}"}}
        outputs: {{results: "{{{{ each.results }}}}", failures: "{{{{ each.failures }}}}"}}
    """


@pytest.mark.parametrize("max_failures", [2, "40%", "59.9%"])
def test_tolerated_items_are_null_listed_and_undone(client, write_flow, tmp_path, max_failures):
    record = client.run(write_flow(build_failing_map(max_failures, [1, 3])))
    assert record.outputs["results"] == [{"item": 0}, None, {"item": 2}, None, {"item": 4}]
    assert record.outputs["failures"] == [
        {
            "index": index,
            "error": {"type": "sold_out", "message": f"each[{index}].check: no stock of {index}", "attempts": 1},
        }
        for index in (1, 3)
    ]
    assert [note for note in read_notes(tmp_path) if "release" in note] == ["release 1", "release 3"]


def test_one_failure_too_many_fails_map(client, write_flow):
    record = client.run(write_flow(build_failing_map("39%", [1, 3])))
    assert (record.status, record.error.type, record.error.node) == ("failed", "sold_out", "each[3].check")
    assert "max_failures" in record.error.message
    assert len(record.undos) == 4


def test_one_failure_too_many_pauses_under_pause_policy(client, write_flow):
    record = client.run(write_flow(build_failing_map(1, [1, 3], "on_error: pause")))
    assert (record.status, record.failed_steps) == ("paused", ["each[3].check"])
    record = client.resume(record.id, flow=write_flow(build_failing_map(2, [1, 3], "on_error: pause")))
    assert [failure["index"] for failure in record.outputs["failures"]] == [1, 3]


def test_rejected_key_uses_no_tolerated_failure(client, write_flow, model):
    model.script("a", ScriptedResponse(status=401))
    flow = """
        nodes:
          each:
            {type: map, over: [a, b], concurrency: 1, max_failures: 2, nodes: {x: {type: llm, model: lab, prompt: x}}}
    """
    record = client.run(write_flow(flow))
    assert record.status == "paused"
    assert client.resume(record.id).nodes["each"].output["failures"] == []


def test_fail_node_routes_by_error_type(client, write_flow):
    flow = """
        inputs: {item: {type: string}}
        nodes:
          check: {type: fail, message: "no {{ inputs.item }}", error_type: sold_out,
                  on_error: {types: sold_out, run: note}}
          note: {type: set, value: "{{ check.error.message }}"}
          stop: {type: fail, message: stop, after: note, on_error: {types: [sold_out], output: {}}}
    """
    record = client.run(write_flow(flow), {"item": "tea"})
    assert (record.status, record.error.type, record.nodes["note"].output["value"]) == ("failed", "failed", "no tea")


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("{type: map, over: [], nodes: {}, max_failures: '101%'}", "a percentage from 0% to 100%"),
        ("{type: map, over: [], nodes: {}, max_failures: '5'}", "a percentage from 0% to 100%"),
        ("{type: set, value: 1, on_error: {types: [ratelimit], output: {}}}", "did you mean 'rate_limit'"),
        ("{type: set, value: 1, on_error: {types: [auth]}}", "must be `interrupt`, `pause`"),
        ("{type: set, value: 1, undo: {type: set, value: 1, on_error: pause}}", "an undo cannot pause"),
        ("{type: fail, message: x, error_type: run_ended}", "is reserved"),
    ],
)
def test_invalid_policy_is_rejected(write_flow, node, message):
    (error,) = perdure.check(write_flow(f"nodes: {{a: {node}}}"))
    assert message in error.message


def test_item_that_waits_for_approval_holds_no_slot(client, write_flow, tmp_path):
    flow = f"""
        nodes:
          outer:
            type: map
            over: [a, b]
            concurrency: 1
            nodes:
              inner:
                type: map
                over: ["{{{{ item }}}}0", "{{{{ item }}}}1"]
                concurrency: 1
                nodes:
                  ask: {{type: approval, message: Send, when: index == 0}}
                  send: {create_note_node("{{ item }}", after="ask", join="always")}
    """
    record = client.run(write_flow(flow))
    assert (record.status, len(record.requests), read_notes(tmp_path)) == ("waiting", 2, ["a1", "b1"])
    for request in record.requests:
        record = client.approve(record.id, request.id)
    assert (record.status, len(read_notes(tmp_path))) == ("completed", 4)


@pytest.mark.parametrize("seed", range(2))
def test_approved_items_never_exceed_concurrency(client, write_flow, model, monkeypatch, seed):
    monkeypatch.setattr(activity_scheduler, "MAX_LOCAL_STEPS", 25)
    generator = random.Random(seed)
    concurrency = generator.randint(1, 3)
    release = threading.Event()
    active_counts = []

    def respond(request):
        active_counts.append(model.active)
        return ScriptedResponse("OK", resume_event=release, delay_seconds=generator.random() / 50)

    model.respond = respond
    flow = f"""
        nodes:
          each:
            type: map
            over: "{{{{ range(12) | list }}}}"
            concurrency: {concurrency}
            nodes: {{ask: {{type: llm, model: lab, prompt: "{{{{ item }}}}", approve: true}}}}
    """
    record = client.run(write_flow(flow))
    for request in generator.sample(record.requests, 12):
        client.answer(record.id, request.id, approved=True)
    wait_until(lambda: model.active == concurrency)
    release.set()
    assert client.wait(record.id).status == "completed"
    assert (max(active_counts), sorted(map(int, model.prompts))) == (concurrency, list(range(12)))


def test_requests_of_items_expire_with_one_timer_at_a_time(client, write_flow, shared_home):
    flow = """
        nodes:
          each:
            type: map
            over: "{{ range(30) | list }}"
            concurrency: 30
            nodes:
              slow: {type: approval, message: Send, timeout: 1.5, on_reject: continue}
              fast: {type: approval, message: Send, timeout: 0.3, on_reject: continue}
            outputs: {comments: ["{{ slow.comment }}", "{{ fast.comment }}"]}
    """
    record = client.wait(client.start(write_flow(flow)), through_requests=True)
    assert record.nodes["each"].output["results"] == [{"comments": ["nobody answered in time"] * 2}] * 30
    events = [event for history in fetch_histories(shared_home, record.id) for event in history]
    assert sum(event.HasField("timer_started_event_attributes") for event in events) < 30
