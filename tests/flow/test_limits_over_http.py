"""Runaway templates and schemas, large inputs and invalid model responses, through `perdure serve`."""

import pytest

from support.api_server import ApiServer
from support.flows import wait_until, write_flow_file
from support.model_server import ModelServer, ScriptedResponse

NESTED_LOOPS = "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}"
FLOWS = {
    "echo": """
        inputs: {text: {type: string, pattern: '^(\\w+\\s?)*$'}, data: {default: null}}
        nodes: {copy: {type: set, value: "{{ inputs.data }}"}}
        outputs: {data: "{{ copy.value }}"}
    """,
    "quick": f"nodes: {{n: {{type: set, timeout: 0.5, value: '{NESTED_LOOPS}'}}}}",
    "prompt": f"nodes: {{n: {{type: llm, model: lab, timeout: 5, prompt: '{NESTED_LOOPS}'}}}}",
    "outputs": "nodes: {n: {type: set, value: 1}}\noutputs: {text: \"{{ 'a' | center(99999999999) }}\"}",
    "endless": f"""
        nodes:
          first: {{type: llm, model: lab, prompt: start}}
          second: {{type: llm, model: lab, after: [first], prompt: '{NESTED_LOOPS}'}}
    """,
    "text": "nodes: {n: {type: llm, model: lab, prompt: x, schema: {type: string}}}\noutputs: {data: '{{ n.data }}'}",
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory, shared_home):
    directory = tmp_path_factory.mktemp("limits")
    with ModelServer() as model:
        for name, text in FLOWS.items():
            write_flow_file(directory / f"{name}.yaml", text, model)
        with ApiServer(directory, PERDURE_HOME=shared_home) as api_server:
            yield api_server, model


@pytest.mark.parametrize("flow", ["quick", "prompt", "outputs"])
def test_runaway_template_fails_run_with_limit(servers, flow):
    api_server, _ = servers
    record = api_server.run(flow)
    assert (record["status"], record["error"]["type"]) == ("failed", "limit")


def test_runaway_template_is_cancellable_and_blocks_no_run(servers):
    api_server, _ = servers
    run_id = api_server.run("endless", wait=False)["id"]

    def get_record():
        return api_server.http.get(f"/api/runs/{run_id}").json()

    wait_until(lambda: get_record()["nodes"].get("second", {}).get("status") == "running")
    assert api_server.run("echo", {"text": "a", "data": 1})["outputs"] == {"data": 1}
    assert api_server.http.post(f"/api/runs/{run_id}/cancel").is_success
    wait_until(lambda: get_record()["status"] == "cancelled")


def test_backtracking_input_rejected(servers):
    api_server, _ = servers
    response = api_server.http.post("/api/runs", json={"flow": "echo", "inputs": {"text": "some words " * 20 + "!"}})
    assert (response.status_code, response.json()["error"]["param"]) == (422, "inputs.text")


def test_null_response_for_string_schema_retried(servers):
    api_server, model = servers
    responses = iter(["null", "second try"])
    model.respond = lambda request: ScriptedResponse(text=next(responses))
    assert api_server.run("text")["outputs"] == {"data": "second try"}
