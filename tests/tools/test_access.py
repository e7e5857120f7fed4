"""Approvals, redaction and `.env` errors in complete runs."""

import json

import pytest

import perdure
from support.commands import run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server


def test_credential_file_read_requires_approval(client, model, write_flow, tmp_path):
    (tmp_path / ".netrc").write_text("password made-up-netrc")
    (tmp_path / "prod.env").write_text("password made-up-prod")
    (tmp_path / "notes.txt").write_text("password policy")
    flow = write_flow("nodes: {agent: {type: llm, model: lab, prompt: go, tools: [read, grep]}}")
    grep_call = ("grep", {"pattern": "password"})
    model.script(
        ScriptedResponse(tool_calls=[grep_call, ("read", {"path": ".netrc"}), ("read", {"path": "prod.env"})]), "Done."
    )
    run_id = client.run(flow).id
    wait_until(lambda: len(client.show(run_id).requests) == 2)
    for request in client.show(run_id).requests:
        client.answer(run_id, request.id, approved=request.arguments["path"] == "prod.env")
    assert wait_until(lambda: client.wait(run_id).status == "completed")
    grep_result, rejected_result, approved_result = model.requests[1].tool_results
    assert grep_result.startswith("notes.txt:1:password policy\n[Skipped") and "rejected" in rejected_result
    assert approved_result == "password made-up-prod"
    assert "made-up-netrc" not in json.dumps([request.body for request in model.requests])


def test_http_tool_returns_redacted_text_or_file_description(client, model, write_flow, tmp_path):
    (tmp_path / ".env").write_text("STRIPE=made-up-4eC39HqLyj\n")
    responses = {"/text": ({}, b"key=made-up-4eC39HqLyj"), "/a.png": ({"Content-Type": "image/png"}, b"\x89PNG\r\n")}
    with run_web_server(lambda request: (200, *responses[request.path])) as web:
        flow = write_flow(f"""
            tools:
              get: {{run: {{type: http, url: "{web.url}/{{{{ args.name }}}}"}}}}
            nodes: {{agent: {{type: llm, model: lab, prompt: go, tools: [get]}}}}
        """)
        model.script(ScriptedResponse(tool_calls=[("get", {"name": "text"}), ("get", {"name": "a.png"})]))
        client.run(flow)
    expected = ["key=[secret STRIPE]", "[The response is the file a.png (image/png, 6 bytes), not text.]"]
    assert model.requests[1].tool_results == expected


def test_unreadable_env_file_rejected_before_run(client, model, write_flow, tmp_path):
    (tmp_path / ".env").write_text("A=1\n", encoding="utf-16")
    for node in ("{type: llm, model: lab, prompt: go}", "{type: shell, script: touch created}"):
        flow = write_flow(f"nodes: {{only: {node}}}")
        with pytest.raises(perdure.UsageError, match="UTF-16"):
            client.run(flow)
    result = run_cli("run", flow)
    assert result.status == 2 and ".env" in result.stderr and "Traceback" not in result.stderr
    assert not model.requests and not (tmp_path / "created").exists()


def test_env_file_corrupted_during_run_fails_next_step(client, write_flow, tmp_path):
    (tmp_path / ".env").write_text("SHOP_KEY=made-up-key\n")
    # The worker caches the file's variables for 2 s.
    flow = write_flow(r"""
        nodes:
          corrupt: {type: shell, script: 'printf "A=\351" > .env; sleep 2.1; echo "$SHOP_KEY"'}
          later: {type: shell, after: corrupt, script: touch created}
    """)
    record = client.run(flow)
    assert record.nodes["corrupt"].output["text"] == "[secret SHOP_KEY]\n"
    assert (record.error.node, record.error.type) == ("later", "invalid_input") and "1252" in record.error.message
    assert not (tmp_path / "created").exists()


def test_templated_shell_tool_inherits_only_allowed_variables(client, model, write_flow, tmp_path):
    (tmp_path / ".env").write_text("DB_PASS=made-up-password\nSTAGE=blue\nSHARD=seven\nOTHER=x\n")
    flow = write_flow("""
        tool_env: [STAGE]
        tools:
          run: {run: {type: shell, script: 'echo "$SHARD"; sh', stdin: "{{ args.code }}"}}
          fixed: {run: {type: shell, command: [printenv, OTHER]}}
        nodes: {agent: {type: llm, model: lab, prompt: go, tools: [run, fixed]}}
    """)
    model.script(ScriptedResponse(tool_calls=[("run", {"code": "echo [$STAGE$DB_PASS$OTHER]"}), ("fixed", {})]))
    client.run(flow)
    assert model.requests[1].tool_results == ["seven\n[blue]", "x"]
