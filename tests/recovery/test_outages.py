"""The default handling of a provider's outage, rejected key and exhausted quota."""

import json
import threading
from collections import Counter

import pytest

from perdure_activities.runtime import provider_failures, provider_health
from support.effects import create_note_node, read_notes
from support.flows import wait_until
from support.model_server import ModelServer, ScriptedResponse
from support.web_server import run_web_server

RESERVE = create_note_node("reserve", undo=json.loads(create_note_node("release")))
QUOTA_ERROR = ScriptedResponse(status=429, body={"error": {"message": "No credit", "code": "insufficient_quota"}})


@pytest.fixture(autouse=True)
def shorten_detection(monkeypatch):
    monkeypatch.setattr(provider_health, "_EVIDENCE_SECONDS", 0)


def build_flow(node_fields="", flow_fields=""):
    return f"""
        {flow_fields}
        nodes:
          reserve: {RESERVE}
          letter: {{type: llm, model: lab, prompt: letter, after: reserve, retry_interval: 0.01, {node_fields}}}
        outputs: {{text: "{{{{ letter.text }}}}"}}
    """


@pytest.mark.parametrize("status", [429, 503, 529])
def test_outage_longer_than_retries_is_waited_out(client, write_flow, model, tmp_path, status):
    model.script(*[ScriptedResponse(status=status)] * 6, "done")
    record = client.run(write_flow(build_flow()))
    assert (record.status, record.outputs, read_notes(tmp_path)) == ("completed", {"text": "done"}, ["reserve"])
    assert (len(model.requests), record.nodes["letter"].attempts) == (7, 7)
    events = list(client.events(record.id))
    delays = [event.data["seconds"] for event in events if event.type == "retry"]
    assert [0.005 <= delay / 2**index <= 0.01 for index, delay in enumerate(delays)] == [True] * 6
    assert sum(event.type == "progress" and "outage" in event.text for event in events) == 6


def test_outage_delay_is_capped_but_follows_retry_after(client, write_flow, model, monkeypatch):
    monkeypatch.setattr(provider_failures, "MAX_RETRY_DELAY_SECONDS", 0.02)
    model.script(*[ScriptedResponse(status=503)] * 4, ScriptedResponse(status=429, headers={"retry-after": "0.1"}))
    record = client.run(write_flow(build_flow()))
    delays = [event.data["seconds"] for event in client.events(record.id) if event.type == "retry"]
    assert (max(delays[:4]) <= 0.02, delays[4]) == (True, 0.1)


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        (ScriptedResponse(status=401), "auth"),
        (QUOTA_ERROR, "quota"),
        (ScriptedResponse(status=503), "unavailable"),
        (ScriptedResponse(status=500), "unavailable"),
        (ScriptedResponse(status=429, headers={"retry-after": "9000"}), "rate_limit"),
    ],
)
def test_persistent_provider_failure_pauses_and_resumes(client, write_flow, model, tmp_path, response, error_type):
    model.respond = lambda request: response
    record = client.run(write_flow(build_flow(flow_fields="outage_timeout: 0.4")))
    assert (record.status, record.error.type, record.error.node) == ("paused", error_type, "letter")
    assert (record.failed_steps, record.finished) == (["letter"], None)
    assert f"perdure resume {record.id}" in record.advice
    model.respond = lambda request: "done"
    record = client.resume(record.id)
    assert (record.status, record.error, record.outputs) == ("completed", None, {"text": "done"})
    assert read_notes(tmp_path) == ["reserve"]


@pytest.mark.parametrize(
    ("node_fields", "flow_fields", "status", "request_count"),
    [
        ("retries: 1", "", 503, 2),
        ("retries: 1", "", 401, 1),
        ("on_error: interrupt", "", 503, 4),
        ("", "on_error: interrupt", 503, 4),
        ("", "on_error: interrupt", 401, 1),
        ("", "", 400, 1),
    ],
)
def test_written_policy_or_bad_request_fails_and_undoes(
    client, write_flow, model, tmp_path, node_fields, flow_fields, status, request_count
):
    model.respond = lambda request: ScriptedResponse(status=status)
    record = client.run(write_flow(build_flow(node_fields, flow_fields)))
    assert (record.status, len(model.requests)) == ("failed", request_count)
    assert read_notes(tmp_path) == ["reserve", "release"]
    assert record.advice.splitlines()[:2] == [
        "1 step was undone.",
        f"To continue from the failure: perdure rerun {record.id}",
    ]


def test_fallback_disables_outage_wait(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=503)
    record = client.run(write_flow(build_flow(flow_fields="models: {lab: {model: lab/a, fallback: lab/b}}")))
    assert (record.status, Counter(request.model for request in model.requests)) == ("failed", {"a": 4, "b": 4})


def test_handler_for_other_types_keeps_default(client, write_flow, model):
    flow = write_flow(build_flow("on_error: {types: [refused, auth], output: {text: handled}}"))
    model.script(*[ScriptedResponse(status=503)] * 5, ScriptedResponse(status=401))
    assert client.run(flow).outputs == {"text": "handled"}
    model.script(QUOTA_ERROR, ScriptedResponse(status=400))
    record = client.run(flow)
    assert (record.status, record.error.type) == ("paused", "quota")
    record = client.resume(record.id)
    assert (record.status, record.error.type) == ("failed", "bad_request")


def test_enclosing_handler_receives_outage(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=503)
    flow = """
        nodes:
          each:
            type: map
            over: [1]
            on_error: {output: {results: []}}
            nodes: {ask: {type: llm, model: lab, prompt: x, retry_interval: 0.01}}
    """
    record = client.run(write_flow(flow))
    assert (record.status, record.nodes["each"].error.type, len(model.requests)) == ("completed", "unavailable", 4)


def test_first_call_without_key_or_connection_fails(client, write_flow, model):
    flow_text = "nodes: {ask: {type: llm, model: lab, prompt: x, retry_interval: 0.01}}"
    model.script(ScriptedResponse(status=401))
    assert client.run(write_flow(flow_text)).status == "failed"
    with ModelServer() as closed_server:
        providers = json.dumps({"lab": closed_server.provider()})
    record = client.run(write_flow(f"{flow_text}\nproviders: {providers}"))
    assert (record.status, record.error.type, record.error.attempts) == ("failed", "unavailable", 4)
    record = client.run(write_flow(build_flow(flow_fields=f"providers: {providers}\n        outage_timeout: 0.3")))
    assert (record.status, record.error.type) == ("paused", "unavailable")
    assert client.cancel(record.id).status == "cancelled"


def test_500_for_one_prompt_fails_step(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=500) if request.prompt == "letter" else "OK"
    record = client.run(write_flow(build_flow()))
    assert (record.status, record.error.type, model.prompts.count("letter")) == ("failed", "unavailable", 5)


def test_500_that_ends_just_before_probe_does_not_fail_step(client, write_flow, model):
    model.script(*[ScriptedResponse(status=500)] * 4)
    assert client.run(write_flow(build_flow())).outputs == {"text": "letter"}


def test_chat_turn_fails_instead_of_pausing(client, write_flow, model, monkeypatch):
    monkeypatch.setattr(provider_failures, "CHAT_OUTAGE_TIMEOUT_SECONDS", 0.3)
    for status, error_type in [(503, "unavailable"), (401, "auth")]:
        model.respond = lambda request, status=status: ScriptedResponse(status=status)
        record = client.run(write_flow(build_flow()), thread=f"outage-{status}")
        assert (record.status, record.error.type) == ("failed", error_type)


@pytest.mark.parametrize(("method", "expected"), [("GET", ("completed", 7)), ("POST", ("failed", 1))])
def test_only_idempotent_request_waits_out_outage(client, write_flow, method, expected):
    with run_web_server(lambda request: (503 if len(server.requests) <= 6 else 200, {}, {})) as server:
        flow = f"nodes: {{call: {{type: http, method: {method}, url: '{server.url}', retry_interval: 0.01}}}}"
        assert (client.run(write_flow(flow)).status, len(server.requests)) == expected
    assert len({request.headers.get("Idempotency-Key") for request in server.requests}) == 1


def test_unavailable_tool_is_reported_to_model(client, write_flow, model):
    with run_web_server(lambda request: (503, {}, {})) as server:
        model.script(ScriptedResponse(tool_calls=[("fetch", {})]), "gave up")
        flow = f"""
            tools: {{fetch: {{description: d, run: {{type: http, url: '{server.url}', retry_interval: 0.01}}}}}}
            nodes: {{agent: {{type: llm, model: lab, prompt: x, tools: [fetch]}}}}
        """
        assert (client.run(write_flow(flow)).status, len(server.requests)) == ("completed", 4)


def test_pause_and_cancel_interrupt_outage_wait(client, write_flow, model, tmp_path):
    model.respond = lambda request: ScriptedResponse(status=429, headers={"retry-after": "3000"})
    run_id = client.start(write_flow(build_flow()))
    wait_until(lambda: model.requests)
    record = client.pause(run_id, "maintenance")
    assert (record.status, record.reason, record.failed_steps) == ("paused", "maintenance", ["letter"])
    assert run_id not in [run.id for run in client.runs(error="rate_limit")]
    client.request_resume(run_id)
    wait_until(lambda: len(model.requests) == 2)
    assert (client.cancel(run_id).status, read_notes(tmp_path)) == ("cancelled", ["reserve", "release"])


BATCH_FLOW = """
    outage_timeout: {}
    inputs: {{index: {{type: integer}}}}
    nodes: {{say: {{type: llm, model: lab, prompt: "{{{{ inputs.index }}}}", retry_interval: 0.01}}}}
"""
ROWS = [{"index": index} for index in range(6)]


def test_batch_waits_out_outage(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=503) if 2 <= request.number < 14 else "OK"
    batch = client.batch(write_flow(BATCH_FLOW.format(3600)), ROWS, concurrency=2)
    assert (batch.status, batch.completed, len(model.requests)) == ("completed", 6, 18)


def test_batch_pauses_after_outage_timeout(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=503) if request.number >= 2 else "OK"
    batch = client.batch(write_flow(BATCH_FLOW.format(0.3)), ROWS, concurrency=2)
    assert (batch.status, batch.completed, batch.failed) == ("paused", 2, 0)
    model.respond = lambda request: "OK"
    assert client.resume_batch(batch.id).completed == 6


def test_500_for_one_row_does_not_pause_batch(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(status=500) if request.prompt == "3" else "OK"
    batch = client.batch(write_flow(BATCH_FLOW.format(3600)), ROWS, concurrency=2)
    assert (batch.status, batch.completed, batch.failed) == ("failed", 5, 1)


def test_rejected_key_pauses_if_work_finished_during_call(client, write_flow, model, tmp_path):
    release = threading.Event()
    model.respond = lambda request: ScriptedResponse(status=401, resume_event=release)
    flow = f"""
        nodes:
          reserve: {RESERVE}
          next: {{type: set, value: 1, after: reserve}}
          letter: {{type: llm, model: lab, prompt: letter}}
    """
    run_id = client.start(write_flow(flow))
    wait_until(lambda: client.show(run_id).nodes["next"].status == "completed")
    release.set()
    assert (client.wait(run_id).status, read_notes(tmp_path)) == ("paused", ["reserve"])


def test_rate_limit_that_probe_passes_pauses_row(client, write_flow, model):
    limited = ScriptedResponse(status=429, headers={"retry-after": "7200"})
    model.respond = lambda request: limited if request.prompt == "3" else "OK"
    batch = client.batch(write_flow(BATCH_FLOW.format(3600)), ROWS, concurrency=2)
    assert (batch.status, batch.completed, batch.paused, batch.failed) == ("paused", 5, 1, 0)


TIMED_MAP_FLOW = f"""
    nodes:
      reserve: {RESERVE}
      each: {{type: map, over: [1], after: reserve, timeout: 3, nodes: {{ask: {{type: llm, model: lab, prompt: x}}}}}}
"""


def test_body_timeout_undoes_nothing_during_outage_or_batch_pause(client, write_flow, model, tmp_path):
    flow = write_flow(TIMED_MAP_FLOW)
    model.respond = lambda request: QUOTA_ERROR
    batch = client.batch(flow, [{}])
    model.respond = lambda request: ScriptedResponse(status=429, headers={"retry-after": "3000"})
    record = client.run(flow)  # By the time that its timeout has passed, so has the row's.
    assert (batch.status, record.status, record.error.type) == ("paused", "paused", "rate_limit")
    assert client.wait(f"{batch.id}:1").reason.startswith("its batch is paused")
    model.respond = lambda request: "OK"
    assert (client.resume(record.id).status, client.resume_batch(batch.id).status) == ("completed", "completed")
    assert read_notes(tmp_path) == ["reserve", "reserve"]


def test_rejected_key_pauses_while_undoable_effect_is_in_progress(client, write_flow, model, shop):
    model.respond = lambda request: ScriptedResponse(status=401)
    flow = f"""
        nodes:
          pay: {{type: http, method: POST, url: "{shop.url}/hold", undo: {{type: http, url: "{shop.url}/refund"}}}}
          letter: {{type: llm, model: lab, prompt: letter}}
    """
    run_id = client.start(write_flow(flow))
    wait_until(lambda: client.show(run_id).nodes["letter"].status == "failed")
    shop.release.set()
    record = client.wait(run_id)
    assert (record.status, shop.list_paths()) == ("paused", ["/hold"])
    assert record.advice.splitlines()[0] == "Finished work is kept (1 step). Nothing was undone."


def test_rejected_key_is_read_again_and_its_source_is_named(client, write_flow, model, tmp_path, monkeypatch):
    model.respond = lambda request: (
        "OK" if "new-key" in request.headers["authorization"] else ScriptedResponse(status=401)
    )
    providers = json.dumps({"lab": model.provider(api_key_env="LAB_API_KEY")})
    monkeypatch.setenv("LAB_API_KEY", "old-key")
    record = client.run(write_flow(build_flow(flow_fields=f"providers: {providers}")))
    (tmp_path / ".env").write_text("LAB_API_KEY=new-key\n")
    assert "in the environment, which overrides the .env file" in client.resume(record.id).error.message
    monkeypatch.delenv("LAB_API_KEY")
    assert client.resume(record.id).status == "completed"
