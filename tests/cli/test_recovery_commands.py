"""`pause`, `resume` and `skip`, and the other commands on a paused run or batch."""

import signal
import threading
import uuid
from datetime import timedelta

import pytest

from support.commands import Command, TerminalCommand, run_cli
from support.effects import create_note_node, read_notes
from support.model_server import ScriptedResponse

FLOW_TEMPLATE = f"""
inputs: {{text: {{type: string, default: hello}}}}
nodes:
  book: {create_note_node("booked", undo={"type": "shell", "script": "echo undone >> notes"})}
  say: {{type: llm, model: lab, after: [book], prompt: "%s"}}
outputs: {{reply: "{{{{ say.text }}}}"}}
"""
FLOW = FLOW_TEMPLATE % "{{ inputs.text }}"


@pytest.fixture
def run_id():
    return uuid.uuid4().hex


def test_paused_run_exits_3_and_resumes_on_edited_flow(client, write_flow, model, tmp_path, run_id):
    model.script(ScriptedResponse(status=400))
    flow = write_flow(FLOW, f"{run_id}.yaml")
    result = run_cli("run", flow, "--id", run_id, "--on-error", "pause", "--quiet")
    assert (result.status, result.stdout) == (3, "")
    assert "say failed (bad_request)" in result.stderr
    assert client.show(run_id).advice in result.stderr

    listing = run_cli("runs", "--flow", run_id, "--status", "paused", "--since", "1h", "--error", "bad_request")
    assert "bad_request: " in listing.stdout
    client.prune(timedelta(0), flow=run_id)

    write_flow(FLOW.replace('echo \\"$T\\"', "echo edited"), flow.name)
    rejected = run_cli("resume", run_id, "--flow", flow)
    assert (rejected.status, "book" in rejected.stderr, client.show(run_id).status) == (2, True, "paused")

    result = run_cli("resume", run_id, "--flow", write_flow(FLOW_TEMPLATE % "edited", flow.name))
    assert (result.status, result.stdout, read_notes(tmp_path)) == (0, "edited\n", ["booked"])


def test_skip_with_invalid_output_exits_2_and_keeps_pause(client, write_flow, model, run_id):
    model.script(ScriptedResponse(status=401))
    assert client.run(write_flow(FLOW), id=run_id).status == "paused"
    for output in ("{text: 1}", "[]", '{"text": 1}'):
        assert run_cli("skip", run_id, "say", "--output", output).status == 2
    assert client.show(run_id).failed_steps == ["say"]
    result = run_cli("skip", run_id, "say", "--output", '{"text": "given"}')
    assert (result.status, result.stdout, len(model.requests)) == (0, "given\n", 1)


def test_pause_interrupted_by_ctrl_c_still_pauses_watching_terminal(client, write_flow, model, tmp_path, run_id):
    resume_event = threading.Event()
    model.script(ScriptedResponse("first", resume_event=resume_event))
    flow = write_flow(FLOW.replace("outputs:", "  last: {type: llm, model: lab, after: [say], prompt: last}\noutputs:"))
    with TerminalCommand("run", flow, "--id", run_id) as terminal:
        model.wait(1)
        with Command("pause", run_id, "--reason", "checking \x1b[2J") as command:
            command.expect("Pausing")
            command.process.send_signal(signal.SIGINT)
            assert command.wait().status == 130
        resume_event.set()
        assert terminal.wait().status == 3
    assert r"checking \u001b[2J" in terminal.screen
    assert (len(model.requests), read_notes(tmp_path)) == (1, ["booked"])

    result = run_cli("pause", run_id, "--quiet", "--json")
    assert (result.status, result.stderr, result.json["status"]) == (0, "", "paused")
    result = run_cli("cancel", run_id, "--json")
    assert (result.json["status"], read_notes(tmp_path)) == ("cancelled", ["booked", "undone"])


def test_batch_with_paused_row_prints_commands_that_continue_it(write_flow, model, tmp_path, run_id):
    model.respond = lambda request: ScriptedResponse(request.prompt, status=400 if request.prompt == "bad" else 200)
    (tmp_path / "rows.csv").write_text("text\ngood\nbad\n")
    arguments = (write_flow(FLOW), "rows.csv", "-o", "out.csv", "--id", run_id, "--on-error", "pause")
    result = run_cli("batch", *arguments, cwd=tmp_path)
    assert result.status == 3
    for expected in ("1 completed, 1 paused", "Row 2 is paused at say", f"perdure skip {run_id}:2 say"):
        assert expected in result.stderr
    assert run_cli("resume", run_id, "--flow", write_flow(FLOW_TEMPLATE % "edited")).status == 0
    assert "edited" in (tmp_path / "out.csv").read_text()
    assert (sorted(model.prompts), read_notes(tmp_path)) == (["bad", "edited", "good"], ["booked"] * 2)


def test_resume_retry_failed_reruns_failed_rows(client, write_flow, model, run_id):
    model.script(ScriptedResponse(status=400))
    assert client.batch(write_flow(FLOW), [{"text": "one"}], id=run_id).status == "failed"
    assert f"perdure resume {run_id} --retry-failed" in run_cli("show", run_id).stdout
    assert run_cli("resume", run_id, "--retry-failed", "--json").json["completed"] == 1


def test_show_lists_failed_items_of_nested_map(client, write_flow):
    flow = write_flow("""
        nodes:
          outer:
            type: map
            over: [1]
            nodes:
              inner:
                type: map
                over: [0, 1, 2, 3, 4, 5, 6]
                max_failures: 6
                nodes: {check: {type: fail, when: item > 0, message: too large}}
    """)
    stdout = run_cli("show", client.run(flow).id).stdout
    for expected in ("6 items failed", "outer[0].inner[1] (failed)", "too large", "and 1 more"):
        assert expected in stdout
