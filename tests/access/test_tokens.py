import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import perdure
from perdure.access.token_secrets import hash_secret
from support.api_server import assert_rejected
from support.commands import run_cli
from support.flows import wait_until


def test_command_creates_lists_and_revokes_token_from_any_directory(api_server, connect, shared_home, tmp_path):
    created = run_cli("tokens", "create", "ci", "--role", "operator", "--flow-name", "public", cwd=tmp_path)
    secret = created.stdout.strip()
    assert re.fullmatch(r"perdure_[0-9a-f]{48}", secret)
    http = connect(secret)
    assert http.get("/api/session").json() == {"name": "ci", "role": "operator", "flows": ["public"]}
    listing = run_cli("tokens").stdout
    assert re.search(r"^ci +operator .* user:\S+ +all +public$", listing, re.M)
    assert secret not in listing + created.stderr
    # Closing a database file in this process would release the locks of its SQLite connections.
    for text, expected_status in ((secret, 1), (hash_secret(secret.encode()), 0)):
        assert subprocess.run(["grep", "-rqF", "--include=*.db*", text, shared_home]).returncode == expected_status
    assert run_cli("tokens", "revoke", "ci").status == 0
    assert_rejected(http.get("/api/session"), 401)


def test_server_token_is_editor_of_all_flows(api_server):
    assert api_server.http.get("/api/session").json() == {"name": "server", "role": "editor", "flows": None}


@pytest.mark.parametrize(
    ("name", "role", "options", "message"),
    [
        ("", "viewer", {}, "invalid token name"),
        ("user:root", "viewer", {}, "invalid token name"),
        ("a\n", "viewer", {}, "invalid token name"),
        ("Server", "viewer", {}, "PERDURE_TOKEN"),
        ("a", "editer", {}, "did you mean 'editor'"),
        ("a", "viewer", {"flows": []}, "omit it to allow all flows"),
        ("a", "viewer", {"flows": "public"}, "a list of names"),
        ("a", "viewer", {"flows": [""]}, "not a flow's name"),
        ("a", "viewer", {"directory": ""}, "not a directory"),
    ],
)
def test_invalid_token_is_not_created(client, name, role, options, message):
    with pytest.raises(perdure.UsageError, match=message):
        client.create_token(name, role, **options)
    assert name not in [token.name for token in client.tokens()]


def test_name_is_reusable_only_after_revocation(client, connect):
    old_token = client.create_token("rotated", "viewer")
    with pytest.raises(perdure.Conflict):
        client.create_token("rotated", "editor")
    with pytest.raises(perdure.NotFound) as error:
        client.revoke_token(old_token.token)
    assert old_token.token not in str(error.value) + repr(old_token)
    client.revoke_token("rotated")
    assert connect(client.create_token("rotated", "viewer").token).get("/api/flows").status_code == 200
    assert_rejected(connect(old_token.token).get("/api/flows"), 401)
    kinds = [action.kind for action in client.actions(target="rotated")]
    assert kinds == ["create_token", "revoke_token", "create_token"]


def test_token_of_other_directory_is_refused_and_hidden(api_server, sign_in, tmp_path):
    link = tmp_path / "link"
    link.symlink_to(api_server.directory)
    assert sign_in("viewer", directory=link).get("/api/flows").status_code == 200
    foreign = sign_in("editor", directory=tmp_path)
    assert_rejected(foreign.get("/api/flows"), 401)
    assert foreign.token_name not in api_server.http.get("/api/tokens").text
    assert_rejected(api_server.http.delete(f"/api/tokens/{foreign.token_name}"), 404)


def test_token_created_over_http_has_at_most_callers_permissions(api_server, sign_in, connect):
    editor = sign_in("editor", flows=["public", "ask"])
    child = editor.post("/api/tokens", json={"name": "child", "role": "viewer"}).json()
    assert (child["flows"], child["directory"]) == (["ask", "public"], str(api_server.directory))
    assert child["actor"] == f"token:{editor.token_name}"
    assert child["token"] not in editor.get("/api/tokens").text + api_server.http.get("/api/actions").text
    assert_rejected(editor.post("/api/tokens", json={"name": "child", "role": "viewer"}), 409)
    invalid_response = editor.post("/api/tokens", json={"name": "a b", "role": "viewer"})
    assert "100 letters" in assert_rejected(invalid_response, 422, "name")
    assert editor.delete("/api/tokens/child").status_code == 204
    assert_rejected(connect(child["token"]).get("/api/flows"), 401)


def test_server_token_revokes_token_of_all_directories_but_not_itself(api_server, sign_in):
    viewer = sign_in("viewer")
    assert api_server.http.delete(f"/api/tokens/{viewer.token_name}").status_code == 204
    assert_rejected(viewer.get("/api/session"), 401)
    assert "PERDURE_TOKEN" in assert_rejected(api_server.http.delete("/api/tokens/server"), 400)


def test_revocation_ends_open_event_stream(api_server, client, sign_in):
    run_id = api_server.run("ask")["id"]
    viewer = sign_in("viewer")
    with viewer.stream("GET", f"/api/runs/{run_id}/events") as response:
        lines = response.iter_lines()
        assert "event: run_waiting" in lines
        client.revoke_token(viewer.token_name)
        assert "event: run_finished" not in lines
    assert client.show(run_id).status == "waiting"


def test_revocation_ends_waiting_request_but_not_its_run(api_server, client, sign_in, add_flow):
    add_flow("slow", "nodes: {delay: {type: sleep, seconds: 600}}")
    operator = sign_in("operator")
    with ThreadPoolExecutor() as executor:
        response = executor.submit(operator.post, "/api/runs?wait=true", json={"flow": "slow", "id": "slow-run"})
        wait_until(lambda: client.runs(flow="slow"))
        client.revoke_token(operator.token_name)
        assert "revoked" in assert_rejected(response.result(), 401)
    assert api_server.http.post("/api/runs/slow-run/cancel?wait=true").json()["status"] == "cancelled"


def test_token_is_redacted_under_any_variable_name(client, write_flow, tmp_path):
    token = client.create_token("redacted", "viewer")
    (tmp_path / ".env").write_text(f"CALLER={token.token}\n")
    flow = write_flow("nodes: {show: {type: shell, command: [cat, .env]}}")
    assert client.run(flow).nodes["show"].output["text"].strip() == "CALLER=[secret CALLER]"
