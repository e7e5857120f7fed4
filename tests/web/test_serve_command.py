import asyncio
import signal
import socket
import threading
from urllib.parse import urlsplit

import openai
import pytest
import uvicorn
from fastapi import FastAPI

from perdure.web.server import EmbeddedUvicorn
from support.api_server import ApiServer
from support.commands import Command, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse

TWO_CALL_FLOW = """
    inputs: {message: {type: string}}
    nodes:
      first: {type: llm, model: lab, prompt: "first {{ inputs.message }}"}
      second: {type: llm, model: lab, history: use, prompt: "second {{ inputs.message }}", after: first}
    outputs: {reply: "{{ second.text }}"}
"""


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_restarted_server_resumes_only_its_executions(tmp_path, write_flow, model, client, stop_method):
    flow = write_flow(TWO_CALL_FLOW)
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse(
        request.prompt, resume_event=resume_event if "second" in request.prompt else None
    )
    with (
        ApiServer(tmp_path) as first_server,
        Command("run", flow, "-i", "message=command", "--id", f"command-{stop_method}"),
    ):
        run_id = first_server.run("flow", {"message": "run"}, wait=False)["id"]
        batch_id = first_server.http.post("/api/batches", json={"flow": "flow", "rows": [{"message": "row"}]}).json()[
            "id"
        ]
        model.wait(6)
        if stop_method == "kill":
            first_server.kill()
        else:
            watchers = [first_server.events(run_id) for _ in range(20)]
            assert all(next(watcher) for watcher in watchers)
            with openai.OpenAI(base_url=f"{first_server.url}/v1", api_key=first_server.token) as openai_client:
                messages = [{"role": "user", "content": "run"}]
                stream = openai_client.chat.completions.create(
                    model="flow", messages=messages, stream=True, extra_body={"id": run_id}
                )
                assert first_server.stop() == 0
                with pytest.raises(openai.APIError, match="not complete"):
                    list(stream)
            assert all(event["type"] != "run_finished" for watcher in watchers for event in watcher)
            assert "Traceback" not in first_server.output
    resume_event.set()
    with ApiServer(tmp_path) as second_server:
        assert second_server.token == first_server.token
        wait_until(lambda: client.show(run_id).outputs == {"reply": "second run"})
        wait_until(lambda: client.show_batch(batch_id).status == "completed")
        assert client.show(f"command-{stop_method}").status == "interrupted"
        assert (
            second_server.http.post(f"/api/runs/command-{stop_method}/resume?wait=true").json()["status"] == "completed"
        )
    assert sorted(prompt for prompt in model.prompts if "first" in prompt) == [
        "first command",
        "first row",
        "first run",
    ]


def test_server_takes_over_from_later_stopped_server(tmp_path, write_flow, model, client):
    write_flow(TWO_CALL_FLOW)
    model.script(*[ScriptedResponse(status=400)] * 2, ScriptedResponse("never", resume_event=threading.Event()))
    with ApiServer(tmp_path) as old_server, ApiServer(tmp_path) as new_server:
        paused_run_id = old_server.run("flow", {"message": "paused"}, on_error="pause")["id"]
        body = {"flow": "flow", "rows": [{"message": "paused"}], "on_error": "pause"}
        paused_batch_id = old_server.http.post("/api/batches?wait=true", json=body).json()["id"]
        run_id = old_server.run("flow", {"message": "run"}, wait=False)["id"]
        model.wait(3)
        assert new_server.http.get(f"/api/runs/{run_id}").json()["status"] == "running"
        old_server.stop()
        assert list(new_server.events(run_id))[-1]["data"]["status"] == "completed"
        for url in (f"/api/runs/{paused_run_id}", f"/api/batches/{paused_batch_id}"):
            assert new_server.http.get(url).json()["status"] == "paused"
            assert new_server.http.post(f"{url}/resume?wait=true").json()["status"] == "completed"


def test_environment_token_not_printed_or_inherited(tmp_path, write_flow, api_server):
    write_flow("nodes: {env: {type: shell, command: [env]}}")
    with ApiServer(tmp_path, PERDURE_TOKEN="chosen-by-the-user") as other_server:
        assert "PERDURE_TOKEN" not in other_server.run("flow")["nodes"]["env"]["output"]["text"]
        assert "chosen-by-the-user" not in other_server.output
        assert other_server.http.get("/api/flows", headers=api_server.http.headers).status_code == 401


def test_invalid_directory_or_port_exits_2(tmp_path, api_server):
    address = urlsplit(api_server.url)
    assert address.hostname == "127.0.0.1"
    for arguments, message in [
        ([tmp_path / "absent"], "not a directory"),
        ([tmp_path, "--port", address.port], "in use"),
    ]:
        result = run_cli("serve", *arguments)
        assert (result.status, message in result.stderr) == (2, True), result.stderr


def test_uvicorn_leaves_signal_handlers_unchanged():
    def get_handlers():
        return [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    async def check_handlers():
        expected_handlers = get_handlers()
        server = EmbeddedUvicorn(uvicorn.Config(FastAPI(), lifespan="off", log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            task = asyncio.create_task(server.serve([listener]))
            async with asyncio.timeout(60):
                while not server.started:
                    await asyncio.sleep(0.01)
            handlers = get_handlers()
            server.should_exit = True
            await task
        assert handlers == expected_handlers

    assert threading.current_thread() is threading.main_thread(), "uvicorn captures signals only on the main thread"
    asyncio.run(check_handlers())
