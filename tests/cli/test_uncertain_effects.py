"""The CLI's prompts and messages for side effects with an unknown outcome."""

import pytest

from support.commands import TerminalCommand, run_cli
from support.flows import wait_until
from support.web_server import run_web_server


@pytest.fixture
def server():
    with run_web_server(lambda request: None if request.path == "/drop" else (200, {}, {})) as server:
        yield server


def test_terminal_parses_outputs_for_undo(write_flow, server):
    flow = write_flow(f"""
        nodes:
          pay:
            type: http
            method: POST
            url: {server.url}/drop
            undo: {{type: http, method: DELETE, url: "{server.url}/{{{{ pay.text }}}}/{{{{ pay.data | first }}}}"}}
    """)
    with TerminalCommand("run", flow) as terminal:
        terminal.answer("Approve?", "y")
        answers = {"data": '["p1"]', "text": "refunds"}
        for _ in answers:
            wait_until(lambda: "(JSON or text)" in terminal.screen.rpartition("\n")[2])
            name = terminal.screen.rpartition("\n")[2].split()[0]
            terminal.answer(name, answers[name])
        assert terminal.wait().status == 1
    assert [request.path for request in server.requests] == ["/drop", "/refunds/p1"]


def test_uncertain_undo_is_not_reported_as_failed(write_flow, server):
    flow = write_flow(f"""
        nodes:
          pay: {{type: shell, script: "true", undo: {{type: http, method: POST, url: "{server.url}/drop"}}}}
          ship: {{type: shell, script: "false", after: [pay]}}
    """)
    assert "pay may or may not have been undone" in run_cli("run", flow).stderr


def test_cancel_reports_completed_run(client, write_flow):
    record = client.run(write_flow("nodes: {a: {type: set, value: 1}}"))
    assert "nothing was cancelled or undone" in run_cli("cancel", record.id).stderr


@pytest.mark.parametrize("result", ["object()", "(1 / 0 for _ in 'a')"])
def test_unserializable_result_is_uncertain(client, write_flow, tmp_path, result):
    (tmp_path / "shop.py").write_text(f"def pay():\n    return {result}\n")
    record = client.run(write_flow("nodes: {pay: {type: python, call: 'shop:pay'}}"))
    assert (record.error.type, record.uncertain) == ("invalid_output", ["pay"])
    rerun = client.rerun(record.id)
    assert [request.kind for request in rerun.requests] == ["uncertain"]
    client.cancel(rerun.id)
