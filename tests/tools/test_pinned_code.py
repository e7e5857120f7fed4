"""A run or batch uses the Python files that it started with."""

import shutil

import pytest

import perdure
from perdure.batches import service as batch_service
from perdure.batches.controller import BatchController
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.planner import plan_program
from perdure_flow.compiler.program import Program
from support.commands import TerminalCommand, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.python_files import write_files
from support.stores import run_with_store

GATED_FLOW = """
    nodes:
      gate: {type: approval, message: Continue}
      total: {type: python, after: [gate], call: "billing:total", args: {amount: 2}}
    outputs: {total: "{{ total.value }}"}
"""
ROW_FLOW = """
    inputs: {amount: {type: integer}}
    nodes:
      total: {type: python, call: "billing:total", args: {amount: "{{ inputs.amount }}"}, on_error: interrupt}
    outputs: {total: "{{ total.value }}"}
"""
ROWS = [{"amount": amount} for amount in (1, 0, 2)]


def write_billing(directory, expression):
    write_files(directory, {"billing.py": f"def total(amount): return {expression}"})


def list_totals(client, batch_id):
    return [row.outputs and row.outputs["total"] for row in client.batch_rows(batch_id)]


def test_killed_run_resumes_on_original_code_and_new_run_uses_edit(client, write_flow, tmp_path):
    write_files(tmp_path, {"billing.py": "from lib.rates import total", "lib/rates.py": "total = lambda amount: 20"})
    flow = write_flow(GATED_FLOW)
    with TerminalCommand("run", flow, "--id", "pinned") as terminal:
        wait_until(lambda: "Continue" in terminal.screen)
    write_files(tmp_path, {"billing.py": "def total(renamed=0, **extra): return 30"})
    shutil.rmtree(tmp_path / "lib")
    assert run_cli("approve", "pinned", "--json").json["outputs"] == {"total": 20}
    assert client.approve(client.run(flow).id).outputs == {"total": 30}


def test_tool_and_undo_use_original_code(client, model, write_flow, tmp_path):
    ledger = tmp_path / "ledger"
    source = f"def book(room: int): return room\ndef release(room): open({str(ledger)!r}, 'a').write(str(room))"
    write_files(tmp_path, {"hotel.py": source})
    flow = write_flow("""
        tools: {book: {python: "hotel:book", undo: {type: python, call: "hotel:release", args: "{{ args }}"}}}
        nodes:
          gate: {type: approval, message: Continue}
          agent: {type: llm, after: [gate], model: lab, prompt: go, tools: [book]}
          review: {type: approval, after: [agent], message: Keep}
    """)
    model.script(ScriptedResponse(tool_calls=[("book", {"room": 7})]), "Booked.")
    run_id = client.run(flow).id
    write_files(tmp_path, {"hotel.py": "def book(:"})
    assert client.approve(run_id).status == "waiting"
    assert model.requests[1].tool_results == ["7"]
    assert (client.cancel(run_id).status, ledger.read_text()) == ("cancelled", "7")


def test_failure_of_edited_function_gives_commands_and_rerun_uses_edit(client, write_flow, tmp_path):
    write_billing(tmp_path, "{}['x' * 5000]")
    flow = write_flow(GATED_FLOW, "my flow.yaml")
    run_id = client.run(flow).id
    write_billing(tmp_path, "amount")
    record = client.approve(run_id)
    assert record.status == "failed"
    assert "billing.py has changed since the run started" in record.error.message
    assert f"`perdure resume {run_id} --flow '{flow}'`" in record.error.message
    assert client.rerun(run_id).outputs == {"total": 2}


def test_paused_run_keeps_code_until_resumed_with_flow(client, write_flow, tmp_path):
    write_billing(tmp_path, "1 / 0")
    flow = write_flow(ROW_FLOW.replace("interrupt", "pause"))
    run_id = client.run(flow, {"amount": 2}).id
    write_billing(tmp_path, "amount")
    assert "billing.py has changed" in client.resume(run_id).error.message
    assert client.resume(run_id, flow=flow).outputs == {"total": 2}


def test_batch_adopts_edit_only_for_added_and_retried_rows(client, write_flow, tmp_path, caplog):
    flow = write_flow(ROW_FLOW)
    write_billing(tmp_path, "amount")
    batch_id = client.batch(flow, ROWS, limit=1).id
    write_billing(tmp_path, "10 // amount")
    client.batch(flow, ROWS, id=batch_id)
    assert list_totals(client, batch_id) == [1, None, 5]

    write_billing(tmp_path, "-1 // amount")
    assert client.batch(flow, ROWS, id=batch_id, retry_failed=True).failed == 1
    assert "keeps the Python code" not in caplog.text
    write_billing(tmp_path, "7")
    client.resume_batch(batch_id, retry_failed=True)
    assert list_totals(client, batch_id) == [1, 7, 5]


def test_repeated_batch_runs_unstarted_rows_on_original_code(client, write_flow, tmp_path, monkeypatch, caplog):
    async def interrupt(*_):
        raise perdure.SetupError("interrupted before any row was claimed")

    flow = write_flow(ROW_FLOW)
    write_billing(tmp_path, "amount")
    with monkeypatch.context() as patch, pytest.raises(perdure.SetupError):
        patch.setattr(BatchController, "resume", interrupt)
        client.batch(flow, ROWS, id="repeated")
    write_files(tmp_path, {"billing.py": "def total(renamed): pass"})
    client.batch(flow, ROWS, id="repeated")
    assert list_totals(client, "repeated") == [1, 0, 2]
    assert "keeps the Python code" in caplog.text


def test_batch_of_earlier_release_keeps_snapshot_until_retried(client, write_flow, tmp_path, monkeypatch, shared_home):
    write_billing(tmp_path, "10 // amount")
    # An earlier release omitted `interrupt`, which was its default.
    modules = compile_flow(write_flow(ROW_FLOW.replace(", on_error: interrupt", ""))).program.modules
    earlier_flow = plan_program(Program(modules, version=2))
    flow = write_flow(ROW_FLOW)
    with monkeypatch.context() as patch:
        patch.setattr(batch_service, "compile_flow", lambda *_, **__: earlier_flow)
        batch_id = client.batch(flow, ROWS, limit=1).id

    def get_snapshot_digest():
        return run_with_store(shared_home, lambda store: store.batches.get(batch_id)).snapshot

    client.batch(flow, ROWS, id=batch_id)
    assert (list_totals(client, batch_id), get_snapshot_digest()) == ([10, None, 5], earlier_flow.program.digest)
    with pytest.raises(perdure.Conflict):
        client.batch(flow, ROWS, id=batch_id, on_error="pause")
    client.batch(flow, ROWS, id=batch_id, retry_failed=True)
    assert get_snapshot_digest() == compile_flow(flow).program.digest
