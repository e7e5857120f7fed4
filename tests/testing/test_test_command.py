"""`perdure test`, case files, and the pytest fixture as it is installed in a user's project."""

import json
import re
import sys
from pathlib import Path

import pytest

from perdure import FlowError, NotFound
from perdure.testing.cases import get_cases_path
from perdure.testing.matchers import is_match
from perdure.testing.suite import CaseSuite
from support.commands import run_cli

EXAMPLES = [path for path in sorted(Path(__file__).parents[2].glob("examples/*.yaml")) if len(path.suffixes) == 1]
BRANCHING_FLOW = """
    inputs: {n: {type: integer, default: 1}}
    nodes:
      route: {type: branch, source: "{{ inputs }}", cases: {big: {field: n, op: greater_than, value: 9}}}
      big: {type: llm, model: lab, when: route.big, prompt: Big}
      small: {type: llm, model: lab, when: route.otherwise, prompt: Small}
      each: {type: map, over: [], nodes: {inner: {type: set, value: 1}}}
    outputs: {text: "{{ big.text or small.text }}"}
"""


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example_cases_pass_with_full_coverage(flow_test, example):
    coverage = flow_test(example).coverage
    assert (coverage.unreached_nodes, coverage.unreached_branches) == ([], [])


def test_failed_case_exits_1_and_reports_coverage(write_flow, tmp_path):
    get_cases_path(write_flow(BRANCHING_FLOW)).write_text(
        "- {name: right, script: {small: a}}\n- {name: wrong, script: {small: a}, expect: {outputs: {text: b}}}\n"
    )
    # The user's cluster, store and queue are not used.
    user_variables = {"TEMPORAL_ADDRESS": "unused", "PERDURE_DATABASE_URL": "unused", "PERDURE_TASK_QUEUE": "unused"}
    result = run_cli("test", cwd=tmp_path, env={**user_variables, "PERDURE_HOME": str(tmp_path / "home")})
    assert result.stdout.splitlines() == [
        "flow.yaml",
        "  ✓ right",
        "  ✗ wrong  (flow.cases.yaml:2)",
        '      outputs.text: expected "b", got "a"',
        "  Reached 3 of 5 nodes and 1 of 2 branches.",
        "  Nodes that no case reached: big, each.inner",
        "  Branches that no case reached: route.big",
        "1 passed, 1 failed",
    ], result.stderr
    assert result.status == 1
    assert not (tmp_path / "home").exists()


def test_record_option_adds_and_runs_case(client, write_flow, model):
    flow = write_flow(BRANCHING_FLOW)
    run = client.run(flow, {"n": 10})
    result = run_cli("test", flow, "--record", run.id, "--name", "a big one", "--json")
    assert (result.status, [case["name"] for case in result.json[0]["cases"]]) == (0, ["a big one"])
    assert "big: Big" in get_cases_path(flow).read_text()
    assert len(model.requests) == 1


def test_pytest_plugin_provides_fixture(write_flow, tmp_path):
    get_cases_path(write_flow(BRANCHING_FLOW)).write_text("- {name: small, script: {small: a}}\n")
    (tmp_path / "test_project.py").write_text(
        "import sys\n"
        "def test_engine_not_imported_before_use():\n"
        "    assert 'perdure_flow' not in sys.modules\n"
        "def test_file(flow_test):\n"
        "    flow_test('flow.yaml')\n"
        "def test_inline(flow_test):\n"
        "    flow_test.case('flow.yaml', inputs={'n': 10}, script={'big': 'a'}, expect={'outputs': {'text': 'b'}})\n"
    )
    plugin_variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-q -p perdure"}
    result = run_cli(program=[sys.executable, "-m", "pytest"], cwd=tmp_path, env=plugin_variables)
    assert "1 failed, 2 passed" in result.stdout
    assert 'outputs.text: expected "b", got "a"' in result.stdout


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"script": {"smal": "a"}}, "did you mean 'small'"),
        ({"script": {"inner": "a"}}, "did you mean 'each.inner'"),
        ({"script": {"small~undo": "a"}}, "small has no undo"),
        ({"script": {"each": "a"}}, "can only be scripted to fail"),
        ({"script": {"small": {"txt": "a"}}}, "did you mean 'text'"),
        ({"script": {"small": {"text": "a", "fail": "auth"}}}, "needs one of"),
        ({"script": {"small": {"fail": "broken"}}}, "not 'broken'"),
        ({"script": {"small": {"real": True}}}, "only a Python function"),
        ({"script": {"small": {"output": {"txt": "a"}}}}, "has no output 'txt'"),
        ({"script": {"small": 5}}, "must be"),
        ({"script": {"small[x]": "a"}}, "unknown node"),
        ({"script": {"small": {"fail": "auth", "times": 2}}}, "put it in a list"),
        ({"script": {"small": [{"fail": "unavailable", "times": 0}]}}, "greater than or equal to 1"),
        ({"script": {"small": [{"fail": "auth", "duration": 5}]}}, "only to a failure that is retried"),
        ({"script": {"small": [{"fail": "timeout", "duration": "1h"}]}}, "unlimited"),
        ({"script": {"small": {"fail": "timeout", "cause": "connection"}}}, "only to the error type unavailable"),
        ({"script": {"small": {"text": "a", "pause": True}}}, "apply only to `fail`"),
        ({"script": {"each": [{"fail": "timeout", "duration": 5}]}}, "not to a map node"),
        ({"on_error": "stop"}, "'pause'"),
        ({"on_pause": {"smal": "resume"}}, "did you mean 'small'"),
        ({"on_pause": {"small": "retry"}}, 'not "retry"'),
        ({"on_pause": {"small": {"action": "resume", "output": {}}}}, "only to the action `skip`"),
        ({"on_pause": {"small": {"action": "resume", "flow": "missing.yaml"}}}, "missing.yaml"),
        ({"on_pause": {"small": {"action": "skip", "output": {"txt": "a"}}}}, "did you mean 'text'"),
        ({"on_pause": {"small": ["resume", {"action": "skip", "output": {"text": 5}}]}}, "small.1.output.text"),
        ({"on_pause": {"outputs": "skip"}}, "cannot be skipped"),
        ({"expect": {"status": "failed", "failed_steps": ["small"]}}, "only a paused run"),
        ({"expect": {"pauses": [{"typ": "auth"}]}}, "did you mean 'type'"),
        ({"inputs": {"n": "many"}}, "inputs.n"),
        ({"expect": {"outputs": {"txt": 1}}}, "no such output"),
        ({"expect": {"outputs": {"text": {"$matches": "("}}}}, "not a valid regular expression"),
        ({"expect": {"outputs": {"text": {"$contain": "a"}}}}, "did you mean '$contains'"),
        ({"expects": {}}, "did you mean 'expect'"),
        ({"name": "first"}, "an earlier case has this name"),
    ],
)
def test_invalid_case_rejected_with_line_number(flow_test, write_flow, case, message):
    flow = write_flow(BRANCHING_FLOW)
    get_cases_path(flow).write_text(f"- name: first\n- {json.dumps({'name': 'second', **case})}\n")
    with pytest.raises(FlowError) as raised:
        flow_test(flow)
    assert message in str(raised.value)
    assert "flow.cases.yaml:2" in str(raised.value)


def test_decision_for_node_named_sent_accepted(write_flow):
    flow = write_flow("nodes: {sent: {type: approval, message: Was it sent}}")
    get_cases_path(flow).write_text("- {name: approved, approvals: {sent: approve}}\n")
    assert len(CaseSuite.load(flow).cases) == 1


def test_empty_cases_file_raises_not_found(write_flow, tmp_path):
    flow = write_flow(BRANCHING_FLOW)
    get_cases_path(flow).write_text("# None yet\n")
    with pytest.raises(NotFound, match="has no cases"):
        CaseSuite.load(flow)


@pytest.mark.parametrize(
    ("expected", "actual", "should_match"),
    [
        ({"$contains": ["a", "c"]}, "abc", True),
        ({"$contains": 42}, "it is 42", True),
        ({"$not": {"$contains": 42}}, "it is 42", False),
        ({"$contains": "a"}, None, False),
        ({"$contains": {"a": 1}}, {"a": 1, "b": 2}, True),
        ({"$contains": {"a": 1}}, [{"a": 1, "b": 2}], False),
        ({"$contains": {"$contains": {"a": 1}}}, [{"a": 1, "b": 2}], True),
        ({"$matches": "^a", "$not": "ab"}, "ab", False),
        (1, 1.0, True),
        (0, False, False),
        ("1", 1, False),
        ([1], [1, 2], False),
    ],
)
def test_matchers(expected, actual, should_match):
    assert is_match(expected, actual) == should_match


def test_docs_example_passes(flow_test, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/testing.md").read_text()
    flow, cases, letter_flow, letter_cases, tests = re.findall(r"```(?:yaml|python)\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    Path("refund.yaml").write_text(flow)
    Path("refund.cases.yaml").write_text(cases)
    Path("letter.yaml").write_text(letter_flow)
    Path("letter.cases.yaml").write_text(letter_cases)
    assert len(flow_test("letter.yaml").cases) == 3
    namespace = {}
    exec(tests, namespace)
    namespace["test_case_file"](flow_test)
    namespace["test_inline_case"](flow_test)
