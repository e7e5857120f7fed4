"""`skip`: the outputs that it accepts reach the later steps, and the others leave the run paused."""

import asyncio

import pytest

import perdure
from perdure.recovery.skip_outputs import build_skip_outputs
from perdure_flow.compiler.compiler import compile_flow
from support.model_server import ScriptedResponse
from support.paused_runs import PausedRun, echo_unless_bad, llm, write_flow_data

TOPIC_SCHEMA = {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}
EACH = {"type": "map", "over": [1], "nodes": {"x": llm("x")}, "outputs": {"text": "{{ x.text }}"}}
WORD_SUBFLOW = {"inputs": {"word": {"type": "string"}}, "nodes": {}}
FAILING_READERS = [
    llm("{{ x.text }}"),
    llm("{{ inputs.flag }}: {{ x.text | upper }}"),
    llm("{% if inputs.flag %}a{% endif %}{{ x.text }}"),
    llm("{{ alias }} {{ inputs.flag }}", vars={"alias": "{{ x.text }}"}),
    llm("${1}", after=["x"]),
    llm("{{ x.text }}", when="not x.data"),
    llm("a", when="x.data.score > 1"),
    {"type": "set", "value": "{{ x.data.score + 1 }}"},
    {"type": "shell", "command": ["echo", "{{ x.text }}"]},
    {**EACH, "over": "{{ x.data }}", "nodes": {"y": llm("y")}, "outputs": {}},
    {**EACH, "nodes": {"y": llm("{{ item }} {{ x.text }}")}, "outputs": {}},
    {"type": "flow", "file": "sub.yaml", "inputs": {"word": "{{ x.text }}"}},
]
"""Nodes that fail if all the outputs of the node `x` are null."""
TOLERANT_READERS = [
    llm("{{ x.text | default('none') }} {{ x.text or inputs.flag }}"),
    llm("{% if not inputs.flag %}{{ x.text }}{% endif %}a"),
    llm("{% set x = {'text': inputs.flag} %}{{ x.text }}", after=["x"]),
    llm("{{ x.text }}", when="x.text"),
    llm("{{ x.text }}", when="not inputs.flag"),
    llm("{{ x.text }}", on_error={"output": {}}),
    llm("a", vars={"unused": "a {{ x.text }}"}, undo=llm("{{ x.text }}")),
    {"type": "set", "value": {"topic": "{{ x.data.topic }}"}},
    {**EACH, "nodes": {"x": llm("inner"), "y": llm("{{ x.text }}")}, "outputs": {}},
]


@pytest.fixture
def pause(client, write_flow, model):
    model.respond = echo_unless_bad
    return lambda flow, *failed_steps: PausedRun(client, write_flow, model, flow, list(failed_steps))


@pytest.fixture
def build_outputs(write_flow):
    write_flow_data(write_flow, WORD_SUBFLOW, "sub.yaml")

    def build(nodes, path="x", output=None, outputs=None):
        flow = {"inputs": {"flag": {"default": True}}, "nodes": nodes, "outputs": outputs or {}}
        return asyncio.run(build_skip_outputs(compile_flow(write_flow_data(write_flow, flow)), path, output))

    return build


def nest(depth):
    return [nest(depth - 1)] if depth else []


def test_unfit_outputs_rejected_and_fitting_ones_reach_later_steps(pause):
    nodes = {"ask": llm("bad", schema=TOPIC_SCHEMA), "reply": llm("about {{ ask.data.topic }}")}
    run = pause({"nodes": nodes, "outputs": {"reply": "{{ reply.text }}", "text": "{{ ask.text }}"}}, "ask")
    run.assert_skip_rejected("ask", ["tea"], "must be an object with the outputs of ask, which are text, data")
    run.assert_skip_rejected("ask", {"date": {}}, "output.date: ask has no such output; did you mean 'data'?")
    run.assert_skip_rejected("ask", {"data": {"topic": 1}, "text": 2}, "output.data.topic: ", "output.text: ")
    run.assert_skip_rejected("ask", {"data": {"topic": "tea", "score": float("nan")}}, "output.data: ")
    run.assert_skip_rejected("ask", {"data": {"topic": "tea", "deep": nest(70)}}, "nested more than 64 levels")
    run.assert_skip_rejected("ask", None, "reply.prompt", "'data' is null")
    run.assert_skip_rejected("reply", {"text": "x"}, "reply")
    record, prompts = run.skip("ask", {"data": {"topic": "{{ tea }}"}})
    assert prompts == ["about {{ tea }}"]
    assert record.outputs == {"reply": "about {{ tea }}", "text": '{"topic": "{{ tea }}"}'}
    assert (record.nodes["ask"].status, record.nodes["ask"].error.type) == ("skipped", "bad_request")


def test_step_and_outputs_of_map_items_skipped(pause):
    outputs = {"text": "{{ x.text }}", "ratio": "{{ 2 // (2 - index) }}"}
    each = {**EACH, "over": ["a", "bad", "c"], "concurrency": 1, "nodes": {"x": llm("{{ item }}")}, "outputs": outputs}
    run = pause({"nodes": {"each": each}, "outputs": {"all": "{{ each.results | join(' ', 'text') }}"}}, "each[1].x")
    run.assert_skip_rejected("each[1].x", {}, "outputs.all")
    record, prompts = run.skip("each[1].x", {"text": "b"}, "paused")
    assert (record.failed_steps, prompts) == (["each[2]"], ["c"])
    run.assert_skip_rejected("each[2]", {"results": []}, "each[2] has no such output; choose from text, ratio")
    run.assert_skip_rejected("each[2]", {"ratio": 0}, "outputs.all")
    record, prompts = run.skip("each[2]", {"text": "given"})
    assert (record.outputs, prompts) == ({"all": "a b given"}, [])


def test_step_in_subflow_in_loop_pass_skipped(pause, write_flow):
    subflow = {"inputs": {"word": {}}, "nodes": {"x": llm("{{ inputs.word }}")}, "outputs": {"text": "{{ x.text }}"}}
    write_flow_data(write_flow, subflow, "sub.yaml")
    call = {"type": "flow", "file": "sub.yaml", "inputs": {"word": "{{ ['a', 'bad', 'c'][index] }}"}}
    outputs = {"text": "{{ state.text }}{{ sub.text }}"}
    loop = {"type": "loop", "max": 3, "state": {"text": ""}, "nodes": {"sub": call}, "outputs": outputs}
    run = pause({"nodes": {"repeat": loop}, "outputs": {"text": "{{ repeat.state.text }}"}}, "repeat[1].sub.x")
    run.assert_skip_rejected("repeat[1].sub.x", None, "repeat.outputs.text")
    record, prompts = run.skip("repeat[1].sub.x", {"text": "b"})
    assert (record.outputs, prompts) == ({"text": "abc"}, ["c"])


def test_step_in_retried_map_skipped(pause, model):
    model.script(ScriptedResponse(status=503))
    each = {**EACH, "retries": 1, "retry_interval": 0.01, "nodes": {"x": llm("bad", retries=0)}}
    run = pause({"nodes": {"each": each}, "outputs": {"results": "{{ each.results }}"}}, "each~2[0].x")
    assert run.skip("each~2[0].x", {"text": "given"})[0].outputs == {"results": [{"text": "given"}]}


def test_step_in_tool_call_skipped_model_receives_its_output(pause, model):
    model.script(ScriptedResponse(tool_calls=[("look", {})]))
    tools = {"look": {"parameters": {"type": "object"}, "run": llm("bad", on_error="pause")}}
    run = pause({"tools": tools, "nodes": {"agent": llm("go", tools=["look"])}}, "agent[1:0].look")
    assert run.skip("agent[1:0].look", {"text": "given"})[1] == ["go"]
    assert model.requests[-1].tool_results == ["given"]


@pytest.mark.parametrize(
    ("node", "output", "fragment"),
    [
        ({"type": "http", "url": "{{ run.id }}"}, {"status": "200"}, "output.status"),
        ({"type": "shell", "command": ["true"]}, {"exit_code": 0.5}, "output.exit_code"),
        ({"type": "approval", "message": "?"}, {"approved": "yes"}, "output.approved"),
        ({"type": "branch", "source": 1, "cases": {"big": {}}}, {"big": 1}, "output.big"),
        ({"type": "set", "value": 1}, {"value": object()}, "not JSON data"),
        ({"type": "set", "value": 1}, {"value": float("inf")}, "output.value"),
        ({"type": "set", "value": 1}, {1: 2}, "no such output"),
        ({"type": "fail", "message": "no"}, {"value": 1}, "no such output"),
        (EACH, {"results": [1]}, "output.results.0"),
    ],
)
def test_output_of_wrong_type_rejected(build_outputs, node, output, fragment):
    with pytest.raises(perdure.FlowError, match=fragment):
        build_outputs({"x": node}, output=output)


@pytest.mark.parametrize("reader", FAILING_READERS)
def test_omitted_output_that_reader_needs_rejected(build_outputs, reader):
    with pytest.raises(perdure.FlowError, match=r"`reader\.[\w.]+` would fail"):
        build_outputs({"x": llm("x"), "reader": reader})


@pytest.mark.parametrize("reader", TOLERANT_READERS)
def test_omitted_output_that_reader_tolerates_is_null(build_outputs, reader):
    outputs = build_outputs({"x": llm("x"), "reader": reader})
    assert "text" in outputs
    assert set(outputs.values()) == {None}


def test_readers_of_null_outputs_fail_in_run_as_predicted(client, write_flow):
    write_flow_data(write_flow, WORD_SUBFLOW, "sub.yaml")
    handler = {"on_error": {"output": {}}}
    failing_nodes = {f"failing{index}": {**reader, **handler} for index, reader in enumerate(FAILING_READERS)}
    tolerant_nodes = {f"tolerant{index}": reader for index, reader in enumerate(TOLERANT_READERS)}
    nodes = {"x": llm("{{ 'x' | int }}", **handler), **failing_nodes, **tolerant_nodes}
    record = client.run(write_flow_data(write_flow, {"inputs": {"flag": {"default": True}}, "nodes": nodes}))
    assert record.status == "completed"
    assert {record.nodes[name].status for name in failing_nodes} == {"failed"}


def test_null_in_item_accepted_if_reader_selects_another_item(build_outputs):
    outputs = {"first": "a {{ each.results[0].text }}", "all": "{{ each.results | tojson }}"}
    assert build_outputs({"each": EACH}, "each[3].x", outputs=outputs)["text"] is None
