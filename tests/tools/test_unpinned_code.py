"""A failure after a change to code that a run has no copy of pauses the run."""

import sys
import types

import pytest

from support.commands import Command, run_cli
from support.model_server import ScriptedResponse
from support.python_files import write_files

FLOW = """
    nodes:
      reserve: {type: shell, script: "true", undo: {type: shell, script: "touch undone"}}
      gate: {type: approval, after: [reserve], message: Continue}
      total: {type: python, after: [gate], call: "TARGET", args: {amount: 2}}
    outputs: {total: "{{ total.value }}"}
"""
SOURCE = "def total(amount): return amount"
RENAMED_SOURCE = "def total(renamed): return renamed"
FILES = {
    "src/shop/__init__.py": "",
    "src/shop/billing.py": SOURCE,
    "src/shop/api.py": "def total(amount):\n from . import billing\n return billing.total(amount=amount)",
    "plugin.py": SOURCE,
    "lib/rates.py": SOURCE,
    "by_sys_path.py": "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\nfrom rates import total",
    "by_name.py": "def total(amount): return __import__('plugin').total(amount=amount)",
    "by_path.py": (
        "import os, runpy\n"
        "def total(amount):\n"
        " function = runpy.run_path(os.path.dirname(__file__) + '/plugin.py')['total']\n"
        " return function(amount=amount)"
    ),
}


@pytest.fixture
def start_run(client, write_flow, tmp_path, monkeypatch):
    """Return a function that starts a run of `FLOW`, and returns its id once it waits at the gate."""
    write_files(tmp_path, FILES)
    monkeypatch.syspath_prepend(tmp_path / "src")
    return lambda target: client.run(write_flow(FLOW.replace("TARGET", target))).id


@pytest.mark.parametrize(
    ("target", "path", "edited_source", "subject"),
    [
        ("shop.billing:total", "src/shop/billing.py", RENAMED_SOURCE, "shop/billing.py"),
        ("shop.billing:total", "src/shop/billing.py", None, "the module shop.billing"),
        ("shop.billing:total", "src/shop/billing.py", "import os; os._exit(1)", "shop/billing.py"),
        ("shop.api:total", "src/shop/billing.py", "def total(:", "shop/billing.py"),
        ("shop.api:total", "src/shop/billing.py", None, "the module shop.billing"),
        ("by_name:total", "plugin.py", RENAMED_SOURCE, "plugin.py"),
        ("by_path:total", "plugin.py", RENAMED_SOURCE, "plugin.py"),
        ("by_sys_path:total", "lib/rates.py", None, "the module rates"),
    ],
    ids=[
        "renamed",
        "deleted",
        "crash",
        "indirect_syntax_error",
        "indirect_deleted",
        "dynamic",
        "loaded_by_path",
        "sys_path",
    ],
)
def test_edit_pauses_run_and_restoring_completes_it(client, start_run, tmp_path, target, path, edited_source, subject):
    run_id = start_run(target)
    write_files(tmp_path, {path: edited_source})
    record = client.approve(run_id)
    assert record.status == "paused"
    assert subject in record.error.message.partition("The run has no copy of this code")[2]
    write_files(tmp_path, {path: SOURCE})
    record = client.resume(run_id)
    if record.status == "waiting":  # A crash makes the step uncertain.
        record = client.approve(run_id)
    assert (record.outputs, (tmp_path / "undone").exists()) == ({"total": 2}, False)


@pytest.mark.parametrize("target", ["absent:total", "shop.absent:total", "shop.billing:absent", "incomplete:total"])
def test_mistake_with_unchanged_code_fails_run(client, start_run, tmp_path, target):
    write_files(tmp_path, {"incomplete.py": f"import absent\n{SOURCE}"})
    run_id = start_run(target)
    write_files(tmp_path, {"unrelated.py": "", "src/shop/api.py": "", "src/output.txt": ""})
    assert client.approve(run_id).status == "failed"
    assert (tmp_path / "undone").exists()


def test_renamed_package_with_data_file_pauses_run(client, start_run, tmp_path):
    source = "import pkgutil\ndef total(amount): return int(pkgutil.get_data(__name__, 'total.txt'))"
    write_files(tmp_path, {"prices/__init__.py": source, "prices/total.txt": "2"})
    run_id = start_run("prices:total")
    (tmp_path / "prices").rename(tmp_path / "renamed")
    assert client.approve(run_id).status == "paused"
    (tmp_path / "renamed").rename(tmp_path / "prices")
    assert client.resume(run_id).outputs == {"total": 2}


def test_module_added_after_start_pauses_run_until_accepted(client, start_run, write_flow, tmp_path):
    run_id = start_run("added:total")
    write_files(tmp_path, {"added.py": SOURCE})
    assert client.approve(run_id).status == "paused"
    assert client.resume(run_id, flow=write_flow(FLOW.replace("TARGET", "added:total"))).outputs == {"total": 2}


@pytest.mark.parametrize(
    ("target", "source"), [("plugin:total", RENAMED_SOURCE), ("absent:total", ""), ("shop.billing:absent", "")]
)
def test_resume_with_uncallable_function_pauses_run(client, start_run, write_flow, tmp_path, target, source):
    run_id = start_run("plugin:total")
    client.pause(run_id)
    write_files(tmp_path, {"plugin.py": source})
    client.resume(run_id, flow=write_flow(FLOW.replace("TARGET", target)))
    assert client.approve(run_id).status == "paused"
    write_files(tmp_path, {"plugin.py": SOURCE})
    assert client.resume(run_id, flow=write_flow(FLOW.replace("TARGET", "plugin:total"))).outputs == {"total": 2}


def test_resume_with_syntax_error_in_imported_file_is_rejected(client, start_run, write_flow, tmp_path):
    run_id = start_run("plugin:total")
    client.pause(run_id)
    write_files(tmp_path, {"plugin.py": "def total(amount): import broken", "broken.py": "\ndef total(:"})
    result = run_cli("resume", run_id, "--flow", write_flow(FLOW.replace("TARGET", "plugin:total")))
    assert result.process.returncode == 2
    assert "broken.py:2" in result.stderr


def test_on_error_applies_again_after_resume_with_flow(client, start_run, write_flow, tmp_path):
    flow = write_flow(FLOW.replace('"TARGET"', '"shop.api:total", on_error: {output: {value: 0}}'))
    run_id = client.run(flow).id
    write_files(tmp_path, {"src/shop/billing.py": "def total(amount): raise ValueError"})
    assert client.approve(run_id).status == "paused"
    assert client.resume(run_id).status == "paused"
    assert client.resume(run_id, flow=flow).outputs == {"total": 0}


def test_tool_pauses_run_when_described_and_when_called(client, start_run, model, write_flow, tmp_path, monkeypatch):
    flow = write_flow("""
        tools: {total: {python: "shop.billing:total", approve: true}}
        nodes:
          gate: {type: approval, message: Continue}
          agent: {type: llm, after: [gate], model: lab, prompt: go, tools: [total]}
    """)
    model.script(ScriptedResponse(tool_calls=[("total", {"amount": 2})]), "Done.")
    run_id = client.run(flow).id
    for expected_status in ("waiting", "completed"):
        write_files(tmp_path, {"src/shop/billing.py": "def renamed(): pass"})
        monkeypatch.setenv("PHASE", expected_status)  # A process that has the original module is not reused.
        assert client.approve(run_id).status == "paused"
        write_files(tmp_path, {"src/shop/billing.py": SOURCE})
        assert client.resume(run_id).status == expected_status
    assert [request.tool_results for request in model.requests] == [[], ["2"]]


def test_timeout_after_edit_pauses_run(client, start_run, write_flow, tmp_path):
    run_id = client.run(write_flow(FLOW.replace('"TARGET"', '"shop.billing:total", timeout: 0.2'))).id
    write_files(tmp_path, {"src/shop/billing.py": "import time; time.sleep(600)"})
    record = client.approve(run_id)
    assert (record.status, record.error.type) == ("paused", "timeout")


def test_redefined_notebook_function_pauses_run(client, start_run, monkeypatch):
    notebook = types.ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    exec(SOURCE, vars(notebook))
    run_id = start_run("notebook:total")
    exec(RENAMED_SOURCE, vars(notebook))
    assert client.approve(run_id).status == "paused"
    exec(SOURCE, vars(notebook))
    assert client.resume(run_id).outputs == {"total": 2}


def test_main_script_run_pauses_in_other_program(client, tmp_path):
    script = f"""
import perdure
{SOURCE}
step = perdure.Python(call=total, args=dict(amount=2), after=["gate"])
nodes = dict(gate=perdure.Approval(message="Continue"), total=step)
with perdure.Client() as client:
    record = client.run(perdure.Flow(name="f", nodes=nodes), id="script")
print(record.status)
"""
    write_files(tmp_path, {"script.py": script})
    assert Command(tmp_path / "script.py", program=[sys.executable]).wait().stdout == "waiting\n"
    record = client.approve("script")
    assert record.status == "paused"
    assert "does not define the __main__:total that the run started with" in record.error.message
