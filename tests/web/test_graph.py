import re

from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.graph import Graph, GraphNode, build_graph, render_mermaid
from perdure_flow.compiler.compiler import compile_flow
from support.commands import run_cli

FLOW = """
    nodes:
      route: {type: branch, source: {a: true}, cases: {big_one: {field: a}}}
      end: {type: llm, model: lab, prompt: a, when: route.big_one, on_error: {run: sorry}}
      sorry: {type: set, value: 1, when: "1 < 2"}
      each:
        type: map
        over: [1]
        nodes: {inner: {type: flow, file: inner.yaml, after: end}}
"""


def test_graph_prints_mermaid_with_bodies_and_subflows(write_flow):
    write_flow("nodes: {a: {type: set, value: 1}, b: {type: approval, message: '{{ a.value }}'}}", "inner.yaml")
    assert run_cli("graph", write_flow(FLOW)).stdout.splitlines() == [
        "flowchart TD",
        '    n1{{"route<br>branch"}}',
        '    n2("end<br>llm")',
        '    n3["sorry<br>set<br>when 1 #60; 2"]',
        '    subgraph n4["each · map"]',
        '        subgraph n5["inner · flow"]',
        '            n6["a<br>set"]',
        '            n7(["b<br>approval"])',
        "        end",
        "    end",
        '    n1 -->|"big_one"| n2',
        '    n2 -.->|"on error"| n3',
        "    n2 --> n4",
        "    n6 --> n7",
    ]


def test_graph_node_ids_match_step_paths(write_flow, client):
    write_flow("nodes: {a: {type: set, value: 1}}", "inner.yaml")
    flow = write_flow(FLOW)
    paths = {re.sub(r"\[\d+\]", "", path) for path in client.steps(client.run(flow).id)}
    assert paths == {node.id for node in build_graph(compile_flow(flow)).nodes}


@settings(derandomize=True, database=None)
@given(st.text(st.sampled_from("\"'`<>&#;:|[](){}%$*_-.\\\n\x1b a1é"), max_size=60))
def test_mermaid_label_escapes_any_text(text):
    fields = {"parent": None, "description": None, "model": None, "approve": False, "undo": None, "tools": []}
    _, line = render_mermaid(
        Graph(nodes=[GraphNode(id="a", name="a", type="set", when=text, **fields)], edges=[])
    ).splitlines()
    label = re.fullmatch(r'    n1\["a<br>set<br>((?:[\w ,.]|#\d+;)*)"\]', line)[1]
    assert (
        re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label).split() == f"when {text}".replace("\x1b", " ").split()
    )
