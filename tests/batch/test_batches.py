"""Batches and budgets, through the Python client."""

import csv
import json
import threading
from collections import Counter

import pytest

import perdure
from perdure_activities import batch_activities
from support.flows import wait_until
from support.long_runs import fetch_histories
from support.model_server import ScriptedResponse

ECHO_FLOW = """
    inputs:
      word: {type: string}
      count: {type: integer, default: 1, minimum: 1}
    nodes:
      say: {type: llm, model: lab, prompt: "{{ inputs.word }}", retry_interval: 0.01}
    outputs:
      echo: "{{ say.text }}"
      twice: "{{ inputs.count * 2 }}"
"""
APPROVAL_FLOW = """
    inputs:
      n: {type: integer}
    nodes:
      gate: {type: approval, message: "Row {{ inputs.n }}?", when: "inputs.n % 10 == 3"}
      say: {type: llm, model: lab, prompt: "{{ inputs.n }}", after: gate, join: always}
    outputs:
      echo: "{{ say.text }}"
"""


def make_word_rows(count):
    return [{"word": f"w{number}"} for number in range(count)]


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_results_keep_input_columns_and_invalid_rows_fail_individually(client, write_flow, tmp_path):
    table = tmp_path / "in.csv"
    output_path = tmp_path / "out.csv"
    table.write_text("Word;count;note\n007;2;a\n=1+1;;b\nx;many;c\ny;0;d\n")
    record = client.batch(write_flow(ECHO_FLOW), table, output_path)
    assert (record.status, record.completed, record.failed, record.usage.total_tokens) == ("failed", 2, 2, 30)
    rows = list(csv.DictReader(output_path.open(encoding="utf-8-sig"), delimiter=";"))
    assert [(row["note"], row["echo"], row["twice"], row["status"]) for row in rows] == [
        ("a", "007", "4", "completed"),
        ("b", "'=1+1", "2", "completed"),
        ("c", "", "", "failed"),
        ("d", "", "", "failed"),
    ]
    assert "less than the minimum" in rows[3]["error"]
    assert client.show(f"{record.id}:1").nodes["say"].output["text"] == "007"


def test_multiple_chunks_preserve_order_and_concurrency(client, write_flow, model, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_activities, "_MAX_CHUNK_ROWS", 50)
    active_counts = []

    def respond(request):
        active_counts.append(model.active)
        return ScriptedResponse(request.prompt, delay_seconds=0.01)

    model.respond = respond
    record = client.batch(write_flow(ECHO_FLOW), make_word_rows(130), tmp_path / "out.jsonl", concurrency=30)
    assert (record.status, record.completed) == ("completed", 130)
    assert [line["outputs"]["echo"] for line in read_jsonl(tmp_path / "out.jsonl")] == [f"w{n}" for n in range(130)]
    assert len(model.requests) == 130
    assert max(active_counts) <= 30


def test_retry_failed_reruns_only_failed_rows(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=400) if request.prompt == "w2" else request.prompt
    flow = write_flow(ECHO_FLOW)
    record = client.batch(flow, make_word_rows(5))
    assert [(row.row, row.error.type) for row in client.batch_rows(record.id, status="failed")] == [(3, "bad_request")]
    assert client.batch(flow, make_word_rows(5), id=record.id).failed == 1
    model.respond = lambda request: request.prompt
    assert client.batch(flow, make_word_rows(5), id=record.id, retry_failed=True).status == "completed"
    assert Counter(model.prompts) == {"w0": 1, "w1": 1, "w2": 2, "w3": 1, "w4": 1}
    assert client.show(f"{record.id}:3").status == "completed"
    assert client.show(f"{record.id}:3~1").nodes["say"].error.type == "bad_request"


def test_row_limit_projects_usage_and_keeps_results(client, write_flow, model):
    flow = write_flow(ECHO_FLOW)
    limited_batch = client.batch(flow, make_word_rows(20), limit=4)
    assert (
        limited_batch.status,
        limited_batch.rows,
        limited_batch.table_rows,
        limited_batch.projected.total_tokens,
    ) == ("completed", 4, 20, 300)
    full_batch = client.batch(flow, make_word_rows(20), id=limited_batch.id)
    assert (full_batch.completed, full_batch.projected, len(model.requests)) == (20, None, 20)


def test_changed_table_or_flow_with_same_id_rejected(client, write_flow):
    batch_id = client.batch(write_flow(ECHO_FLOW), make_word_rows(2)).id
    with pytest.raises(perdure.Conflict, match="table has changed"):
        client.batch(write_flow(ECHO_FLOW), make_word_rows(3), id=batch_id)
    with pytest.raises(perdure.Conflict, match="flow or model has changed"):
        client.batch(
            write_flow(ECHO_FLOW.replace("{{ inputs.word }}", "Say {{ inputs.word }}")), make_word_rows(2), id=batch_id
        )
    with pytest.raises(perdure.Conflict, match="id of a batch"):
        client.start(write_flow(ECHO_FLOW), {"word": "a"}, id=batch_id)


def test_waiting_rows_do_not_block_other_rows(client, write_flow, tmp_path):
    output_path = tmp_path / "out.jsonl"
    record = client.batch(write_flow(APPROVAL_FLOW), [{"n": n} for n in range(30)], output_path, concurrency=2)
    assert (record.status, record.completed, record.waiting) == ("waiting", 27, 3)
    assert [line["row"] for line in read_jsonl(output_path) if line["status"] == "waiting"] == [4, 14, 24]
    assert client.approve(f"{record.id}:4").status == "completed"
    assert client.reject(f"{record.id}:14").status == "failed"
    assert client.cancel(f"{record.id}:24").status == "cancelled"
    client.resume_batch(record.id)
    assert Counter(line["status"] for line in read_jsonl(output_path)) == {"completed": 28, "failed": 1, "cancelled": 1}


def test_batch_approved_and_finished_by_later_clients(shared_home, write_flow, model):
    with perdure.Client(home=shared_home) as first_client:
        batch_id = first_client.batch(write_flow(APPROVAL_FLOW), [{"n": n} for n in range(15)]).id
    with perdure.Client(home=shared_home) as second_client:
        assert second_client.approve(f"{batch_id}:4").outputs == {"echo": "3"}
    with perdure.Client(home=shared_home) as third_client:
        assert third_client.resume_batch(batch_id).waiting == 1
        third_client.approve(f"{batch_id}:14")
        assert third_client.wait_batch(batch_id).status == "completed"
    assert len(model.requests) == 15


@pytest.mark.parametrize("status", [401, 503, 404])
def test_outage_pauses_batch_without_failing_rows(client, write_flow, model, status):
    model.respond = lambda request: request.prompt if request.number < 6 else ScriptedResponse(status=status)
    if status == 404:  # A wrong model name is wrong from the first row.
        model.respond = lambda request: ScriptedResponse(status=404)
    record = client.batch(write_flow(f"{ECHO_FLOW}    outage_timeout: 0.1"), make_word_rows(60), concurrency=3)
    assert (record.status, record.failed) == ("paused", 0)
    assert str(status) in record.message
    assert len(model.requests) < 35
    model.respond = lambda request: request.prompt
    assert client.resume_batch(record.id).completed == 60


def test_row_specific_provider_error_does_not_pause_batch(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=500) if request.prompt == "w0" else request.prompt
    record = client.batch(write_flow(ECHO_FLOW), make_word_rows(3), concurrency=1)
    assert (record.status, record.completed, record.failed) == ("failed", 2, 1)


def test_budget_pauses_batch_within_one_call(client, write_flow, model):
    record = client.batch(write_flow(ECHO_FLOW), make_word_rows(40), concurrency=20, max_tokens=100)
    assert (record.status, record.completed, record.usage.total_tokens) == ("paused", 7, 105)
    assert "100 tokens" in record.message
    assert client.resume_batch(record.id).status == "paused"
    assert client.resume_batch(record.id, max_tokens=10_000).completed == len(model.requests) == 40


def test_budget_pauses_run(client, write_flow, model):
    flow = write_flow("""
        nodes:
          each: {type: map, over: "{{ range(10) }}", nodes: {say: {type: llm, model: lab, prompt: "{{ item }}"}}}
    """)
    record = client.run(flow, max_tokens=40)
    assert (record.status, record.usage.total_tokens) == ("waiting", 45)
    assert {request.kind for request in record.requests} == {"budget"}
    assert client.resume(record.id, max_tokens=1000).status == "completed"
    assert len(model.requests) == 10


def test_cost_budget_without_price_rejected(client, write_flow, model):
    with pytest.raises(perdure.UsageError, match="price"):
        client.batch(write_flow(ECHO_FLOW), make_word_rows(2), max_cost=1)
    with pytest.raises(perdure.UsageError, match="price"):
        client.run(write_flow(ECHO_FLOW), {"word": "a"}, max_cost=1)
    assert not model.requests


def test_cancel_stops_running_and_pending_rows(client, write_flow, model, monkeypatch):
    monkeypatch.setattr(batch_activities, "_MAX_CHUNK_ROWS", 20)  # Some pending rows are then in no chunk.
    resume_event = threading.Event()
    model.respond = lambda request: (
        request.prompt if request.number < 2 else ScriptedResponse("never", resume_event=resume_event)
    )
    batch_id = client.start_batch(write_flow(ECHO_FLOW), make_word_rows(45), concurrency=2)
    wait_until(lambda: len(model.requests) == 4)
    record = client.cancel_batch(batch_id)
    assert (record.status, record.completed, record.cancelled, len(model.requests)) == ("cancelled", 2, 43, 4)
    model.wait(lambda: model.active == 0)


def test_output_template_error_undoes_only_its_row(client, write_flow, tmp_path):
    flow = write_flow("""
        inputs: {n: {}}
        nodes:
          a: {type: set, value: "{{ inputs.n }}", undo: {type: shell, command: [touch, "undone-{{ a.value }}"]}}
        outputs: {n: "{{ a.value | int }}", wide: "{{ 'x' * 1130 }}"}
    """)
    batch = client.batch(flow, [{"n": "x" if n == 7 else n} for n in range(120)], concurrency=60)
    rows = client.batch_rows(batch.id)
    assert [row.outputs["n"] for row in rows if row.outputs] == [n for n in range(120) if n != 7]
    assert (rows[7].error.type, [file.name for file in tmp_path.glob("undone-*")]) == ("template", ["undone-x"])


def test_finished_rows_recorded_in_groups_despite_slow_row(client, write_flow, model, shared_home):
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse(
        request.prompt * 300, resume_event=resume_event if request.prompt == "w0" else None
    )
    batch_id = client.start_batch(write_flow(ECHO_FLOW), make_word_rows(61), concurrency=2)
    wait_until(lambda: client.show_batch(batch_id).completed == 60)
    resume_event.set()
    assert client.wait_batch(batch_id).status == "completed"
    assert [row.outputs["echo"] for row in client.batch_rows(batch_id)] == [f"w{n}" * 300 for n in range(61)]
    (chunk_id,) = (
        event.child_workflow_execution_started_event_attributes.workflow_execution.workflow_id
        for event in fetch_histories(shared_home, batch_id)[0]
        if event.HasField("child_workflow_execution_started_event_attributes")
    )
    scheduled_times_ms = [
        event.event_time.ToMilliseconds()
        for event in fetch_histories(shared_home, chunk_id)[0]
        if event.activity_task_scheduled_event_attributes.activity_type.name == "perdure.finish_rows"
    ]
    assert len(scheduled_times_ms) <= (scheduled_times_ms[-1] - scheduled_times_ms[0]) / 400 + 3


def test_batch_resumes_after_replay_of_grouped_rows(shared_home, write_flow, model):
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse(
        request.prompt * 300, resume_event=resume_event if request.number >= 90 else None
    )
    with perdure.Client(home=shared_home) as first_client:
        batch_id = first_client.start_batch(write_flow(ECHO_FLOW), make_word_rows(100), concurrency=10)
        wait_until(lambda: len(model.requests) == 100)
    resume_event.set()
    with perdure.Client(home=shared_home) as second_client:
        assert second_client.resume_batch(batch_id).completed == 100
        assert [row.outputs["echo"] for row in second_client.batch_rows(batch_id)] == [
            f"w{n}" * 300 for n in range(100)
        ]
    assert len(model.requests) == 110
