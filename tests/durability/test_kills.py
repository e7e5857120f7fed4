"""SIGKILL of the worker and of the Temporal server, in the middle of every step and between steps."""

import json
import os
import signal
import threading
from collections import Counter

import pytest

from perdure_worker.embedded import temporal_server
from support.commands import PERDURE_COMMAND, Command, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse

# A shell step logs its idempotency key, and then blocks while the file STEP.hold exists.
FLOW = """
nodes:
  ask: {type: llm, model: lab, prompt: ask, retries: RETRIES}
  route: {type: branch, source: {reply: "{{ ask.text }}"}, cases: {go: {field: reply, op: contains, value: ASK}}}
  charge:
    type: shell
    when: route.go
    retries: RETRIES
    env: {STEP: charge, RUN_STEP: "{{ run.idempotency_key }}"}
    script: &step echo $RUN_STEP >> $STEP.log; while [ -e $STEP.hold ]; do sleep 0.05; done; printf $STEP
  fetch:
    type: shell
    after: [charge]
    idempotent: true
    retries: RETRIES
    env: {STEP: fetch, RUN_STEP: "{{ run.idempotency_key }}"}
    script: *step
  write: {type: llm, model: lab, prompt: "write {{ charge.text }} {{ fetch.text }}", retries: RETRIES}
  join: {type: merge, contexts: ["{{ ask.context }}", "{{ write.context }}"]}
outputs:
  reply: "{{ join.reply }}"
  messages: "{{ join.context | length }}"
"""
NODES = ("ask", "route", "charge", "fetch", "write", "join")
EXPECTED_OUTPUTS = {"reply": "WRITE CHARGE FETCH", "messages": 4}


class StepController:
    """Blocks the flow's steps, and counts how often each has started."""

    def __init__(self, directory, model):
        self.directory = directory
        self.model = model
        self.resume_events = {}
        model.respond = self._respond

    def block(self, *names):
        for name in names:
            self.resume_events[name] = threading.Event()
            (self.directory / f"{name}.hold").touch()

    def unblock(self, *names):
        for name in names:
            self.resume_events[name].set()
            (self.directory / f"{name}.hold").unlink(missing_ok=True)

    def read_idempotency_keys(self, name):
        log_path = self.directory / f"{name}.log"
        return log_path.read_text().split() if log_path.exists() else []

    def count_starts(self):
        model_calls = Counter(prompt.split()[0] for prompt in self.model.prompts)
        return model_calls + Counter({name: len(self.read_idempotency_keys(name)) for name in ("charge", "fetch")})

    def wait_for_start(self, name, command):
        wait_until(lambda: self.count_starts()[name] or command.process.poll() is not None)
        assert self.count_starts()[name], command.stderr

    def _respond(self, request):
        step_name = request.prompt.split()[0]
        return ScriptedResponse(request.prompt.upper(), resume_event=self.resume_events.get(step_name))


@pytest.fixture
def steps(tmp_path, model):
    controller = StepController(tmp_path, model)
    yield controller
    controller.unblock(*controller.resume_events)


@pytest.fixture
def isolated_home(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_HOME", str(tmp_path / "home"))
    yield tmp_path / "home"
    temporal_server.stop_server(tmp_path / "home", force=True)


def kill_server(home):
    pid = json.loads((home / "temporal/daemon.json").read_text())["pid"]
    os.kill(pid, signal.SIGKILL)


# Forked commands share one hash seed. Cold starts show that a replay does not depend on it.
@pytest.mark.parametrize(("retries", "program"), [("0", PERDURE_COMMAND), ("3", None)], ids=["0", "3"])
def test_worker_killed_during_each_step(write_flow, steps, client, retries, program):
    flow = write_flow(FLOW.replace("RETRIES", retries))
    run_id = f"killed-inside-{retries}"
    steps.block("ask", "charge", "fetch", "write")

    def kill_during_step(step, *arguments):
        with Command(*arguments, program=program) as command:
            steps.wait_for_start(step, command)
        assert client.show(run_id).status == "interrupted"
        steps.unblock(step)

    kill_during_step("ask", "run", flow, "--id", run_id)
    kill_during_step("charge", "resume", run_id)

    # The charge may or may not have happened, so it needs an approval.
    waiting = run_cli("resume", run_id, "--json")
    assert waiting.status == 3
    assert [(request["node"], request["kind"]) for request in waiting.json["requests"]] == [("charge", "uncertain")]
    assert steps.count_starts() == {"ask": 2, "charge": 1}

    kill_during_step("fetch", "approve", run_id)
    kill_during_step("write", "run", flow, "--id", run_id)
    result = run_cli("resume", run_id, "--json")
    assert (result.status, result.json["outputs"]) == (0, EXPECTED_OUTPUTS)
    assert steps.count_starts() == {"ask": 2, "charge": 2, "fetch": 2, "write": 2}
    assert len({*steps.read_idempotency_keys("charge")}) == len({*steps.read_idempotency_keys("fetch")}) == 1
    assert steps.read_idempotency_keys("charge") != steps.read_idempotency_keys("fetch")


@pytest.mark.parametrize("node", NODES)
def test_worker_killed_after_each_step(write_flow, steps, client, node):
    flow = write_flow(FLOW.replace("RETRIES", "0"))
    run_id = f"killed-after-{node}"
    with Command("run", flow, "--id", run_id) as command:
        command.expect(f"{node}: completed")
    completed_nodes = [name for name, record in client.show(run_id).nodes.items() if record.status == "completed"]
    assert node in completed_nodes

    result = run_cli("resume", run_id, "--json")
    needs_approval = result.status == 3
    if needs_approval:
        assert steps.count_starts()["charge"] <= 1
        result = run_cli("approve", run_id, "charge", "--json")
    assert (result.status, result.json["outputs"]) == (0, EXPECTED_OUTPUTS)
    start_counts = steps.count_starts()
    assert all(start_counts[name] == 1 for name in completed_nodes if name in start_counts)
    assert start_counts["charge"] <= 1 + needs_approval
    assert start_counts.total() <= 5


def test_rejected_uncertain_step_is_not_repeated(write_flow, steps):
    steps.block("charge")
    with Command("run", write_flow(FLOW.replace("RETRIES", "3")), "--id", "interrupted-step") as command:
        steps.wait_for_start("charge", command)
    assert run_cli("resume", "interrupted-step").status == 3
    error = run_cli("reject", "interrupted-step", "--json").json["error"]
    assert (error["node"], error["type"]) == ("charge", "rejected")
    assert steps.count_starts() == {"ask": 1, "charge": 1}


def test_server_killed_during_each_step(write_flow, steps, isolated_home):
    step_names = ("ask", "charge", "fetch", "write")
    steps.block(*step_names)
    with Command("run", write_flow(FLOW.replace("RETRIES", "0")), "--json") as command:
        for step in step_names:
            steps.wait_for_start(step, command)
            wait_until(lambda: temporal_server.find_running(isolated_home))
            kill_server(isolated_home)
            steps.unblock(step)
        command.wait(240)
    assert (command.status, command.json["outputs"]) == (0, EXPECTED_OUTPUTS)
    assert steps.count_starts() == dict.fromkeys(step_names, 1)


def test_server_and_worker_killed_together(write_flow, steps, isolated_home):
    steps.block("write")
    with Command("run", write_flow(FLOW.replace("RETRIES", "0")), "--id", "power-cut") as command:
        steps.wait_for_start("write", command)
        kill_server(isolated_home)
    steps.unblock("write")
    assert run_cli("show", "power-cut", "--json").json["status"] == "interrupted"
    result = run_cli("resume", "power-cut", "--json")
    assert (result.status, result.json["outputs"]) == (0, EXPECTED_OUTPUTS)
    assert steps.count_starts() == {"ask": 1, "charge": 1, "fetch": 1, "write": 2}


def test_concurrent_first_commands_share_server_and_run_id(write_flow, steps, isolated_home):
    flow = write_flow(FLOW.replace("RETRIES", "0"))
    commands = [Command("run", flow, "--id", run_id, "--json") for run_id in ("same", "same", "other")]
    assert [command.wait().json["outputs"] for command in commands] == [EXPECTED_OUTPUTS] * 3
    assert set(steps.count_starts().values()) == {2}
    assert all(temporal_server.find_running(isolated_home).ui_url in command.stderr for command in commands)

    assert run_cli("down").status == 0
    assert temporal_server.find_running(isolated_home) is None
    assert {run["id"] for run in run_cli("runs", "--json").json} == {"same", "other"}
    assert temporal_server.find_running(isolated_home) is None


def test_cancel_waits_at_interrupted_undo(write_flow, tmp_path):
    flow = write_flow("""
        nodes:
          book:
            type: set
            value: 1
            undo: {type: shell, script: "echo >> undone; while [ -e hold ]; do sleep 0.05; done"}
          fail: {type: shell, after: [book], script: exit 1}
    """)
    (tmp_path / "hold").touch()
    with Command("run", flow, "--id", "half-undone"):
        wait_until((tmp_path / "undone").exists)
    (tmp_path / "hold").unlink()
    waiting = run_cli("cancel", "half-undone", "--json")
    assert (waiting.status, [request["node"] for request in waiting.json["requests"]]) == (3, ["book~undo"])
    assert (tmp_path / "undone").read_text() == "\n"
