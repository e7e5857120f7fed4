"""A new user's first commands: `init`, `schema` and completion."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from perdure import Conflict, check
from perdure.starter import write_project
from perdure.testing.cases import CASES_FILE_SUFFIX, build_cases_schema
from perdure_flow.loader.document import parse_document, read_document
from perdure_flow.schemas.markdown_reference import build_markdown_reference
from support.commands import run_cli

ROOT = Path(__file__).parents[2]
EXAMPLE_FILES = sorted([*ROOT.glob("examples/*.yaml"), *ROOT.glob("app/perdure/starter/project/*.yaml")])


def test_new_project_passes_check_cases_and_batch(tmp_path, flow_test, client, model):
    result = run_cli("init", "my shop", cwd=tmp_path)
    flow = tmp_path / "my shop/flow.yaml"
    assert (result.status, "cd 'my shop'" in result.stderr, check(flow)) == (0, True, [])
    coverage = flow_test(flow).coverage
    assert (coverage.unreached_nodes, coverage.unreached_branches) == ([], [])
    for file in (flow, flow.with_name("flow.cases.yaml")):
        schema = json.loads((flow.parent / file.read_text().partition("$schema=")[2].partition("\n")[0]).read_text())
        Draft202012Validator(schema).validate(read_document(file).data)
    flow.write_text(f"{flow.read_text()}providers: {json.dumps({'lab': model.provider()})}\n")
    model.respond = lambda request: (
        "We open at nine." if request.system.startswith("You work") else {"kind": "question"}
    )
    batch = client.wait_batch(client.start_batch(flow, flow.with_name("messages.csv"), model="lab/small"))
    assert (batch.flow, batch.completed) == ("my shop", 2)


@pytest.mark.parametrize("directory_name", ["123", "true", "a: b #c", "项目", "...", "x" * 200])
def test_init_derives_valid_name_from_any_directory(tmp_path, directory_name):
    assert check(write_project(tmp_path / directory_name)[0]) == []


def test_init_never_overwrites(tmp_path):
    (tmp_path / "messages.csv").write_text("mine")
    with pytest.raises(Conflict, match="exists already"):
        write_project(tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("messages.csv", "mine")]


@pytest.fixture(scope="module")
def validators():
    schemas = {False: run_cli("schema").json, True: build_cases_schema()}
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    return {is_cases_file: Draft202012Validator(schema) for is_cases_file, schema in schemas.items()}


@pytest.mark.parametrize(
    "file", [*EXAMPLE_FILES, ROOT / "app/perdure/prompts/optimise.yaml"], ids=lambda file: file.name
)
def test_schema_accepts_examples(validators, file):
    validators[file.name.endswith(CASES_FILE_SUFFIX)].validate(read_document(file).data)


def test_schema_accepts_docs_flows_and_cases(validators):
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    blocks = [part.partition("```")[0] for page in pages for part in page.read_text().split("```yaml\n")[1:]]
    flows = [block for block in blocks if "\nnodes:" in block]
    cases = [block for block in blocks if block.startswith("- name:")]
    assert flows and cases
    for block in (*flows, *cases):
        validators[block in cases].validate(parse_document(block).data)


@pytest.mark.parametrize(
    "node",
    [
        {"type": "lmm"},
        {"type": "llm", "promt": "Hi"},
        {"type": "http"},
        {"type": "set", "value": 1, "retries": "many"},
        {"type": "map", "over": [], "nodes": {"inner": {"type": "set"}}},
        {"type": "set", "value": 1, "undo": {"type": "shell", "comand": []}},
    ],
)
def test_schema_rejects_invalid_node(validators, node):
    assert not validators[False].is_valid({"name": "x", "nodes": {"a": node}})


def test_node_reference_is_current():
    assert (ROOT / "docs/nodes.md").read_text() == build_markdown_reference(), (
        "run: perdure schema --markdown > docs/nodes.md"
    )


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [("pr", ["prompt", "prune"]), ("prompt re", ["restore"]), ("test --rec", ["--record"])],
)
def test_bash_completion(command_line, expected):
    path_variable = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = f"""
        eval "$(perdure --show-completion)"
        COMP_WORDS=(perdure {command_line}); COMP_CWORD={len(command_line.split())}
        _perdure_completion perdure
        echo "${{COMPREPLY[@]}}"
    """
    result = subprocess.run(
        ["bash", "-c", script], env=os.environ | path_variable, capture_output=True, text=True, check=True
    )
    assert sorted(result.stdout.split()) == expected, result.stderr
