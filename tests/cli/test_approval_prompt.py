import threading

from support.commands import TerminalCommand, run_cli
from support.model_server import ScriptedResponse

REFUND_FLOW = """
tools:
  refund:
    description: Pay money back.
    approve: true
    parameters: {type: object, properties: {amount: {type: integer}, note: {type: string}}}
    run: {type: set, value: "paid {{ args.amount + 0 }} for {{ args.note }}"}
nodes:
  agent: {type: llm, model: lab, prompt: refund me, tools: [refund]}
outputs: {reply: "{{ agent.text }}"}
"""
REVIEW_FLOW = """
nodes:
  review:
    type: approval
    message: Publish it?
    schema: {type: object, properties: {stars: {type: integer, maximum: 5}}, required: [stars]}
outputs: {data: "{{ review.data }}"}
"""


def write_refund_flow(write_flow, model):
    call = ScriptedResponse(tool_calls=[("refund", {"amount": 50, "note": "007"})])
    model.respond = lambda request: request.tool_results[0] if request.tool_results else call
    return write_flow(REFUND_FLOW)


def test_request_without_terminal_exits_3_until_approved(write_flow, model):
    waiting_result = run_cli("run", write_refund_flow(write_flow, model), "--id", "no-terminal", "--json")
    [request] = waiting_result.json["requests"]
    assert (waiting_result.status, request["arguments"]) == (3, {"amount": 50, "note": "007"})
    assert f"perdure approve no-terminal {request['id']}" in waiting_result.stderr

    assert run_cli("approve", "no-terminal", "--arguments", "{amount: 20}").status == 2
    assert run_cli("approve", "no-terminal", "--arguments", '{"amount": "lots"}').status == 2
    result = run_cli("approve", "no-terminal", request["id"], "--arguments", '{"amount": 20, "note": "x"}')
    assert result.status == 0 and "paid 20 for x" in result.stdout


def test_approve_with_data_and_cancel_waiting_run(write_flow, client):
    for run_id in ("with-data", "to-cancel"):
        assert run_cli("run", write_flow(REVIEW_FLOW), "--id", run_id).status == 3
    assert run_cli("approve", "with-data", "--data", '{"stars": 4}', "--comment", "fine").json == {"stars": 4}
    assert client.show("with-data").nodes["review"].output["comment"] == "fine"
    assert run_cli("cancel", "to-cancel", "--json").json["status"] == "cancelled"


def test_prompt_edits_arguments_and_discards_type_ahead(write_flow, model):
    with TerminalCommand("run", write_refund_flow(write_flow, model)) as terminal:
        terminal.type("y\n")
        for amount in ("lots", "20"):
            terminal.answer("Approve?", "e")
            terminal.answer("amount [50]", amount)
            terminal.answer('note ["007"]', "")
        assert terminal.wait().status == 0
    assert "do not match the tool" in terminal.screen
    assert "paid 20 for 007" in model.requests[-1].tool_results[0]


def test_prompt_rejection_reason_reaches_model(write_flow, model):
    with TerminalCommand("run", write_refund_flow(write_flow, model)) as terminal:
        terminal.answer("Approve?", "n")
        terminal.answer("Reason", "too much")
        assert terminal.wait().status == 0
    assert "too much" in model.requests[-1].tool_results[0]


def test_prompt_ctrl_d_leaves_run_waiting_for_resume(write_flow, client):
    with TerminalCommand("run", write_flow(REVIEW_FLOW), "--id", "later") as terminal:
        terminal.expect("Approve?")
        terminal.type("\x04")
        assert terminal.wait().status == 3
    with TerminalCommand("resume", "later") as terminal:
        terminal.answer("Approve?", "y")
        terminal.answer("stars (integer)", "5")
        assert terminal.wait().status == 0
    assert client.show("later").outputs == {"data": {"stars": 5}}


def test_prompt_closes_when_answered_elsewhere(write_flow, model, client):
    flow = write_refund_flow(write_flow, model)
    resume_event = threading.Event()
    with TerminalCommand("run", flow, "--id", "elsewhere") as terminal:
        terminal.expect("Approve?")
        model.script(ScriptedResponse("resumed run", resume_event=resume_event, pause_after_fragments=1))
        client.answer("elsewhere", approved=True)
        terminal.expect("no longer needs an answer")
        terminal.expect("resumed")
        resume_event.set()
        assert terminal.wait().status == 0


def test_pause_closes_prompt_and_outlasts_approval(write_flow, client):
    with TerminalCommand("run", write_flow(REVIEW_FLOW), "--id", "paused-prompt") as terminal:
        terminal.expect("Approve?")
        assert run_cli("pause", "paused-prompt").status == 0
        assert terminal.wait().status == 3
    result = run_cli("approve", "paused-prompt", "--data", '{"stars": 4}')
    assert (result.status, "perdure resume paused-prompt" in result.stderr) == (3, True)
    assert client.resume("paused-prompt").outputs == {"data": {"stars": 4}}


def test_prompt_ctrl_c_cancels_run(write_flow, client):
    with TerminalCommand("run", write_flow(REVIEW_FLOW), "--id", "interrupted-prompt") as terminal:
        terminal.expect("Approve?")
        terminal.type("\x03")
        assert terminal.wait().status == 1
    assert client.show("interrupted-prompt").status == "cancelled"


def test_terminal_escapes_model_control_characters(write_flow, model):
    control_text = "[red]x[/nope] :smile: \x1b]0;title\x07 \x9b2J \u202e done"
    resume_event = threading.Event()
    model.script(
        ScriptedResponse(tool_calls=[("refund", {"note": control_text, control_text: 1})]),
        ScriptedResponse([control_text, "!"], resume_event=resume_event, pause_after_fragments=1),
    )
    with TerminalCommand("run", write_flow(REFUND_FLOW), "--id", "control-characters") as terminal:
        terminal.answer("Approve?", "n")
        terminal.answer("Reason", "")
        terminal.expect("│")
        resume_event.set()
        assert terminal.wait().status == 0
    with TerminalCommand("show", "control-characters", "--steps") as show_terminal:
        assert show_terminal.wait().status == 0
    for screen in (terminal.screen, show_terminal.screen):
        assert r"[red]x[/nope] :smile: \u001b]0;title\u0007 \u009b2J \u202e done" in screen
        assert not any(part in screen for part in ("\x1b]", "\x07", "\x9b", "\u202e"))
