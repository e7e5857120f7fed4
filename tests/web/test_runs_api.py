import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.api_server import assert_rejected
from support.flows import wait_until
from support.model_server import ScriptedResponse


def get_flows_by_file(http):
    return {flow["file"]: flow for flow in http.get("/api/flows").json()}


def test_get_flow_details(http):
    echo = http.get("/api/flows/echo").json()
    assert (echo["description"], echo["outputs"], echo["chat"]) == ("Says it back.", ["text"], None)
    assert echo["inputs"]["text"] == {"type": "string"}
    assert [node["id"] for node in echo["graph"]["nodes"]] == ["say"]
    assert get_flows_by_file(http)["bot.yaml"]["chat"] == {"message": "message", "reply": "reply", "speakers": ["say"]}
    assert "did you mean 'echo'" in assert_rejected(http.get("/api/flows/ecko"), 404)


def test_flow_edit_applies_to_new_runs_only(api_server, http, add_flow):
    add_flow("live.yaml", "nodes: {first: {type: set, value: 1}}")
    run_id = api_server.run("live")["id"]

    add_flow("live.yaml", "nodes: {first: {type: sett}}")
    (validation_error,) = get_flows_by_file(http)["live.yaml"]["faults"]
    assert (validation_error["file"], validation_error["line"], validation_error["field"]) == (
        "live.yaml",
        1,
        "nodes.first.type",
    )
    assert "live.yaml:1" in assert_rejected(http.post("/api/runs", json={"flow": "live"}), 409)
    assert http.get(f"/api/runs/{run_id}").json()["status"] == "completed"

    add_flow("live.yaml", "nodes: {second: {type: set, value: 2}}")
    assert list(api_server.run("live")["nodes"]) == ["second"]
    assert [node["id"] for node in http.get(f"/api/runs/{run_id}/graph").json()["nodes"]] == ["first"]
    assert list(http.post(f"/api/runs/{run_id}/rerun?wait=true").json()["nodes"]) == ["second"]


def test_prompt_file_edit_applies_to_next_run(api_server, add_flow, tmp_path):
    prompt = api_server.directory / "prompt.md"
    add_flow("prompted.yaml", "nodes: {a: {type: llm, model: lab, prompt: {file: prompt.md}}}")
    for text in ("old", "new"):
        prompt.write_text(text)
        assert api_server.run("prompted")["nodes"]["a"]["output"]["text"] == text


def test_only_top_level_flow_files_are_served(http, add_flow):
    original_flows = get_flows_by_file(http)
    add_flow("private/inner.yaml", "nodes: {a: {type: set, value: 1}}")
    add_flow("compose.yaml", "services: {nodes: {}}")
    add_flow("echo.cases.yaml", "nodes: {}")
    assert get_flows_by_file(http) == original_flows
    for name in ("inner", "private/inner.yaml", "echo.yaml"):
        assert_rejected(http.post("/api/runs", json={"flow": name}), 404)


def test_duplicate_flow_name_keeps_original_served(api_server, http, add_flow):
    add_flow("a copy.yaml", "name: echo\nnodes: {a: {type: set, value: 1}}")
    assert "same name" in get_flows_by_file(http)["a copy.yaml"]["faults"][0]["message"]
    assert api_server.run("echo", {"text": "mine"})["outputs"] == {"text": "mine"}


def test_get_run_details(api_server, http):
    record = api_server.run("echo", {"text": "a\0b"})
    run_path = f"/api/runs/{record['id']}"
    assert record["outputs"] == {"text": "a\0b"}
    assert http.get(run_path).json() == record
    assert (
        http.get(f"{run_path}/steps").json()["say"]
        == http.get(f"{run_path}/step?node=say").json()
        == record["nodes"]["say"]
    )
    assert http.get(f"{run_path}/steps?outputs=false").json()["say"]["output"] is None
    assert http.get(f"{run_path}/calls?node=say").json()[0]["request"]["messages"][0]["content"] == "a\0b"
    assert http.get(f"{run_path}/temporal").json()["url"].partition("?")[0].endswith(record["id"])


def test_repeated_run_id_starts_one_run(api_server, http, model_server):
    with ThreadPoolExecutor(8) as pool:
        records = list(pool.map(lambda _: api_server.run("echo", {"text": "once"}, id="once"), range(8)))
    assert [record["outputs"] for record in records] == [{"text": "once"}] * 8
    body = {"flow": "echo", "id": "once", "inputs": {"text": "once"}}
    assert http.post("/api/runs", json=body).status_code == 200
    assert "other inputs" in assert_rejected(http.post("/api/runs", json={**body, "inputs": {"text": "twice"}}), 409)
    assert model_server.prompts == ["once"]


def test_list_runs_pagination_and_filters(api_server, http, add_flow):
    add_flow("pages.yaml", "nodes: {a: {type: set, value: 1}}")
    ids = [api_server.run("pages")["id"] for _ in range(4)][::-1]
    first = http.get("/api/runs?flow=pages&limit=2").json()
    second = http.get("/api/runs", params={"flow": "pages", "limit": 2, "before": first["next"]}).json()
    assert [run_id["id"] for run_id in first["runs"] + second["runs"]] == ids
    assert second["next"] is None
    assert http.get("/api/runs?flow=pages&status=failed").json()["runs"] == []


def test_event_stream_resumes_from_last_event_id(api_server, model_server):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("one two three", resume_event=resume_event, pause_after_fragments=1))
    run_id = api_server.run("echo", {"text": "go"}, wait=False)["id"]
    with closing(api_server.events(run_id)) as events:
        first_text_event = next(event for event in events if event["type"] == "text")
    resume_event.set()
    remaining_events = list(api_server.events(run_id, **{"last-event-id": str(first_text_event["id"])}))
    assert first_text_event["text"] + "".join(event["text"] for event in remaining_events) == "one two three"
    assert (remaining_events[-1]["type"], remaining_events[-1]["data"]["status"]) == ("run_finished", "completed")
    assert list(api_server.events(run_id, **{"last-event-id": str(remaining_events[-1]["id"])})) == []


def test_concurrent_watchers_receive_same_events(api_server, model_server):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("a b c", resume_event=resume_event))
    run_id = api_server.run("echo", {"text": "go"}, wait=False)["id"]
    watchers = [api_server.events(run_id) for _ in range(100)]
    first_events = [next(watcher) for watcher in watchers]
    resume_event.set()
    events_by_watcher = [[first, *watcher] for first, watcher in zip(first_events, watchers, strict=True)]
    assert events_by_watcher == [list(api_server.events(run_id))] * 100


def test_request_list_validate_and_approve(api_server, http):
    (request,) = api_server.run("ask")["requests"]
    run_id = request["run"]
    open_requests = http.get("/api/requests").json()
    assert [
        (open_request["flow"], open_request["message"])
        for open_request in open_requests
        if open_request["run"] == run_id
    ] == [("ask", "Send draft?")]
    assert "integer" in assert_rejected(http.post(f"/api/runs/{run_id}/approve", json={"data": "seven"}), 422, "data")
    assert http.post(f"/api/runs/{run_id}/approve?wait=true", json={"data": 7}).json()["outputs"] == {"answer": 7}
    assert_rejected(http.post(f"/api/runs/{run_id}/reject", json={"request": request["id"]}), 409)


def test_rerun_after_rejection_reuses_model_call(api_server, http, model_server):
    run_id = api_server.run("ask")["id"]
    assert http.post(f"/api/runs/{run_id}/reject?wait=true").json()["error"]["type"] == "rejected"
    rerun = http.post(f"/api/runs/{run_id}/rerun?wait=true", json={"from_node": "review"}).json()
    assert (rerun["status"], rerun["origin"], model_server.prompts) == ("waiting", run_id, ["draft"])
    assert http.post(f"/api/runs/{rerun['id']}/cancel?wait=true").json()["status"] == "cancelled"


def test_cancel_closes_model_request(api_server, http, model_server):
    model_server.script(ScriptedResponse("never", resume_event=threading.Event()))
    run_id = api_server.run("echo", {"text": "go"}, wait=False)["id"]
    wait_until(lambda: model_server.requests)
    assert http.post(f"/api/runs/{run_id}/cancel?wait=true").json()["status"] == "cancelled"
    wait_until(lambda: model_server.requests[0].client_disconnected)


def test_budget_paused_run_resumes_with_higher_limit(api_server, http, add_flow):
    add_flow(
        "two.yaml", "nodes: {a: {type: llm, model: lab, prompt: a}, b: {type: llm, model: lab, prompt: b, after: a}}"
    )
    paused_run = api_server.run("two", max_tokens=5)
    assert [request["kind"] for request in paused_run["requests"]] == ["budget"]
    record = http.post(f"/api/runs/{paused_run['id']}/resume?wait=true", json={"max_tokens": 9999}).json()
    assert record["status"] == "completed"


def test_thread_list_get_and_delete(api_server, http, model_server):
    for text in ("first", "second"):
        api_server.run("bot", {"message": text}, thread="talk")
    assert [message["content"] for message in model_server.requests[1].messages] == ["first", "first", "second"]
    assert {thread["id"]: thread["turns"] for thread in http.get("/api/threads?flow=bot").json()}["talk"] == 2
    assert len(http.get("/api/threads/talk").json()["turns"]) == 2
    assert http.delete("/api/threads/talk").status_code == 204
    assert "talk" not in [thread["id"] for thread in http.get("/api/threads").json()]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "flow"),
        ([], "body"),
        ({"flow": "echo"}, "inputs.text"),
        ({"flow": "echo\0"}, "flow"),
        ({"flow": "echo", "inputs": {"text": 1}}, "inputs.text"),
        ({"flow": "echo", "inputs": {"text": "a", "txet": "a"}}, "inputs.txet"),
        ({"flow": "echo", "inputs": "text"}, "inputs"),
        ({"flow": "echo", "id": "../x"}, "id"),
        ({"flow": "echo", "id": "a\n"}, "id"),
        ({"flow": "echo", "id": "a" * 201}, "id"),
        ({"flow": "echo", "thread": "a\0"}, "thread"),
        ({"flow": "echo", "max_cost": -1}, "max_cost"),
        ({"flow": "echo", "max_tokens": True}, "max_tokens"),
        ({"flow": "echo", "model": "lab/large"}, "model"),
        ({"flow": "echo", "providers": {}}, "providers"),
    ],
)
def test_invalid_body_error_names_field(http, model_server, body, field):
    assert_rejected(http.post("/api/runs", json=body), 422, field)
    assert model_server.requests == []


@pytest.mark.parametrize("query", ["limit=0", "status=done", "staus=failed", "flow=a%00"])
def test_invalid_query_error_names_field(http, query):
    assert_rejected(http.get(f"/api/runs?{query}"), 422, query.partition("=")[0])
