"""A token that is limited to some flows. Every name and id of the flows that it must not see contains "classified"."""

import base64
import json
import re
import sqlite3
import uuid
from contextlib import closing
from datetime import timedelta

import pytest

from perdure_store.engine import SQLITE_FILE_NAME
from support.api_server import assert_rejected
from support.flows import wait_until
from support.web_server import run_web_server

VISIBLE_FLOWS = ["public", "ask"]
READER_FLOW = """
    inputs: {paper: {type: object}, scan: {type: file, default: null}}
    nodes: {say: {type: llm, model: lab, prompt: Summarise, attachments: ["{{ inputs.paper }}", "{{ inputs.scan }}"]}}
"""
# The bodies and queries without which an operation would be rejected before it looks for its subject.
REQUIRED_BODIES = {
    "skip": {"node": "review"},
    "signal": {"node": "review"},
    "restore": {"version": 1},
    "backfill": {"start": "2024-01-01T00:00:00", "end": "2024-01-02T00:00:00"},
    "versions": {},
    "optimise": {},
}
REQUIRED_QUERIES = {"step": {"node": "review"}, "calls": {"node": "review"}}
OPERATIONS_WITHOUT_FLOW = re.compile(r"/(hooks|callbacks)/.*|/healthz|/readyz|/api/session|/api/prompts/templates.*")


@pytest.fixture(scope="module")
def hidden_paths(api_server, client):
    """Create one of each resource in the hidden flows, and return the values for each path prefix's parameters."""
    http = api_server.http
    file = http.post("/api/files?name=classified.txt", content="classified content").json()
    api_server.run("classified", {"message": "classified", "paper": file}, thread="classified-thread")
    run = api_server.run("classified-ask", id="classified-run")
    batch = {"flow": "classified-ask", "rows": [{}], "id": "classified-batch"}
    http.post("/api/batches?wait=true", json=batch).raise_for_status()
    http.put("/api/prompts/flows/classified/say", json={"text": "Say {{ inputs.message }}"}).raise_for_status()
    retry = http.post("/api/retries", json={"flow": "classified"}).json()
    client.create_token("classified-token", "viewer", flows=["classified"])
    hook_headers = {"authorization": "Bearer the-hook-secret-0123456789"}
    http.post("/hooks/classified-ask/hook", json={}, headers=hook_headers).raise_for_status()
    delivery = http.get("/api/deliveries?flow=classified-ask").json()["deliveries"][0]
    notification = wait_until(lambda: http.get("/api/notifications?flow=classified-ask").json())[0]
    wait_until(lambda: http.get("/api/schedules/classified-ask/nightly").is_success)
    return {
        "/api/flows/": {"name": "classified"},
        "/v1/models/": {"name": "classified"},
        "/api/runs/": {"id": run["id"], "request": run["requests"][0]["id"]},
        "/api/batches/": {"id": "classified-batch"},
        "/api/threads/": {"id": "classified-thread"},
        "/api/files/": {"sha256": file["sha256"]},
        "/api/retries/": {"id": retry["id"]},
        "/api/prompts/flows/": {"flow": "classified", "name": "say"},
        "/api/prompts/runs/": {"id": run["id"]},
        "/api/tokens/": {"name": "classified-token"},
        "/api/schedules/": {"flow": "classified-ask", "name": "nightly"},
        "/api/deliveries/": {"id": delivery["id"]},
        "/api/notifications/": {"id": notification["id"]},
    }


@pytest.fixture
def limited_http(sign_in):
    return sign_in("editor", flows=VISIBLE_FLOWS)


def list_flow_operations(operations):
    return [entry for entry in operations if not OPERATIONS_WITHOUT_FLOW.fullmatch(entry[1])]


def upload_file(http):
    return http.post("/api/files?name=paper.txt", content=uuid.uuid4().hex).raise_for_status().json()


def start_run(http, flow="public", inputs=None, **fields):
    return http.post(
        "/api/runs?wait=true", json={"flow": flow, "inputs": {"message": "hi", **(inputs or {})}, **fields}
    )


def test_every_operation_on_hidden_resource_responds_as_if_it_were_missing(
    api_server, operations, hidden_paths, limited_http
):
    for method, path, _ in list_flow_operations(operations):
        if "{" not in path:
            continue
        values = hidden_paths[path.partition("{")[0]]
        last_segment = path.rpartition("/")[2]
        body = {"text": "x"} if method == "PUT" else REQUIRED_BODIES.get(last_segment)
        options = {"params": REQUIRED_QUERIES.get(last_segment), "json": None if method == "GET" else body}
        message = assert_rejected(limited_http.request(method, path.format(**values), **options), 404)
        assert "did you mean" not in message or "classified" not in message.partition("did you mean")[2]
        if method == "GET":  # The resource exists, so only the limit explains the 404.
            with api_server.http.stream(method, path.format(**values), **options) as response:
                assert response.status_code == 200, path


def test_every_listing_omits_hidden_flows(api_server, operations, hidden_paths, limited_http):
    filter_values = {
        "flow": "classified-ask",
        "run": "classified-run",
        "batch": "classified-batch",
        "thread": "classified-thread",
        "unfinished": "true",
        "waits": "true",
    }
    for method, path, operation in list_flow_operations(operations):
        if method != "GET" or "{" in path:
            continue
        if operation["x-requires-all-flows"]:
            assert "all flows" in assert_rejected(limited_http.get(path), 403)
            continue
        retry_id = hidden_paths["/api/retries/"]["id"]
        assert re.search(f"classified|{retry_id}", api_server.http.get(path).text), path
        names = {parameter["name"] for parameter in operation.get("parameters", ())} & filter_values.keys()
        for query in ({}, *({name: filter_values[name]} for name in names)):
            response = limited_http.get(path, params=query)
            if response.status_code != 404:
                assert not re.search(f"classified|{retry_id}", response.raise_for_status().text), (path, query)


def test_every_post_that_names_hidden_flow_starts_nothing(operations, hidden_paths, limited_http):
    chat_body = {"model": "classified", "messages": [{"role": "user", "content": "hi"}]}
    bodies_and_statuses = {
        "/api/runs": ({"flow": "classified-ask"}, 404),
        "/api/batches": ({"flow": "classified-ask", "rows": [{}]}, 404),
        "/v1/chat/completions": (chat_body, 404),
        "/api/notifications/test": ({"flow": "classified-ask"}, 404),
        "/api/tokens": ({"name": "wider", "role": "viewer", "flows": ["classified"]}, 403),
    }
    for method, path, _ in list_flow_operations(operations):
        if method == "POST" and "{" not in path and path not in ("/api/files", "/api/retries"):
            body, expected_status = bodies_and_statuses[path]
            assert_rejected(limited_http.post(path, json=body), expected_status)


def test_retry_selects_only_visible_runs(api_server, hidden_paths, limited_http):
    run_id = api_server.run("classified-ask")["id"]
    api_server.http.post(f"/api/runs/{run_id}/pause?wait=true").raise_for_status()
    assert run_id in api_server.http.post("/api/retries", json={"dry_run": True}).text
    assert run_id not in limited_http.post("/api/retries", json={"dry_run": True}).text
    assert "classified" not in limited_http.post("/api/retries", json={"dry_run": True, "flow": "classifie"}).text


def test_id_of_hidden_execution_conflicts_without_details(hidden_paths, limited_http):
    responses = [
        start_run(limited_http, id="classified-run"),
        start_run(limited_http, thread="classified-thread"),
        limited_http.post("/api/batches", json={"flow": "ask", "rows": [{}], "id": "classified-batch"}),
    ]
    for response in responses:
        assert assert_rejected(response, 409).endswith("is already in use; choose another")


def test_idempotency_key_belongs_to_one_token(api_server, sign_in, limited_http):
    def start_with_key(http):
        body = {"flow": "public", "inputs": {"message": "hi"}}
        return http.post("/api/runs", json=body, headers={"Idempotency-Key": "shared"}).raise_for_status().json()["id"]

    run_ids = [start_with_key(http) for http in (api_server.http, sign_in("operator"), limited_http, limited_http)]
    assert len(set(run_ids)) == 3
    assert run_ids[2] == run_ids[3]


def test_uploaded_file_is_readable_by_tokens_of_same_flow(sign_in, limited_http):
    file = upload_file(limited_http)
    url = f"/api/files/{file['sha256']}"
    assert sign_in("viewer", flows=["public"]).get(url).status_code == 200
    assert_rejected(sign_in("viewer", flows=["classified"]).get(url), 404)
    assert start_run(limited_http, inputs={"paper": file}).json()["status"] == "completed"


def test_file_of_visible_run_or_step_is_readable(api_server, sign_in, limited_http, add_flow):
    file = upload_file(api_server.http)
    assert_rejected(limited_http.get(f"/api/files/{file['sha256']}"), 404)
    start_run(api_server.http, inputs={"paper": file})
    assert limited_http.get(f"/api/files/{file['sha256']}").status_code == 200

    with run_web_server(lambda _: (200, {"content-type": "image/png"}, b"\x89PNG\0generated")) as web_server:
        add_flow("fetcher", f"nodes: {{fetch: {{type: http, url: '{web_server.url}'}}}}")
        url = f"/api/files/{api_server.run('fetcher')['nodes']['fetch']['output']['file']['sha256']}"
    assert sign_in("viewer", flows=["fetcher"]).get(url).content.endswith(b"generated")
    assert_rejected(limited_http.get(url), 404)


def test_refusal_indexes_files_so_that_old_runs_are_not_searched_again(api_server, shared_home, sign_in, add_flow):
    add_flow("indexed", "inputs: {paper: {type: file}}\nnodes: {delay: {type: sleep, seconds: 0}}")
    indexed_file, hidden_file = (upload_file(api_server.http) for _ in range(2))
    run_id = api_server.run("indexed", {"paper": indexed_file})["id"]
    viewer = sign_in("viewer", flows=["indexed"])
    assert_rejected(viewer.get(f"/api/files/{hidden_file['sha256']}"), 404)
    # A search that reads this run again now fails.
    with closing(sqlite3.connect(shared_home / SQLITE_FILE_NAME, timeout=60, autocommit=True)) as connection:
        query = "UPDATE runs SET finished = finished - 3600, outputs = ? WHERE id = ?"
        connection.execute(query, (b'{"@value": "missing"}', run_id))
        try:
            assert_rejected(viewer.get(f"/api/files/{hidden_file['sha256']}"), 404)
            assert viewer.get(f"/api/files/{indexed_file['sha256']}").status_code == 200
        finally:
            connection.execute("UPDATE runs SET outputs = NULL WHERE id = ?", (run_id,))


def test_hidden_file_is_refused_as_input_and_in_table(api_server, limited_http):
    file = upload_file(api_server.http)
    start_run(api_server.http, "classified", {"paper": file})
    assert "has been uploaded" in assert_rejected(start_run(limited_http, inputs={"paper": file}), 422, "inputs.paper")
    row = json.dumps({"message": "hi", "rows": [{"file": file}]}).encode()
    table = {"name": "rows.jsonl", "base64": base64.b64encode(row).decode()}
    assert_rejected(limited_http.post("/api/batches", json={"flow": "public", "inline_table": table}), 422, "table")
    # A digest in a visible run's text does not make its file visible.
    start_run(limited_http, inputs={"message": json.dumps(file)}).raise_for_status()
    assert_rejected(limited_http.get(f"/api/files/{file['sha256']}"), 404)


def test_hidden_file_is_refused_in_table_of_examples(api_server, sign_in, add_flow):
    add_flow("reader", READER_FLOW)
    editor = sign_in("editor", flows=["reader"])
    rows = [{"paper": upload_file(api_server.http), "expected": "yes"} for _ in range(4)]
    table = editor.post("/api/files?name=examples.jsonl", content="\n".join(map(json.dumps, rows))).json()
    response = editor.post("/api/prompts/flows/reader/say/optimise", json={"table": table})
    assert "has been uploaded" in assert_rejected(response, 422, "table")


def test_path_in_table_of_examples_does_not_reveal_whether_it_exists(api_server, add_flow):
    flow_path = add_flow("reader", READER_FLOW)

    def optimise_with_path(path):
        content = json.dumps({"paper": {}, "scan": str(path), "expected": "yes"})
        table = api_server.http.post("/api/files?name=examples.jsonl", content=content).json()
        return api_server.http.post("/api/prompts/flows/reader/say/optimise", json={"table": table}).text

    assert optimise_with_path(flow_path) == optimise_with_path(flow_path.with_name("missing.yaml"))


def test_thread_keeps_its_flows_after_pruning(api_server, client, limited_http, sign_in, add_flow):
    add_flow("pruned", (api_server.directory / "public.yaml").read_text().replace('"public"', '"pruned"'))
    owner = sign_in("operator", flows=["pruned"])
    start_run(owner, "pruned", thread="own").raise_for_status()
    for flow in ("pruned", "public"):
        start_run(api_server.http, flow, thread="mixed").raise_for_status()
    client.prune(older_than=timedelta(0), flow="pruned")
    assert len(owner.get("/api/threads/own").json()["turns"]) == 1
    for thread_id in ("own", "mixed"):
        assert_rejected(limited_http.get(f"/api/threads/{thread_id}"), 404)


def test_limited_editor_optimises_own_prompt(limited_http, model_server):
    model_server.script({"prompt": "Please: {{ inputs.message }}", "notes": "Politer."})
    response = limited_http.post("/api/prompts/flows/public/say/optimise", json={})
    assert response.raise_for_status().json()["text"] == "Please: {{ inputs.message }}"
