"""A third-party package adds a node type, a provider and a protocol through entry points."""

from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from perdure import check
from perdure_flow.loader.document import read_document
from support.commands import run_cli

PLUGIN_ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).with_name("acme"))}


@pytest.fixture
def flow_path(write_flow):
    return write_flow(
        """
        nodes:
          say: {type: llm, model: acme/large, prompt: Hello}
          log: {type: append, path: log.txt, line: "{{ say.text }}!"}
        outputs: {size: "{{ log.size }}"}
        """
    )


def test_plugin_flow_runs_and_records_without_side_effect(flow_path, model, tmp_path):
    environment = {**PLUGIN_ENVIRONMENT, "ACME_BASE_URL": model.url, "ACME_API_KEY": "acme-key-123"}
    record = run_cli("run", flow_path, "--json", env=environment).json
    assert record["outputs"] == {"size": 7}
    assert (model.requests[0].body["tenant"], model.requests[0].headers["authorization"]) == (
        "acme",
        "Bearer acme-key-123",
    )
    result = run_cli("test", flow_path, "--record", record["id"], env=PLUGIN_ENVIRONMENT)
    assert result.status == 0, result.stdout + result.stderr
    assert ((tmp_path / "log.txt").read_text(), len(model.requests)) == ("Hello!\n", 1)


def test_plugin_node_recognized_only_when_installed(flow_path):
    assert "unknown node type 'append'" in str(check(flow_path))
    validator = Draft202012Validator(run_cli("schema", env=PLUGIN_ENVIRONMENT).json)
    validator.validate(read_document(flow_path).data)
    flow_path.write_text(flow_path.read_text().replace("log.size", "log.sise"))
    assert "did you mean 'size'" in run_cli("check", flow_path, env=PLUGIN_ENVIRONMENT).stderr


def test_docs_example_matches_plugin():
    page = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    assert Path(PLUGIN_ENVIRONMENT["PYTHONPATH"], "acme_perdure.py").read_text().partition("\n\n")[2] in page
