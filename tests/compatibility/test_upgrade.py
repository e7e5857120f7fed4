"""Runs that an earlier release left unfinished must finish in this one. The releases come from the git history."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import perdure
from perdure_worker.embedded import temporal_server
from support.commands import Command
from support.effects import read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

RELEASES = ["bd7e47b", "9da330e"]
PACKAGE_DIRECTORIES = ["flow", "workflows", "activities", "worker", "app"]
FLOW = """
    inputs: {name: {type: string}}
    nodes:
      draft: {type: llm, model: lab, prompt: "{{ inputs.name }}"}
      book:
        type: shell
        after: draft
        script: echo "book $NAME" >> notes
        env: {NAME: "{{ inputs.name }}"}
        undo: {type: shell, script: 'echo "unbook $NAME" >> notes', env: {NAME: "{{ inputs.name }}"}}
      review: {type: approval, after: book, when: "inputs.name != 'killed'", message: Pay?}
      pay:
        type: shell
        after: review
        join: always
        script: echo "pay $NAME $PERDURE_IDEMPOTENCY_KEY" >> notes; [ $NAME != killed -o -e go ] || sleep 5
        env: {NAME: "{{ inputs.name }}"}
      deploy:
        type: http
        after: pay
        when: inputs.name == 'approved'
        method: POST
        url: SERVER_URL
        json: {targets: [{env: PROD}]}
      receipt: {type: llm, model: lab, prompt: receipt, after: pay, when: "inputs.name == 'rejected-key'"}
"""
START_RUNS_SCRIPT = """
import sys, perdure
with perdure.Client() as client:
    for name in ("approved", "cancelled", "rejected-key"):
        client.run(sys.argv[1], {"name": name}, id=name)
    client.batch(sys.argv[1], [{"name": "row1"}, {"name": "row2"}], id="batch")
    client.run(sys.argv[1], {"name": "killed"}, id="killed")
"""


def extract_release(commit, directory):
    """Return the PYTHONPATH of the release's source."""
    archive = subprocess.run(
        ["git", "archive", commit, *PACKAGE_DIRECTORIES], cwd=Path(__file__).parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"the git history does not have {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(directory)
    return os.pathsep.join(str(directory / name) for name in PACKAGE_DIRECTORIES)


@pytest.fixture
def web_server():
    with run_web_server() as server:
        yield server


@pytest.mark.parametrize("commit", RELEASES)
def test_runs_in_flight_finish_after_upgrade(commit, write_flow, model, web_server, tmp_path):
    flow = write_flow(FLOW.replace("SERVER_URL", web_server.url))
    home = tmp_path / "home"
    environment = {"PERDURE_HOME": str(home), "PYTHONPATH": extract_release(commit, tmp_path / "release")}
    try:
        with Command("-c", START_RUNS_SCRIPT, flow, program=[sys.executable], env=environment) as release:
            wait_until(lambda: "pay killed" in "".join(read_notes(tmp_path)) or release.process.poll() is not None, 200)
            assert release.process.poll() is None, release.stderr
        (tmp_path / "go").touch()
        with perdure.Client(home=home) as client:
            assert client.approve("approved").status == "completed"
            assert client.cancel("cancelled").status == "cancelled"
            model.script(ScriptedResponse(status=401))
            assert client.approve("rejected-key").status == "failed"  # A run of this release would pause.
            assert [request.kind for request in client.resume("killed").requests] == ["uncertain"]
            assert client.approve("killed").status == "completed"
            client.resume_batch("batch")
            for row in (1, 2):
                client.answer(f"batch:{row}", approved=True)
            assert client.wait_batch("batch", through_requests=True).completed == 2
    finally:
        temporal_server.stop_server(home, force=True)
    assert len(model.requests) == 7
    # In a run of this release, it would be a secret.
    assert [json.loads(request.body) for request in web_server.requests] == [{"targets": [{"env": "PROD"}]}]
    repeated_lines = [line for line in read_notes(tmp_path) if line.startswith("pay killed")]
    assert repeated_lines == 2 * repeated_lines[:1]  # With the same idempotency key.
    other_lines = [" ".join(line.split()[:2]) for line in read_notes(tmp_path) if line not in repeated_lines]
    booking_lines = [f"book {name}" for name in ("approved", "cancelled", "rejected-key", "row1", "row2", "killed")]
    payment_lines = [f"pay {name}" for name in ("approved", "rejected-key", "row1", "row2")]
    assert sorted(other_lines) == sorted([*booking_lines, *payment_lines, "unbook cancelled", "unbook rejected-key"])
