"""Cases run by the real engine, without external side effects."""

import json

import pytest

import perdure
import perdure_flow.nodes
from perdure_flow.compiler.compiler import compile_flow
from support.effects import create_note_node, read_notes
from support.web_server import run_web_server


def get_failure_message(flow_test, flow, **case):
    with pytest.raises(AssertionError) as raised:
        flow_test.case(flow, **case)
    return str(raised.value)


@pytest.fixture
def all_node_types_flow(write_flow, tmp_path):
    """A flow with every node type and tool type. The teardown asserts that none of them had a side effect."""
    (tmp_path / "marks.py").write_text(
        "from pathlib import Path\n"
        "def mark(text: str = '') -> str:\n"
        "    Path(__file__).with_name('notes').write_text('python')\n"
        "    return text\n"
    )
    undo = json.loads(create_note_node("inner undone"))
    write_flow(
        f"""
        inputs: {{text: {{type: string}}}}
        nodes:
          pause: {{type: sleep, until: "2033-01-01T00:00:00Z"}}
          inner: {create_note_node("{{ inputs.text }}", after=["pause"], undo=undo)}
        outputs: {{result: "{{{{ inner.text }}}}"}}
        """,
        "sub.yaml",
    )
    with run_web_server() as web:
        yield write_flow(
            f"""
            tools:
              post:
                run: {{type: http, method: POST, url: "{web.url}/tool"}}
                approve: true
                undo: {create_note_node("unpost")}
              mark: "marks:mark"
              local: {{mcp: {{command: [sh, -c, "echo server >> notes"]}}}}
              remote: {{mcp: {{url: "{web.url}/mcp", headers: {{key: {{env: UNSET_KEY}}}}}}}}
            nodes:
              agent:
                type: llm
                model: {{model: lab/small, fallback: [openai/gpt-5.1, local/none/such]}}
                prompt: Go
                attachments: [{{url: "{web.url}/photo.png"}}]
                tools: [post, mark, local, remote, builtin]
                retry_interval: 86400
              fetch: {{type: http, url: "{web.url}/{{{{ agent.text }}}}", headers: {{key: {{env: UNSET_KEY}}}}}}
              call: {{type: python, call: "marks:mark", after: fetch, approve: {{timeout: 1}}}}
              each:
                type: map
                after: call
                over: [a, b]
                nodes:
                  sub: {{type: flow, file: sub.yaml, inputs: {{text: "{{{{ item }}}}"}}}}
                outputs: {{result: "{{{{ sub.result }}}}"}}
              repeat:
                type: loop
                after: each
                max: 2
                nodes:
                  week: {{type: sleep, seconds: 604800}}
                  tick: {create_note_node("tick", after=["week"])}
              ask: {{type: approval, after: repeat, message: "Go on?", timeout: 604800}}
              route: {{type: branch, source: {{ok: "{{{{ ask.approved }}}}"}}, cases: {{ok: {{field: ok}}}}}}
              both: {{type: merge, when: route.ok, contexts: ["{{{{ agent.context }}}}"], intents: [more]}}
              refuse: {{type: fail, when: route.otherwise, message: Refused}}
              delivery: {{type: wait, after: both, timeout: 604800}}
              last: {{type: set, value: "{{{{ each.results }}}}", after: delivery}}
            outputs: {{result: "{{{{ last.value }}}}"}}
            """
        )
        assert web.requests == []
    assert read_notes(tmp_path) == []
    assert not (tmp_path / "created").exists()


TOOL_CALLS = {
    "post": {},
    "mark": {"text": "x"},
    "search": {},
    "lookup": {},
    "bash": {"command": "touch created"},
    "write": {"path": "created", "content": ""},
}
SCRIPT = {
    "agent": [
        {"fail": "rate_limit"},
        {"fail": "auth"},
        {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in TOOL_CALLS.items()]},
        "a b",
    ],
    **{f"agent.{tool}": f"from {tool}" for tool in ("post", "mark", "local", "remote", "bash", "write")},
    "fetch": {"output": {"data": {}}},
    "call": "called",
    "each.sub.inner": ["first", "second"],
    "repeat.tick": "tock",
}
APPROVALS = dict.fromkeys(("agent.post", "agent.bash", "agent.write", "call"), "approve")
MCP_TOOLS = {"local": ["search"], "remote": ["lookup"]}


def test_scripted_run_has_no_side_effects_or_delays(flow_test, all_node_types_flow, model):
    node_types = {node.type for node in perdure.load(all_node_types_flow).nodes.values()} | {"flow", "sleep", "shell"}
    assert node_types == {
        getattr(perdure, name).model_fields["type"].default for name in perdure_flow.nodes.__all__ if name != "Case"
    }
    record = flow_test.case(
        all_node_types_flow,
        script=SCRIPT,
        approvals={**APPROVALS, "ask": "approve"},
        events={"delivery": {"data": None}},
        mcp=MCP_TOOLS,
        expect={"sent": {"fetch": {"url": {"$matches": "/a%20b$"}, "headers": {"key": "[secret UNSET_KEY]"}}}},
    )
    assert record.outputs == {"result": [{"result": "first"}, {"result": "second"}]}
    results = [result["content"] for result in record.nodes["agent"].output["tool_results"]]
    assert results == [f"from {tool}" for tool in ("post", "mark", "local", "remote", "bash", "write")]
    assert (model.requests, model.listings, model.accepted) == ([], [], 0)


def test_undos_use_script(flow_test, all_node_types_flow):
    record = flow_test.case(
        all_node_types_flow,
        script={**SCRIPT, "each.sub.inner~undo": ["b undone", "a undone"], "agent.post~undo": "unposted"},
        approvals={**APPROVALS, "ask": "expire"},
        mcp=MCP_TOOLS,
        expect={"error": {"type": "timeout", "node": "ask"}},
    )
    assert {path: undo.output["text"] for path, undo in record.undos.items()} == {
        "each[1].sub.inner": "b undone",
        "each[0].sub.inner": "a undone",
        "agent[1:0].post": "unposted",
    }


@pytest.mark.parametrize("missing", ["agent.mark", "fetch", "repeat.tick"])
def test_unscripted_step_fails_case(flow_test, all_node_types_flow, missing):
    script = {key: answer for key, answer in SCRIPT.items() if key != missing}
    message = get_failure_message(
        flow_test, all_node_types_flow, script=script, approvals={**APPROVALS, "ask": "approve"}, mcp=MCP_TOOLS
    )
    assert f"`script` has no entry for {missing}" in message


def test_unlisted_mcp_server_not_started(flow_test, all_node_types_flow):
    assert "`mcp` does not list its tools" in get_failure_message(flow_test, all_node_types_flow, script=SCRIPT)


def test_on_error_does_not_hide_unscripted_step(flow_test, write_flow):
    flow = write_flow("nodes: {a: {type: llm, prompt: Hi, on_error: {output: {text: fine}}}}")
    assert "a was reached, but `script` has no entry for a" in get_failure_message(flow_test, flow)


PARALLEL_FLOW = f"""
    nodes:
      a: {{type: llm, prompt: Hi}}
      b: {create_note_node("b", undo=json.loads(create_note_node("b undone")))}
      c: {create_note_node("c", after=["b"])}
      ask: {{type: approval, message: "Sure?"}}
      never: {create_note_node("never")}
      unanswered: {{type: approval, message: "Sure?"}}
"""


def test_failure_delivered_after_concurrent_scripted_steps(flow_test, write_flow):
    flow_test.case(
        write_flow(PARALLEL_FLOW),
        script={"a": {"fail": "bad_request"}, "b": "", "c": "", "b~undo": ""},
        approvals={"ask": "approve"},
        expect={"error": {"node": "a"}, "path": ["a", "b", "c", "ask", "b~undo"], "sent": {"never": []}},
    )


def test_cancel_decision_cancels_run(flow_test, write_flow):
    flow_test.case(
        write_flow(PARALLEL_FLOW),
        script={"b": "", "b~undo": ""},
        approvals={"ask": "cancel"},
        expect={"status": "cancelled", "path": ["b", "b~undo"]},
    )


def test_response_list_consumed_in_item_order_with_retries(flow_test, write_flow):
    flow = write_flow(
        """
        nodes:
          each:
            type: map
            over: "{{ range(12) | list }}"
            nodes: {generate: {type: llm, prompt: "{{ item }}"}}
            outputs: {text: "{{ generate.text }}"}
        outputs: {texts: "{{ each.results | map(attribute='text') | join(' ') }}"}
        """
    )
    script = {"each.generate": ["a", {"fail": "timeout"}, *"bcdefghijk"], "each[4].generate": "X"}
    assert flow_test.case(flow, script=script).outputs == {"texts": "a b c d X e f g h i j k"}


def test_scripted_body_timeout(flow_test, write_flow):
    flow = write_flow(f"nodes: {{each: {{type: map, over: [1], timeout: 5, nodes: {{a: {create_note_node('a')}}}}}}}")
    flow_test.case(flow, script={"each": {"fail": "timeout"}}, expect={"error": {"type": "timeout", "node": "each"}})


def test_decisions_with_data_and_edited_arguments(flow_test, write_flow):
    flow = write_flow(
        """
        nodes:
          ask: {type: approval, message: "How much?", schema: {type: integer}}
          pay: {type: shell, command: [pay, "{{ ask.data }}"], approve: true}
        """
    )
    approvals = {"ask": {"data": 5}, "pay": {"arguments": {"command": ["pay", "3"]}}}
    flow_test.case(flow, script={"pay": ""}, approvals=approvals, expect={"sent": {"pay": {"command": ["pay", "3"]}}})
    assert "ask: " in get_failure_message(flow_test, flow, approvals={"ask": {"data": "five"}})
    assert "never expires" in get_failure_message(flow_test, flow, approvals={"ask": "expire"})


def test_scripted_status_and_exit_code_fail_node(flow_test, write_flow):
    flow = write_flow(
        """
        nodes:
          get: {type: http, url: "http://127.0.0.1:9/", on_error: {output: {}}}
          cmd: {type: shell, command: [x], on_error: {output: {}}}
          truncated: {type: llm, prompt: Hi, on_error: {output: {}}}
        """
    )
    script = {
        "get": {"output": {"status": 503}},
        "cmd": {"output": {"exit_code": 2}},
        "truncated": {"text": "H", "cut_off": True},
    }
    nodes = flow_test.case(flow, script=script).nodes
    assert (nodes["get"].error.attempts, nodes["cmd"].error.type, nodes["truncated"].status) == (4, "command", "failed")


def test_function_called_only_if_real(flow_test):
    flow = perdure.Flow(
        name="built",
        nodes={"n": perdure.Python(call="textwrap:dedent", args={"text": " x"})},
        outputs={"n": "{{ n.value }}"},
    )
    assert flow_test.case(flow, script={"n": {"real": True}}).outputs == {"n": "x"}
    assert flow_test.case(flow, script={"n": {"output": {"value": 3}}}).outputs == {"n": 3}


def test_all_differences_reported(flow_test, write_flow):
    flow = write_flow(
        """
        nodes:
          a: {type: llm, prompt: Hi}
          b: {type: set, when: false, value: 1}
        outputs: {text: "{{ a.text }}", one: 1, fields: {x: 1, y: 2}}
        """
    )
    expect = {
        "outputs": {"text": "one\nthree", "one": True, "fields": {"x": 1}},
        "path": ["b"],
        "sent": {"a": {"prompt": "Ho"}},
    }
    assert get_failure_message(flow_test, flow, script={"a": ["one\ntwo", "unused"]}, expect=expect).split("\n    ")[
        1:
    ] == [
        *("outputs.text: differs", "--- expected", "+++ got", "@@ -1,2 +1,2 @@", " one", "-three", "+two"),
        "outputs.one: expected true, got 1",
        "outputs.fields.y: not expected, got 2",
        "path: a ran, but should not have",
        "path: b should have run, but did not",
        'sent.a.prompt: expected "Ho", got "Hi"',
        "a used 1 of its 2 entries in `script`",
    ]


def test_case_does_not_modify_shared_plan_or_store(flow_test, write_flow, client):
    flow = write_flow("name: untouched\nnodes: {a: {type: llm, prompt: Hi, timeout: 7, retry_interval: 3}}")
    flow_test.case(flow, script={"a": "x"})
    planned = compile_flow(flow).plan.root.nodes["a"]
    assert (planned.timeout, planned.retry_interval, client.runs(flow="untouched")) == (7, 3, [])
