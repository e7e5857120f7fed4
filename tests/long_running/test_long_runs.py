import threading
import time
import uuid
from statistics import median

from support.effects import create_note_node, host_run_in_subprocess, read_notes
from support.flows import wait_until
from support.long_runs import AGENT_FLOW, MAP_FLOW, CountingModel, fetch_histories, measure_bytes_per_turn
from support.model_server import ScriptedResponse

MULTI_HISTORY_NODE = "{type: loop, max: 20, nodes: {say: {type: llm, model: lab, prompt: '{{ index }}'}}}"
"""A node that fills several histories."""
LOOP_PROMPTS = [str(index) for index in range(20)]


def finish_after_kills(client, flow, counting_model, size, kill_after_calls):
    run_id = uuid.uuid4().hex
    for call_count in kill_after_calls:
        with host_run_in_subprocess(run_id, flow, inputs={"size": size}):
            wait_until(lambda call_count=call_count: len(counting_model.calls) >= call_count, timeout_seconds=200)
    assert client.show(run_id).status == "interrupted"
    return client.resume(run_id)


def test_agent_survives_kills_with_constant_history_per_turn(client, write_flow, model, short_home, tmp_path):
    counting_model = CountingModel()
    model.respond = counting_model
    record = finish_after_kills(client, write_flow(AGENT_FLOW), counting_model, 60, kill_after_calls=(15, 30))
    assert record.outputs == {"done": list(range(1, 61))}
    assert counting_model.calls.total() + len(read_notes(tmp_path)) <= 61 + 60 + 2
    histories = fetch_histories(short_home, record.id)
    sizes = measure_bytes_per_turn(histories)
    assert len(histories) > 5
    assert median(sizes[-15:]) < 1.05 * median(sizes[10:25])


def test_map_survives_kills_and_preserves_order(client, write_flow, model, short_home):
    counting_model = CountingModel()
    model.respond = counting_model
    flow = write_flow(MAP_FLOW.replace("concurrency: 50", "concurrency: 5"))
    record = finish_after_kills(client, flow, counting_model, 150, kill_after_calls=(30, 80))
    assert record.outputs == {"done": list(range(1, 151))}
    assert counting_model.calls.total() <= 150 + 2 * 5
    assert len(fetch_histories(short_home, record.id)) > 5


def test_undos_span_histories_in_reverse_order(client, write_flow, short_home, tmp_path):
    undo = {"type": "shell", "script": 'echo "$T" >> notes', "env": {"T": "undo {{ index }}"}}
    flow = write_flow(f"""
        nodes:
          each: {{type: loop, max: 15, nodes: {{book: {create_note_node("do {{ index }}", undo=undo)}}}}}
          fail: {{type: shell, command: ["false"], after: each}}
    """)
    record = client.run(flow)
    assert (record.status, record.error.node) == ("failed", "fail")
    assert read_notes(tmp_path) == [f"do {index}" for index in range(15)] + [
        f"undo {index}" for index in reversed(range(15))
    ]
    assert len(fetch_histories(short_home, record.id)) > 3


def test_requests_and_edits_survive_continue_as_new(client, write_flow, model, short_home, tmp_path):
    flow = write_flow(f"""
        tools: {{pay: {{run: {create_note_node("pay {{ args.n }}")}, approve: true}}}}
        nodes:
          busy: {MULTI_HISTORY_NODE}
          ask: {{type: approval, message: Well?}}
          agent: {{type: llm, model: lab, prompt: agent, tools: [pay]}}
          each:
            type: map
            over: [never]
            approve: true
            concurrency: 1
            nodes: {{log: {create_note_node("item {{ item }}")}}}
    """)
    tool_call_response = ScriptedResponse(tool_calls=[("pay", {"n": 1}), ("pay", {"n": 2})])
    model.respond = lambda request: (
        tool_call_response if request.prompt == "agent" and not request.tool_results else "ok"
    )
    run_id = client.start(flow)
    wait_until(lambda: len(client.show(run_id).requests) == 4)
    client.answer(run_id, "agent[1:1].pay", approved=True, arguments={"n": 20})
    waiting = client.approve(run_id, "each", arguments={"over": list(range(12))})
    assert sorted(request.node for request in waiting.requests) == ["agent[1:0].pay", "ask"]
    assert len(fetch_histories(short_home, run_id)) > 3
    client.reject(run_id, "agent[1:0].pay")
    assert client.approve(run_id, "ask").status == "completed"
    assert sorted(read_notes(tmp_path)) == sorted(["pay 20", *(f"item {index}" for index in range(12))])
    assert "changed the arguments" in model.requests[-1].tool_results[1]
    assert sorted(model.prompts) == sorted([*LOOP_PROMPTS, "agent", "agent"])
    assert sum(event.type == "request" for event in client.events(run_id)) == 4


def test_answer_during_drain_survives_continue_as_new(client, write_flow, model, short_home):
    slow_node = "{type: llm, model: lab, prompt: slow}"
    flow = write_flow(
        f"nodes: {{slow: {slow_node}, busy: {MULTI_HISTORY_NODE}, ask: {{type: approval, message: Well}}}}"
    )
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse(
        "ok", resume_event=resume_event if request.prompt == "slow" else None
    )
    run_id = client.start(flow)

    def is_continue_as_new_suggested():
        return any(
            event.workflow_task_started_event_attributes.suggest_continue_as_new
            for event in fetch_histories(short_home, run_id)[0]
        )

    wait_until(is_continue_as_new_suggested)
    client.answer(run_id, approved=True, comment="early")
    resume_event.set()
    assert client.wait(run_id).nodes["ask"].output["comment"] == "early"
    assert sorted(model.prompts) == sorted([*LOOP_PROMPTS, "slow"])


def test_deadlines_survive_continue_as_new(client, write_flow, model, short_home):
    """Each history is shorter than the waits, so a wait that restarted with each history would never end."""
    flow = write_flow("""
        nodes:
          nap: {type: sleep, seconds: 2}
          ask: {type: approval, message: Well, timeout: 2, on_reject: continue}
          slow: {type: loop, max: 1, timeout: 2, on_error: {output: {}}, nodes: {nap: {type: sleep, seconds: 600}}}
          busy: {type: loop, max: 100000, nodes: {say: {type: llm, model: lab, prompt: hi}}}
    """)
    started_at = time.time()
    run_id = client.start(flow)

    def get_finished_nodes():
        nodes = client.show(run_id).nodes
        return nodes if all(nodes[name].finished for name in ("nap", "ask", "slow")) else None

    nodes = wait_until(get_finished_nodes)
    assert min(nodes[name].finished.timestamp() for name in ("nap", "ask", "slow")) > started_at + 2
    assert (nodes["ask"].output["approved"], nodes["slow"].error.type) == (False, "timeout")
    wait_until(lambda: len(fetch_histories(short_home, run_id)) > 2)
    assert client.cancel(run_id).status == "cancelled"


def test_thread_lock_survives_continue_as_new(client, write_flow, model):
    chat_node = "{type: llm, model: lab, history: use, prompt: '{{ inputs.message }}', after: busy}"
    flow = write_flow(
        f"inputs: {{message: {{}}}}\nnodes: {{busy: {MULTI_HISTORY_NODE}, talk: {chat_node}}}\noutputs: {{reply: x}}"
    )
    for run_id in [client.start_chat(flow, message, thread="long") for message in "ab"]:
        client.wait(run_id)
    assert model.prompts == [*LOOP_PROMPTS, "a", *LOOP_PROMPTS, "b"]
    assert [message["content"] for message in client.thread("long").messages] == list("aabb")
