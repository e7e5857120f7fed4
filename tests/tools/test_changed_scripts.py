"""A command that fails after an edit of its Python script pauses the run."""

import sys

import pytest

from support.python_files import write_files

FLOW = """
    nodes:
      prepare: {type: shell, script: "PREPARE"}
      gate: {type: approval, after: [prepare], message: Continue}
      job: {type: shell, after: [gate], COMMAND}
    outputs: {result: "{{ (job.text | int) + 1 }}"}
"""
FILES = {"jobs/job.py": "import helper\nprint(helper.VALUE)", "jobs/helper.py": "VALUE = 1"}
COMMAND = f'command: ["{sys.executable}", -B, jobs/job.py]'


@pytest.fixture
def start_run(client, write_flow, tmp_path):
    write_files(tmp_path, FILES)
    return lambda command, prepare="true": (
        client.run(write_flow(FLOW.replace("COMMAND", command).replace("PREPARE", prepare))).id
    )


@pytest.mark.parametrize(
    ("command", "path", "source"),
    [
        (COMMAND, "jobs/job.py", "1 / 0"),
        (COMMAND, "jobs/job.py", None),
        (f'cwd: jobs, script: "{sys.executable} -B -m job"', "jobs/helper.py", "RENAMED = 1"),
    ],
    ids=["edited", "deleted", "imported"],
)
def test_edit_pauses_run_and_restoring_completes_it(client, start_run, tmp_path, command, path, source):
    run_id = start_run(command)
    write_files(tmp_path, {path: source})
    record = client.approve(run_id)
    assert (record.status, f"{path} has" in record.error.message) == ("paused", True)
    write_files(tmp_path, FILES)
    assert client.resume(run_id).outputs == {"result": 2}


def test_unchanged_script_fails_run(client, start_run, tmp_path):
    write_files(tmp_path, {"jobs/helper.py": "1 / 0"})
    run_id = start_run(COMMAND)
    write_files(tmp_path, {"jobs/helper.py": "1 / 0", "jobs/unrelated.py": ""})
    assert client.approve(run_id).status == "failed"


def test_script_written_by_step_fails_run(client, start_run):
    assert client.approve(start_run(COMMAND, prepare="sleep 0.02; echo 1/0 > jobs/job.py")).status == "failed"


def test_edited_mcp_server_pauses_run(client, model, write_flow, tmp_path):
    write_files(tmp_path, {"server.py": ""})
    flow = write_flow(f"""
        tools: {{server: {{mcp: {{command: ["{sys.executable}", server.py]}}}}}}
        nodes:
          gate: {{type: approval, message: Continue}}
          agent: {{type: llm, after: [gate], model: lab, prompt: go, tools: [server], retries: 0}}
    """)
    run_id = client.run(flow).id
    write_files(tmp_path, {"server.py": "1 / 0"})
    record = client.approve(run_id)
    assert (record.status, "server.py has changed" in record.error.message) == ("paused", True)
