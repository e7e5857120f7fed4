"""Which model errors pause a batch, and which fail only their rows."""

import asyncio
from types import SimpleNamespace

import pytest

import perdure
from perdure_activities.runtime import outage_detector, provider_health
from perdure_flow.contracts.payloads import Failure, RunInfo, StepInput
from perdure_flow.contracts.plan import PlannedNode
from perdure_store.database import Database
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

ECHO_FLOW = """
    inputs:
      index: {type: integer}
    nodes:
      say: {type: llm, model: lab, prompt: "{{ inputs.index }}", retries: 0}
"""
MODERATION_ERROR = {"code": 403, "message": "Your input was flagged", "metadata": {"reasons": ["violence"]}}


@pytest.fixture(autouse=True)
def shorten_detection(monkeypatch):
    monkeypatch.setattr(provider_health, "_EVIDENCE_SECONDS", 0)
    monkeypatch.setattr(outage_detector, "MAX_IDENTICAL_FAILURES", 5)


def make_rows(count):
    return [{"index": index} for index in range(count)]


def fail_rows(indexes, status, error):
    prompts = set(map(str, indexes))
    return lambda request: ScriptedResponse(status=status, body={"error": error}) if request.prompt in prompts else "OK"


@pytest.mark.parametrize(
    ("indexes", "error", "expected_type"),
    [(range(8), MODERATION_ERROR, "refused"), ([0, 4], {"message": "Blocked by the firewall"}, "auth")],
)
def test_row_specific_403_fails_only_its_rows(client, write_flow, model, indexes, error, expected_type):
    model.respond = fail_rows(indexes, 403, error)
    batch = client.batch(write_flow(ECHO_FLOW), make_rows(10), concurrency=1)
    assert (batch.status, batch.failed, batch.completed) == ("failed", len(indexes), 10 - len(indexes))
    assert {row.error.type for row in client.batch_rows(batch.id) if row.error} == {expected_type}


@pytest.mark.parametrize(
    ("error", "failed_count"),
    [
        ({"message": "You have reached your specified API usage limits."}, 0),
        ({"message": "This organization has been disabled."}, 2),
        ({"message": "Blocked", "code": "content_filter"}, 4),
    ],
)
def test_persistent_400_pauses_batch(client, write_flow, model, error, failed_count):
    model.respond = lambda request: "OK" if request.number < 2 else ScriptedResponse(status=400, body={"error": error})
    batch = client.batch(write_flow(ECHO_FLOW), make_rows(12), concurrency=1)
    assert (batch.status, batch.failed, error["message"] in batch.message) == ("paused", failed_count, True)
    model.respond = lambda request: "OK"
    assert client.resume_batch(batch.id).completed == 12 - failed_count


def test_row_error_streak_pauses_batch_once(shared_home, write_flow, model):
    def respond(request):
        is_bad_row = request.prompt.isdigit() and int(request.prompt) < 14
        return ScriptedResponse(f"Invalid image (request req_{request.number}a)", status=400) if is_bad_row else "OK"

    model.respond = respond
    with perdure.Client(home=shared_home) as first_client:
        batch = first_client.batch(write_flow(ECHO_FLOW), make_rows(16), concurrency=1)
    assert (batch.status, batch.failed, "5 consecutive calls" in batch.message) == ("paused", 4, True)
    with perdure.Client(home=shared_home) as second_client:
        batch = second_client.resume_batch(batch.id)
    assert (batch.status, batch.failed, batch.completed) == ("failed", 14, 2)


def test_probe_counts_towards_usage_and_budget(client, write_flow, model):
    model.script(ScriptedResponse(status=500), ScriptedResponse("OK", usage=(900, 100)))
    batch = client.batch(write_flow(ECHO_FLOW), make_rows(3), concurrency=1, max_tokens=1000)
    assert model.prompts[1] == "Reply with the word OK."
    assert (batch.status, batch.failed, batch.usage.total_tokens) == ("paused", 1, 1000)


def test_budget_enforced_when_display_writes_are_lost(client, write_flow, model, monkeypatch):
    schedule_write = Database.schedule_write
    monkeypatch.setattr(
        Database, "schedule_write", lambda database, writes=(), **options: schedule_write(database, **options)
    )
    batch = client.batch(write_flow(ECHO_FLOW), make_rows(10), max_tokens=40)
    assert (batch.status, batch.usage.total_tokens) == ("paused", 45)


@pytest.mark.parametrize(
    ("nodes", "expected_type"),
    [
        ("{say: {type: llm, model: lab, prompt: 'row {{ inputs.index }}', schema: {type: object}}}", "invalid_output"),
        ("{say: {type: llm, model: lab, prompt: text}, parse: {type: set, value: '{{ say.text | int }}'}}", "template"),
        ("{send: {type: http, method: POST, url: 'URL/{{ inputs.index }}'}}", "http"),
    ],
)
def test_failed_row_streak_pauses_batch_once(shared_home, write_flow, nodes, expected_type):
    with run_web_server(lambda request: (404, {}, b"")) as server:
        flow = write_flow(f"inputs: {{index: {{type: integer}}}}\nnodes: {nodes.replace('URL', server.url)}")
        with perdure.Client(home=shared_home) as first_client:
            batch = first_client.batch(flow, make_rows(14), concurrency=1)
        assert (batch.status, batch.failed, "5 consecutive rows" in batch.message) == ("paused", 5, True)
        with perdure.Client(home=shared_home) as second_client:
            assert second_client.resume_batch(batch.id).failed == 14
            assert {row.error.type for row in second_client.batch_rows(batch.id)} == {expected_type}
    assert len(server.requests) == (14 if expected_type == "http" else 0)


def test_interleaved_failures_do_not_pause_batch(client, write_flow, model):
    model.respond = lambda request: "{}" if request.prompt.isdigit() and int(request.prompt) % 4 == 0 else "prose"
    flow = write_flow(ECHO_FLOW.replace("retries: 0", "schema: {type: object}"))
    batch = client.batch(flow, make_rows(12), concurrency=1)
    assert (batch.status, batch.failed, batch.completed) == ("failed", 9, 3)


@pytest.mark.parametrize(("successful_rows", "is_streak"), [((0, 4, 8), False), ((0, 1, 2), True)])
def test_failure_streak_follows_start_order_not_completion_order(successful_rows, is_streak):
    """All rows start together, and those that fail are retried, so they finish last."""
    detector = outage_detector.OutageDetector()
    request = SimpleNamespace(config=SimpleNamespace(model="lab/small"))
    site = SimpleNamespace(planned_node=PlannedNode(ref="say", type="llm"))
    steps = []
    for row in range(10):
        run = RunInfo(id=f"batch:{row}", snapshot="")
        step_input = StepInput(path="say", ref="say", run=run)
        steps.append(SimpleNamespace(run=run, path="say", input=step_input, site=site, started_at=100))
        detector.record_start(steps[row], 1 + row)
    for row in successful_rows:
        detector.record_success(steps[row], request, 1 + row)
    failure = Failure(type="invalid_output", message="not JSON")
    reasons = [
        asyncio.run(detector.find_pause_reason(step, request, failure, None))
        for row, step in enumerate(steps)
        if row not in successful_rows
    ]
    assert any(reasons) == is_streak


def test_resume_in_same_process_does_not_pause_again(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse("cut", finish="length")
    batch = client.batch(write_flow(ECHO_FLOW), make_rows(14), concurrency=1)
    assert batch.status == "paused"
    assert client.resume_batch(batch.id).failed == 14


def test_streak_at_end_of_batch_does_not_pause_retry(client, write_flow, model):
    batch = client.batch(
        write_flow(ECHO_FLOW.replace("retries: 0", "schema: {type: object}")), make_rows(5), concurrency=1
    )
    assert batch.failed == 5
    model.respond = lambda request: "{}"
    assert client.resume_batch(batch.id, retry_failed=True).completed == 5
