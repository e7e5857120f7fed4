"""The `perdure batch` command."""

import csv
import json
import signal
import threading
from collections import Counter

from support.commands import Command, run_cli
from support.model_server import ScriptedResponse

FLOW = """
    inputs: {text: {type: string}}
    nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.text }}", retries: 0}}
    outputs: {echo: "{{ say.text }}"}
"""


def write_table(directory, row_count):
    (directory / "in.csv").write_text("text\n" + "".join(f"row {n}\n" for n in range(row_count)))
    return directory / "in.csv"


def test_killed_batch_resumes_and_repeats_only_in_flight_calls(write_flow, model, tmp_path):
    resume_event = threading.Event()
    output_path = tmp_path / "out.jsonl"
    model.respond = lambda request: ScriptedResponse(
        request.prompt.upper(), resume_event=resume_event if request.number >= 90 else None
    )
    output_path.write_text("earlier results\n")
    arguments = (
        "batch",
        write_flow(FLOW),
        write_table(tmp_path, 150),
        "-o",
        output_path,
        "--id",
        "killed",
        "--concurrency",
        30,
    )
    # At the kill, one chunk has started all its rows, one is running and one has not been claimed.
    constants = {"perdure_activities.batch_activities._MAX_CHUNK_ROWS": 70}
    with Command(*arguments, constants=constants):
        model.wait(lambda: model.active == len(model.requests) - 90 > 10)
    assert output_path.read_text() == "earlier results\n"
    assert run_cli("show", "killed", "--json").json["status"] == "interrupted"
    resume_event.set()

    result = run_cli(*arguments, "--json", constants=constants)
    assert (result.status, result.json["completed"]) == (0, 150)
    lines = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert [(line["row"], line["outputs"]["echo"]) for line in lines] == [(n + 1, f"ROW {n}") for n in range(150)]
    repeat_counts = [count for count in Counter(model.prompts).values() if count > 1]
    assert 10 < len(repeat_counts) <= 30
    assert set(repeat_counts) == {2}


def test_failed_rows_exit_1_and_can_be_retried(write_flow, model, tmp_path):
    model.respond = lambda request: ScriptedResponse(status=400) if request.prompt == "row 3" else f"={request.prompt}"
    arguments = ("batch", write_flow(FLOW), write_table(tmp_path, 6), "-o", tmp_path / "out.csv", "--id", "one-bad")
    failed_result = run_cli(*arguments)
    assert (failed_result.status, failed_result.stdout) == (1, "")
    assert "Row 4 failed at say" in failed_result.stderr
    assert run_cli("show", "one-bad:4", "--json").json["error"]["type"] == "bad_request"

    model.respond = lambda request: "fixed"
    earlier_request_count = len(model.requests)
    assert run_cli(*arguments, "--retry-failed").status == 0
    assert model.prompts[earlier_request_count:] == ["row 3"]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["echo"] for row in csv.DictReader(file)][2:5] == ["'=row 2", "fixed", "'=row 4"]


def test_sigint_leaves_batch_resumable(write_flow, model, tmp_path):
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse("ok", resume_event=resume_event)
    with Command(
        "batch", write_flow(FLOW), write_table(tmp_path, 3), "-o", tmp_path / "o.tsv", "--id", "interrupted-batch"
    ) as command:
        model.wait(3)
        command.process.send_signal(signal.SIGINT)
        assert command.wait().status == 128 + signal.SIGINT
    assert "perdure resume interrupted-batch" in command.stderr
    resume_event.set()
    assert run_cli("resume", "interrupted-batch").status == 0
    assert (tmp_path / "o.tsv").read_text().count("ok") == 3


def test_auth_error_pauses_batch_with_status_3(write_flow, model, tmp_path):
    model.respond = lambda request: ScriptedResponse(status=401)
    paused_result = run_cli("batch", write_flow(FLOW), write_table(tmp_path, 200), "-o", tmp_path / "o.csv", "--json")
    assert (paused_result.status, paused_result.json["status"], paused_result.json["failed"]) == (3, "paused", 0)
    assert "401" in paused_result.json["message"]
    assert len(model.requests) <= 20
    assert not (tmp_path / "o.csv").exists()
