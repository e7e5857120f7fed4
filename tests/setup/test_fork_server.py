"""A forked process behaves like a cold start, which the tests of commands rely on."""

import json
import os
import signal
import sys

import psutil
import pytest

from support import commands
from support.api_server import ApiServer
from support.flows import wait_until

REPORT_SCRIPT = """
import atexit, json, os, signal, sys
handlers = [repr(signal.getsignal(number)) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
state = [sys.argv, os.getcwd(), os.environ["EXAMPLE"], handlers, os.listdir("/dev/fd")]
atexit.register(print, json.dumps(state))
sys.exit(7)
"""


def start_script(script, output_path, **variables):
    with output_path.open("w") as output_file:
        stream_fds = [0, output_file.fileno(), 2]
        return commands.start_python(["-c", script, "a b"], stream_fds, output_path.parent, os.environ | variables)


def test_forked_process_matches_cold_start(tmp_path):
    forked = start_script(REPORT_SCRIPT, tmp_path / "output", EXAMPLE="é")
    cold = commands.run_cli("-c", REPORT_SCRIPT, "a b", program=[sys.executable], cwd=tmp_path, env={"EXAMPLE": "é"})
    assert (forked.wait(120), json.loads((tmp_path / "output").read_text())) == (7, cold.json)


@pytest.mark.parametrize(("variables", "expected"), [({}, "True\n"), ({"PYTHONHASHSEED": "12345"}, "False\n")])
def test_interpreter_variable_forces_cold_start(tmp_path, variables, expected):
    start_script("import sys; print('perdure' in sys.modules)", tmp_path / "output", **variables).wait(120)
    assert (tmp_path / "output").read_text() == expected


def test_kill_is_reported_after_monitor_gets_sigint(tmp_path):
    process = start_script("import time; print('ready', flush=True); time.sleep(600)", tmp_path / "output")
    try:
        wait_until((tmp_path / "output").read_text)
        psutil.Process(process.pid).parent().send_signal(signal.SIGINT)
    finally:
        process.kill()
    assert process.wait(120) == -signal.SIGKILL


def test_serve_runs_flow_after_cold_start(write_flow, tmp_path):
    """The manual's tests start the other commands cold."""
    write_flow("nodes: {say: {type: llm, model: lab, prompt: cold}}\noutputs: {text: '{{ say.text }}'}")
    with ApiServer(tmp_path, program=commands.PERDURE_COMMAND) as api_server:
        assert api_server.run("flow")["outputs"] == {"text": "cold"}
