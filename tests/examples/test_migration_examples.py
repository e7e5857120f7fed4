"""The example flow of each migration guide, run against the scripted model server."""

import shutil
from pathlib import Path

import pytest

import perdure
from support.model_server import ScriptedResponse

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(client, model, tmp_path):
    directory = shutil.copytree(EXAMPLES, tmp_path / "examples")

    def load_and_run(name, thread=None, **inputs):
        flow = perdure.load(directory / f"{name}.yaml")
        flow.providers = {"lab": perdure.Provider(**model.provider())}
        return client.run(flow, inputs, model="lab/small", thread=thread)

    return load_and_run


def get_message_texts(request):
    return [message["content"] for message in request.messages if message["role"] != "system"]


def test_chengos_merges_executed_paths(run_example, model):
    model.script({"topic": "billing", "flags": {"urgent": True}}, "We will refund you.", "Final.")
    record = run_example("chengos", message="Charged twice")
    assert (record.outputs["reply"], record.nodes["technical"].status) == ("Final.", "skipped")
    question, draft, intents = get_message_texts(model.requests[2])
    assert (question, draft) == ("Charged twice", "We will refund you.") and "within the hour" in intents
    assert [request.body["temperature"] for request in model.requests] == [0, 0, 0]


def test_chengos_shortcut_and_fallback(run_example, model):
    unmatched_response = {"topic": "other", "flags": {"urgent": False}}
    model.script(unmatched_response, "Restart it.", "Final.", unmatched_response, "Tell us more.")
    assert run_example("chengos", shortcut={"topic": "technical"}).nodes["technical"].status == "completed"
    assert "no case matched" in run_example("chengos").outputs["routing"]["reason"]


def test_knime_routes_calls_and_returns_table(run_example, model):
    model.script(
        ScriptedResponse(tool_calls=[("number_adder", {"a": 1, "b": 2}), ("number_adder", {"a": 3, "b": 4})]), "3 and 7"
    )
    outputs = run_example("knime", message="Add").outputs
    assert (outputs["answer"], model.requests[1].tool_results) == ("3 and 7", ["3", "7"])
    table = outputs["conversation"]
    assert [row["Role"] for row in table] == ["human", "ai", "human", "ai", "ai", "tool", "tool", "ai"]
    assert (table[3]["Tool name"], table[3]["Tool call arguments"]) == ("number_adder", {"a": 1, "b": 2})
    assert table[3]["Tool call ID"] == table[5]["Tool call ID"]

    assert run_example("knime", message="", conversation=table[:-1]).status == "completed"
    assert model.requests[2].messages == model.requests[1].messages
    assert "human or tool" in run_example("knime", message="", conversation=table).error.message


def test_nebulaflow_fixes_script_after_approval(run_example, client, model):
    read_call = ("read", {"path": "greet.sh"})
    edit_call = ("edit", {"path": "greet.sh", "old": "$2", "new": "$1"})
    model.script(
        ScriptedResponse(tool_calls=[read_call]),
        ScriptedResponse(tool_calls=[edit_call]),
        "It read the wrong argument.",
    )
    waiting_run = run_example("nebulaflow")
    assert [request.tool for request in waiting_run.requests] == ["edit"]
    assert client.approve(waiting_run.id).outputs == {"mended": True, "explanation": "It read the wrong argument."}
    first_request = model.requests[0]
    assert "prints: Hello, !" in first_request.prompt and "in 2 sentences" in first_request.prompt
    assert [tool["function"]["name"] for tool in first_request.body["tools"]] == [
        "read",
        "list",
        "glob",
        "grep",
        "edit",
        "write",
    ]


def test_smartspace_uses_thread_history(run_example, model, tmp_path):
    (tmp_path / "plan.txt").write_text("Launch on Friday")
    model.script("Noted.", {"summary": "a"}, "Friday.", {"summary": "b"})
    run_example("smartspace", "smartspace", message="Read this", documents=[str(tmp_path / "plan.txt")])
    outputs = run_example("smartspace", "smartspace", message="When?").outputs
    assert outputs == {"response": "Friday.", "digest": {"summary": "b"}}
    first_text, *later_texts = get_message_texts(model.requests[2])
    assert "Launch on Friday" in str(first_text) and later_texts == ["Noted.", "When?"]
    assert len(get_message_texts(model.requests[3])) == 1


def test_tencent_adp_success_and_error_handling(run_example, client, model):
    name = "Beijing Tiantan Hospital"
    model.script(ScriptedResponse(f'{{"name": "{name}"}}', thought="Hmm."), "**Done**")
    record = run_example("tencent-adp")
    assert record.outputs == {"hospital": name, "reply": "**Done**", "thought": "Hmm.", "error": None}
    assert [event.text for event in client.events(record.id) if event.type == "progress"] == ["Looking up Tiantan..."]

    model.script({"name": "unknown"}, ScriptedResponse(status=400))
    assert run_example("tencent-adp", hospital="Elsewhere").outputs["reply"] == "You are registered at Elsewhere."
    model.script(ScriptedResponse(status=400))
    assert run_example("tencent-adp").outputs["reply"] == "A colleague will register you at Tiantan (bad_request)."
