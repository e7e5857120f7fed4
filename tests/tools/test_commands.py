"""Command execution: output, errors and termination."""

import asyncio
import os
import sys
import time

import psutil
import pytest

from perdure_activities.tools.commands import executor
from perdure_activities.tools.commands.executor import build_script_command, run_process
from perdure_flow.errors import StepError
from support.processes import is_running


def run_command(command, cwd, **options):
    return asyncio.run(run_process(command, **{"env": os.environ, "cwd": cwd, **options}))


def test_result_has_stdout_stderr_and_exit_code(tmp_path):
    script = 'cat; echo "$VALUE" >/dev/stderr; pwd >&2; exit 3'
    text = "é\0" * 500_000
    result = run_command(
        build_script_command(script), tmp_path, stdin=text, env={**os.environ, "VALUE": "$(x)"}, ok_exit_codes=[3]
    )
    assert (result.text, result.stderr, result.exit_code) == (text, f"$(x)\n{tmp_path.resolve()}\n", 3)


def test_unread_stdin_ignored(tmp_path):
    assert run_command(["echo", "hi"], tmp_path, stdin="x" * 1_000_000).text == "hi\n"


@pytest.mark.parametrize(
    ("command", "error_type", "expected_message"),
    [
        (["sh", "-c", "echo broke >&2; exit 4"], "command", "exited with code 4: broke"),
        (["sh", "-c", "kill -9 $$"], "command", "signal 9"),
        (["no-such-program-here"], "command", "no such program"),
        (["echo", "a\0b"], "invalid_input", "argument 1 contains a NUL"),
        (["echo", "x" * 5_000_000], "limit", "stdin"),
        ([], "invalid_input", "no program"),
    ],
)
def test_failure_type_and_message(tmp_path, command, error_type, expected_message):
    with pytest.raises(StepError, match=expected_message) as caught:
        run_command(command, tmp_path)
    assert caught.value.type == error_type
    assert caught.value.uncertain == ("signal" in expected_message)


def test_missing_working_directory_reported(tmp_path):
    with pytest.raises(StepError, match="no such directory"):
        run_command(["true"], tmp_path / "missing")


def test_output_over_limit_stops_command(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "MAX_OUTPUT_BYTES", 2**20)
    with pytest.raises(StepError, match="more than 1 MB") as caught:
        run_command(["yes"], tmp_path)
    assert caught.value.uncertain


def test_killed_command_descendants_terminated(tmp_path):
    result = run_command(
        build_script_command("sleep 600 >/dev/null 2>&1 & echo $!; kill -9 $$"), tmp_path, ok_exit_codes=None
    )
    assert not is_running(int(result.text))


def test_background_process_does_not_block_result(tmp_path):
    pid = int(run_command(build_script_command("sleep 600 & echo $!"), tmp_path).text)
    assert is_running(pid)
    psutil.Process(pid).kill()


def test_command_runs_in_new_session(tmp_path):
    assert int(run_command([sys.executable, "-Sc", "import os; print(os.getsid(0))"], tmp_path).text) != os.getsid(0)


def test_cancel_terminates_all_descendants(tmp_path):
    new_session_command = (
        f"{sys.executable} -Sc 'import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(600)'"
    )
    script = f"""
        sleep 600 & echo $! >> pids
        (trap '' TERM; sleep 600 & echo $! >> pids; wait) &
        env -i {new_session_command} >> pids &
        ({new_session_command} >> pids &)
        trap 'touch cleaned; exit' TERM
        echo $$ >> pids
        wait
    """
    pids = tmp_path / "pids"
    pids.touch()

    async def main():
        task = asyncio.create_task(run_process(build_script_command(script), env=os.environ, cwd=tmp_path))
        deadline = time.monotonic() + 60
        while len(pids.read_text().split()) < 5:
            assert time.monotonic() < deadline
            await asyncio.sleep(0.02)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    assert [pid for pid in map(int, pids.read_text().split()) if is_running(pid)] == []
    assert (tmp_path / "cleaned").exists()
