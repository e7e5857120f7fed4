"""Reusing the turns and tool calls of an agent."""

from collections import Counter

import pytest

from support.model_server import ScriptedResponse

TOOLS = "tools: {step: {parameters: {type: object, properties: {name: {type: string}}}, run: {POST /{{ args.name }}}}}"
AGENT = "{type: llm, model: lab, tools: [step], max_turns: 50, prompt: PROMPT}"
AGENT_FLOW = f"{TOOLS}\nnodes: {{agent: {AGENT.replace('PROMPT', 'fail')}}}"
LOOP_AGENT = AGENT.replace("PROMPT", """"{{ 'fail' if index else 'pass' }}" """)
LOOP_FLOW = f"{TOOLS}\nnodes: {{again: {{type: loop, max: 2, nodes: {{agent: {LOOP_AGENT}}}}}}}"
SUBFLOW_FLOW = "nodes: {sub: {type: flow, file: sub.yaml}}"


def assert_no_repeats(server, expected_count):
    assert (len(server.accepted_paths), len(set(server.accepted_paths))) == (expected_count, expected_count)


@pytest.mark.parametrize(
    ("text", "turn_count", "agent_count"),
    [(AGENT_FLOW, 50, 1), (LOOP_FLOW, 5, 2), (SUBFLOW_FLOW, 5, 1)],
    ids=["top level", "loop", "subflow"],
)
def test_agent_failed_before_last_turn_pays_for_two_turns(
    client, write_flow, model, server, script_agent, text, turn_count, agent_count
):
    script_agent(turn_count, failing_turn=turn_count - 1)
    write_flow(AGENT_FLOW, "sub.yaml")
    origin = client.run(write_flow(text))
    assert (origin.status, len(model.requests)) == ("failed", turn_count * agent_count - 1)
    failed_request = model.requests.pop()
    model.requests.clear()
    rerun = client.rerun(origin.id, max_tokens=10_000)
    assert (rerun.status, len(model.requests), rerun.usage.total_tokens) == ("completed", 2, 30)
    assert model.requests[0].body == failed_request.body
    assert_no_repeats(server, (turn_count - 1) * agent_count)
    tool_steps = [step for step in client.steps(rerun.id).values() if step.type == "http"]
    assert Counter(step.reused for step in tool_steps) == {True: len(tool_steps) - 1, False: 1}


def test_agent_in_retried_row_pays_for_two_turns(client, write_flow, model, server, script_agent):
    script_agent(5, failing_turn=4)
    agent = AGENT.replace("PROMPT", "'{{ inputs.name }}'")
    flow = write_flow(f"{TOOLS}\ninputs: {{name: {{type: string}}}}\nnodes: {{agent: {agent}}}")
    rows = [{"name": "fail"}, {"name": "pass"}]
    batch = client.batch(flow, rows)
    model.requests.clear()
    assert client.batch(flow, rows, id=batch.id, retry_failed=True).completed == 2
    assert len(model.requests) == 2
    assert_no_repeats(server, 8)


def test_reused_turns_respect_edited_max_turns_and_approve(client, write_flow, model, server, script_agent):
    script_agent(4, failing_turn=3)
    origin = client.run(write_flow(AGENT_FLOW))
    model.requests.clear()
    limited_rerun = client.rerun(origin.id, flow=write_flow(AGENT_FLOW.replace("max_turns: 50", "max_turns: 2")))
    assert (limited_rerun.error.type, model.requests) == ("limit", [])
    rerun = client.rerun(limited_rerun.id, flow=write_flow(AGENT_FLOW.replace("run:", "approve: true, run:")))
    assert [request.arguments for request in rerun.requests] == [{"name": "fail3"}]
    assert (client.approve(rerun.id).status, len(model.requests)) == ("completed", 2)
    assert_no_repeats(server, 3)


def test_edited_tool_arguments_and_reported_failure_kept(client, write_flow, model, server, script_agent):
    script_agent(4, failing_turn=4)
    server.failing_paths.add("/fail2")
    run_id = client.run(write_flow(AGENT_FLOW.replace("run:", "approve: true, run:"))).id
    client.approve(run_id)
    client.approve(run_id)
    assert client.approve(run_id, arguments={"name": "edited"}).status == "failed"
    failed_request = model.requests[-1]
    rerun = client.rerun(run_id)
    assert (rerun.status, len(model.requests), len(server.requests)) == ("completed", 5, 3)
    assert model.requests[-1].body == failed_request.body


def test_undone_tool_call_repeated_and_turns_reused(client, write_flow, model, server, script_agent):
    script_agent(3, failing_turn=3)
    origin = client.run(write_flow(AGENT_FLOW.replace("run:", "undo: {POST /undo}, run:")))
    assert (client.rerun(origin.id).status, len(model.requests)) == ("completed", 4)
    assert server.accepted_paths == ["/fail1", "/fail2", "/undo", "/undo", "/fail1", "/fail2"]


def test_from_tool_call_keeps_earlier_turns(client, write_flow, model, server, script_agent):
    script_agent(4)
    origin = client.run(write_flow(AGENT_FLOW))
    client.rerun(origin.id, "agent[2:0].step")
    assert [len(request.tool_results) for request in model.requests[4:]] == [2, 3]
    assert server.accepted_paths[3:] == ["/fail2", "/fail3"]


def test_changed_conversation_keeps_tool_calls_until_one_differs(client, write_flow, model, server):
    def script_calls(*names):
        model.script(*(ScriptedResponse(tool_calls=[("step", {"name": name})]) for name in names), "done")

    script_calls("mail", "write_a", "test")
    origin = client.run(write_flow(AGENT_FLOW))
    script_calls("mail", "write_b", "test")
    client.rerun(origin.id, flow=write_flow(AGENT_FLOW.replace("prompt: fail", "prompt: other")))
    assert server.accepted_paths[3:] == ["/write_b", "/test"]


def test_fallback_response_and_correction_reused(client, write_flow, model, server):
    text = """
        nodes:
          reserve: {POST /reserve, undo: {POST /release}}
          ask:
            type: llm
            model: {model: lab/small, fallback: lab/large}
            prompt: "{{ reserve.status }}"
            schema: {type: object, properties: {size: {type: integer}}, required: [size]}
          ship: {POST /ship/{{ ask.data.size }}}
    """
    model.script(ScriptedResponse(status=400), "not JSON", {"size": 3})
    server.failing_paths.add("/ship/3")
    origin = client.run(write_flow(text))
    server.failing_paths.clear()
    rerun = client.rerun(origin.id)
    assert (rerun.status, len(model.requests), rerun.nodes["ask"].reused) == ("completed", 3, True)
    assert (rerun.nodes["ask"].output, rerun.usage.total_tokens) == (origin.nodes["ask"].output, 0)
    model.script({"size": 4})
    client.rerun(rerun.id, flow=write_flow(text.replace("integer", "integer, minimum: 4")))
    assert server.accepted_paths[-1] == "/ship/4"


def test_truncated_response_not_reused_once_it_is_an_error(client, write_flow, model):
    text = "nodes: {say: {type: llm, model: lab, prompt: hi, on_length: continue}}"
    model.script(ScriptedResponse("cut", finish="length"), "whole")
    origin = client.run(write_flow(text))
    rerun = client.rerun(origin.id, flow=write_flow(text.replace("continue", "fail")))
    assert rerun.nodes["say"].output["text"] == "whole"


def test_nested_turn_on_thread_saved_once(client, write_flow, model, server, tmp_path):
    flow = write_flow("""
        inputs: {text: {type: string}}
        nodes:
          once:
            type: loop
            max: 1
            nodes:
              say: {type: llm, model: lab, history: use, prompt: "{{ inputs.text }}"}
              send: {POST /{{ say.text }}}
    """)
    thread = tmp_path.name
    server.failing_paths.add("/two")
    client.run(flow, {"text": "one"}, thread=thread)
    origin = client.run(flow, {"text": "two"}, thread=thread)
    server.failing_paths.clear()
    rerun = client.rerun(origin.id)
    client.rerun(rerun.id, "once[0].send")
    client.run(flow, {"text": "three"}, thread=thread)
    assert model.prompts == ["one", "two", "three"]
    assert [message["content"] for message in model.requests[-1].messages] == ["one", "one", "two", "two", "three"]
