"""`retry`: which runs it selects, how it limits its load, and that it starts nothing twice."""

import asyncio
import threading
import uuid
from datetime import timedelta
from unittest.mock import AsyncMock

import pytest

import perdure
from perdure.recovery import retry_attempt, retry_breaker, retry_executor
from perdure.recovery.retry_planner import RetryFilter
from perdure_worker.temporal.gateway import WorkflowGateway
from support.api_server import ApiServer, assert_rejected
from support.commands import Command, run_cli
from support.flows import wait_until
from support.limited_provider import LimitedProvider
from support.model_server import ScriptedResponse

DRAFT_AND_REVIEW = """
    inputs: {n: {type: integer}}
    nodes:
      draft: {type: llm, model: lab, prompt: "draft {{ inputs.n }}"}
      review: {type: llm, model: lab, prompt: "review {{ draft.text }}", retry_interval: 0.01}
    """
ASK = """
    inputs: {n: {type: integer, default: 0}}
    nodes:
      ask: {type: llm, model: lab, prompt: "review {{ inputs.n }}"}
    """


@pytest.fixture
def name():
    """Return a flow name that selects only this test's runs in the shared store."""
    return f"retry_{uuid.uuid4().hex[:8]}"


@pytest.fixture
def provider(model):
    """Return a provider that rejects the key until `outage_status` is cleared."""
    provider = LimitedProvider(model, concurrency=3, requests_per_second=100, latency_seconds=0.15)
    provider.outage_status = 401
    return provider


def create_runs(client, flow, numbers, expected_status, **options):
    run_ids = [client.start(flow, {"n": number}, **options) for number in numbers]
    assert {client.wait(run_id).status for run_id in run_ids} == {expected_status}
    return run_ids


def get_nonzero_counts(counts):
    return {status: count for status, count in counts.items() if count}


def test_retry_after_outage_recovers_every_run_and_pays_once(client, write_flow, provider, name):
    flow = write_flow(DRAFT_AND_REVIEW, f"{name}.yaml")
    paused_ids = create_runs(client, flow, range(6), "paused")
    failed_ids = create_runs(client, flow, range(6, 12), "failed", on_error="interrupt")
    provider.outage_status = None
    provider.is_limited = True

    plan = client.retry(flow=name, dry_run=True)
    actions = dict.fromkeys(paused_ids, "resume") | dict.fromkeys(failed_ids, "rerun")
    assert {item.id: item.action for item in plan.items} == actions
    assert (plan.status, len(provider.paid_prompts)) == ("planned", 12)

    record = client.retry(flow=name, since=timedelta(hours=1), error="auth")
    assert (record.status, get_nonzero_counts(record.counts)) == ("finished", {"completed": 12})
    assert list(provider.paid_prompts.values()) == [1] * 24
    assert provider.rejected_count <= 3
    assert {run.origin or run.id for run in client.runs(flow=name, status="completed")} == set(actions)
    assert client.retry(flow=name).items == []


def test_retry_with_persistent_error_stops_early_and_can_be_repeated(client, write_flow, model, provider, name):
    create_runs(client, write_flow(ASK, f"{name}.yaml"), range(8), "failed")
    record = client.retry(flow=name)
    assert (record.status, get_nonzero_counts(record.counts)) == ("stopped", {"failed": 5, "pending": 3})
    assert "the auth error persists" in record.messages[0]

    provider.outage_status = None
    model.peak = 0
    model.respond = lambda request: ScriptedResponse("ok", delay_seconds=0.05)
    assert client.retry(flow=name, concurrency=2).counts["completed"] == 8
    assert model.peak <= 2
    assert len(client.runs(flow=name, status="completed")) == 8


def test_retry_during_outage_reports_it_and_completes_when_it_ends(client, write_flow, provider, name, monkeypatch):
    monkeypatch.setattr(retry_attempt, "SLOT_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(retry_breaker, "MAX_STALLED_RUNS", 1)
    create_runs(client, write_flow(DRAFT_AND_REVIEW, f"{name}.yaml"), range(3), "paused")
    provider.outage_status = 503

    async def retry_during_outage():
        async with perdure.AsyncClient() as async_client:
            job = await (await async_client.get_components()).retries.create_job(RetryFilter(name), None)
            task = asyncio.create_task(job.run())
            await asyncio.to_thread(wait_until, lambda: job.build_record().messages)
            blocked_record = job.build_record()
            provider.outage_status = None
            await task
            return blocked_record, job.build_record()

    blocked_record, record = asyncio.run(retry_during_outage())
    assert "waiting for an outage to end" in blocked_record.messages[0]
    assert (record.counts["completed"], record.messages) == (3, [])


def test_retry_rate_limited_rerun_is_tried_again(client, write_flow, model, name):
    model.script(ScriptedResponse(status=503), ScriptedResponse(status=429))
    flow = write_flow("nodes: {ask: {type: llm, model: lab, prompt: hello, retries: 0}}", f"{name}.yaml")
    origin = client.run(flow, id=name.ljust(200, "x"))
    (item,) = client.retry(flow=name).items
    assert (item.id, item.status) == (origin.id, "completed")
    assert client.show(client.show(item.rerun).origin).origin == origin.id


def test_retry_killed_and_then_run_in_two_processes_starts_nothing_twice(write_flow, model, provider, name):
    flow = write_flow(DRAFT_AND_REVIEW, f"{name}.yaml")
    with perdure.Client() as client:
        for number in range(6):
            client.run(flow, {"n": number}, on_error="interrupt" if number % 2 else None)
    provider.outage_status = None
    request_count = len(model.requests)
    never_set = threading.Event()
    model.script("first", *[ScriptedResponse(resume_event=never_set)] * 2)
    with Command("retry", "--flow-name", name):
        model.wait(request_count + 3)

    arguments = ("retry", "--flow-name", name, "--error", "auth", "--json")
    with Command(*arguments) as first, Command(*arguments) as second:
        assert (first.wait().status, second.wait().status) == (0, 0), first.stderr + second.stderr
    assert sum(item["action"] == "continue" for item in first.json["items"] + second.json["items"]) >= 2
    assert list(provider.paid_prompts.values()) == [1] * 11
    with perdure.Client() as client:
        assert sorted(run.status for run in client.runs(flow=name)) == ["completed"] * 6 + ["failed"] * 3


def test_retry_continues_rerun_that_was_stored_but_never_started(client, write_flow, provider, name, monkeypatch):
    create_runs(client, write_flow(DRAFT_AND_REVIEW, f"{name}.yaml"), [1], "failed", on_error="interrupt")
    provider.outage_status = None
    with monkeypatch.context() as patch, perdure.Client() as failing_client:
        patch.setattr(WorkflowGateway, "start_run", AsyncMock(side_effect=perdure.SetupError("no connection")))
        assert [item.message for item in failing_client.retry(flow=name).items] == ["no connection"]

    assert [(item.action, item.status) for item in client.retry(flow=name).items] == [("continue", "completed")]
    assert provider.paid_prompts == {"draft 1": 1, "review draft 1": 1}


def test_retry_leaves_work_that_was_rerun_by_hand(client, write_flow, provider, name):
    (origin_id,) = create_runs(client, write_flow(ASK, f"{name}.yaml"), [1], "failed")
    superseded = client.rerun(origin_id)
    with_other_inputs = client.rerun(origin_id, inputs={"n": 2})
    provider.outage_status = None
    completed = client.rerun(origin_id)

    items = client.retry(flow=name).items
    assert [(item.id, item.status) for item in items] == [
        (superseded.id, "skipped"),
        (with_other_inputs.id, "completed"),
    ]
    assert completed.id in items[0].message
    assert provider.paid_prompts == {"review 1": 1, "review 2": 1}


def test_retry_after_prune_neither_repeats_nor_misses_a_run(client, write_flow, provider, name):
    flow = write_flow(ASK, f"{name}.yaml")
    (kept_id,) = create_runs(client, flow, [1], "failed")
    provider.outage_status = None
    client.rerun(kept_id, flow=write_flow(ASK, f"{name}_renamed.yaml"))
    assert client.prune(timedelta(0), flow=f"{name}_renamed").runs == 1
    assert client.retry(flow=name).items == []

    provider.outage_status = 401
    create_runs(client, flow, [2], "failed", id=name)
    provider.outage_status = None
    client.rerun(name, flow=write_flow(ASK, f"{name}_renamed.yaml"))
    assert client.prune(timedelta(0), flow=name).runs == 2
    provider.outage_status = 401
    create_runs(client, flow, [3], "failed", id=name)
    provider.outage_status = None
    assert [(item.id, item.status) for item in client.retry(flow=name).items] == [(name, "completed")]


def test_retry_reruns_only_the_latest_turn_of_a_thread(client, write_flow, provider, name):
    flow = write_flow(ASK, f"{name}.yaml")
    turn_ids = [client.run(flow, {"n": number}, thread=name).id for number in range(2)]
    provider.outage_status = None
    items = client.retry(flow=name).items
    assert [(item.id, item.status) for item in items] == [(turn_ids[0], "skipped"), (turn_ids[1], "completed")]
    assert provider.paid_prompts == {"review 1": 1}


def test_retry_waiting_sleeping_and_long_runs_block_no_other(client, write_flow, model, provider, name, monkeypatch):
    monkeypatch.setattr(retry_executor, "SLEEP_CHECK_SECONDS", 0.05)
    monkeypatch.setattr(retry_attempt, "SLOT_TIMEOUT_SECONDS", 0.3)
    flow = write_flow(
        ASK
        + """  confirm: {type: approval, message: Continue, after: [ask], when: inputs.n == 1}
      delay: {type: sleep, seconds: 3600, after: [ask], when: inputs.n == 2}
    """,
        f"{name}.yaml",
    )
    for number in range(4):
        client.run(flow, {"n": number})
    provider.outage_status = None
    response_event = threading.Event()
    model.script(ScriptedResponse(resume_event=response_event))

    def end_blocked_runs():
        wait_until(lambda: client.runs(flow=name, status="completed"))
        sleeping_id = client.runs(flow=name, status="running")[0].id
        client.request_cancel(sleeping_id)
        response_event.set()

    thread = threading.Thread(target=end_blocked_runs)
    thread.start()
    record = client.retry(flow=name, concurrency=2)
    thread.join()
    assert [item.status for item in record.items] == ["completed", "waiting", "cancelled", "completed"]


def test_retry_resumes_paused_batch_and_reports_failed_rows(client, write_flow, provider, name, tmp_path):
    flow = write_flow(DRAFT_AND_REVIEW, f"{name}.yaml")
    paused = client.batch(flow, [{"n": 1}, {"n": 2}], tmp_path / "results.jsonl", concurrency=1)
    failed = client.batch(write_flow("nodes: {stop: {type: fail, message: Bad, error_type: auth}}", flow.name), [{}])
    assert (paused.status, failed.status) == ("paused", "failed")
    provider.outage_status = None
    assert client.retry(flow=name, error="timeout").items == []

    items = client.retry(flow=name, error="auth", since=timedelta(hours=1)).items
    assert [(item.id, item.status) for item in items] == [(paused.id, "completed"), (failed.id, "skipped")]
    assert f"perdure resume {failed.id} --retry-failed" in items[1].message
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 2


def test_retry_run_paused_by_a_person_matches_no_error(client, write_flow, name):
    run_id = client.start(write_flow("nodes: {confirm: {type: approval, message: Continue}}", f"{name}.yaml"))
    client.wait(run_id)
    client.pause(run_id, "maintenance")
    assert client.retry(flow=name, error="auth").items == []
    assert client.retry(flow=name, status="failed").items == []
    assert [item.message for item in client.retry(flow=name, dry_run=True).items] == ["maintenance"]
    assert [item.status for item in client.retry(flow=name).items] == ["waiting"]


def test_retry_command_reports_run_with_missing_key_and_continues(client, write_flow, model, name, monkeypatch):
    model.script(ScriptedResponse(status=401), ScriptedResponse(status=401))
    monkeypatch.setenv("RETRY_TEST_KEY", "secret-value")
    providers = f"providers: {{lab: {{base_url: '{model.url}', api_key_env: RETRY_TEST_KEY}}}}"
    keyed_id = client.run(write_flow(ASK + providers, f"keyed/{name}.yaml")).id
    client.run(write_flow(ASK, f"{name}.yaml"))
    monkeypatch.delenv("RETRY_TEST_KEY")

    command = run_cli("retry", "--flow-name", name)
    assert command.status == 1
    assert "Finished: 1 completed, 1 could not be retried" in command.stderr
    assert keyed_id in command.stderr
    assert "RETRY_TEST_KEY" in command.stderr


def test_retry_filter_that_matches_nothing_suggests_closest_name(client, write_flow, provider, name):
    create_runs(client, write_flow(ASK, f"{name}.yaml"), [1], "failed")
    assert f"did you mean '{name}'" in client.retry(flow=f"{name}x").messages[0]
    assert "did you mean 'auth'" in client.retry(flow=name, error="auht").messages[0]
    assert "the others have auth" in client.retry(flow=name, error="quota").messages[0]
    for options in ({"concurrency": 0}, {"flow": ""}, {"status": "completed"}):
        with pytest.raises(perdure.UsageError, match=next(iter(options))):
            client.retry(**options)


def test_retry_route_continues_in_server_and_respects_scope(client, write_flow, model, provider, name, tmp_path):
    served_ids = create_runs(client, write_flow(ASK, f"served/{name}.yaml"), range(2), "failed")
    create_runs(client, write_flow(ASK, f"other/{name}.yaml"), [2], "failed")
    provider.outage_status = None
    response_event = threading.Event()
    model.script(ScriptedResponse(resume_event=response_event))
    with ApiServer(tmp_path / "served") as server:
        assert_rejected(server.http.post("/api/retries", json={"since": "soon"}), 422, "since")
        plan = server.http.post("/api/retries", json={"dry_run": True})
        assert (plan.status_code, [item["id"] for item in plan.json()["items"]]) == (200, served_ids)

        first = server.http.post("/api/retries", json={})
        assert (first.status_code, first.json()["status"]) == (202, "running")
        path = f"/api/retries/{first.json()['id']}"
        assert server.http.post("/api/retries", json={}).json()["id"] == first.json()["id"]
        server.http.post(f"{path}/stop")
        response_event.set()
        wait_until(lambda: server.http.get(path).json()["status"] == "stopped")
        assert get_nonzero_counts(server.http.get(path).json()["counts"]) == {"completed": 1, "pending": 1}

        server.http.post("/api/retries", json={})
        wait_until(lambda: server.http.get("/api/retries").json()[0]["status"] == "finished")
        assert provider.paid_prompts == {"review 1": 1}
        assert_rejected(server.http.get("/api/retries/unknown"), 404)
