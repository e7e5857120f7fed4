"""An agent's tools, through the Python API."""

import json
import sys
import threading
from pathlib import Path

import psutil
import pytest

import perdure
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

MCP_COMMAND = json.dumps([sys.executable, str(Path(__file__).parents[1] / "support" / "mcp_server.py")])
AMOUNT_SCHEMA = "{type: object, properties: {amount: {type: integer}}, required: [amount]}"
ADDER_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}


def build_tool_calls(*pairs):
    return ScriptedResponse(tool_calls=list(pairs))


def get_offered_tools(request):
    return {tool["function"].pop("name"): tool["function"] for tool in request.body["tools"]}


def double(number: int) -> int:
    """Double a number."""
    return 2 * number


def test_each_tool_type_returns_its_result(client, model, write_flow, tmp_path):
    (tmp_path / "shop.py").write_text('def stock(sku: str):\n    """Count a product."""\n    return {sku: 3}')
    (tmp_path / "notes.txt").write_text("a note")
    write_flow("nodes: {n: {type: set, value: 1}}\noutputs: {text: ok, count: '{{ n.value }}'}", "sub.yaml")
    flow = write_flow("""
        tools:
          count: shop:stock
          greet:
            parameters: {properties: {name: {type: string, default: you}}}
            run: {type: shell, command: [echo, "hi {{ args.name }}"]}
          sub: {run: {type: flow, file: sub.yaml}}
          ask: {run: {type: llm, model: lab, prompt: inner}}
        nodes:
          agent: {type: llm, model: lab, prompt: go, tools: [count, greet, sub, ask, read]}
        outputs: {results: "{{ agent.tool_results | map(attribute='content') }}"}
    """)
    model.script(
        build_tool_calls(
            ("count", {"sku": "A"}), ("greet", {}), ("sub", {}), ("ask", {}), ("read", {"path": "notes.txt"})
        )
    )
    expected = ['{"A": 3}', "hi you", '{"text": "ok", "count": 1}', "inner", "a note"]
    assert client.run(flow).outputs == {"results": expected}
    assert model.requests[-1].tool_results == expected
    count = get_offered_tools(model.requests[0])["count"]
    assert (count["description"], count["parameters"]["properties"]) == (
        "Count a product.",
        {"sku": {"type": "string"}},
    )


def test_python_flow_accepts_function_tools(client, model):
    agent = perdure.Llm(model="lab/small", prompt="go", tools=["double"])
    flow = perdure.Flow(name="f", providers={"lab": model.provider()}, tools={"double": double}, nodes={"a": agent})
    model.script(build_tool_calls(("double", {"number": 21})))
    assert client.run(flow).status == "completed"
    assert model.requests[1].tool_results == ["42"]


def test_tool_calls_run_concurrently(client, model, write_flow):
    barrier = threading.Barrier(3)
    with run_web_server(lambda _: (200, {}, barrier.wait(60))) as web:
        flow = write_flow(f"""
            tools: {{barrier: {{run: {{type: http, url: "{web.url}"}}}}}}
            nodes: {{agent: {{type: llm, model: lab, prompt: go, tools: [barrier]}}}}
        """)
        model.script(build_tool_calls(*[("barrier", {})] * 3))
        client.run(flow)
    assert sorted(model.requests[1].tool_results) == ["0", "1", "2"]


def test_tool_errors_reported_to_model(client, model, write_flow):
    flow = write_flow(f"""
        tools:
          pay: {{parameters: {AMOUNT_SCHEMA}, run: {{type: shell, script: "echo declined >&2; exit 3"}}}}
          slow: {{timeout: 0.2, run: {{type: shell, command: [sleep, 600]}}}}
          big: {{run: {{type: set, value: "{{{{ 'x' * 3000000 }}}}"}}}}
        nodes: {{a: {{type: llm, model: lab, prompt: go, tools: [pay, slow, big, builtin], disabled_tools: [bash]}}}}
    """)
    invalid_calls = [("pay", {"amount": "ten"}), ("pai", {}), ("bash", {"command": "true"}), ("read", {"path": "../x"})]
    model.script(build_tool_calls(*invalid_calls, ("pay", {"amount": 1}), ("slow", {}), ("big", {})))
    assert client.run(flow).status == "completed"
    expected_messages = [
        "'ten' is not of type",
        "did you mean 'pay'",
        "no tool 'bash'",
        "outside the workspace",
        "3: declined",
    ]
    for text, expected in zip(
        model.requests[1].tool_results, [*expected_messages, "(timeout)", "truncated"], strict=True
    ):
        assert expected in text and len(text) < 51_000


def test_approval_applies_to_single_call(client, model, write_flow, tmp_path):
    flow = write_flow(f"""
        tools:
          pay:
            parameters: {AMOUNT_SCHEMA}
            approve: true
            run: {{type: shell, script: 'echo $N | tee -a paid', env: {{N: "{{{{ args.amount }}}}"}}}}
        nodes: {{agent: {{type: llm, model: lab, prompt: go, tools: [pay]}}}}
    """)
    model.script(build_tool_calls(*(("pay", {"amount": amount}) for amount in (1, 2, 3))))
    run = client.run(flow)
    request_ids = {request.arguments["amount"]: request.id for request in run.requests}
    with pytest.raises(perdure.UsageError):
        client.approve(run.id)
    with pytest.raises(perdure.UsageError, match="not of type"):
        client.approve(run.id, request_ids[3], arguments={"amount": "all"})
    assert len(client.approve(run.id, request_ids[3], arguments={"amount": 30}).requests) == 2
    assert [open_request.id for open_request in client.reject(run.id, request_ids[1], comment="too soon").requests] == [
        request_ids[2]
    ]
    assert (tmp_path / "paid").read_text() == "30\n"
    assert client.approve(run.id, request_ids[2]).status == "completed"
    assert (tmp_path / "paid").read_text() == "30\n2\n"
    assert model.requests[1].tool_results == [
        "Error (rejected): a person rejected it: too soon",
        "2",
        '[A person changed the arguments to {"amount": 30}.]\n30',
    ]


@pytest.mark.parametrize("allow_all", [False, True])
def test_builtin_write_tools_require_approval(client, model, write_flow, tmp_path, allow_all):
    (tmp_path / "c").write_text("old")
    agent = {"type": "llm", "model": "lab", "prompt": "go", "tools": "builtin", "dangerously_allow_all": allow_all}
    edit = ("edit", {"path": "c", "old": "old", "new": "new"})
    model.script(
        build_tool_calls(("bash", {"command": "touch a"}), ("write", {"path": "b", "content": ""}), edit, ("list", {}))
    )
    run = client.run(write_flow(f"nodes: {json.dumps({'agent': agent})}"))
    assert sorted(request.tool for request in run.requests) == ([] if allow_all else ["bash", "edit", "write"])
    assert (tmp_path / "a").exists() == allow_all
    assert (tmp_path / "b").exists() == allow_all
    assert ((tmp_path / "c").read_text() == "new") == allow_all
    client.cancel(run.id)


def test_tool_calls_undone_in_reverse_order(client, model, write_flow):
    with run_web_server(lambda request: (402 if b"99" in request.body else 200, {}, {"id": len(web.requests)})) as web:
        flow = write_flow(f"""
            inputs: {{shop: {{type: string}}}}
            tools:
              refund:
                parameters: {AMOUNT_SCHEMA}
                run: {{type: http, method: POST, url: "{{{{ inputs.shop }}}}/refunds", json: "{{{{ args }}}}"}}
                undo: {{type: http, method: DELETE, url: "{{{{ inputs.shop }}}}/refunds/{{{{ refund.data.id }}}}"}}
            nodes:
              agent: {{type: llm, model: lab, prompt: go, tools: [refund]}}
              notify: {{type: shell, after: agent, command: ["false"]}}
        """)
        model.script(*(build_tool_calls(("refund", {"amount": amount})) for amount in (5, 99, 7)))
        run = client.run(flow, {"shop": web.url})
    assert (run.status, run.error.node) == ("failed", "notify")
    sent = [f"{request.method} {request.path}" for request in web.requests]
    assert sent == [*["POST /refunds"] * 3, "DELETE /refunds/3", "DELETE /refunds/1"]
    assert len({request.headers["Idempotency-Key"] for request in web.requests}) == 5


def test_cancel_terminates_bash_tool(client, model, write_flow, tmp_path):
    flow = write_flow("nodes: {a: {type: llm, model: lab, prompt: go, tools: [bash], dangerously_allow_all: true}}")
    model.script(build_tool_calls(("bash", {"command": "sleep 600 & echo $! > draft; mv draft pid; wait"})))
    run = client.start(flow)
    wait_until((tmp_path / "pid").exists)
    child = psutil.Process(int((tmp_path / "pid").read_text()))
    assert client.cancel(run).status == "cancelled"
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_mcp_tools_filtered_prefixed_and_redacted(client, model, write_flow, tmp_path):
    (tmp_path / ".env").write_text("MY_KEY=open-sesame-123\n")
    flow = write_flow(f"""
        tools:
          add: {{run: {{type: set, value: mine}}}}
          shop:
            mcp: {{command: {MCP_COMMAND}, env: {{SHOP_KEY: {{env: MY_KEY}}}}}}
            timeout: 60
          guarded:
            mcp: {{command: {MCP_COMMAND}, env: {{SHOP_KEY: {{env: MY_KEY}}}}, tools: [raise_error]}}
            approve: true
        nodes:
          agent:
            type: llm
            model: lab
            prompt: go
            tools: [guarded, shop, add]
            disabled_tools: [crash, shop_raise_error]
    """)
    model.script(
        build_tool_calls(("shop_add", {"a": 1, "b": 2}), ("add", {}), ("get_credential", {}), ("raise_error", {}))
    )
    run = client.run(flow)
    assert [request.tool for request in run.requests] == ["raise_error"]
    assert client.approve(run.id).status == "completed"
    assert sorted(get_offered_tools(model.requests[0])) == [
        "add",
        "get_credential",
        "get_pid",
        "hang",
        "raise_error",
        "shop_add",
    ]
    *results, error_result = model.requests[1].tool_results
    assert results == ["3", "mine", "[secret MY_KEY]"] and "out of stock" in error_result


@pytest.mark.parametrize(
    "definition",
    [
        {"title": "adder", "description": "Adds.", **ADDER_SCHEMA},
        json.dumps({"title": "adder", "description": "Adds.", **ADDER_SCHEMA}),
        {"type": "function", "function": {"name": "adder", "description": "Adds.", "parameters": ADDER_SCHEMA}},
        {"name": "adder", "description": "Adds.", "input_schema": ADDER_SCHEMA},
    ],
)
def test_manual_mode_accepts_all_definition_formats(client, model, write_flow, definition):
    flow = write_flow("""
        inputs: {tools: {type: array}}
        nodes: {ask: {type: llm, model: lab, prompt: go, tools: "{{ inputs.tools }}", tool_mode: manual}}
    """)
    model.script(build_tool_calls(("adder", {"a": 1})))
    output = client.run(flow, {"tools": [definition]}).nodes["ask"].output
    assert [(call["name"], call["arguments"]) for call in output["tool_calls"]] == [("adder", {"a": 1})]
    assert (output["finish_reason"], output["tool_results"]) == ("tool_calls", [])
    assert get_offered_tools(model.requests[0]) == {"adder": {"description": "Adds.", "parameters": ADDER_SCHEMA}}


def test_manual_mode_never_returns_invalid_call(client, model, write_flow):
    flow = write_flow(f"""
        tools: {{adder: {json.dumps({"title": "adder", **ADDER_SCHEMA})}}}
        nodes: {{ask: {{type: llm, model: lab, prompt: go, tools: [adder], tool_mode: manual}}}}
    """)
    model.script(build_tool_calls(("adder", {})), build_tool_calls(("adder", {"a": 1})))
    assert [call["arguments"] for call in client.run(flow).nodes["ask"].output["tool_calls"]] == [{"a": 1}]
    assert "'a' is a required property" in model.requests[1].tool_results[0]
    model.respond = lambda _: build_tool_calls(("adder", {}))
    assert client.run(flow).error.type == "invalid_output"
