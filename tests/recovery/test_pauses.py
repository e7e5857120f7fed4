"""Pausing at a failure or at a person's request, and what resumes a pause."""

import json
import threading
import time
from collections import Counter
from datetime import timedelta

import pytest

import perdure
from perdure_workflows.runtime import activity_scheduler
from support.effects import create_note_node, host_run_in_subprocess, read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse

RESERVE = create_note_node("reserve", undo=json.loads(create_note_node("release")))
GUARDED_FLOW = f"""
    nodes:
      reserve: {RESERVE}
      check: {{type: shell, script: 'echo "$KEY" >> keys; test -e fixed', env: {{KEY: "{{{{ run.idempotency_key }}}}"}},
              after: reserve, NODE_FIELDS}}
      done: {create_note_node("done", after="check")}
"""


def write_guarded_flow(write_flow, node_fields="", flow_fields=""):
    return write_flow(f"{GUARDED_FLOW.replace('NODE_FIELDS', node_fields)}    {flow_fields}")


@pytest.mark.parametrize(
    ("node_fields", "flow_fields", "options"),
    [("on_error: pause", "", {}), ("", "on_error: pause", {}), ("", "on_error: interrupt", {"on_error": "pause"})],
)
def test_pause_policy_retries_step_with_same_key(client, write_flow, tmp_path, node_fields, flow_fields, options):
    record = client.run(write_guarded_flow(write_flow, node_fields, flow_fields), **options)
    assert (record.status, record.error.type, record.nodes["check"].status) == ("paused", "command", "failed")
    assert client.resume(record.id).status == "paused"
    (tmp_path / "fixed").touch()
    record = client.resume(record.id)
    assert (record.status, record.nodes["check"].attempts) == ("completed", 3)
    assert read_notes(tmp_path) == ["reserve", "done"]
    assert list(Counter((tmp_path / "keys").read_text().split()).values()) == [3]


def test_node_interrupt_overrides_flow_pause(client, write_flow, tmp_path):
    record = client.run(write_guarded_flow(write_flow, "on_error: interrupt", "on_error: pause"))
    assert (record.status, read_notes(tmp_path)) == ("failed", ["reserve", "release"])


def test_paused_run_is_listed_kept_and_cancellable(client, write_flow, tmp_path):
    flow = write_guarded_flow(write_flow, "on_error: pause", "name: listed-pause")
    record = client.run(flow)
    assert client.run(flow, id=record.id).status == "paused"
    assert (tmp_path / "keys").read_text().count("\n") == 1
    assert [event.type for event in client.events(record.id)][-1] == "run_paused"
    filters = {"flow": "listed-pause", "status": "paused"}
    assert [run.id for run in client.runs(**filters, error="command", since=timedelta(hours=1))] == [record.id]
    assert client.runs(**filters, error="auth") == client.runs(**filters, since=timedelta(0)) == []
    record = client.cancel(record.id)
    assert (record.status, record.error.type, read_notes(tmp_path)) == (
        "cancelled",
        "cancelled",
        ["reserve", "release"],
    )


def test_failed_outputs_pause_until_flow_is_corrected(client, write_flow, tmp_path):
    text = f"on_error: pause\nnodes: {{reserve: {RESERVE}}}\noutputs: {{size: '{{{{ reserve.text | length / 0 }}}}'}}"
    record = client.run(write_flow(text))
    assert (record.status, record.error.type, record.failed_steps) == ("paused", "template", [])
    assert client.resume(record.id).status == "paused"
    record = client.resume(record.id, flow=write_flow(text.replace(" / 0", "")))
    assert (record.status, record.outputs, read_notes(tmp_path)) == ("completed", {"size": 0}, ["reserve"])


def test_manual_pause_finishes_step_in_progress_and_starts_no_other(client, write_flow, model):
    release = threading.Event()
    model.script(ScriptedResponse("first", resume_event=release))
    flow = "nodes: {a: {type: llm, model: lab, prompt: a}, b: {type: llm, model: lab, prompt: '{{ a.text }}'}}"
    run_id = client.start(write_flow(flow))
    wait_until(lambda: model.requests)
    client.request_pause(run_id)
    release.set()
    record = client.wait(run_id)
    assert (record.status, record.error, record.reason) == ("paused", None, "a person paused it")
    assert (record.nodes["a"].status, record.nodes["b"].status) == ("completed", "pending")
    assert (client.resume(run_id).status, model.prompts) == ("completed", ["a", "first"])
    with pytest.raises(perdure.Conflict, match="already finished"):
        client.pause(run_id)


def test_failure_during_pause_undoes_nothing(client, write_flow, model, tmp_path):
    release = threading.Event()
    model.script(ScriptedResponse(status=400, resume_event=release))
    run_id = client.start(write_flow(f"nodes: {{a: {RESERVE}, b: {{type: llm, model: lab, prompt: b, after: a}}}}"))
    wait_until(lambda: model.requests)
    client.request_pause(run_id)
    release.set()
    assert (client.wait(run_id).failed_steps, read_notes(tmp_path)) == (["b"], ["reserve"])
    assert client.resume(run_id).status == "completed"


def test_answer_during_pause_takes_effect_after_resume(client, write_flow, tmp_path):
    record = client.run(write_flow(f"nodes: {{send: {create_note_node('sent', approve=True)}}}"))
    assert client.pause(record.id).status == "paused"
    assert (client.approve(record.id).status, read_notes(tmp_path)) == ("paused", [])
    assert (client.resume(record.id).status, read_notes(tmp_path)) == ("completed", ["sent"])


def test_run_without_worker_pauses_and_resumes_in_other_process(client, write_flow, model):
    model.script(ScriptedResponse(resume_event=threading.Event()))
    with host_run_in_subprocess("paused-orphan", write_flow("nodes: {a: {type: llm, model: lab, prompt: a}}")):
        wait_until(lambda: model.requests)
    assert (client.pause("paused-orphan").status, len(model.requests)) == ("paused", 1)
    assert client.resume("paused-orphan").status == "completed"


def test_rejection_under_pause_policy_asks_again_after_resume(client, write_flow):
    record = client.run(write_flow("nodes: {ask: {type: approval, message: Send}}"), on_error="pause")
    first_request = record.requests[0].id
    assert client.reject(record.id).error.type == "rejected"
    record = client.resume(record.id)
    assert (record.status, record.requests[0].id != first_request) == ("waiting", True)
    assert client.approve(record.id).status == "completed"


def test_uncertain_step_needs_approval_after_resume(client, write_flow, shop):
    flow = write_flow(f"nodes: {{pay: {{type: http, method: POST, url: '{shop.url}/drop', on_error: pause}}}}")
    record = client.run(flow)
    assert (record.status, record.uncertain) == ("paused", ["pay"])
    record = client.resume(record.id)
    assert ([request.kind for request in record.requests], shop.list_paths()) == (["uncertain"], ["/drop"])
    assert client.reject(record.id).status == "paused"
    record = client.skip(record.id, "pay", {"status": 200})
    assert (record.status, record.uncertain, record.nodes["pay"].output["status"]) == ("completed", [], 200)
    assert shop.list_paths() == ["/drop"]


def test_body_timeout_does_not_advance_during_pause(client, write_flow):
    flow = """
        on_error: pause
        nodes:
          each: {type: map, over: [1], timeout: 0.2, nodes: {ask: {type: approval, message: Send}}}
    """
    run_id = client.start(write_flow(flow))
    record = wait_until(lambda: (record := client.show(run_id)).status == "paused" and record)
    assert (record.error.type, record.error.node, record.failed_steps) == ("timeout", "each", [])
    client.answer(run_id, approved=True)
    edited_flow = write_flow(flow.replace("0.2", "600"))
    assert client.resume(run_id, flow=edited_flow).status == "completed"


def test_map_survives_outage_key_and_bug_with_each_call_made_once(client, write_flow, model, shop, monkeypatch):
    monkeypatch.setattr(activity_scheduler, "MAX_LOCAL_STEPS", 15)
    statuses = dict.fromkeys(range(5, 20), 503) | {30: 401}
    paid_prompts = []

    def respond(request):
        if request.number in statuses:
            return ScriptedResponse(status=statuses[request.number])
        paid_prompts.append(request.prompt)
        return request.prompt

    model.respond = respond
    text = f"""
        on_error: pause
        nodes:
          each:
            type: map
            over: "{{{{ range(40) | list }}}}"
            concurrency: 4
            nodes:
              draft: {{type: llm, model: lab, prompt: "{{{{ item }}}}", retry_interval: 0.01}}
              send: {{type: http, method: POST, url: "{shop.url}/{{{{ draft.text }}}}"}}
              score: {{type: set, value: "{{{{ item + 0 // (item - 33) }}}}", after: send}}
            outputs: {{score: "{{{{ score.value }}}}"}}
        outputs: {{scores: "{{{{ each.results | map(attribute='score') | list }}}}"}}
    """
    record = client.run(write_flow(text))
    assert (record.status, record.error.type) == ("paused", "auth")
    record = client.resume(record.id)
    assert (record.status, record.failed_steps) == ("paused", ["each[33].score"])
    record = client.resume(record.id, flow=write_flow(text.replace(" + 0 // (item - 33)", "")))
    assert record.outputs == {"scores": list(range(40))}
    assert sorted(map(int, paid_prompts)) == sorted(int(path[1:]) for path in shop.list_paths()) == list(range(40))


BATCH_FLOW = """
    inputs: {index: {type: integer}}
    nodes:
      say: {type: llm, model: lab, prompt: "{{ inputs.index }}"}
      half: {type: set, value: "{{ 6 // (inputs.index % 3) }}", after: say}
    outputs: {half: "{{ half.value }}"}
"""
ROWS = [{"index": index} for index in range(7)]


def test_paused_rows_hold_no_slot_and_resume_on_edited_flow(client, write_flow, model):
    batch = client.batch(write_flow(BATCH_FLOW), ROWS, concurrency=1, on_error="pause")
    assert (batch.status, batch.paused, batch.completed, batch.failed) == ("paused", 3, 4, 0)
    assert [(row.row, row.error.type) for row in client.batch_rows(batch.id, status="paused")] == [
        (row_number, "template") for row_number in (1, 4, 7)
    ]
    assert client.skip(f"{batch.id}:1", "half", {"value": -1}).outputs == {"half": -1}
    assert client.resume_batch(batch.id).paused == 2
    batch = client.resume_batch(batch.id, flow=write_flow(BATCH_FLOW.replace("% 3)", "% 3 or 6)")))
    assert (batch.status, sorted(map(int, model.prompts))) == ("completed", list(range(7)))
    assert [row.outputs["half"] for row in client.batch_rows(batch.id)] == [-1, 6, 3, 1, 6, 3, 1]


def test_manual_batch_pause_starts_no_call_until_resumed(client, write_flow, model):
    release = threading.Event()
    model.script("0", ScriptedResponse("1", resume_event=release))
    batch_id = client.start_batch(write_flow(BATCH_FLOW.replace("% 3)", "+ 1)")), ROWS, concurrency=1)
    wait_until(lambda: len(model.requests) == 2)
    client.request_pause_batch(batch_id, "maintenance")
    release.set()
    batch = client.wait_batch(batch_id)
    assert (batch.status, batch.message, batch.completed, len(model.requests)) == ("paused", "maintenance", 2, 2)
    assert (client.resume_batch(batch_id).completed, len(model.requests)) == (7, 7)


@pytest.mark.parametrize("is_edited", [False, True])
def test_resumed_rows_keep_batch_concurrency(client, write_flow, model, is_edited):
    flow = write_flow("""
        inputs: {index: {type: integer}}
        nodes:
          check: {type: shell, command: [test, -e, fixed]}
          say: {type: llm, model: lab, prompt: "{{ inputs.index }}", after: check}
    """)
    batch = client.batch(flow, ROWS, concurrency=2, on_error="pause")
    assert batch.paused == 7
    (flow.parent / "fixed").touch()
    model.respond = lambda request: ScriptedResponse("OK", delay_seconds=0.2)
    edited_flow = write_flow(f"{flow.read_text()}description: edited") if is_edited else None
    assert (client.resume_batch(batch.id, flow=edited_flow).completed, model.peak <= 2) == (7, True)


def test_step_that_fails_during_batch_pause_undoes_nothing(client, write_flow, model, tmp_path):
    release = threading.Event()
    model.script(ScriptedResponse(status=400, resume_event=release), "probe", "OK")
    flow = f"""
        nodes:
          reserve: {RESERVE}
          ask: {{type: llm, model: lab, prompt: b, after: reserve}}
    """
    batch_id = client.start_batch(write_flow(flow), [{}])
    wait_until(lambda: model.requests)
    client.request_pause_batch(batch_id)
    release.set()
    assert (client.wait_batch(batch_id).paused, read_notes(tmp_path)) == (1, ["reserve"])
    assert client.resume_batch(batch_id).status == "completed"


def test_batch_pause_does_not_wait_for_sleeping_row(client, write_flow):
    batch_id = client.start_batch(write_flow("nodes: {nap: {type: sleep, seconds: 3600}}"), [{}])
    wait_until(lambda: client.batch_rows(batch_id)[0].run and client.steps(f"{batch_id}:1"))
    batch = client.pause_batch(batch_id)
    assert (batch.status, batch.running, batch.pending) == ("paused", 0, 1)
    assert client.cancel_batch(batch_id).status == "cancelled"


def test_resume_before_pause_takes_effect_withdraws_it(client, write_flow, model):
    release = threading.Event()
    model.script(ScriptedResponse("first", resume_event=release))
    flow = "nodes: {a: {type: llm, model: lab, prompt: a}, b: {type: llm, model: lab, prompt: '{{ a.text }}'}}"
    run_id = client.start(write_flow(flow))
    wait_until(lambda: model.requests)
    client.request_pause(run_id)
    client.request_resume(run_id)
    release.set()
    assert client.wait(run_id).status == "completed"


def test_resumed_item_keeps_its_slot_on_edited_flow(client, write_flow, model):
    text = """
        on_error: pause
        nodes:
          each:
            type: map
            over: [0, 1]
            concurrency: 1
            nodes:
              begin: {type: llm, model: lab, prompt: "begin {{ item }}"}
              repeat: {type: loop, max: 1, until: "false", after: begin, nodes: {x: {type: set, value: 1}}}
              end: {type: llm, model: lab, prompt: "end {{ item }}", after: repeat}
    """
    record = client.run(write_flow(text))
    assert client.resume(record.id, flow=write_flow(text.replace('"false"', '"true"'))).status == "completed"
    assert model.prompts == ["begin 0", "end 0", "begin 1", "end 1"]


def test_skip_of_last_row_updates_results_file(client, write_flow, tmp_path):
    output_path = tmp_path / "out.jsonl"
    batch = client.batch(write_flow(BATCH_FLOW), ROWS[:2], output_path, on_error="pause")
    client.skip(f"{batch.id}:1", "half", {"value": -1})
    assert [json.loads(line)["outputs"] for line in output_path.read_text().splitlines()] == [{"half": -1}, {"half": 6}]


def test_edited_flow_in_other_directory_is_rejected(client, write_flow):
    flow = write_guarded_flow(write_flow, "on_error: pause")
    run_id = client.run(flow).id
    with pytest.raises(perdure.Conflict, match=r"file: it is not in .*, where the commands"):
        client.resume(run_id, flow=write_flow(flow.read_text(), "copy/flow.yaml"))
    assert client.show(run_id).status == "paused"


def test_pause_without_worker_after_earlier_resume_needs_one_resume(shared_home, write_flow):
    flow = write_flow("nodes: {ask: {type: approval, message: Send}}")
    with perdure.Client(home=shared_home) as first_client:
        run_id = first_client.run(flow).id
        first_client.resume(run_id)
        first_client.request_pause(run_id)
        assert first_client.resume(run_id).status == "waiting"
    with perdure.Client(home=shared_home) as second_client:
        assert second_client.pause(run_id).status == "paused"
        assert second_client.resume(run_id).status == "waiting"


def test_wait_for_row_of_paused_batch_ignores_other_rows_calls(client, write_flow, model):
    release = threading.Event()
    model.respond = lambda request: ScriptedResponse("OK", resume_event=release if request.prompt == "slow" else None)
    flow = """
        inputs: {index: {type: integer}}
        nodes:
          ask: {type: llm, model: lab, prompt: "{{ 'slow' if inputs.index else 'fast' }}", approve: true}
    """
    batch_id = client.batch(write_flow(flow), ROWS[:2]).id
    client.answer(f"{batch_id}:2", approved=True)
    wait_until(lambda: model.requests)
    client.request_pause_batch(batch_id)
    wait_until(lambda: time.monotonic() > model.requests[0].time + 0.3)  # A worker caches the batch's state briefly.
    assert (client.approve(f"{batch_id}:1").status, model.prompts) == ("paused", ["slow"])
    release.set()
    assert client.resume_batch(batch_id).completed == 2
