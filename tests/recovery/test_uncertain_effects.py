"""A side effect with an unknown outcome is reported, and a person decides on its undo and on any repeat."""

import pytest

from perdure import UsageError
from perdure_activities.runtime import step
from support.commands import run_cli
from support.effects import host_run_in_subprocess, read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(step, "EFFECT_GRACE_SECONDS", 0.1)


def format_post(shop, path, extra_fields=""):
    return f'{{type: http, method: POST, url: "{shop.url}{path}", {extra_fields}}}'


def test_cancel_undoes_effect_that_finishes_within_grace(client, write_flow, shop, monkeypatch):
    monkeypatch.setattr(step, "EFFECT_GRACE_SECONDS", 60)
    undo = format_post(shop, "/refund/{{ pay.data.id }}")
    run_id = client.start(write_flow(f"nodes: {{pay: {format_post(shop, '/hold', f'undo: {undo}')}}}"))
    wait_until(shop.list_paths)
    client.request_cancel(run_id)
    shop.release.set()
    record = client.wait(run_id)
    assert (record.status, record.uncertain) == ("cancelled", [])
    assert shop.list_paths() == ["/hold", "/refund/p1"]


@pytest.mark.parametrize("idempotent", ["false", "true"])
@pytest.mark.parametrize("approved", [True, False])
def test_cancel_asks_about_undo_of_uncertain_effect(client, write_flow, shop, short_grace, approved, idempotent):
    undo = format_post(shop, "/refund")
    flow = f"""
        nodes:
          book: {format_post(shop, "/book", f"undo: {format_post(shop, '/unbook')}")}
          pay: {format_post(shop, "/hold", f"after: book, idempotent: {idempotent}, undo: {undo}")}
    """
    run_id = client.start(write_flow(flow))
    wait_until(lambda: "/hold" in shop.list_paths())
    record = client.cancel(run_id)
    assert (record.status, record.nodes["pay"].status, record.uncertain) == ("waiting", "uncertain", ["pay"])
    assert [(request.kind, request.node) for request in record.requests] == [("undo", "pay~undo")]
    assert shop.list_paths() == ["/book", "/hold", "/unbook"]
    record = client.approve(run_id) if approved else client.reject(run_id)
    assert (record.status, record.pending_undos) == ("cancelled", [])
    assert record.uncertain == ([] if approved else ["pay"])
    assert shop.list_paths()[3:] == (["/refund"] if approved else [])


def test_undo_of_uncertain_effect_takes_outputs_from_approval(client, write_flow, shop):
    undo = format_post(shop, "/refund/{{ pay.data.id }}")
    run_id = client.run(write_flow(f"nodes: {{pay: {format_post(shop, '/drop', f'undo: {undo}')}}}")).id
    for data in (None, {"data": {}}, {"data": {"Id": "p7"}}):
        with pytest.raises(UsageError, match="data"):
            client.approve(run_id, data=data)
    record = client.approve(run_id, data={"data": {"id": "p7"}})
    assert (record.status, record.error.type, record.uncertain) == ("failed", "unavailable", [])
    assert shop.list_paths() == ["/drop", "/refund/p7"]


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_handled_failure_of_body_asks_about_uncertain_undo(client, write_flow, shop, is_cancelled):
    payment = format_post(shop, "/drop", f"undo: {format_post(shop, '/refund')}")
    flow = f"""
        nodes:
          book: {format_post(shop, "/book", f"undo: {format_post(shop, '/unbook')}")}
          each: {{type: map, after: book, over: [1], on_error: {{output: {{}}}}, nodes: {{pay: {payment}}}}}
    """
    record = client.run(write_flow(flow))
    assert [request.node for request in record.requests] == ["each[0].pay~undo"]
    if is_cancelled:
        client.request_cancel(record.id)
        wait_until(lambda: "/unbook" in shop.list_paths() and client.wait(record.id).requests)
    assert client.approve(record.id).status == ("cancelled" if is_cancelled else "completed")
    assert shop.list_paths() == ["/book", "/drop", *(["/unbook"] if is_cancelled else []), "/refund"]


def test_rerun_asks_before_repeat_and_keeps_idempotency_key(client, write_flow, shop, short_grace):
    flow = f"nodes: {{each: {{type: map, over: [1], nodes: {{pay: {format_post(shop, '/hold')}}}}}}}"
    run_id = client.start(write_flow(flow))
    wait_until(shop.list_paths)
    record = client.cancel(run_id)
    assert (record.status, record.uncertain) == ("cancelled", ["each[0].pay"])
    assert "each[0].pay may have taken effect" in record.error.message
    assert "Uncertain, and may have taken effect: each[0].pay" in run_cli("show", run_id).stdout
    shop.release.set()

    rejected = client.reject(client.rerun(run_id).id)
    assert (rejected.status, rejected.uncertain) == ("failed", [])
    second = client.rerun(rejected.id)
    assert [request.kind for request in second.requests] == ["uncertain"]
    assert shop.list_paths() == ["/hold"]
    assert client.approve(second.id).status == "completed"
    first_key, second_key = shop.list_keys("/hold")
    assert first_key == second_key
    assert client.rerun(second.id, "each").status == "completed"
    assert shop.list_keys("/hold")[2] != first_key


@pytest.mark.parametrize(("path", "extra_fields"), [("/hold", "timeout: 3"), ("/drop", "")])
def test_retry_of_uncertain_effect_asks(client, write_flow, shop, path, extra_fields):
    record = client.run(
        write_flow(f"nodes: {{pay: {format_post(shop, path, f'retries: 2, retry_interval: 0, {extra_fields}')}}}")
    )
    assert [request.kind for request in record.requests] == ["uncertain"]
    assert client.reject(record.id).nodes["pay"].status == "uncertain"
    assert shop.list_paths() == [path]


def test_retry_of_body_asks_before_repeating_uncertain_effect(client, write_flow, shop):
    body = f"nodes: {{pay: {format_post(shop, '/drop')}}}"
    record = client.run(write_flow(f"nodes: {{each: {{type: map, over: [1], retries: 1, retry_interval: 0, {body}}}}}"))
    assert [(request.kind, request.node) for request in record.requests] == [("uncertain", "each~2[0].pay")]
    assert shop.list_paths() == ["/drop"]


def test_retry_failed_asks_before_repeating_uncertain_effect(client, write_flow, shop):
    batch = client.batch(write_flow(f"nodes: {{pay: {format_post(shop, '/drop')}}}"), [{}])
    assert client.batch_rows(batch.id)[0].error.message.endswith("it may have taken effect")
    assert batch.uncertain_rows == [1]
    assert "A step may have taken effect in the rows numbered 1." in run_cli("show", batch.id).stdout
    assert client.resume_batch(batch.id, retry_failed=True).status == "waiting"
    assert shop.list_paths() == ["/drop"]


def test_script_whose_command_is_killed_is_uncertain(client, write_flow):
    record = client.run(write_flow("""nodes: {work: {type: shell, script: "sh -c 'kill -9 $$'; exit $?"}}"""))
    assert (record.status, record.uncertain) == ("failed", ["work"])


def test_known_failure_is_not_uncertain(client, write_flow):
    record = client.run(write_flow("nodes: {fail: {type: shell, script: exit 1, undo: {type: shell, script: ':'}}}"))
    assert (record.status, record.nodes["fail"].status, record.uncertain) == ("failed", "failed", [])
    assert client.rerun(record.id).status == "failed"


@pytest.fixture
def agent_flow(write_flow, shop):
    payment = format_post(shop, "/drop", 'json: "{{ args }}"')
    return write_flow(f"""
        tools:
          pay: {{description: Pays., parameters: {{type: object}}, run: {payment}}}
        nodes:
          agent: {{type: llm, model: lab, prompt: pay, tools: [pay]}}
    """)


@pytest.mark.parametrize("arguments", [{"to": "a", "amount": 1.0}, {"amount": 1, "to": "a", "note": "again"}])
def test_model_repeating_uncertain_tool_call_needs_approval(client, agent_flow, model, shop, arguments):
    model.script(
        ScriptedResponse(tool_calls=[("pay", {"amount": 1, "to": "a"})]),
        ScriptedResponse(tool_calls=[("pay", arguments)]),
        "done",
    )
    record = client.run(agent_flow)
    assert [request.kind for request in record.requests] == ["uncertain"]
    record = client.reject(record.id)
    assert (shop.list_paths(), record.uncertain) == (["/drop"], ["agent[1:0].pay"])
    first, second = record.nodes["agent"].output["tool_results"]
    assert "may have taken effect" in first["content"]
    assert "may have taken effect" in second["content"]


def test_next_turn_repeating_uncertain_tool_call_needs_approval(client, agent_flow, model, shop):
    for turn, arguments in enumerate(({"amount": 1, "to": "a"}, {"to": "a", "amount": 1.0})):
        model.script(ScriptedResponse(tool_calls=[("pay", arguments)]), "done")
        record = client.run(agent_flow, thread="repeated-payment")
        assert len(record.requests) == turn
    client.approve(record.id)
    first_key, second_key = shop.list_keys("/drop")
    assert first_key == second_key


def test_rerun_asks_before_repeating_uncertain_item_at_other_index(client, write_flow, shop):
    flow = write_flow(f"""
        inputs: {{paths: {{type: array}}}}
        nodes:
          each: {{type: map, over: "{{{{ inputs.paths }}}}", nodes: {{pay: {format_post(shop, "/{{ item }}")}}}}}
    """)
    run_id = client.run(flow, {"paths": ["pay", "drop"]}).id
    assert [request.node for request in client.rerun(run_id, inputs={"paths": ["drop"]}).requests] == ["each[0].pay"]
    assert shop.list_paths().count("/drop") == 1


def test_rerun_asks_before_repeating_effect_with_uncertain_undo(client, write_flow, shop):
    flow = f"""
        nodes:
          pay: {format_post(shop, "/pay", f"undo: {format_post(shop, '/drop')}")}
          fail: {{type: shell, after: pay, script: exit 1}}
    """
    failed = client.run(write_flow(flow))
    assert failed.uncertain == ["pay~undo"]
    rerun = client.rerun(failed.id)
    assert [request.node for request in rerun.requests] == ["pay"]
    assert client.approve(rerun.id).status == "failed"
    assert len({*shop.list_keys("/pay"), *shop.list_keys("/drop")}) == 4


def test_cancel_after_kill_reports_uncertain_command(client, write_flow, tmp_path):
    flow = write_flow("nodes: {work: {type: shell, script: 'echo began >> notes; sleep 20'}}")
    with host_run_in_subprocess("killed-then-cancelled", flow):
        wait_until(lambda: read_notes(tmp_path))
    record = client.cancel("killed-then-cancelled")
    assert (record.status, record.nodes["work"].status) == ("cancelled", "uncertain")
    assert read_notes(tmp_path) == ["began"]


def test_cancel_racing_approval_undoes_effect(client, write_flow, shop):
    undo = format_post(shop, "/refund/{{ run.id }}")
    flow = write_flow(f"""
        nodes:
          pay: {format_post(shop, "/pay/{{ run.id }}", f"approve: true, undo: {undo}")}
          review: {{type: approval, after: pay, message: Keep it?}}
    """)
    for _ in range(8):
        run_id = client.run(flow).id
        client.answer(run_id, approved=True)
        client.request_cancel(run_id)
        wait_until(lambda run_id=run_id: client.wait(run_id).status == "cancelled")
        assert shop.list_paths().count(f"/pay/{run_id}") == shop.list_paths().count(f"/refund/{run_id}")


def test_reused_run_id_gets_new_idempotency_key(client, write_flow, shop):
    flow = write_flow(f"nodes: {{pay: {format_post(shop, '/pay')}}}", "reused_id.yaml")
    client.run(flow, id="reused-id")
    assert run_cli("prune", "--older-than", "0s", "--flow", "reused_id").status == 0
    client.run(flow, id="reused-id")
    assert len(set(shop.list_keys("/pay"))) == 2
