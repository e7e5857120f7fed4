import asyncio
import hashlib
import time
import uuid

import pytest
from temporalio.client import Client as TemporalClient

import perdure
from perdure_worker.embedded import temporal_server
from support.effects import create_note_node, host_run_in_subprocess, read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse

APPROVAL_FLOW = """
inputs: {amount: {type: integer, default: 5}}
nodes:
  ask:
    type: approval
    message: "Refund {{ inputs.amount }}?"
    %s
outputs: {approved: "{{ ask.approved }}", data: "{{ ask.data }}", comment: "{{ ask.comment }}"}
"""
LIMIT_SCHEMA = "schema: {type: object, properties: {limit: {type: integer}}, required: [limit]}"
AGENT_FLOW = f"""
tools:
  pay:
    parameters: {{type: object, properties: {{amount: {{type: integer}}}}, required: [amount]}}
    run: {create_note_node("pay {{ args.amount }}")}
    undo: {create_note_node("refund {{ args.amount }}")}
    approve: %s
nodes:
  agent: {{type: llm, model: lab, prompt: go, tools: [pay]}}
  %s
outputs: {{text: "{{{{ agent.text }}}}"}}
"""


def send_signal(home, run_id, name, *arguments):
    """Send a signal as Temporal UI does: as plain JSON, without Perdure's client or data converter."""

    async def connect_and_signal():
        temporal = await TemporalClient.connect(temporal_server.find_running(home).address)
        await temporal.get_workflow_handle(run_id).signal(name, args=arguments)

    asyncio.run(connect_and_signal())


def kill_worker_when_waiting(client, flow):
    """Start `flow`, kill its worker once it is waiting, and return its first request."""
    run_id = uuid.uuid4().hex

    def get_waiting_record():
        record = client.show(run_id)
        return record if record.status == "waiting" else None

    with host_run_in_subprocess(run_id, flow):
        return wait_until(get_waiting_record).requests[0]


def sleep_past_expiry(request):
    time.sleep(max(request.expires.timestamp() - time.time(), 0) + 0.3)


def test_approval_returns_answer_after_schema_validation(client, write_flow):
    run = client.run(write_flow(APPROVAL_FLOW % LIMIT_SCHEMA), {"amount": 7})
    assert (run.status, run.nodes["ask"].status, run.requests[0].message) == ("waiting", "waiting", "Refund 7?")
    for invalid_answer in ({"data": {"limit": "high"}}, {}, {"data": {"limit": 1}, "arguments": {}}):
        with pytest.raises(perdure.UsageError):
            client.approve(run.id, **invalid_answer)
    completed = client.approve(run.id, data={"limit": 3}, comment="fine")
    assert (completed.outputs, completed.requests) == ({"approved": True, "data": {"limit": 3}, "comment": "fine"}, [])


def test_rejection_fails_node_or_continues(client, write_flow):
    failed = client.reject(client.run(write_flow(APPROVAL_FLOW % LIMIT_SCHEMA)).id, comment="too much")
    assert (failed.status, failed.error.type, failed.error.node) == ("failed", "rejected", "ask")
    assert "too much" in failed.error.message
    continued = client.reject(client.run(write_flow(APPROVAL_FLOW % "on_reject: continue")).id, comment="too much")
    assert continued.outputs == {"approved": False, "data": None, "comment": "too much"}


def test_duplicate_answer_ignored_and_conflicting_answer_rejected(client, write_flow, tmp_path):
    run = client.run(write_flow(f"nodes: {{pay: {create_note_node('pay', approve=True)}}}"))
    request_id = run.requests[0].id
    assert read_notes(tmp_path) == []
    assert client.approve(run.id, request_id).status == client.approve(run.id, request_id).status == "completed"
    with pytest.raises(perdure.Conflict, match="already been approved"):
        client.reject(run.id, request_id)
    assert read_notes(tmp_path) == ["pay"]


def test_cancel_withdraws_request(client, write_flow):
    run = client.run(write_flow(APPROVAL_FLOW % ""))
    cancelled = client.cancel(run.id)
    assert (cancelled.status, cancelled.requests) == ("cancelled", [])
    with pytest.raises(perdure.Conflict, match="withdrawn"):
        client.approve(run.id, run.requests[0].id)


def test_node_request_shows_rendered_fields_and_edits_are_literal(client, write_flow, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "hunter2-hunter2")
    flow = write_flow("""
        inputs: {word: {type: string}}
        nodes:
          say:
            type: shell
            command: [printf, "%s", "{{ inputs.word }}"]
            env: {KEY: {env: SHOP_KEY}}
            ok_exit_codes: [0, 1]
            approve: {message: "Say {{ inputs.word }}?"}
        outputs: {text: "{{ say.text }}"}
    """)
    run = client.run(flow, {"word": "hi"})
    (request,) = run.requests
    assert (request.kind, request.message, request.arguments["command"]) == ("node", "Say hi?", ["printf", "%s", "hi"])
    assert "hunter2" not in run.model_dump_json()
    invalid_edits = {
        "did you mean 'command'": {"comand": []},
        "fixed by the flow": {"ok_exit_codes": [2]},
        "must be a list": {"command": "ls"},
        "only the flow can name a secret": {"env": {"KEY": {"env": "OTHER_KEY"}}},
    }
    for message, arguments in invalid_edits.items():
        with pytest.raises(perdure.UsageError, match=message):
            client.approve(run.id, arguments=arguments)
    edit = {"command": ["printf", "%s", "{{ inputs.word }} $(id)"], "env": {"KEY": {"env": "SHOP_KEY"}, "MORE": "1"}}
    assert client.approve(run.id, arguments=edit).outputs == {"text": "{{ inputs.word }} $(id)"}


def test_edits_apply_to_llm_and_map_nodes(client, write_flow, model):
    flow = write_flow("""
        nodes:
          seed: {type: set, value: hidden}
          write: {type: llm, model: lab, after: seed, prompt: "Use ${1}", approve: true}
          each: {type: map, over: [1, 2, 3], approve: true, nodes: {}, outputs: {n: "{{ item }}"}}
        outputs: {each: "{{ each.results }}"}
    """)
    run = client.run(flow)
    assert {request.node: request.arguments.get("prompt") for request in run.requests}["write"] == "Use hidden"
    client.answer(run.id, "write", approved=True, arguments={"prompt": "${1} $${1} {{ seed.value }}"})
    assert client.approve(run.id, "each", arguments={"over": [3]}).outputs == {"each": [{"n": 3}]}
    assert model.prompts == ["${1} $${1} {{ seed.value }}"]


def test_edited_tool_arguments_apply_to_call_and_undo(client, write_flow, model, tmp_path):
    model.script(ScriptedResponse(tool_calls=[("pay", {"amount": 900})]), "paid")
    run = client.run(write_flow(AGENT_FLOW % ("true", "later: {type: shell, command: ['false'], after: agent}")))
    assert (run.requests[0].tool, run.requests[0].arguments) == ("pay", {"amount": 900})
    with pytest.raises(perdure.UsageError, match="do not match the tool's schema"):
        client.approve(run.id, arguments={"amount": "nine"})
    assert client.approve(run.id, arguments={"amount": 9}).status == "failed"
    assert read_notes(tmp_path) == ["pay 9", "refund 9"]
    assert "changed the arguments" in model.requests[1].tool_results[0]


def test_rejected_or_expired_tool_call_reported_to_model(client, write_flow, model, tmp_path):
    model.script(*[ScriptedResponse(tool_calls=[("pay", {"amount": 900})]), "sorry"] * 2)
    assert (
        client.reject(client.run(write_flow(AGENT_FLOW % ("true", ""))).id, comment="ask Finance").status == "completed"
    )
    expiring_id = client.start(write_flow(AGENT_FLOW % ("{timeout: 0.2}", "")))
    assert client.wait(expiring_id, through_requests=True).status == "completed"
    assert "ask Finance" in model.requests[1].tool_results[0]
    assert "nobody answered" in model.requests[3].tool_results[0]
    assert read_notes(tmp_path) == []


def test_expired_approval_treated_as_rejection(client, write_flow):
    failing_id, continuing_id = (
        client.start(write_flow(APPROVAL_FLOW % f"timeout: 0.2\n    on_reject: {on_reject}"))
        for on_reject in ("fail", "continue")
    )
    assert client.wait(failing_id, through_requests=True).error.type == "timeout"
    assert client.wait(continuing_id, through_requests=True).outputs["approved"] is False


def test_nested_requests_survive_worker_kill(client, write_flow, tmp_path):
    pay_node = create_note_node("{{ inputs.who }} {{ index }}", approve=True, on_error={"output": {"text": "no"}})
    write_flow(
        f"inputs: {{who: {{type: string}}}}\nnodes: {{twice: {{type: loop, max: 2, nodes: {{pay: {pay_node}}}}}}}",
        "sub.yaml",
    )
    flow = write_flow("""
        nodes:
          each:
            type: map
            over: [ann, bob]
            nodes: {sub: {type: flow, file: sub.yaml, inputs: {who: "{{ item }}"}}}
    """)
    run_id = kill_worker_when_waiting(client, flow).run
    assert {request.node for request in client.show(run_id).requests} == {
        f"each[{index}].sub.twice[0].pay" for index in (0, 1)
    }
    with pytest.raises(perdure.UsageError, match="specify which request"):
        client.approve(run_id)
    assert client.approve(run_id, "each[1].sub.twice[0].pay").status == "waiting"
    client.reject(run_id, "each[0].sub.twice[0].pay")
    client.reject(run_id, "each[1].sub.twice[1].pay")
    assert client.approve(run_id).status == "completed"
    assert read_notes(tmp_path) == ["bob 0", "ann 1"]


def test_answer_from_other_process_reaches_waiting_worker(client, write_flow):
    run_id = uuid.uuid4().hex
    with host_run_in_subprocess(run_id, write_flow(APPROVAL_FLOW % "")) as process:
        wait_until(lambda: client.show(run_id).requests)
        assert client.approve(run_id).outputs["approved"] is True
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    "build_arguments",
    [
        lambda request_id: (),
        lambda request_id: (request_id,),
        lambda request_id: ({"request": request_id, "comment": "ok"},),
    ],
)
def test_raw_signal_answers_request(client, write_flow, shared_home, build_arguments):
    run = client.run(write_flow(APPROVAL_FLOW % ""))
    send_signal(shared_home, run.id, "approve", *build_arguments(run.requests[0].id))
    assert client.wait(run.id, through_requests=True).outputs["approved"] is True


def test_invalid_signal_leaves_request_open(client, write_flow, shared_home, tmp_path, model):
    model.script(ScriptedResponse(tool_calls=[("pay", {"amount": 900})]), "done")
    run = client.run(write_flow(AGENT_FLOW % ("true", "")))
    for signal_input in ("0123456789", {"argumnts": {"amount": 9}}, [1], {"arguments": {"amount": "nine"}}):
        send_signal(shared_home, run.id, "approve", signal_input)
    next(event for event in client.events(run.id, through_requests=True) if "was ignored" in event.text)
    assert client.wait(run.id).requests == run.requests
    send_signal(shared_home, run.id, "reject", {"comment": "no"})
    assert client.wait(run.id, through_requests=True).status == "completed"
    assert read_notes(tmp_path) == []


def test_valid_answer_after_invalid_signal_accepted_without_worker(client, write_flow, shared_home):
    request = kill_worker_when_waiting(client, write_flow(APPROVAL_FLOW % LIMIT_SCHEMA))
    send_signal(shared_home, request.run, "approve", {"data": "wrong"})
    assert client.approve(request.run, data={"limit": 1}).outputs["data"] == {"limit": 1}


def test_answer_without_worker_accepted_only_before_deadline(client, write_flow, shared_home):
    flow = write_flow("""
        nodes:
          early: {type: approval, message: a, timeout: 8, on_reject: continue}
          late: {type: approval, message: b, timeout: 8, on_reject: continue}
          never: {type: approval, message: c, timeout: 8, on_reject: continue}
    """)
    run_id = kill_worker_when_waiting(client, flow).run
    requests = {request.node: request for request in client.show(run_id).requests}
    send_signal(shared_home, run_id, "approve", requests["early"].id)
    sleep_past_expiry(requests["never"])
    send_signal(shared_home, run_id, "approve", {"request": requests["late"].id})
    with pytest.raises(perdure.Conflict, match="expired"):
        client.approve(run_id, "never")
    nodes = client.resume(run_id).nodes
    assert {name: node.output["approved"] for name, node in nodes.items()} == {
        "early": True,
        "late": False,
        "never": False,
    }


def test_signal_before_request_opens_is_kept(client, write_flow, shared_home):
    """This happens when the worker that opened the request is lost before Temporal records that step."""
    flow = write_flow("""
        nodes:
          first: {type: approval, message: a}
          second: {type: approval, message: b, after: first}
    """)
    run_id = client.run(flow).id
    send_signal(shared_home, run_id, "approve", hashlib.sha256(f"{run_id}\nsecond\nanswer".encode()).hexdigest()[:10])
    assert client.approve(run_id, "first").status == "completed"
