import asyncio
import gc
import json
import threading

import pytest
import uvloop

import perdure
from perdure import Flow, Set, Sleep
from perdure_activities.runtime.run_recorder import RunRecorder
from perdure_activities.runtime.step import Step
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.temporal_calls import call_temporal, terminate_workflow

LLM_FLOW = """
    inputs: {text: {type: string}}
    nodes: {a: {type: llm, model: lab, prompt: "{{ inputs.text }}"}}
    outputs: {text: "{{ a.text }}"}
"""
SLEEP_FLOW = Flow(name="nap", nodes={"nap": Sleep(seconds=999)})


def test_same_id_attaches_to_existing_run(shared_home, write_flow, model):
    flow = write_flow(LLM_FLOW)

    async def main():
        async with perdure.AsyncClient(home=shared_home) as first, perdure.AsyncClient(home=shared_home) as second:
            clients = (first, second, first, second)
            records = await asyncio.gather(*(client.run(flow, {"text": "hi"}, id="same-id") for client in clients))
            with pytest.raises(perdure.Conflict, match="other inputs"):
                await first.run(flow, {"text": "else"}, id="same-id")
            return [*records, await second.run(flow, id="same-id")]

    assert [record.outputs for record in asyncio.run(main())] == [{"text": "hi"}] * 5
    assert len(model.requests) == 1


def test_invalid_inputs_reported_before_start(client, write_flow):
    flow = write_flow("inputs: {n: {type: integer}, name: {}, doc: {type: file}, x: {}}\nnodes: {}", "never.yaml")
    with pytest.raises(perdure.FlowError) as raised:
        client.run(flow, {"n": "5", "nmae": 1, "doc": "gone.txt", "x": float("nan")})
    assert [error.path[1] for error in raised.value.faults] == ["nmae", "n", "name", "doc", "x"]
    assert client.runs(flow="never") == []


def test_file_input_stored_and_path_rejected_without_read_paths(client, write_flow, tmp_path):
    (tmp_path / "a.txt").write_text("content")
    flow = write_flow("inputs: {doc: {type: file}}\nnodes: {}\noutputs: {doc: '{{ inputs.doc }}'}")
    file = client.run(flow, {"doc": tmp_path / "a.txt"}).outputs["doc"]
    assert (file["name"], file["media_type"], client.read_file(file)) == ("a.txt", "text/plain", b"content")
    with pytest.raises(perdure.FlowError, match="must be a file value"):
        client.start(flow, {"doc": str(tmp_path / "a.txt")}, read_paths=False)


def test_events_stream_live_and_resume_after_id(client, write_flow, model):
    resume_event = threading.Event()
    model.script(ScriptedResponse("one two three", resume_event=resume_event, pause_after_fragments=1))
    run_id = client.start(write_flow(LLM_FLOW), {"text": "x"})
    events = []
    for event in client.events(run_id):
        events.append(event)
        if event.text == "one ":
            resume_event.set()
    assert "".join(event.text for event in events) == "one two three"
    for index, event in enumerate(events):
        assert list(client.events(run_id, after=event.id)) == events[index + 1 :]


def test_large_values_keep_history_small(client, write_flow, model):
    question = "q" * 5_000_000
    answer = "é" * 5_000_000
    model.script(ScriptedResponse([answer[:100], answer[100:]]), "done")
    record = client.run(
        write_flow("""
        inputs: {text: {type: string}}
        nodes:
          a: {type: llm, model: lab, prompt: "{{ inputs.text }}"}
          copy: {type: shell, command: [cat], stdin: "{{ a.text }}"}
          route: {type: branch, source: "{{ copy.text }}", cases: {long: {op: contains, value: é}}}
          both: {type: merge, when: route.long, contexts: ["{{ a.context }}"], intents: [thanks]}
          b: {type: llm, model: lab, context: "{{ both.context }}"}
        outputs: {text: "{{ copy.text }}"}
    """),
        {"text": question},
    )
    assert record.outputs["text"] == answer
    assert [message["content"] for message in model.requests[1].body["messages"]] == [question, answer, "thanks"]
    history = call_temporal(lambda temporal: temporal.get_workflow_handle(record.id).fetch_history())
    assert sum(event.ByteSize() for event in history.events) < 30_000


def test_wide_flow_stays_within_temporal_limits(client):
    nodes = {f"n{index}": Set(value=f"{{{{ '{index % 10}' * 1900 }}}}") for index in range(2500)}
    total = Set(value=[f"{{{{ {name}.value | length }}}}" for name in nodes])
    record = client.run(Flow(name="wide", nodes={**nodes, "total": total}, outputs={"n": "{{ total.value | sum }}"}))
    assert record.outputs == {"n": 2500 * 1900}


def test_mutating_record_does_not_affect_store(client):
    flow = Flow(name="list", nodes={}, outputs={"rows": "{{ [{'n': 1}] * 1000 }}"})
    record = client.run(flow)
    record.outputs["rows"][0]["n"] = 2
    assert client.show(record.id).outputs["rows"][0] == {"n": 1}


def test_resume_ignores_other_runs_of_same_process(shared_home, write_flow, model):
    model.respond = lambda request: ScriptedResponse(
        request.prompt, resume_event=threading.Event() if request.number < 2 else None
    )
    with perdure.Client(home=shared_home) as first:
        resumed_id = first.start(write_flow(LLM_FLOW), {"text": "one"})
        other_id = first.start(write_flow(LLM_FLOW), {"text": "two"})
        model.wait(lambda: model.active == 2)
    with perdure.Client(home=shared_home) as second:
        assert second.show(resumed_id).status == "interrupted"
        assert second.resume(resumed_id).nodes["a"].attempts == 1
        assert (second.show(other_id).status, model.prompts.count("two")) == ("interrupted", 1)
        assert second.resume(other_id).outputs == {"text": "two"}


def test_terminated_run_shown_as_cancelled(client):
    run_id = client.start(SLEEP_FLOW)
    wait_until(lambda: client.show(run_id).nodes["nap"].status == "running")
    terminate_workflow(run_id)
    record = client.show(run_id)
    assert (record.status, record.nodes["nap"].status) == ("cancelled", "cancelled")


def test_runs_paginated_and_filtered(client):
    run_ids = [
        client.run(Flow(name="paged", nodes={"a": Set(value=f"{{{{ 1 / {index} }}}}")})).id for index in range(5)
    ]
    first_page = client.runs(flow="paged", limit=3)
    assert [run.id for run in (*first_page, *client.runs(flow="paged", before=first_page[-1].id))] == run_ids[::-1]
    assert [run.id for run in client.runs(flow="paged", status="failed")] == run_ids[:1]


def test_temporal_history_shows_flow_node_and_failure(client, write_flow, model):
    model.script(ScriptedResponse(status=400, body={"error": {"message": "no such model"}}))
    run_id = client.run(write_flow(LLM_FLOW, "labelled.yaml"), {"text": "readable"}).id

    async def fetch_workflows_and_events(temporal):
        query = "PerdureFlow = 'labelled' AND ExecutionStatus = 'Failed'"
        while True:
            workflows = [workflow async for workflow in temporal.list_workflows(query)]
            if workflows:
                break
            await asyncio.sleep(0.05)
        history = await temporal.get_workflow_handle(run_id).fetch_history()
        return workflows, history.events

    workflows, events = call_temporal(fetch_workflows_and_events)
    scheduled = next(event for event in events if event.HasField("activity_task_scheduled_event_attributes"))
    step_input = json.loads(scheduled.activity_task_scheduled_event_attributes.input.payloads[0].data)
    assert ([workflow.id for workflow in workflows], scheduled.user_metadata.summary.data) == ([run_id], b'"a"')
    assert step_input["values"] == {"inputs": {"text": "readable"}}
    assert "no such model" in events[-1].workflow_execution_failed_event_attributes.failure.message


def test_sync_client_matches_async_client_and_exports_resolve():
    def list_operations(client):
        return {name for name in dir(client) if not name.startswith("_")}

    assert list_operations(perdure.AsyncClient) - list_operations(perdure.Client) == {"from_session", "get_components"}
    assert all(getattr(perdure, name).__module__.startswith("perdure") for name in perdure.__all__)


def test_flow_runs_under_uvloop(shared_home, write_flow):
    flow = write_flow("""
        nodes:
          a: {type: llm, model: lab, prompt: fast}
          b: {type: shell, command: [cat], stdin: "{{ a.text }}"}
        outputs: {text: "{{ b.text }}"}
    """)

    async def main():
        async with perdure.AsyncClient(home=shared_home) as client:
            return await client.run(flow)

    record = uvloop.run(main())
    assert (record.error, record.outputs) == (None, {"text": "fast"})


def test_recording_error_fails_run(shared_home, monkeypatch):
    def raise_error(*_):
        raise ValueError("a query is wrong")

    monkeypatch.setattr(RunRecorder, "record_progress", raise_error)
    monkeypatch.setattr("perdure_activities.runtime.failures._MAX_INTERNAL_ATTEMPTS", 1)
    monkeypatch.setattr("perdure.runs.waiter.RECONCILE_INTERVAL_SECONDS", 0.3)
    with perdure.Client(home=shared_home) as client:
        record = client.run(Flow(name="unrecordable", nodes={"a": Set(value="{{ 'x' | int }}")}))
    assert (record.status, record.error.type) == ("failed", "internal")


def test_finished_step_freed_without_gc(client, write_flow, tmp_path):
    flow = write_flow("""
        inputs: {n: {type: integer}}
        nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.n }}"}}
        outputs: {text: "{{ say.text }}"}
    """)
    table = tmp_path / "rows.csv"
    table.write_text("n\n" + "".join(f"{index}\n" for index in range(100)))
    gc.collect()
    gc.disable()
    try:
        record = client.batch(flow, table, tmp_path / "out.jsonl")
        live_steps = [item for item in gc.get_objects() if type(item) is Step and item.run.batch == record.id]
    finally:
        gc.enable()
    assert record.completed == 100
    assert len(live_steps) < 50


@pytest.mark.parametrize(
    ("initial_threshold", "expected_threshold"), [(2000, 20_000), (0, 0), (100, 100), (90_000, 90_000)]
)
def test_gc_threshold_raised_only_while_client_is_open(shared_home, initial_threshold, expected_threshold):
    original_thresholds = gc.get_threshold()
    gc.set_threshold(initial_threshold, 11, 10)
    try:
        with perdure.Client(home=shared_home) as client:
            client.run(Flow(name="one", nodes={"a": Set(value=1)}))
            assert gc.get_threshold()[:2] == (expected_threshold, 11)
        assert gc.get_threshold()[:2] == (initial_threshold, 11)
    finally:
        gc.set_threshold(*original_thresholds)
