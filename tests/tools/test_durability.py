"""Tool calls after kill -9, and secret handling, through the command line."""

import json
import os
import signal

import pytest

from perdure_worker.embedded import temporal_server
from support.commands import Command, TerminalCommand, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server


def test_kill_and_double_approval_repeat_no_call(client, model, write_flow, tmp_path):
    flow = write_flow("""
        tools:
          reserve: {run: {type: shell, script: "echo reserve | tee -a ledger"}}
          charge: {approve: true, run: {type: shell, script: "echo charge | tee -a ledger"}}
        nodes: {agent: {type: llm, model: lab, prompt: go, tools: [reserve, charge]}}
        outputs: {text: "{{ agent.text }}"}
    """)
    model.script(ScriptedResponse(tool_calls=[("reserve", {}), ("charge", {})]), "Booked.")
    with TerminalCommand("run", flow, "--id", "booking") as terminal:
        wait_until(lambda: model.requests and client.show("booking").status == "waiting")
        assert terminal.process.poll() is None
        terminal.kill()
    [request] = run_cli("show", "booking", "--json").json["requests"]
    assert (request["tool"], (tmp_path / "ledger").read_text()) == ("charge", "reserve\n")

    approve_arguments = ("approve", "booking", request["id"], "--json")
    with Command(*approve_arguments) as first, Command(*approve_arguments) as second:
        assert [command.wait().json["outputs"] for command in (first, second)] == [{"text": "Booked."}] * 2
    assert (tmp_path / "ledger").read_text() == "reserve\ncharge\n"
    assert [request.tool_results for request in model.requests] == [[], ["reserve", "charge"]]


def test_interrupted_command_requires_approval(model, write_flow, tmp_path):
    flow = write_flow("nodes: {a: {type: llm, model: lab, prompt: go, tools: [bash], dangerously_allow_all: true}}")
    command = "echo $$ >> pids; exec sleep 600"
    pids = tmp_path / "pids"
    model.script(ScriptedResponse(tool_calls=[("bash", {"command": command})]))
    with Command("run", flow, "--id", "interrupted"):
        pid = int(wait_until(lambda: pids.exists() and pids.read_text()))
    os.kill(pid, signal.SIGKILL)

    resumed = run_cli("resume", "interrupted", "--json")
    [request] = resumed.json["requests"]
    assert (resumed.status, request["kind"]) == (3, "uncertain") and command in json.dumps(request["arguments"])
    assert run_cli("reject", "interrupted").status == 0
    assert pids.read_text() == f"{pid}\n" and "rejected" in model.requests[1].tool_results[0]


@pytest.fixture
def isolated_home(tmp_path):
    yield tmp_path / "home"
    temporal_server.stop_server(tmp_path / "home", force=True)


def test_secrets_absent_from_history_store_logs_and_model(model, write_flow, tmp_path, isolated_home):
    keys = {"LAB_PASS": "model-0f3a9c1d", "SHOP_PASS": "shop-77b2e0aa", "OTHER_API_KEY": "other-5d41c0de"}
    (tmp_path / ".env").write_text(f"SHOP_PASS={keys['SHOP_PASS']}\n")
    (tmp_path / "leaky.py").write_text(
        "import os\ndef fail():\n    print('noise')\n    int(os.environ['OTHER_API_KEY'])"
    )
    with run_web_server(
        lambda request: (int(request.path[1:]), {"X-Echo": request.headers["X-Key"]}, {"got": request.headers["X-Key"]})
    ) as web:
        headers = "headers: {X-Key: {env: SHOP_PASS, prefix: 'Bearer '}}"
        flow = write_flow(f"""
            providers: {{lab: {json.dumps(model.provider(api_key_env="LAB_PASS"))}}}
            tools:
              echo: {{run: {{type: http, url: "{web.url}/200", {headers}}}}}
              deny: {{run: {{type: http, url: "{web.url}/401", {headers}}}}}
              fail: leaky:fail
            nodes:
              a: {{type: llm, model: lab, prompt: go, tools: [echo, deny, fail, builtin], dangerously_allow_all: true}}
              last: {{type: shell, after: a, script: "echo $K; exit 1", env: {{K: {{env: SHOP_PASS}}}}}}
        """)
        bash_calls = [
            ("bash", {"command": "echo [$LAB_PASS$SHOP_PASS$OTHER_API_KEY]"}),
            ("bash", {"command": "cat .env"}),
        ]
        model.script(
            ScriptedResponse(
                tool_calls=[*bash_calls, ("read", {"path": ".env"}), ("echo", {}), ("deny", {}), ("fail", {})]
            )
        )
        variables = {"PERDURE_HOME": str(isolated_home), **{name: keys[name] for name in ("LAB_PASS", "OTHER_API_KEY")}}
        run = run_cli("run", flow, "--json", env=variables)
    assert run.json["error"]["message"].endswith("exited with code 1: [secret SHOP_PASS]")
    assert [request.headers["X-Key"] for request in web.requests] == [f"Bearer {keys['SHOP_PASS']}"] * 2
    assert model.requests[0].headers["authorization"] == f"Bearer {keys['LAB_PASS']}"
    assert model.requests[1].tool_results[0] == "[]"

    temporal_server.stop_server(isolated_home)
    stored = [file.read_bytes() for file in isolated_home.rglob("*") if file.is_file()]
    # The store and Temporal's history both contain the redacted text, so a key in either would be found.
    assert sum(b"[secret SHOP_PASS]" in content for content in stored) >= 2
    all_content = (
        b"".join(stored) + (run.stdout + run.stderr + json.dumps([request.body for request in model.requests])).encode()
    )
    assert [name for name, key in keys.items() if key.encode() in all_content] == []
