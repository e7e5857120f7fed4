"""Parsing and validation of flow files."""

import json
import textwrap

import pytest

import perdure
from perdure import Flow, Llm, Set
from perdure_flow.loader.document import parse_document


@pytest.fixture
def check_source(tmp_path):
    def check_text(text, name_line="name: test\n"):
        (tmp_path / "flow.yaml").write_text(textwrap.dedent(text).strip("\n") + "\n" + name_line)
        return [
            f"{error.line}: {'.'.join(map(str, error.path))}: {error.message}"
            for error in perdure.check(tmp_path / "flow.yaml")
        ]

    return check_text


def test_check_reports_all_errors_with_lines_and_suggestions(check_source):
    assert check_source("""
        inputs:
          ticket: {type: strng}
        nodes:
          classify:
            type: llm
            promt: hello
            prompt: "{{ inputs.tiket }}"
            schema: {type: object, properties: {topic: {type: string}}}
          broken: {type: lm}
          slow: {type: set, value: 1, timeout: soon}
          use: {type: set, value: "{{ clasify.text }} {{ classify.txt }} {{ classify.data.topik }} {{ broken.x }}"}
          twice: {type: set, value: 1, value: 2}
        outputs:
          x: "{{ use.value | uper }}"
    """) == [
        "2: inputs.ticket.type: unknown type 'strng'; did you mean 'string'?",
        "6: nodes.classify.promt: unknown key; did you mean 'prompt'?",
        "7: nodes.classify.prompt: 'inputs' has no 'tiket'; did you mean 'ticket'?",
        "9: nodes.broken.type: unknown node type 'lm'; did you mean 'llm'?",
        '10: nodes.slow.timeout: must be a number, not "soon"',
        "11: nodes.use.value: unknown name 'clasify'; did you mean 'classify'?",
        "11: nodes.use.value: 'classify' has no 'txt'; did you mean 'text'?",
        "11: nodes.use.value: 'classify.data' has no 'topik'; did you mean 'topic'?",
        "12: nodes.twice.value: repeats the key on line 12",
        "14: outputs.x: unknown filter 'uper'; did you mean 'upper'?",
    ]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("a: {type: set, value: '{{ b.value }}'}, b: {type: set, value: 1, after: a}", "wait for each other"),
        ("a: {type: set, value: '{{ a.value }}'}", "waits for itself"),
        ("a: {type: set, value: 1, after: [b]}", "unknown node 'b'"),
        ("a: {type: set, value: 1, on_error: {run: b}}", "no sibling node 'b'"),
        ("a: {type: set, value: 1, on_error: {output: {valeu: 1}}}", "did you mean 'value'"),
        ("a: {type: set, value: 1, on_error: ignore}", "must be 'interrupt' or 'pause' or a mapping"),
        ("a: {type: set, value: 1, on_error: {}}", "must be `interrupt`"),
        ("a: {type: set, value: 1, join: some}", "must be 'all', 'any' or 'always'"),
        ("a: {type: set, value: 1, when: '{{ 1 }} == 2'}", "must be one expression"),
        ("a: {type: set, value: '{{ 1 +'}", "bad template"),
        ("a: {type: set, value: \"{% include 'x' %}\"}", "cannot include"),
        ("a: {type: set}", "value: is required"),
        ("a: {value: 1}", "type: is required"),
        ("a: 5", "must be a mapping"),
        ("my-node: {type: set, value: 1}", "letters, digits and underscores"),
        ("inputs: {type: set, value: 1}", "is reserved in templates"),
        ("a: {type: set, value: 1, undo: {type: set, value: '{{ a.txt }}'}}", "'a' has no 'txt'"),
        ("a: {type: map, over: [1], nodes: {b: {type: set, value: '{{ state }}'}}}", "unknown name 'state'"),
        ("a: {type: map, over: [1], nodes: {b: {type: sett}}}", "did you mean 'set'"),
        ("a: {type: loop, nodes: {}}", "needs `until`, `max` or both"),
        ("a: {type: sleep, until: '2030-01-01T09:00'}", "no time zone"),
        ("a: {type: flow, file: flow.yaml}", "cannot run itself"),
        ("a: {type: flow, file: gone.yaml}", "there is no file"),
        ("a: {type: branch, source: 1, cases: {x: {value: 1}}}", "did you mean `op: equals`"),
        ("a: {type: branch, source: 1, cases: {x: {op: matches, value: '('}}}", "regular expression"),
        ("a: {type: set, value: 1}, b: {type: llm, after: a, prompt: '${2}'}", "needs that many nodes"),
        ("a: {type: llm, prompt: x, schema: {$ref: 'http://127.0.0.1:9/s'}}", "does not point inside this schema"),
    ],
)
def test_check_invalid_node_reports_single_error(check_source, nodes, message):
    (error,) = check_source(f"nodes: {{{nodes}}}")
    assert message in error


BRANCHING_FLOW = """
    nodes:
      route: {type: branch, source: {}, match: MATCH, cases: {x: {field: f}, y: {field: g}}}
      a: {type: set, value: 1, when: FIRST}
      b: {type: set, value: 2, when: SECOND}
      later: {type: set, value: "{{ b.value }}"}
      both: {type: set, value: "{{ a.value or later.value }}", join: JOIN}
"""


@pytest.mark.parametrize(
    ("first", "second", "match", "join", "is_rejected"),
    [
        ("route.x", "route.otherwise", "all", "all", True),
        ("route.x", "not route.x", "all", "all", True),
        ("route.x", "route.y", "first", "all", True),
        ("route.x", "route.y", "all", "all", False),
        ("route.x", "route.otherwise", "all", "any", False),
    ],
)
def test_join_all_of_exclusive_paths_rejected(check_source, first, second, match, join, is_rejected):
    errors = check_source(
        BRANCHING_FLOW.replace("FIRST", first).replace("SECOND", second).replace("MATCH", match).replace("JOIN", join)
    )
    assert ["use `join: any`" in error for error in errors] == ([True] if is_rejected else [])


def test_join_all_of_node_and_error_handler_rejected(check_source):
    (error,) = check_source("""
        nodes:
          a: {type: set, value: 1, on_error: {run: rescue}}
          rescue: {type: set, value: "{{ a.error.type }}"}
          both: {type: set, value: "{{ a.value or rescue.value }}"}
    """)
    assert "join: any" in error


def test_subflow_errors_name_subflow_file(tmp_path):
    (tmp_path / "inner.yaml").write_text("name: inner\ninputs: {n: {}}\nnodes:\n  a: {type: set, value: '{{ b }}'}\n")
    (tmp_path / "outer.yaml").write_text("name: outer\nnodes:\n  sub: {type: flow, file: inner.yaml, inputs: {m: 1}}\n")
    locations = [(error.file.rpartition("/")[2], error.line) for error in perdure.check(tmp_path / "outer.yaml")]
    assert locations == [("inner.yaml", 4), ("outer.yaml", 3), ("outer.yaml", 3)]


def test_check_validates_python_flow():
    flow = Flow(name="built", nodes={"a": Set(value=1), "b": Llm(prompt="{{ a.text }}")})
    assert [str(error) for error in perdure.check(flow)] == [
        "nodes.b.prompt: 'a' has no 'text'; choose from value, error"
    ]


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{index}: &a{index} [*a{index - 1}, *a{index - 1}]\n" for index in range(1, 40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIAS_BOMB, "aliases expand to more than"),
        ("a: &a [*a]", "after the end of its anchor's value"),
        ("a: " + "[" * 500 + "]" * 500, "nested more than 64 levels"),
        ("# " + "x" * 2_000_000, "larger than the limit"),
        (
            "nodes:\n"
            + "".join(f"  n{index}: *set\n" for index in range(5001)).replace("*set", "&set {type: set, value: 1}", 1),
            "5,000 nodes",
        ),
        ("nodes:\n  a:\n    type: set\n    value: {{ inputs.x }}", "needs quotes"),
        ("nodes:\n\ta: 1", "tabs cannot indent"),
        ("a: !!python/object/apply:os.getcwd []", "is not supported"),
        ("nodes: {}\n---\nnodes: {}", "second YAML document"),
        ("", "nodes: is required"),
    ],
    ids=lambda value: value[:20],
)
def test_oversized_or_malformed_file_rejected(check_source, text, message):
    (error,) = check_source(text)
    assert message in error


def test_scalars_follow_yaml_1_2():
    data = parse_document(
        "{a: no, b: 2030-01-01, c: 0o17, d: 017, e: 1e3, f: '1', g: ~, on: True, h: 1:30, <<: {i: 1, a: 2}}"
    ).data
    assert data == {
        "a": "no",
        "b": "2030-01-01",
        "c": 15,
        "d": 17,
        "e": 1000.0,
        "f": "1",
        "g": None,
        "on": True,
        "h": "1:30",
        "i": 1,
    }


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_json_document_round_trips(indent, ensure_ascii):
    value = {"text": "😀 é / \\ \u2028 x\x85y \x7f", "list": [1, -2.5e-7, 1e300, None, {"k" * 2000: True}], "empty": {}}
    assert parse_document(json.dumps(value, indent=indent, ensure_ascii=ensure_ascii)).data == value


def test_byte_order_mark_and_crlf_ignored(tmp_path):
    text = "name: a\nnodes:\n  a:\n    type: set\n    value: |\n      one\n      two\n"
    (tmp_path / "a.yaml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert perdure.load(tmp_path / "a.yaml").nodes["a"].value == "one\ntwo\n"


def test_json_errors_have_line_numbers(check_source):
    text = '{"name": "a",\n"nodes": {"a": {"type": "set",\n"value": [1, {"k": "{{ b }}"}],\n"type": "set"}}}'
    assert [error[:24] for error in check_source(text, name_line="")] == [
        "3: nodes.a.value.1.k: un",
        "4: nodes.a.type: repeats",
    ]


@pytest.mark.parametrize("text", ["name:\xa0a\nnodes: {}", "name:\xa0a"])
def test_no_break_space_reported(tmp_path, text):
    (tmp_path / "flow.yaml").write_text(text)
    (error,) = perdure.check(tmp_path / "flow.yaml")
    assert (error.line, error.message) == (1, "has a no-break space where YAML needs a plain one")
