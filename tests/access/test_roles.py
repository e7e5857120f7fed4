"""Each role against every operation in the OpenAPI document, so that a new route is covered without an edit here."""

import io
import json
import re
import threading
import zipfile

import httpx
import pytest
from fastapi import APIRouter, FastAPI

from perdure.access.permissions import Permissions
from perdure.web import callback_masking
from perdure.web.access import Caller, Forbidden, RoutePolicies
from support.api_server import assert_rejected
from support.commands import Command
from support.flows import wait_until
from support.model_server import ScriptedResponse

ROLES = ["viewer", "approver", "operator", "editor"]
# The first matching rule gives the expected role, which is None for a public route. The rules do not read the
# routes' declarations, so a wrong declaration fails the test.
ROLE_RULES = [
    (r"\w+ /(hooks/.*|callbacks/.*|healthz|readyz)", None),
    (r"\w+ /api/tokens.*", "editor"),
    (r"GET .*", "viewer"),
    (r"POST /api/prompts/templates/{name}/fill", "viewer"),
    (r"\w+ /api/prompts/.*", "editor"),
    (r"DELETE /api/schedules/.*", "editor"),
    (r"POST /api/runs/{id}/(approve|reject)", "approver"),
    (r".*", "operator"),
]
VENDOR_FLOW = """
    nodes:
      draft: {type: llm, model: lab, prompt: "{{ run.callback_urls.done }}"}
      done: {type: wait, after: [draft]}
    outputs: {mail: "{{ draft.text }}"}
"""


def get_expected_role(method, path):
    return next(role for pattern, role in ROLE_RULES if re.fullmatch(pattern, f"{method} {path}"))


def fill_path(path):
    return re.sub(r"{\w+}", "missing", path)


def test_openapi_document_publishes_expected_role_of_every_operation(operations):
    assert len(operations) > 50
    for method, path, operation in operations:
        expected_role = get_expected_role(method, path)
        assert operation.get("x-minimum-role") == expected_role, (method, path)
        assert (operation.get("security") == []) == (expected_role is None), (method, path)


@pytest.mark.parametrize("role", ROLES)
def test_role_is_refused_exactly_the_operations_above_it(operations, sign_in, role):
    http = sign_in(role)
    for method, path, _ in operations:
        expected_role = get_expected_role(method, path)
        if expected_role is None:
            continue
        # The body is not JSON, so an admitted request changes nothing, and a 403 must precede its validation.
        response = http.request(method, fill_path(path), content=None if method == "GET" else "{")
        if ROLES.index(role) < ROLES.index(expected_role):
            assert f"needs the role {expected_role}" in assert_rejected(response, 403), (method, path)
        else:
            assert response.status_code in (200, 201, 400, 404, 422), (method, path, response.text)


def test_revoked_token_is_refused_every_protected_operation(operations, sign_in, client):
    http = sign_in("editor")
    client.revoke_token(http.token_name)
    for method, path, _ in operations:
        if get_expected_role(method, path) is not None:
            assert_rejected(http.request(method, fill_path(path)), 401)


@pytest.mark.parametrize(
    "url", ["/api/tokens/", "/api/%74okens", "/api/tokens%0A", "/api//tokens", "/hooks/../api/tokens"]
)
@pytest.mark.parametrize("method", ["GET", "HEAD"])
def test_other_spelling_of_path_does_not_bypass_role(api_server, sign_in, method, url):
    http = sign_in("viewer")
    response = http.request(method, httpx.URL(api_server.url, raw_path=url.encode()), follow_redirects=True)
    assert response.status_code in (403, 404, 405)


def test_route_without_declaration_admits_only_editor_of_all_flows():
    router = APIRouter()
    router.get("/undeclared")(lambda: None)
    app = FastAPI()
    app.include_router(router, prefix="/outside-api")
    policy = RoutePolicies(app.routes).find_policy("GET", "/outside-api/undeclared")
    policy.check_caller(Caller("a", Permissions("editor")))
    for permissions in (Permissions("operator"), Permissions("editor", frozenset(["public"]))):
        with pytest.raises(Forbidden):
            policy.check_caller(Caller("a", permissions))


def test_node_arguments_are_edited_only_by_editor(api_server, sign_in):
    url = f"/api/runs/{api_server.run('command')['id']}/approve?wait=true"
    body = {"arguments": {"command": ["echo", "edited"]}}
    for role in ("approver", "operator"):
        assert "needs the role editor" in assert_rejected(sign_in(role).post(url, json=body), 403)
    editor = sign_in("editor")
    record = editor.post(url, json=body).json()
    assert record["outputs"]["text"].strip() == "edited"
    (action,) = record["actions"]
    assert (action["actor"], action["details"]["arguments"]) == (f"token:{editor.token_name}", body["arguments"])


def test_tool_arguments_are_edited_only_by_editor(api_server, sign_in, model_server, add_flow):
    add_flow("agent", "nodes: {agent: {type: llm, model: lab, prompt: go, tools: [builtin]}}")
    model_server.script(ScriptedResponse(tool_calls=[("bash", {"command": "echo original"})]), "done")
    url = f"/api/runs/{api_server.run('agent')['id']}/approve?wait=true"
    approver = sign_in("approver")
    assert_rejected(approver.post(url, json={"arguments": {"command": "echo edited"}}), 403)
    assert "original" in str(approver.post(url).json()["nodes"]["agent"]["output"]["tool_results"])


@pytest.mark.parametrize("field", ["model", "read_paths", "output", "base_url"])
def test_operator_cannot_choose_model_or_path(api_server, sign_in, field):
    http = sign_in("operator")
    run_id = api_server.run("public", {"message": "hi"})["id"]
    bodies = {
        "/api/runs": {"flow": "public"},
        "/api/batches": {"flow": "public", "rows": []},
        f"/api/runs/{run_id}/rerun": {},
        f"/api/runs/{run_id}/resume": {},
    }
    for url, body in bodies.items():
        assert_rejected(http.post(url, json={**body, field: "other"}), 422, field)
    assert_rejected(http.post(f"/api/runs/{run_id}/resume", json={"flow": "command.yaml"}), 422, "flow")


def test_callback_url_is_masked_in_streamed_pieces(api_server, sign_in, model_server, add_flow, monkeypatch):
    add_flow("vendor", VENDOR_FLOW)
    resume_event = threading.Event()

    def stream_in_two_pieces(request):
        pieces = [request.prompt[:-20], request.prompt[-20:]]
        return ScriptedResponse(pieces, resume_event=resume_event, pause_after_fragments=1)

    monkeypatch.setattr(model_server, "respond", stream_in_two_pieces)
    run_id = api_server.run("vendor", wait=False)["id"]
    first_event = next(event for event in api_server.events(run_id) if event["type"] == "text")
    resume_event.set()
    api_server.http.post(f"/api/runs/{run_id}/signal", json={"node": "done"}).raise_for_status()
    record = wait_until(lambda: (run := api_server.http.get(f"/api/runs/{run_id}").json())["finished"] and run)
    viewer = sign_in("viewer")

    def read_streamed_text(after):
        lines = viewer.get(f"/api/runs/{run_id}/events", params={"after": after}).text.splitlines()
        events = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: "))
        return "".join(event["text"] for event in events if event["type"] == "text")

    assert read_streamed_text(0) == record["outputs"]["mail"][:-64] + "*" * 64
    assert set(read_streamed_text(first_event["id"])) == {"*"}


def test_callback_url_is_masked_in_workbook(api_server, sign_in):
    token = f"pdcb{'a' * 64}"
    body = {"flow": "public", "rows": [{"message": token}]}
    batch_id = api_server.http.post("/api/batches?wait=true", json=body).json()["id"]
    for http, expected_tokens in ((api_server.http, {token}), (sign_in("viewer"), {f"pdcb{'*' * 64}"})):
        workbook = zipfile.ZipFile(io.BytesIO(http.get(f"/api/batches/{batch_id}/results?format=xlsx").content))
        content = b"".join(map(workbook.read, workbook.namelist())).decode()
        assert set(re.findall("pdcb.{64}", content)) == expected_tokens


@pytest.mark.parametrize("chunk_bytes", [1, 50, 100])
def test_callback_token_is_masked_across_chunks_of_table(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(callback_masking, "_CHUNK_BYTES", chunk_bytes)
    path = tmp_path / "results.csv"
    path.write_text(f"1,pdcb{'a' * 64}\n" * 3)
    assert callback_masking.write_masked_table(path).read_text() == f"1,pdcb{'*' * 64}\n" * 3


def test_viewers_wait_does_not_continue_interrupted_batch(api_server, sign_in, add_flow, tmp_path):
    flow = add_flow("delayed", "inputs: {n: {type: integer}}\nnodes: {delay: {type: sleep, seconds: 600}}")
    (tmp_path / "rows.csv").write_text("n\n1\n")
    viewer = sign_in("viewer")
    url = "/api/batches/delayed-batch"
    command = Command("batch", flow, "rows.csv", "-o", "results.csv", "--id", "delayed-batch", cwd=tmp_path)
    try:
        wait_until(lambda: viewer.get(url).json().get("running"))
    finally:
        command.kill()
    assert viewer.get(url, params={"wait": True}).json()["status"] == "interrupted"
    assert api_server.http.post(f"{url}/cancel?wait=true").json()["status"] == "cancelled"


def test_temporal_link_is_returned_only_to_editor_of_all_flows(api_server, sign_in):
    url = f"/api/runs/{api_server.run('public', {'message': 'hi'})['id']}/temporal"
    assert sign_in("editor").get(url).json()["url"].startswith("http")
    for http in (sign_in("operator"), sign_in("editor", flows=["public"])):
        assert http.get(url).json() == {"url": None}
