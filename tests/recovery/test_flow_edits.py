"""`resume` with an edited flow: the edits that it accepts complete correctly, and the others change nothing."""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import perdure
from perdure.recovery.node_changes import list_changed_keys
from perdure_activities.runtime.environment import Environment
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.planner import plan_program
from perdure_flow.compiler.program import Program
from support.model_server import ModelServer, ScriptedResponse
from support.paused_runs import REMOVED, PausedRun, apply_edits, echo_unless_bad, llm, write_flow_data

TOPIC_SCHEMA = {"type": "object", "properties": {"topic": {"type": "string"}}, "required": ["topic"]}
CHAIN_FLOW = {
    "inputs": {"name": {"type": "string", "default": "Ada"}},
    "models": {"lab": {"model": "lab/small"}},
    "nodes": {
        "first": llm("first {{ inputs.name }}"),
        "unused": llm("unused", when=False),
        "handled": llm("bad handled", on_error={"output": {"text": "default"}}),
        "second": llm("bad {{ first.text }} {{ handled.text }}"),
        "third": llm("third {{ second.text }}"),
    },
    "outputs": {"text": "{{ third.text }}"},
}
MAP_FLOW = {
    "nodes": {
        "setting": {"type": "set", "value": "s"},
        "unused": {"type": "set", "value": "u", "when": False},
        "each": {
            "type": "map",
            "over": ["a", "bad", "c"],
            "concurrency": 1,
            "vars": {"tag": "t"},
            "nodes": {
                "draft": {"type": "set", "value": "{{ tag }}-{{ item }}"},
                "send": llm("send {{ draft.value }}"),
                "log": llm("log {{ send.text }}"),
            },
            "outputs": {"text": "{{ log.text }}"},
        },
    },
    "outputs": {"texts": "{{ each.results | map(attribute='text') | list }}"},
}
SEND_FIX = {"/each/send.prompt": "sent {{ index }}"}
AGENT_FLOW = {
    "tools": {
        "look": {"parameters": {"type": "object"}, "run": {"type": "set", "value": "old"}},
        "pay": {"parameters": {"type": "object"}, "run": llm("pay"), "undo": llm("refund")},
    },
    "nodes": {"agent": llm("{{ task }}", vars={"task": "go"}, tools=["look", "pay"], max_turns=2)},
    "outputs": {"text": "{{ agent.text }}"},
}


@pytest.fixture
def pause(client, write_flow, model):
    model.respond = echo_unless_bad
    return lambda flow, *failed_steps: PausedRun(client, write_flow, model, flow, list(failed_steps))


def call_tools(*names):
    return ScriptedResponse(tool_calls=[(name, {}) for name in names])


def create_ordered_responder():
    """Return `echo_unless_bad`, except that the prompt `bad` fails only after another bad prompt has arrived."""
    other_arrived = threading.Event()

    def respond(request):
        if request.prompt == "bad":
            return ScriptedResponse(status=400, resume_event=other_arrived)
        if "bad" in request.prompt:
            other_arrived.set()
        return echo_unless_bad(request)

    return respond


def test_edit_of_finished_nodes_rejected_by_node_and_key(pause):
    run = pause(CHAIN_FLOW, "second")
    message = run.assert_edit_rejected(
        {"/first.prompt": "other", "/first.system": "brief", "/handled.on_error": REMOVED, "/unused.when": True},
        "first: `system`, `prompt` changed, but first has finished",
        "handled: `on_error` changed",
        "unused: `when` changed, but unused has been skipped",
        f"perdure rerun {run.id} --flow",
    )
    assert len(message.splitlines()) == 5
    run.assert_edit_rejected({"/first": REMOVED, "/second.prompt": "fixed"}, "first: it was removed")
    run.assert_edit_rejected({"/first": {"type": "shell", "command": ["true"]}}, "first: `type` changed")
    run.assert_edit_rejected({"models.lab.temperature": 1}, "first: `model` changed", "a model of their own")
    run.assert_edit_rejected({"/new": llm("new"), "/first.after": ["new"]}, "first: `after` changed")
    run.assert_edit_rejected({"/first.undo": llm("undo")}, "first: `undo` was added")
    run.assert_edit_rejected({"/second.on_error": {"run": "unused"}}, "unused: the `on_error` of `second` now names it")
    run.assert_edit_rejected({"name": "other"}, "name: it changed from 'flow' to 'other'")
    run.assert_edit_rejected({"inputs.name.default": "Bo"}, "inputs.name: `default` changed")
    run.assert_edit_rejected({"inputs.age": {"default": 1}}, "inputs.age: it was added")
    record, prompts = run.resume({"/second.prompt": "fixed {{ first.text }} {{ handled.text }}"})
    assert prompts == ["fixed first Ada default", "third fixed first Ada default"]
    assert record.outputs == {"text": "third fixed first Ada default"}


def test_faulty_flow_rejected_and_run_still_resumable(pause, client):
    run = pause(CHAIN_FLOW, "second")
    before = client.show(run.id)
    with pytest.raises(perdure.FlowError, match="unknown name 'frist'"):
        client.resume(run.id, flow=run.write({"/second.prompt": "{{ frist.text }}"}))
    assert client.show(run.id) == before
    assert run.resume({"/second.prompt": "fixed"})[1] == ["fixed", "third fixed"]


def test_edit_of_policies_provider_and_unstarted_nodes_accepted(pause, model):
    run = pause(CHAIN_FLOW, "second")
    with ModelServer() as other_server:
        edits = {
            "providers": {"lab": other_server.provider(headers={"X-Team": "a"})},
            "models.lab": {"model": "lab/small", "timeout": 30, "fallback": "lab/large"},
            "inputs.name.description": "A name.",
            "/first.description": "The first step.",
            "/first.retries": 1,
            "/first.timeout": 20,
            "/first.on_error": "interrupt",
            "/unused.prompt": "still unused",
            "/added": llm("added {{ first.context | length }}"),
            "/third": REMOVED,
            "outputs": {"second": "{{ second.text }}", "added": "{{ added.text }}"},
        }
        record, prompts = run.resume(edits)
    assert prompts == []
    assert sorted(other_server.prompts) == ["added 2", "bad first Ada default"]
    assert record.outputs == {"second": "bad first Ada default", "added": "added 2"}


@pytest.mark.parametrize(
    ("edits", "expected_text"),
    [
        ({"/second": REMOVED, "/third.prompt": "alone"}, "alone"),
        ({"/second": {"type": "set", "value": 2}, "/third.prompt": "third {{ second.value }}"}, "third 2"),
        ({"/second.when": False, "/third.join": "always", "/third.prompt": "{{ second.text or 'none' }}"}, "none"),
    ],
    ids=["removed", "type", "condition"],
)
def test_failed_node_replaced_or_removed_run_completes(pause, edits, expected_text):
    run = pause(CHAIN_FLOW, "second")
    record, prompts = run.resume(edits)
    assert (record.outputs, prompts) == ({"text": expected_text}, [expected_text])


def test_failed_flow_outputs_corrected_without_any_call(pause):
    run = pause({"nodes": {"first": llm("first")}, "outputs": {"text": "{{ first.text | int }}"}})
    run.assert_skip_rejected("", {"text": "x"}, "cannot be skipped")
    record, prompts = run.resume({"outputs.text": "{{ first.text }}"})
    assert (record.outputs, prompts) == ({"text": "first"}, [])


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"/step.on_error.output.text": "default"}, "default"),
        ({"/step.prompt": "fixed", "/step.on_error": REMOVED}, "fixed"),
    ],
    ids=["handler", "node"],
)
def test_failed_error_handler_corrected(pause, edits, expected):
    step = llm("bad", on_error={"output": {"text": "{{ 'x' | int }}"}})
    run = pause({"nodes": {"step": step}, "outputs": {"text": "{{ step.text }}"}}, "step")
    assert run.resume(edits)[0].outputs == {"text": expected}


def test_failed_error_handler_of_map_must_stay(pause):
    run = pause(apply_edits(MAP_FLOW, {"/each.on_error": {"output": {"results": "{{ 'x' | int }}"}}}), "each")
    run.assert_edit_rejected({"/each.on_error": REMOVED}, "each: `on_error` changed", "edit only its `output`")
    record, prompts = run.resume({"/each.on_error.output.results": []})
    assert (record.outputs, prompts) == ({"texts": []}, [])


def test_prompt_edited_after_invalid_responses_is_sent(pause):
    run = pause({"nodes": {"ask": llm("prose", schema=TOPIC_SCHEMA)}, "outputs": {"data": "{{ ask.data }}"}}, "ask")
    run.assert_edit_rejected({"/ask": {"type": "http", "url": "{{ run.id }}"}}, "ask: `type` changed", "rename")
    record, prompts = run.resume({"/ask.prompt": '{"topic": "tea"}'})
    assert record.outputs == {"data": {"topic": "tea"}}
    assert len(prompts) == 1


def test_edit_of_begun_map_rejected_except_failed_step_and_its_dependents(pause):
    run = pause(MAP_FLOW, "each[1].send")
    run.assert_edit_rejected({"/each.over": ["a", "b"]}, "each: `over` changed, but each has begun")
    run.assert_edit_rejected({"/each.vars.tag": "u", "/each.when": "setting.value"}, "`vars` changed", "`when` changed")
    run.assert_edit_rejected({"/each/draft.value": "x"}, "each.draft: `value` changed, but each[0].draft has finished")
    run.assert_edit_rejected({"/each.outputs.more": 1}, "`outputs` gained `more`", "each[0]")
    run.assert_edit_rejected({"/each/send.prompt": "{{ unused.value }}"}, "each: it now depends on `unused`")
    run.assert_edit_rejected({"/each": REMOVED, "outputs": {}}, "each: it was removed, but each is in progress")
    edits = {
        "/prefix": llm("prefix"),
        "/each.concurrency": 2,
        "/each/send.prompt": "{{ prefix.text }} {{ setting.value }} {{ index }}",
        "/each/check": llm("check {{ send.text }}"),
        "/each/log.prompt": "logged {{ check.text }}",
        "/each.outputs.text": "{{ log.text }}!",
    }
    record, prompts = run.resume(edits)
    assert record.outputs == {"texts": ["log send t-a", "logged check prefix s 1!", "logged check prefix s 2!"]}
    stages = ("", "check ", "logged check ")
    assert prompts == sorted(["prefix", *(f"{stage}prefix s {index}" for stage in stages for index in (1, 2))])


def test_edit_of_finished_bodies_agent_tools_and_begun_sleep_rejected(pause, client):
    step = {"type": "set", "value": 1}
    nodes = {
        "each": {"type": "map", "over": [1], "nodes": {"step": step}, "outputs": {"value": 1}},
        "repeat": {"type": "loop", "max": 2, "nodes": {"step": step}},
        "agent": llm("go", tools=["look"]),
        "delay": {"type": "sleep", "seconds": 3600},
        "last": llm("bad", after=["each", "repeat", "agent"]),
    }
    run = pause({"tools": {"look": AGENT_FLOW["tools"]["look"]}, "nodes": nodes}, "last")
    run.assert_edit_rejected(
        {
            "/each.outputs.value": 2,
            "/repeat/added": step,
            "/repeat.max": 3,
            "tools.look.description": "Looks.",
            "/delay.seconds": 1,
        },
        "each: `outputs` changed, but each has finished",
        "repeat: `nodes` gained `added`",
        "repeat: `max` changed",
        "agent: `tools.look` changed",
        "delay: `seconds` changed, but delay has begun",
    )
    assert client.cancel(run.id).status == "cancelled"


def test_failed_item_outputs_and_failed_over_corrected(pause):
    flow = apply_edits(MAP_FLOW, {"/each.over": "{{ setting.value }}", "/each.outputs.text": "{{ 2 // (1 - index) }}"})
    run = pause(flow, "each")
    record, _ = run.resume({"/each.over": ["a", "b"], "/each.vars.tag": "u"}, "paused")
    assert record.failed_steps == ["each[1]"]
    record, prompts = run.resume({"/each.outputs.text": "{{ log.text }}"})
    assert (record.outputs, prompts) == ({"texts": [2, "log send u-b"]}, [])


def test_removed_node_neither_hides_outer_node_nor_returns_with_recorded_results(pause, model):
    # Item 1 fails in `note` only after item 0 has finished `note` and failed in `last`.
    body = {"note": llm("{{ item }}"), "last": llm("bad last", after=["note"])}
    each = {"type": "map", "over": ["inner", "bad"], "nodes": body, "outputs": {"text": "{{ last.text }}"}}
    flow = {"nodes": {"note": llm("outer"), "each": each, "end": llm("bad end", after=["each"])}}
    model.respond = create_ordered_responder()
    run = pause({**flow, "outputs": {"results": "{{ each.results }}"}}, "each[0].last", "each[1].note")
    _, prompts = run.resume({"/each/note": REMOVED, "/each/last": llm("{{ note.text }} {{ index }}")}, "paused")
    assert prompts == ["bad end", "outer 0", "outer 1"]
    run.assert_edit_rejected({"/each/note": llm("again")}, "each.note: it was added, but a removed node")


def test_new_output_of_node_finished_in_open_item_needs_default(pause, model):
    body = {"draft": llm("{{ item }}"), "send": llm("bad {{ draft.text }}")}
    each = {"type": "map", "over": ["a", "bad"], "nodes": body, "outputs": {"text": "{{ send.text }}"}}
    model.respond = create_ordered_responder()
    flow = {"nodes": {"each": each}, "outputs": {"results": "{{ each.results }}"}}
    run = pause(flow, "each[0].send", "each[1].draft")
    edits = {"/each/draft": llm('{"topic": "tea"}', schema=TOPIC_SCHEMA), "/each/send.prompt": "{{ draft.data.topic }}"}
    run.assert_edit_rejected(edits, "each.send.prompt: it reads `draft.data.topic`, but each[0].draft has finished")
    record, prompts = run.resume({**edits, "/each/send.prompt": "{{ draft.data.topic | default('none') }}"})
    assert record.outputs == {"results": [{"text": "none"}, {"text": "tea"}]}
    assert len(prompts) == 3


def test_loop_max_raised_continues_from_finished_passes(pause):
    loop = {
        "type": "loop",
        "state": {"text": "x"},
        "max": 2,
        "until": "state.text | length > 4",
        "nodes": {"grow": llm("{{ state.text }}x")},
        "outputs": {"text": "{{ grow.text }}"},
    }
    run = pause({"nodes": {"repeat": loop}, "outputs": {"text": "{{ repeat.state.text }}"}}, "repeat")
    run.assert_edit_rejected({"/repeat.state.text": "y"}, "repeat: `state` changed, but repeat has begun")
    run.assert_edit_rejected({"/repeat.max": "{{ 9 }}"}, "repeat: `max` changed")
    record, prompts = run.resume({"/repeat.max": 9, "/repeat.until": "state.text | length > 3"})
    assert (record.outputs, prompts) == ({"text": "xxxx"}, ["xxxx"])


def test_subflow_edit_accepted_only_for_failed_and_later_steps(pause, write_flow):
    subflow = {
        "inputs": {"word": {"type": "string"}},
        "nodes": {"before": {"type": "set", "value": "{{ inputs.word }}"}, "step": llm("{{ before.value }}")},
        "outputs": {"text": "{{ step.text }}"},
    }
    write_flow_data(write_flow, subflow, "sub.yaml")
    write_flow_data(write_flow, subflow, "other.yaml")
    nodes = {
        "one": {"type": "flow", "file": "sub.yaml", "inputs": {"word": "good"}},
        "two": {"type": "flow", "file": "sub.yaml", "inputs": {"word": "bad"}, "after": ["one"]},
    }
    run = pause({"nodes": nodes, "outputs": {"texts": ["{{ one.text }}", "{{ two.text }}"]}}, "two.step")
    run.assert_edit_rejected({"/two.inputs.word": "fine"}, "two: `inputs` changed, but two has begun")
    run.assert_edit_rejected({"/two.file": "other.yaml"}, "two: `file` changed")
    write_flow_data(write_flow, apply_edits(subflow, {"/before.value": "x", "inputs.n": {"default": 1}}), "sub.yaml")
    run.assert_edit_rejected({}, "sub.yaml#before: `value` changed", "sub.yaml#inputs.n: it was added")
    write_flow_data(write_flow, apply_edits(subflow, {"/step.prompt": "fixed", "outputs.more": 1}), "sub.yaml")
    run.assert_edit_rejected({"outputs.more": "{{ one.more }}"}, "outputs.more: it reads `one.more`")
    record, prompts = run.resume({"outputs.more": "{{ two.more }}"})
    assert (record.outputs, prompts) == ({"texts": ["good", "fixed"], "more": 1}, ["fixed"])


def test_agent_with_tool_turns_keeps_conversation_and_takes_new_settings(pause, model):
    model.script(call_tools("look", "pay"), "paid", call_tools("look"))
    run = pause(AGENT_FLOW, "agent")
    run.assert_edit_rejected({"/agent.vars.task": "other"}, "agent: `prompt` changed", "edit `system` instead")
    run.assert_edit_rejected({"/agent.tools": ["look"], "tools.pay": REMOVED}, "tool:pay: `undo` was removed")
    model.script(call_tools("look"), "done")
    edits = {
        "/agent.system": "brief",
        "/agent.model": "lab/large",
        "/agent.max_turns": 5,
        "tools.look.run.value": "new",
    }
    record, prompts = run.resume(edits)
    assert (record.outputs, prompts) == ({"text": "done"}, ["go", "go"])
    last_request = model.requests[-1]
    assert (last_request.system, last_request.model) == ("brief", "large")
    assert last_request.tool_results == ["old", "paid", "new"]


def test_tool_with_unstarted_call_must_stay_and_fallback_may_go(client, write_flow, model):
    release = threading.Event()
    model.script(
        ScriptedResponse(status=404), ScriptedResponse(tool_calls=[("look", {})], resume_event=release), "done"
    )
    flow = apply_edits(AGENT_FLOW, {"/agent.model": {"model": "lab/small", "fallback": "lab/large"}})
    run_id = client.start(write_flow_data(write_flow, flow))
    model.wait(2)
    client.request_pause(run_id)
    release.set()
    assert client.wait(run_id).status == "paused"
    for edits, fragment in [
        ({"/agent.tools": ["pay"], "tools.look": REMOVED}, r"tool:look: it was removed, but agent\[1:0\].look"),
        ({"tools.look.approve": True}, "tool:look: `approve` changed"),
        ({"tools.look.parameters.required": ["query"]}, "tool:look: `parameters` changed"),
    ]:
        with pytest.raises(perdure.Conflict, match=fragment):
            client.resume(run_id, flow=write_flow_data(write_flow, apply_edits(flow, edits)))
    edits = {"/agent.model": "lab/other", "/agent.tools": ["look"], "tools.pay": REMOVED}
    record = client.resume(run_id, flow=write_flow_data(write_flow, apply_edits(flow, edits)))
    assert record.outputs == {"text": "done"}
    assert [request.model for request in model.requests] == ["small", "large", "other"]


def test_node_with_open_or_approved_request_may_not_change(pause, client, model):
    flow = {"nodes": {"send": llm("send 5", approve=True), "step": llm("bad")}, "outputs": {"text": "{{ send.text }}"}}
    run = pause(flow, "step")
    run.assert_edit_rejected({"/send.prompt": "send 500"}, "send: `prompt` changed, but a person has been asked")
    run.assert_edit_rejected({"/send.approve": False}, "send: `approve` changed")
    assert client.approve(run.id).status == "paused"
    run.assert_edit_rejected({"/send.prompt": "send 500"}, "send: `prompt` changed")
    record, prompts = run.resume({"/step.prompt": "fixed", "/send.retries": 1})
    assert (record.outputs, prompts) == ({"text": "send 5"}, ["fixed", "send 5"])


def test_registered_undo_edited_runs_with_saved_values(pause):
    nodes = {
        "other": llm("other"),
        "pay": llm("pay", undo=llm("refund {{ pay.text }}")),
        "step": llm("bad", after=["pay", "other"]),
    }
    run = pause({"nodes": nodes}, "step")
    run.assert_edit_rejected({"/pay.undo": REMOVED}, "pay: `undo` was removed")
    run.assert_edit_rejected({"/pay.undo.prompt": "{{ other.text }}"}, "pay: `undo` now reads `other`")
    _, prompts = run.resume({"/pay.undo.prompt": "return {{ pay.finish_reason }}", "on_error": "interrupt"}, "failed")
    assert prompts == ["bad", "return stop"]


def test_undo_of_uncertain_step_must_stay(pause, shop):
    pay = {"type": "http", "method": "POST", "url": f"{shop.url}/drop", "undo": llm("refund")}
    run = pause({"nodes": {"pay": pay}}, "pay")
    run.assert_edit_rejected({"/pay": llm("other")}, "pay: `undo` was removed, but pay may still have to be undone")
    assert shop.list_paths() == ["/drop"]


def test_steps_that_rerun_reuses_are_finished_work(client, write_flow, model):
    model.respond = echo_unless_bad
    origin = client.run(write_flow_data(write_flow, MAP_FLOW))
    run = client.rerun(origin.id, on_error="pause")
    assert run.failed_steps == ["each[1].send"]
    with pytest.raises(perdure.Conflict, match=r"each.draft: `value` changed"):
        client.resume(run.id, flow=write_flow_data(write_flow, apply_edits(MAP_FLOW, {"/each/draft.value": "x"})))
    record = client.resume(run.id, flow=write_flow_data(write_flow, apply_edits(MAP_FLOW, SEND_FIX)))
    assert record.outputs == {"texts": ["log send t-a", "log sent 1", "log sent 2"]}
    assert model.prompts.count("send t-a") == 1


def test_batch_edit_checked_against_all_unfinished_rows(client, write_flow, model, tmp_path):
    model.respond = echo_unless_bad
    flow = {
        "on_error": "pause",
        "inputs": {"word": {"type": "string"}},
        "nodes": {"first": llm("first"), "second": llm("{{ inputs.word }} {{ first.text }}")},
        "outputs": {"text": "{{ second.text }}"},
    }
    table = tmp_path / "rows.jsonl"
    table.write_text("".join(json.dumps({"word": word}) + "\n" for word in ("good", "bad 1", "bad 2")))
    batch = client.batch(write_flow_data(write_flow, flow), table)
    assert (batch.status, batch.paused) == ("paused", 2)
    with pytest.raises(perdure.Conflict, match=r"(?s)outputs.more: it was added.*first: `prompt` changed"):
        edited_flow = apply_edits(flow, {"/first.prompt": "other", "outputs.more": 1})
        client.resume_batch(batch.id, flow=write_flow_data(write_flow, edited_flow))
    assert client.show_batch(batch.id).paused == 2
    edited_flow = apply_edits(flow, {"/second.prompt": "fixed {{ inputs.word[-1] }}"})
    assert client.resume_batch(batch.id, flow=write_flow_data(write_flow, edited_flow)).status == "completed"
    assert [row.outputs["text"] for row in client.batch_rows(batch.id)] == ["good first", "fixed 1", "fixed 2"]
    assert sorted(model.prompts[6:]) == ["fixed 1", "fixed 2"]


def test_examples_unchanged_by_snapshot_have_no_changed_keys():
    services = SimpleNamespace(get_environment=lambda program, module: Environment())
    paths = [path for path in (Path(__file__).parents[2] / "examples").rglob("*.yaml") if not perdure.check(path)]
    assert len(paths) > 5
    for path in paths:
        flow = compile_flow(path)
        stored_flow = plan_program(Program.from_snapshot(flow.program.snapshot))
        for ref, site in flow.sites.items():
            assert list_changed_keys(services, stored_flow.sites[ref], site) == [], (path, ref)
