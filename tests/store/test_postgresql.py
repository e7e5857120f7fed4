"""Runs on PostgreSQL each kind of query that the other suites run on SQLite."""

import random
import threading

import pytest
from sqlalchemy import select, text
from sqlalchemy.exc import DBAPIError

import perdure
from perdure_flow.errors import NotFound
from perdure_store.schema import runs
from support.api_server import ApiServer
from support.effects import create_note_node, read_notes
from support.model_server import ScriptedResponse
from support.stores import run_with_store

CHAT_FLOW = """
    inputs: {message: {type: string}}
    nodes: {say: {type: llm, model: lab, history: use, retries: 0, prompt: "{{ inputs.message }}"}}
    outputs: {reply: "{{ say.text }}"}
    """


@pytest.fixture(scope="module")
def database_url(postgres):
    return postgres.create_database()


@pytest.fixture(scope="module")
def client(database_url, shared_home, postgres):
    log_offset = len(postgres.log)
    with perdure.Client(home=shared_home, database_url=database_url) as client:
        yield client
    assert "syntax error" not in postgres.log[log_offset:]


def test_handled_failure_undoes_nested_steps(client, write_flow):
    flow = write_flow("""
        nodes:
          each:
            type: map
            over: [1]
            on_error: {output: {}}
            nodes:
              say: {type: llm, model: lab, history: save, prompt: hi, undo: {type: set, value: sorry}}
              ask: {type: approval, message: ok, after: [say]}
              fail: {type: shell, script: exit 1, after: [say]}
        """)
    record = client.wait(client.start(flow, thread="undone"), through_requests=True)
    assert (record.status, record.nodes["each"].status) == ("completed", "failed")
    assert [node.status for node in record.undos.values()] == ["completed"]
    assert client.thread("undone").messages == client.requests() == []


def test_agent_budget_and_cancellation_queries(client, model, write_flow):
    flow = write_flow("""
        tools: {look: {description: Look, parameters: {type: object}, run: {type: set, value: seen}}}
        nodes: {agent: {type: llm, model: lab, tools: [look], prompt: go}}
        """)
    model.script(
        ScriptedResponse(tool_calls=[("look", {})]), "done", ScriptedResponse("never", resume_event=threading.Event())
    )
    paused_run = client.run(flow, max_tokens=5)
    assert [request.kind for request in paused_run.requests] == ["budget"]
    assert client.resume(paused_run.id, max_tokens=100).nodes["agent"].output["usage"]["total_tokens"] == 30
    assert len(client.calls(paused_run.id, "agent")) == 2
    run_id = client.start(flow)
    model.wait(3)
    assert client.cancel(run_id).status == "cancelled"


def test_nested_reuse_queries(client, write_flow, model, tmp_path):
    flow = write_flow(f"""
        inputs: {{names: {{type: array}}}}
        nodes:
          build: {create_note_node("build {{ inputs.names | length }}")}
          each:
            type: map
            over: "{{{{ inputs.names }}}}"
            nodes:
              say: {{type: llm, model: lab, prompt: "{{{{ item }}}}"}}
              deploy: {create_note_node("deploy", after="build")}
        """)
    origin = client.run(flow, {"names": ["a"]})
    assert client.rerun(origin.id, inputs={"names": ["b", "a"]}).status == "completed"
    assert (model.prompts, read_notes(tmp_path)) == (["a", "b"], ["build 1", "deploy", "build 2", "deploy", "deploy"])


def test_thread_rerun_and_prompt_queries(client, write_flow):
    flow = write_flow(CHAT_FLOW, "talk.yaml")
    first, second = (client.chat(flow, message, thread="talk") for message in ("one", "two"))
    rerun = client.rerun(second.id, "say", inputs={"message": "three"})
    assert [message["content"] for message in client.thread("talk").messages[::2]] == ["one", "three"]
    assert [thread.id for thread in client.threads(flow="talk")] == ["talk"]
    assert [run.id for run in client.runs(thread="talk", status="completed", before=rerun.id)] == [second.id, first.id]
    client.delete_thread("talk")
    with pytest.raises(NotFound):
        client.thread("talk")
    client.set_prompt(flow, "say.prompt", "Say {{ inputs.message }}")
    assert [version.number for version in client.prompt_versions(flow, "say.prompt")] == [1, 2]
    client.save_prompt_template("custom", "text")
    assert client.prompt_template("custom").text == "text"
    client.delete_prompt_template("custom")


def test_batch_queries(client, model, write_flow, tmp_path):
    flow = write_flow("""
        inputs: {path: {type: string}}
        nodes: {look: {type: shell, command: [test, -e, "{{ inputs.path }}"]}}
        """)
    rows = [{"path": name} for name in (".", "late", "..")]
    assert client.batch(flow, rows, id="rows", limit=2).failed == 1
    assert [row.row for row in client.batch_rows("rows", status="failed")] == [2]
    (tmp_path / "late").touch()
    assert client.batch(flow, rows, id="rows", retry_failed=True).completed == 3
    approval_flow = write_flow(
        "inputs: {path: {type: string}}\nnodes: {ask: {type: approval, message: ok}}", "asking.yaml"
    )
    assert client.batch(approval_flow, rows, id="asking").waiting == 3
    client.request_cancel_batch("asking")
    assert client.wait_batch("asking", through_requests=True).status == "cancelled"
    assert [batch.id for batch in client.batches()] == ["asking", "rows"]


def test_http_api_queries(cluster, write_flow, tmp_path):
    write_flow(CHAT_FLOW, "flows/bot.yaml")
    with ApiServer(tmp_path / "flows", **cluster.env) as server:
        run = server.run("bot", {"message": "hi"}, thread="t")
        assert run["outputs"] == {"reply": "hi"}
        assert [*server.events(run["id"])][-1]["type"] == "run_finished"
        body = {"flow": "bot", "rows": [{"message": "hi"}], "id": "b"}
        assert server.http.post("/api/batches?wait=true", json=body).json()["completed"] == 1
        list_paths = (
            "runs",
            "requests",
            "threads",
            "threads/t",
            "batches",
            "batches/b/rows",
            f"runs/{run['id']}/steps",
        )
        assert {server.http.get(f"/api/{path}").status_code for path in list_paths} == {200}
        # PostgreSQL's text cannot contain a NUL.
        nul_paths = ["runs/%00", "threads/%00", "batches/%00", "files/%00", "runs?flow=%00", "runs?thread=%00"]
        nul_paths += ["runs?batch=%00", "threads?flow=%00", f"runs/{run['id']}/calls?node=%00"]
        nul_paths += [f"runs/{run['id']}/step?node=%00"]
        assert [path for path in nul_paths if server.http.get(f"/api/{path}").is_server_error] == []
        assert server.http.get("/").is_success  # The health check in docker-compose.yml.


def test_permanent_errors_not_retried(database_url, tmp_path):
    async def test(store):
        database = store.database
        with pytest.raises(DBAPIError, match="index row"):
            await database.write(
                [store.journal.build_stop_write("run", random.Random(1).randbytes(20_000).hex())], survives_outage=True
            )
        with pytest.raises(DBAPIError, match="does not exist"):
            await database.fetch_all(text("SELECT * FROM missing"))
        with pytest.raises(DBAPIError, match="number of parameters"):
            await database.fetch_all(select(runs).where(runs.c.row.in_(range(66_000))))

    run_with_store(tmp_path, test, database_url)
