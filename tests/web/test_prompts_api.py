from support.api_server import assert_rejected
from support.model_server import ScriptedResponse

FLOW = """
    inputs: {text: {type: string}}
    nodes: {say: {type: llm, model: lab, prompt: "Say {{ inputs.text }}"}}
"""


def test_prompt_set_compare_and_restore(http, add_flow):
    path = add_flow("versioned.yaml", FLOW)
    route = "/api/prompts/flows/versioned/say"
    assert http.put(route, json={"text": "Sing {{ inputs.text }}"}).json()["number"] == 2
    difference = http.get(f"{route}/difference", params={"old": 1}).json()["text"]
    assert "-Say {{ inputs.text }}\n+Sing {{ inputs.text }}" in difference
    assert "changed" in assert_rejected(
        http.put(route, json={"text": "Hum", "replacing": "Say {{ inputs.text }}"}), 409
    )
    http.post(f"{route}/restore", json={"version": 1}).raise_for_status()
    assert "Say {{ inputs.text }}" in path.read_text()


def test_invalid_examples_rejected_before_model_call(http, model_server):
    route = "/api/prompts/flows/echo/say/optimise"
    table = http.post("/api/files?name=mine.pdf", content="not a table").json()
    assert "mine.pdf" in assert_rejected(http.post(route, json={"table": table}), 422, "table")
    assert_rejected(http.post(route, json={"table": table, "examples": []}), 422, "table")
    assert_rejected(
        http.post(route, json={"examples": [{"text": {**table, "sha256": "0" * 64}}]}), 422, "examples.0.text"
    )
    assert model_server.requests == []


def test_rerun_of_optimisation_trial_rejected(http, model_server, add_flow, monkeypatch):
    add_flow("tried.yaml", FLOW)
    rewrite = {"prompt": "Sing {{ inputs.text }}", "notes": ""}
    monkeypatch.setattr(
        model_server, "respond", lambda request: rewrite if "<prompt>" in request.prompt else ScriptedResponse("no")
    )
    examples = [{"text": letter, "expected": letter} for letter in "abcd"]
    optimisation = http.post(
        "/api/prompts/flows/tried/say/optimise", json={"examples": examples, "candidates": 1}
    ).json()
    assert optimisation["text"] is None
    row = http.get(f"/api/batches/{optimisation['trials'][0]['batch']}/rows").json()["rows"][0]
    assert "cannot be rerun" in assert_rejected(http.post(f"/api/runs/{row['run']}/rerun"), 409)
