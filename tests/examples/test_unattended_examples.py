"""The nightly digest and the vendor job, each under a real `perdure serve`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.api_server import ApiServer
from support.commands import run_cli
from support.flows import wait_until
from support.web_server import run_web_server

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def api_server(tmp_path_factory, shared_home):
    """Yield a server of an empty directory, to which each test copies its example."""
    with ApiServer(tmp_path_factory.mktemp("examples"), PERDURE_HOME=shared_home) as server:
        yield server


def copy_example(name, directory, replacements):
    for source in (EXAMPLES / name).glob("*.*"):
        text = source.read_text()
        for old_text, new_text in replacements.items():
            text = text.replace(old_text, new_text)
        (directory / source.name).write_text(text)


def test_example_cases_pass(tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    result = run_cli("test", "examples/nightly-digest/digest.yaml", "examples/vendor-job/translate.yaml", cwd=tmp_path)
    assert (result.status, result.stdout.splitlines()[-1]) == (0, "5 passed")


def test_digest_summarizes_only_new_feedback(api_server, client, model):
    replacements = {
        "local/HuggingFaceTB/SmolLM2-360M-Instruct": "lab/small",
        "0 2 * * *": "0 2 29 2 *",  # So that the schedule does not also fire by itself.
        "\nmodels:": f"\nproviders: {json.dumps({'lab': model.provider()})}\nmodels:",
    }
    copy_example("nightly-digest", api_server.directory, replacements)
    path = "/api/schedules/digest/nightly"
    wait_until(lambda: api_server.http.get(path).is_success)

    def run_night():
        api_server.http.post(f"{path}/trigger").raise_for_status()
        run_id = wait_until(lambda: api_server.http.get(f"{path}/firings").json()[0]["run"])
        return client.wait(run_id).outputs

    assert run_night()["entry_count"] == 3
    assert run_night() == {"digest": "Nothing new.", "entry_count": 0, "last_id": 3}
    with (api_server.directory / "feedback.jsonl").open("a") as feedback:
        feedback.write('{"id": 4, "text": "Search is fast."}\n')
    assert run_night()["last_id"] == 4
    assert [prompt.strip() for prompt in model.prompts[1:]] == ["- Search is fast."]


def test_vendor_job_gets_callback_and_sends_reminder(api_server, client):
    vendor_command = [sys.executable, EXAMPLES / "vendor-job/vendor.py", "0"]
    with run_web_server() as receiver:
        copy_example("vendor-job", api_server.directory, {"http://127.0.0.1:8790/notifications": receiver.url})

        def run_job(delay_seconds, reminder_interval, expected_event):
            with subprocess.Popen([*vendor_command, str(delay_seconds)], stdout=subprocess.PIPE, text=True) as vendor:
                try:
                    inputs = {
                        "vendor_url": vendor.stdout.readline().split()[-1],
                        "reminder_interval": reminder_interval,
                    }
                    run_id = api_server.run("translate", inputs, wait=False)["id"]
                    wait_until(lambda: expected_event in [json.loads(item.body)["type"] for item in receiver.requests])
                finally:
                    vendor.kill()
            return client.show(run_id)

        assert run_job(0, 3600, "completed").outputs == {"translation": "YOUR ORDER HAS SHIPPED.", "timed_out": False}
        record = run_job(3600, 1, "reminder")
        assert [request.kind for request in record.requests] == ["wait"]
        client.cancel(record.id)
