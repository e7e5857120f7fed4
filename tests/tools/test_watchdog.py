"""After kill -9 of a worker, nothing that it had in progress keeps running."""

import asyncio
import os
import sys

import psutil
import pytest

from perdure_activities.tools.commands.executor import run_process
from support.commands import Command
from support.flows import wait_until
from support.processes import is_running, read_pids

WORKER = """
import asyncio, os, pathlib
from perdure_activities.tools.functions.executor import call_function
from perdure_activities.tools.commands.executor import build_script_command, run_process

async def main():
    options = {"env": os.environ, "cwd": pathlib.Path.cwd()}
    await run_process(build_script_command("sleep 600 >/dev/null 2>&1 & echo $! > background"), **options)
    script = "trap '' TERM; (setsid sleep 600 & echo $! >> pids); env -i /bin/sleep 600 & echo $! $$ >> pids; wait"
    await asyncio.gather(
        run_process(build_script_command(script), **options),
        call_function("tools:block", {}, flow_directory=options["cwd"])
    )

asyncio.run(main())
"""
TOOLS = """
import os, subprocess
def block():
    child = subprocess.Popen(["sleep", "600"])
    with open("pids", "a") as file:
        print(os.getpid(), child.pid, file=file)
    child.wait()
"""


@pytest.fixture
def worker(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    with Command("-c", WORKER, program=[sys.executable], cwd=tmp_path) as command:
        wait_until(lambda: len(read_pids(tmp_path / "pids")) == 5 or command.process.poll() is not None)
        assert command.status is None, command.stderr
        yield command
    [background_pid] = read_pids(tmp_path / "background")
    assert is_running(background_pid), "a finished command keeps its background processes"
    psutil.Process(background_pid).kill()


def test_watchdog_terminates_commands_and_functions(worker, tmp_path):
    worker.kill()
    wait_until(lambda: not any(map(is_running, read_pids(tmp_path / "pids"))))


def test_next_command_terminates_orphans_if_watchdog_killed(worker, tmp_path):
    pids = read_pids(tmp_path / "pids")
    asyncio.run(run_process(["true"], env=os.environ, cwd=tmp_path))
    assert all(map(is_running, pids))
    for child in psutil.Process(worker.process.pid).children():
        if child.pid not in pids:
            child.kill()
    worker.kill()
    asyncio.run(run_process(["true"], env=os.environ, cwd=tmp_path))
    assert not any(map(is_running, pids))
