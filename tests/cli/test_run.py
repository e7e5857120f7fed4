import json
import signal
import threading
from pathlib import Path

from perdure_worker.local_model import ollama_server
from support.commands import Command, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse

ECHO_FLOW = """
inputs: {text: {type: string, default: hello}}
nodes:
  say: {type: llm, model: lab, prompt: "{{ inputs.text }}", retry_interval: 0}
outputs: {reply: "{{ say.text }}"}
"""
BOOKING_FLOW = """
nodes:
  book:
    type: shell
    script: touch booked
    undo: {type: shell, idempotent: true, script: "touch undoing; while [ -e slow ]; do sleep 0.05; done; rm -f booked"}
  say: {type: llm, model: lab, after: [book], prompt: hello}
"""


def test_run_streams_to_stderr_and_writes_output_to_stdout(write_flow, model):
    resume_event = threading.Event()
    model.script(
        ScriptedResponse(status=503),
        ScriptedResponse("one two", thought="hmm", resume_event=resume_event, pause_after_fragments=1),
    )
    with Command("run", write_flow(ECHO_FLOW), "--id", "streamed") as command:
        command.expect("say | one ")
        assert command.stdout == ""
        resume_event.set()
        assert (command.wait().status, command.stdout) == (0, "one two\n")
    for expected in ("/workflows/streamed", "say: retrying", "say thought | hmm\n", "say | one two\n", "15 tokens"):
        assert expected in command.stderr

    show_output = run_cli("show", "streamed").stdout
    assert "completed (2 attempts)" in show_output
    assert run_cli("show", "streamed", "--node", "say").json["calls"][0]["request"]["model"] == "small"
    assert "streamed" in run_cli("runs", "--status", "completed").stdout


def test_failed_run_exits_1_with_only_json_on_stdout(write_flow, tmp_path):
    (tmp_path / "noisy.py").write_text("import os\ndef go():\n    print('noise')\n    os.system('echo more')\n")
    flow = write_flow("""
        nodes:
          talk: {type: python, call: "noisy:go", undo: {type: shell, script: "echo stuck >&2; exit 4"}}
          fall: {type: shell, after: [talk], script: "echo broken >&2; exit 3"}
    """)
    result = run_cli("run", flow, "--json")
    assert (result.status, result.json["status"], result.json["error"]["node"]) == (1, "failed", "fall")
    for expected in ("noise", "more", "fall failed (command)", "broken", "talk could not be undone"):
        assert expected in result.stderr


def test_validation_errors_exit_2_with_location(write_flow, model, tmp_path):
    invalid_flow = write_flow(
        "nodes:\n  a: {type: llm, model: lab, promt: x}\n  b: {type: set, value: '{{ c.text }}'}", "bad.yaml"
    )
    for command in ("check", "run"):
        result = run_cli(command, invalid_flow)
        assert (result.status, result.stdout) == (2, "")
        assert "bad.yaml:2" in result.stderr and "bad.yaml:3" in result.stderr
    flow = write_flow(ECHO_FLOW)
    assert run_cli("check", flow).status == 0

    (tmp_path / "in.yaml").write_text("text: 5\ntxet: x\n")
    result = run_cli("run", flow, "--inputs", tmp_path / "in.yaml")
    assert result.status == 2
    assert (
        "in.yaml:1: text" in result.stderr and "in.yaml:2: txet: unknown input; did you mean 'text'?" in result.stderr
    )

    result = run_cli("run", flow, "--model", "openai/gpt-5.1", cwd=tmp_path)
    assert result.status == 2 and "OPENAI_API_KEY" in result.stderr
    assert run_cli("resume", "no-such-run").status == 2
    assert not model.requests


def test_run_handles_five_megabyte_input_and_output(write_flow, model, tmp_path):
    flow = write_flow("""
        inputs: {text: {type: string}}
        nodes:
          copy: {type: shell, command: [cat], stdin: "{{ inputs.text }}"}
          shout: {type: llm, model: lab, prompt: "{{ copy.text }}"}
          route: {type: branch, source: {t: "{{ shout.text }}"}, cases: {long: {field: t, op: contains, value: END}}}
          join: {type: merge, when: route.long, contexts: ["{{ shout.context }}"]}
        outputs: {reply: "{{ join.reply }}"}
    """)
    text = "".join(f"line {number} é\n" for number in range(400_000)) + "end\n"
    assert len(text) > 5_000_000
    (tmp_path / "in.json").write_text(json.dumps({"text": text}))
    fragment_length = 20_000

    def echo_in_upper_case(request):
        offsets = range(0, len(request.prompt), fragment_length)
        return ScriptedResponse([request.prompt[offset : offset + fragment_length].upper() for offset in offsets])

    model.respond = echo_in_upper_case
    result = run_cli("run", flow, "--inputs", tmp_path / "in.json")
    assert result.status == 0, result.stderr[-2000:]
    assert (result.stdout == text.upper()) is True


def test_ctrl_c_closes_model_call_and_compensates(write_flow, model, tmp_path):
    model.script(ScriptedResponse("never", resume_event=threading.Event()))
    with Command("run", write_flow(BOOKING_FLOW), "--json") as command:
        model.wait(1)
        assert (tmp_path / "booked").exists()
        command.process.send_signal(signal.SIGINT)
        assert (command.wait().status, command.json["status"]) == (1, "cancelled")
    assert model.requests[0].client_disconnected
    assert not (tmp_path / "booked").exists()


def test_second_ctrl_c_leaves_undos_to_resume(write_flow, model, tmp_path, client):
    model.script(ScriptedResponse("never", resume_event=threading.Event()))
    (tmp_path / "slow").touch()
    with Command("run", write_flow(BOOKING_FLOW), "--id", "interrupted-twice") as command:
        model.wait(1)
        command.process.send_signal(signal.SIGINT)
        wait_until((tmp_path / "undoing").exists)
        command.process.send_signal(signal.SIGINT)
        assert command.wait().status == 130
    assert "perdure resume interrupted-twice" in command.stderr
    assert client.show("interrupted-twice").status == "interrupted"
    (tmp_path / "slow").unlink()
    assert (tmp_path / "booked").exists()
    assert run_cli("resume", "interrupted-twice", "--json").json["status"] == "cancelled"
    assert not (tmp_path / "booked").exists()


def test_cancel_compensates_after_sigterm(write_flow, model, tmp_path):
    model.script(ScriptedResponse("never", resume_event=threading.Event()))
    with Command("run", write_flow(BOOKING_FLOW), "--id", "terminated") as command:
        model.wait(1)
        command.process.terminate()
        assert command.wait().status == 143
    assert (tmp_path / "booked").exists()
    result = run_cli("cancel", "terminated", "--json")
    assert (result.status, result.json["status"]) == (1, "cancelled")
    assert not (tmp_path / "booked").exists()
    assert len(model.requests) == 1


def test_worker_runs_queued_runs_and_drains_on_sigterm(write_flow, model):
    flow = write_flow("""
        nodes:
          role: {type: shell, script: printf $PROCESS_ROLE}
        outputs: {role: "{{ role.text }}"}
    """)
    with Command("worker", "--queue", "cli-test", env={"PROCESS_ROLE": "worker"}) as worker:
        assert run_cli("run", flow, "--queue", "cli-test", env={"PROCESS_ROLE": "caller"}).stdout == "worker\n"
        down_result = run_cli("down")
        assert down_result.status == 2 and "stop them first" in down_result.stderr

        resume_event = threading.Event()
        model.script(ScriptedResponse("in time", resume_event=resume_event))
        with Command("run", write_flow(ECHO_FLOW, "echo.yaml"), "--queue", "cli-test") as command:
            model.wait(1)
            worker.process.terminate()
            worker.expect("Stopping")
            resume_event.set()
            assert worker.wait().status == 0
            command.expect("say: completed")
    assert not model.requests[0].client_disconnected


def test_down_without_daemons_stops_nothing(tmp_path):
    result = run_cli("down", env={"PERDURE_HOME": str(tmp_path)})
    assert (result.status, result.stderr) == (0, "Nothing was running.\n")


def test_generated_files_get_safe_unique_names(write_flow, client, tmp_path):
    files = [client.add_file(b"picture", "../../a.png"), client.add_file(b"other", ".a.png")]
    flow = write_flow(
        f"nodes:\n  files: {{type: set, value: {json.dumps(files)}}}\noutputs: {{all: '{{{{ files.value }}}}'}}"
    )
    assert run_cli("run", flow, "--id", "drawn", cwd=tmp_path).status == 0
    saved_files = {path.name: path.read_bytes() for path in (tmp_path / "perdure-files/drawn").iterdir()}
    assert saved_files == {"a.png": b"picture", f"{files[1]['sha256'][:12]}-a.png": b"other"}


def test_triage_example_runs_on_local_model(shared_home):
    result = run_cli("run", Path(__file__).parents[2] / "examples/triage.yaml", "--json")
    ollama_server.stop_server(shared_home)
    assert result.status == 0, result.stderr
    nodes = result.json["nodes"]
    assert nodes["classify"]["output"]["data"] == {"topic": "billing"}
    assert [nodes[name]["status"] for name in ("refund", "support", "case")] == ["completed", "skipped", "completed"]
    assert result.json["outputs"]["reply"] == nodes["refund"]["output"]["text"]


def test_shell_completes_commands_and_run_ids(write_flow, client):
    client.run(write_flow(ECHO_FLOW), id="complete-me")
    for command_line, expected in (("perdure resu", "resume"), ("perdure show complete-m", "complete-me")):
        completion_environment = {
            "_PERDURE_COMPLETE": "complete_bash",
            "COMP_WORDS": command_line,
            "COMP_CWORD": str(command_line.count(" ")),
        }
        assert run_cli(env=completion_environment).stdout.split() == [expected]
