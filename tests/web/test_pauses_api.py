"""The routes that pause, resume and skip, and paused runs in the other routes."""

import threading
import uuid

import pytest

from support.api_server import assert_rejected
from support.model_server import ScriptedResponse

FLOW_TEMPLATE = """
    inputs: {text: {type: string, default: hello}}
    nodes:
      first: {type: llm, model: lab, prompt: %s}
      second: {type: llm, model: lab, after: [first], prompt: "%s"}
    outputs: {text: "{{ second.text }}"}
"""
FLOW = FLOW_TEMPLATE % ("first", "{{ inputs.text }}")
BAD_REQUEST = ScriptedResponse(status=400)


@pytest.fixture
def paused_url(api_server, add_flow, model_server):
    """The URL of a run of `FLOW` that is paused at `second`."""
    add_flow("pausing.yaml", FLOW)
    model_server.script("done", BAD_REQUEST)
    record = api_server.run("pausing", on_error="pause")
    assert (record["status"], record["failed_steps"]) == ("paused", ["second"])
    return f"/api/runs/{record['id']}"


def post_and_wait(http, url, body=None, key=None):
    headers = {"Idempotency-Key": key} if key else {}
    return http.post(url, params={"wait": True}, json=body, headers=headers).raise_for_status().json()


def test_resume_on_current_flow_rejects_invalid_edits(api_server, http, add_flow, model_server, paused_url):
    add_flow("pausing.yaml", "nodes: {first: {type: llm, promt: x}}")
    assert "pausing.yaml:1" in assert_rejected(http.post(f"{paused_url}/resume", json={"current_flow": True}), 409)
    add_flow("pausing.yaml", FLOW_TEMPLATE % ("changed", "edited"))
    assert "first" in assert_rejected(http.post(f"{paused_url}/resume", json={"current_flow": True}), 409)
    assert_rejected(http.post(f"{paused_url}/resume", json={"flow": "../other.yaml"}), 422, "flow")
    assert http.get(paused_url).json()["status"] == "paused"

    add_flow("pausing.yaml", FLOW_TEMPLATE % ("first", "edited"))
    record = post_and_wait(http, f"{paused_url}/resume", {"current_flow": True})
    assert (record["outputs"], model_server.prompts) == ({"text": "edited"}, ["first", "hello", "edited"])
    run_events = [event["type"] for event in api_server.events(record["id"]) if event["type"].startswith("run_")]
    assert run_events == ["run_paused", "run_resumed", "run_finished"]


def test_retried_resume_does_not_end_later_pause(http, model_server, paused_url):
    model_server.script(BAD_REQUEST)
    key = uuid.uuid4().hex
    assert [post_and_wait(http, f"{paused_url}/resume", key=key)["status"] for _ in range(2)] == ["paused"] * 2
    assert len(model_server.requests) == 3
    assert post_and_wait(http, f"{paused_url}/resume")["status"] == "completed"


def test_skip_validates_output_and_accepts_retry(api_server, http, paused_url):
    url = f"{paused_url}/skip"
    assert "second" in http.post(url, json={"node": "first"}).json()["error"]["message"]
    assert_rejected(http.post(url, json={"node": "second", "output": {"text": 1}}), 422, "output.text")
    url_output = {"context": [{"type": "url", "url": api_server.url}]}
    assert_rejected(http.post(url, json={"node": "second", "output": url_output}), 422, "output.context.0")
    body = {"node": "second", "output": {"text": "given"}}
    key = uuid.uuid4().hex
    assert [post_and_wait(http, url, body, key)["outputs"] for _ in range(2)] == [{"text": "given"}] * 2
    assert_rejected(http.post(url, json=body), 409)


def test_list_runs_filters_by_age_and_error_type(http, paused_url):
    def is_listed(**parameters):
        runs = http.get("/api/runs", params=parameters).raise_for_status().json()["runs"]
        return any(paused_url.endswith(run["id"]) for run in runs)

    assert is_listed(status="paused", since="1h", error="bad_request")
    assert not is_listed(error="auth")
    assert not is_listed(since="0s")
    assert "30d" in assert_rejected(http.get("/api/runs?since=5m"), 422, "since")


def test_paused_run_of_unserved_flow_not_found(api_server, http, paused_url):
    (api_server.directory / "pausing.yaml").unlink()
    for operation, body in {"pause": {}, "resume": {}, "skip": {"node": "second"}}.items():
        assert_rejected(http.post(f"{paused_url}/{operation}", json=body), 404)


def test_retried_pause_does_not_pause_resumed_run(api_server, http, add_flow, model_server):
    add_flow("pausing.yaml", FLOW)
    resume_events = [threading.Event(), threading.Event()]
    model_server.script(*(ScriptedResponse("done", resume_event=event) for event in resume_events))
    url = f"/api/runs/{api_server.run('pausing', wait=False)['id']}"
    model_server.wait(1)
    key = uuid.uuid4().hex
    http.post(f"{url}/pause", json={"reason": "checking"}, headers={"Idempotency-Key": key}).raise_for_status()
    resume_events[0].set()
    record = post_and_wait(http, f"{url}/pause", {"reason": "checking"}, key)
    assert (record["status"], record["reason"], len(model_server.requests)) == ("paused", "checking", 1)

    http.post(f"{url}/resume").raise_for_status()
    model_server.wait(2)
    http.post(f"{url}/pause", json={"reason": "checking"}, headers={"Idempotency-Key": key}).raise_for_status()
    resume_events[1].set()
    assert post_and_wait(http, f"{url}/pause", {"reason": "checking"}, key)["status"] == "completed"
    assert_rejected(http.post(f"{url}/pause"), 409)


def test_batch_lists_paused_rows_and_resumes_them(http, add_flow, model_server, monkeypatch):
    add_flow("pausing.yaml", FLOW)
    monkeypatch.setattr(model_server, "respond", lambda request: BAD_REQUEST if request.prompt == "bad" else "done")
    body = {"flow": "pausing", "rows": [{"text": "good"}, {"text": "bad"}], "on_error": "pause"}
    batch = post_and_wait(http, "/api/batches", body)
    url = f"/api/batches/{batch['id']}"
    assert (batch["status"], batch["completed"], batch["paused"]) == ("paused", 1, 1)
    assert [row["row"] for row in http.get(f"{url}/rows?status=paused").json()["rows"]] == [2]
    assert post_and_wait(http, f"{url}/pause", {"reason": "checking"})["status"] == "paused"
    assert http.get("/api/batches?unfinished=true&limit=1").json()[0]["id"] == batch["id"]

    add_flow("pausing.yaml", FLOW_TEMPLATE % ("first", "edited"))
    assert post_and_wait(http, f"{url}/resume", {"current_flow": True})["completed"] == 2
    assert sorted(model_server.prompts) == ["bad", "edited", "first", "first", "good"]
    assert batch["id"] not in http.get("/api/batches?unfinished=true").text
