"""The shell, http and python nodes, through the Python API."""

import json
import sys
from pathlib import Path
from urllib.parse import parse_qsl, unquote

import pytest

import perdure
from support.web_server import run_web_server

INJECTION_PAYLOADS = [
    "$(touch injected) `touch injected`; touch injected",
    "'; touch injected; echo \" \\",
    "../../admin?role=root&x=1#top",
    "{{ 7 * 7 }} {% raw %} ${1} %2e%2e",
]


def test_special_characters_cannot_alter_command_url_or_header(client, write_flow, tmp_path):
    flow = write_flow("""
        inputs: {base: {type: string}, texts: {type: array}}
        nodes:
          each:
            type: map
            over: "{{ inputs.texts }}"
            nodes:
              argument: {type: shell, command: [printf, "%s", "<{{ item }}>"]}
              script: {type: shell, script: 'printf %s "$X"; cat', env: {X: "{{ item }}"}, stdin: "{{ item }}"}
              code: {type: shell, command: [sh, -c, "echo '{{ item }}'"], on_error: {output: {}}}
              url: {type: http, url: "{{ inputs.base }}/a/{{ item }}/b?x={{ item }}", query: {y: "{{ item }}"}}
              header: {type: http, url: "{{ inputs.base }}/h", headers: {X-Note: "{{ item }}"}, on_error: {output: {}}}
            outputs:
              commands: ["{{ argument.text }}", "{{ script.text }}", "{{ code.error.type }}"]
              path: "{{ url.data.path }}"
              header: "{{ header.data.note or header.error.type }}"
        outputs: {results: "{{ each.results }}"}
    """)
    texts = [*INJECTION_PAYLOADS, "a\r\nX-Added: 1\r\n\r\nb"]
    with run_web_server(lambda request: (200, {}, {"path": request.path, "note": request.headers["X-Note"]})) as web:
        results = client.run(flow, {"base": web.url, "texts": texts}).outputs["results"]
    for text, result in zip(texts, results, strict=True):
        assert result["commands"] == [f"<{text}>", text * 2, "invalid_input"]
        path, _, query = result["path"].partition("?")
        assert [*map(unquote, path.split("/")), *parse_qsl(query)] == ["", "a", text, "b", ("x", text), ("y", text)]
        assert result["header"] == ("invalid_input" if "\n" in text else text)
    assert not (tmp_path / "injected").exists()
    assert not any(request.headers["X-Added"] for request in web.requests)


def test_interpreter_accepts_inert_value_or_entire_program(client, write_flow, tmp_path):
    (tmp_path / "show.py").write_text("import sys; print(sys.argv[2])")
    flow = write_flow(f"""
        inputs: {{path: {{default: a/b.txt}}, code: {{default: echo a; echo b}}}}
        nodes:
          plain: {{type: shell, command: [sh, -c, "echo {{{{ inputs.path }}}}"]}}
          program: {{type: shell, command: [sh, -c, "{{{{ inputs.code }}}}"]}}
          option: {{type: shell, command: ["{sys.executable}", -S, show.py, -c, "x {{{{ inputs.code }}}}"]}}
    """)
    texts = [node.output["text"] for node in client.run(flow).nodes.values()]
    assert texts == ["a/b.txt\n", "a\nb\n", "x echo a; echo b\n"]


def test_file_values_passed_as_bytes_or_temporary_paths(client, write_flow):
    flow = write_flow("""
        inputs: {file: {type: file}, text: {type: string}}
        nodes:
          piped: {type: shell, command: [od, -An, -tx1], stdin: "a{{ inputs.file }}"}
          listed: {type: shell, command: [od, -An, -tx1, "{{ [inputs.file, inputs.file] }}"]}
          embedded: {type: shell, command: [sh, -c, "od -An -tx1 < {{ inputs.file }}"]}
          variable: {type: shell, script: 'od -An -tx1 "$FILE"', env: {FILE: "{{ inputs.file }}"}}
          path: {type: shell, command: [printf, "%s", "{{ inputs.file }}"]}
          text: {type: shell, command: [cat], stdin: "{{ inputs.text }}"}
    """)
    file = client.add_file(b"\xff\x00", "a b;$(c).png")
    record = client.run(flow, {"file": file, "text": json.dumps(file)})
    assert record.error is None
    texts = {name: node.output["text"].strip() for name, node in record.nodes.items()}
    path = Path(texts.pop("path"))
    assert (path.suffix, path.exists()) == (".png", False)
    assert texts == {
        "piped": "61 ff 00",
        "listed": "ff 00 ff 00",
        "embedded": "ff 00",
        "variable": "ff 00",
        "text": json.dumps(file),
    }


def test_get_retried_by_default_and_post_only_if_configured(client, write_flow):
    with run_web_server(lambda _: (503, {}, b"")) as web:
        common = {"type": "http", "retry_interval": 0.01, "on_error": {"output": {}}}
        nodes = {"get": {}, "post": {"method": "post"}, "again": {"method": "POST", "retries": 1}}
        nodes = {name: {**common, "url": f"{web.url}/{name}", **overrides} for name, overrides in nodes.items()}
        client.run(write_flow(f"nodes: {json.dumps(nodes)}"))
    assert sorted(request.path for request in web.requests) == [*["/again"] * 2, *["/get"] * 4, "/post"]
    assert len({request.headers["Idempotency-Key"] for request in web.requests if request.path == "/again"}) == 1


def test_python_node_preserves_types(client, write_flow, tmp_path):
    (tmp_path / "sums.py").write_text("def total(numbers: list[int]):\n    return {'sum': sum(numbers)}")
    flow = write_flow("nodes: {t: {type: python, call: 'sums:total', args: {numbers: '{{ range(4) }}'}}}")
    assert client.run(flow).nodes["t"].output["value"] == {"sum": 6}


@pytest.mark.parametrize(
    ("node", "expected_message"),
    [
        ("{type: shell, script: 'echo {{ inputs.x }}'}", "never a template"),
        ("{type: shell, command: echo hi}", "must be a list"),
        ("{type: http, url: 'a.test/x'}", "must begin with http"),
        ("{type: http, url: 'https://a.test', json: {a: 1}}", "needs a `method`"),
        ("{type: http, url: 'https://a.test/{{ inputs.x | urlencode }}'}", "encoded already"),
        ("{type: python, call: 'sums:totl'}", "did you mean 'total'"),
        ("{type: python, call: 'sum:total'}", "did you mean 'sums'"),
        ("{type: python, call: 'sums.py:total'}", "module:function"),
        ("{type: llm, prompt: x, tools: [reed]}", "did you mean 'read'"),
        ("{type: llm, prompt: x, tools: [builtin], disabled_tools: [Bash]}", "did you mean 'bash'"),
        ("{type: llm, prompt: x, tools: [read], dangerously_allow_all: true}", "needs the `bash` tool"),
        ("{type: llm, prompt: x, tools: [{name: t}]}", "tool_mode: manual"),
        ("{type: llm, prompt: x, tool_mode: manual, tools: [{name: t, paramters: {}}]}", "did you mean 'parameters'"),
        ("{type: llm, prompt: x, tool_mode: manual, tools: [{name: t, parameters: {a: {}}}]}", "describe an object"),
    ],
)
def test_check_reports_invalid_node(write_flow, tmp_path, node, expected_message):
    (tmp_path / "sums.py").write_text("raise SystemExit('checking runs no code')\ndef total(): ...")
    [error] = perdure.check(write_flow(f"inputs: {{x: {{type: string}}}}\nnodes:\n  n: {node}"))
    assert expected_message in error.message and error.line == 3


def test_tool_validation_errors_have_line_numbers(write_flow, tmp_path):
    (tmp_path / "sums.py").write_text("def total(): ...")
    flow = write_flow("""
        nodes: {n: {type: set, value: 1}}
        tools:
          t:
            python: sums:totl
            undo: {type: set, value: "{{ arg.x }}"}
    """)
    assert [(error.line, error.path[2]) for error in perdure.check(flow)] == [(4, "python"), (5, "undo")]
