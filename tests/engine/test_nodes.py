import pytest

from perdure import Branch, Flow, Merge


def build_user_message(text):
    return {"role": "user", "content": text}


def build_assistant_message(text):
    return {"role": "assistant", "content": text}


def build_tool_call(call_id):
    return {"role": "assistant", "content": "", "tool_name": "t", "tool_call_id": call_id, "arguments": {}}


def build_tool_result(call_id):
    return {"role": "tool", "content": call_id, "tool_name": "t", "tool_call_id": call_id}


def run_single_node(client, node):
    return client.run(Flow(name="one", nodes={"subject": node})).nodes["subject"]


def test_branch_operators(client):
    source = {"n": 5, "text": "Hello", "list": [1, {"k": True}], "null": None, "price": "10", "day": "2027-01-02"}
    matching_cases = [
        ("n", "truthy", None), ("n", "exists", None), ("n", "equals", 5.0), ("null", "equals", None),
        ("n", "not_equals", "5"), ("text", "contains", "ell"), ("list", "contains", 1), ("n", "in", [4, 5]),
        ("price", "greater_than", 9), ("n", "less_than", 6), ("n", "at_least", 5), ("day", "at_most", "2027-02-01"),
        ("text", "matches", "^H.*o$"), ("list.1.k", "truthy", None), ("n", "equals", "{{ 2 + 3 }}"),
    ]  # fmt: skip
    failing_cases = [
        ("gone", "not_equals", 1), ("gone.deep", "truthy", None), ("null", "exists", None), ("list.1.k", "equals", 1),
        ("text", "greater_than", 1), ("n", "greater_than", 5), ("list", "contains", True), ("list.2", "exists", None),
    ]  # fmt: skip
    cases = {
        f"c{index}": dict(zip(("field", "op", "value"), case, strict=True))
        for index, case in enumerate(matching_cases + failing_cases)
    }
    output = run_single_node(client, Branch(source=source, cases=cases)).output
    assert [output[name] for name in cases] == [True] * len(matching_cases) + [False] * len(failing_cases)


@pytest.mark.parametrize(
    ("fields", "expected_cases"),
    [
        ({"source": '```json\n{"a": true, "b": true}\n```'}, ["a", "b"]),
        ({"source": {"a": True, "b": True}, "match": "first"}, ["a"]),
        ({"source": [build_user_message("?"), build_assistant_message('{"b": 1}')]}, ["b"]),
        ({"source": {"a": True}, "override": {"a": False, "b": True}}, ["b"]),
        ({"source": "not json", "override": {"b": True}}, ["b"]),
        ({"source": "not json", "strict": False}, ["otherwise"]),
        ({"source": {}}, ["otherwise"]),
    ],
)
def test_branch_sources(client, fields, expected_cases):
    output = run_single_node(client, Branch(cases={"a": {"field": "a"}, "b": {"field": "b"}}, **fields)).output
    assert [name for name, value in output.items() if value is True] == expected_cases
    assert (output["reason"] is not None) == (expected_cases == ["otherwise"])


def test_strict_branch_rejects_non_json_text(client):
    assert "is not JSON" in run_single_node(client, Branch(source="oops", cases={"a": {"field": "a"}})).error.message


def test_schema_from_allows_otherwise_without_dependency(client, write_flow, model):
    model.script({"ticket": {"topic": "other"}, "score": 1})
    record = client.run(
        write_flow("""
        nodes:
          ask: {type: llm, model: lab, prompt: x, schema_from: route}
          route:
            type: branch
            source: "{{ ask.data }}"
            cases:
              bill: {field: ticket.topic, op: equals, value: billing}
              high: {field: score, op: at_least, value: 8}
    """)
    )
    hint_properties = record.nodes["route"].output["schema_hint"]["properties"]
    assert (hint_properties["ticket"]["properties"]["topic"]["enum"], hint_properties["score"]) == (
        ["billing", "other"],
        {"type": "number"},
    )
    assert record.nodes["route"].output["otherwise"] is True


GREETING = [build_user_message("hi"), build_assistant_message("hello")]


@pytest.mark.parametrize(
    ("contexts", "expected_context"),
    [
        (
            [[*GREETING, build_user_message("a")], None, [*GREETING, build_user_message("b")]],
            [*GREETING, build_user_message("a"), build_user_message("b")],
        ),
        (
            [
                [build_user_message("a"), build_assistant_message("yes")],
                [build_user_message("b"), build_assistant_message("yes")],
            ],
            [
                build_user_message("a"),
                build_assistant_message("yes"),
                build_user_message("b"),
                build_assistant_message("yes"),
            ],
        ),
        (
            [
                [build_user_message("x"), build_user_message("x")],
                [build_user_message("x"), build_user_message("x"), build_user_message("x")],
            ],
            [build_user_message("x")] * 3,
        ),
        (
            [
                [
                    *GREETING,
                    build_user_message("a"),
                    build_assistant_message("1"),
                    build_user_message("b"),
                    build_assistant_message("2"),
                ],
                [*GREETING, build_user_message("b"), build_assistant_message("2"), build_user_message("c")],
            ],
            [
                *GREETING,
                build_user_message("a"),
                build_assistant_message("1"),
                build_user_message("b"),
                build_assistant_message("2"),
                build_user_message("c"),
            ],
        ),
        (
            [
                [build_tool_call("1"), build_tool_call("2"), build_user_message("meanwhile")],
                [build_tool_call("1"), build_tool_call("2"), build_tool_result("2")],
                build_tool_result("1"),
            ],
            [
                build_tool_call("1"),
                build_tool_call("2"),
                build_tool_result("2"),
                build_tool_result("1"),
                build_user_message("meanwhile"),
            ],
        ),
    ],
)
def test_merge_contexts(client, contexts, expected_context):
    assert run_single_node(client, Merge(contexts=contexts)).output["context"] == expected_context


def test_merge_intents_and_data(client):
    node = Merge(
        contexts=[GREETING],
        intents=["a", None, "b"],
        separator="; ",
        system="Be brief",
        data={"x": 1, "y": None},
        session_id="s",
    )
    output = run_single_node(client, node).output
    assert output["formatted"] == "system: Be brief\n\nuser: hi\n\nassistant: hello\n\nuser: a; b"
    assert (output["reply"], output["data"], output["stats"]["session_id"]) == ("hello", {"x": 1}, "s")


def test_nested_maps_preserve_order_and_read_outer_names(client, write_flow):
    record = client.run(
        write_flow("""
        nodes:
          base: {type: set, value: 100}
          rows:
            type: map
            over: [0.3, 0, 0.1]
            nodes:
              nap: {type: sleep, seconds: "{{ item }}"}
              cells:
                type: map
                after: nap
                vars: {row: "{{ index }}"}
                over: "{{ range(index) }}"
                nodes: {sum: {type: set, value: "{{ base.value + row * 10 + item }}"}}
                outputs: {n: "{{ sum.value }}"}
            outputs: {cells: "{{ cells.results | map(attribute='n') }}"}
        outputs: {rows: "{{ rows.results }}"}
    """)
    )
    assert record.outputs["rows"] == [{"cells": []}, {"cells": [110]}, {"cells": [120, 121]}]


def test_map_over_paged_list_binds_item_by_index(client, write_flow):
    items = [f"{index}:" + "x" * (index * 37 % 900) for index in range(400)]
    flow = write_flow("""
        inputs: {items: {type: array}}
        nodes: {each: {type: map, over: "{{ inputs.items }}", concurrency: 400, nodes: {}, outputs: {it: "{{ item }}"}}}
        outputs: {same: "{{ each.results | map(attribute='it') }}"}
    """)
    assert client.run(flow, {"items": items}).outputs["same"] == items


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("until: state.n == 3", 3),
        ("max: 2", 2),
        ("until: 'false', max: 2, on_max: continue", 2),
        ("until: 'false', max: 2", "limit"),
    ],
)
def test_loop_termination(client, write_flow, policy, expected):
    record = client.run(
        write_flow(f"""
        nodes:
          count: {{type: loop, state: {{n: 0, kept: x}}, {policy},
                   nodes: {{}}, outputs: {{n: "{{{{ state.n + 1 }}}}"}}}}
    """)
    )
    node = record.nodes["count"]
    if expected == "limit":
        assert node.error.type == "limit"
    else:
        assert (node.output["state"], node.output["count"]) == ({"n": expected, "kept": "x"}, expected)


def test_subflow_uses_its_directory_defaults_and_input_schema(client, write_flow, tmp_path):
    write_flow(
        """
        inputs: {n: {type: integer}, m: {type: integer, default: 10}, doc: {type: file, default: null}}
        nodes: {here: {type: shell, command: [pwd]}}
        outputs: {sum: "{{ inputs.n + inputs.m }}", directory: "{{ here.text | trim }}"}
    """,
        "lib/add.yaml",
    )
    record = client.run(
        write_flow("""
        nodes:
          good: {type: flow, file: lib/add.yaml, inputs: {n: 1}}
          bad: {type: flow, file: lib/add.yaml, inputs: {n: "{{ 'one' }}"}, on_error: {output: {}}}
          path: {type: flow, file: lib/add.yaml, inputs: {n: 1, doc: "{{ 'add.yaml' }}"}, on_error: {output: {}}}
    """)
    )
    assert record.nodes["good"].output == {"sum": 11, "directory": str(tmp_path / "lib"), "error": None}
    assert "not of type 'integer'" in record.nodes["bad"].error.message
    assert "must be a file value" in record.nodes["path"].error.message


def test_progress_text_and_positional_prompts(client, write_flow, model):
    run_id = client.start(
        write_flow("""
        nodes:
          a: {type: set, value: {n: 1}}
          b: {type: shell, command: [printf, "${2}"]}
          c: {type: llm, model: lab, after: [a, b], prompt: "${1} ${2} $${1}", progress: "Asking about {{ a.value.n }}"}
    """)
    )
    assert [event.text for event in client.events(run_id) if event.type == "progress"] == ["Asking about 1"]
    assert model.prompts == ['{"n": 1} ${2} ${1}']
