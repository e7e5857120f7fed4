"""A function that crashes, blocks or is cancelled affects only its own call."""

import asyncio
import json
import os
import signal
import sys
import threading
from contextlib import contextmanager

import psutil
import pytest

import perdure
from perdure_activities.tools.functions import pool
from perdure_activities.tools.functions.executor import call_function, describe_function
from perdure_flow.errors import StepError
from support.commands import Command
from support.flows import wait_until
from support.processes import is_running, read_pids

SOURCE = """
import atexit, ctypes, faulthandler, os, resource, signal, subprocess, time

def get_pid():
    return os.getpid()

def wait_for_file(directory):
    with open(f"{directory}/pids", "a") as file:
        print(os.getpid(), file=file)
    while not os.path.exists(f"{directory}/release"):
        time.sleep(0.02)
    return os.getpid()

async def block_event_loop(directory):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["/bin/sleep", "600"], env={}, start_new_session=True)
    with open(f"{directory}/pids", "a") as file:
        print(child.pid, file=file)
    wait_for_file(directory)

def segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)

def exit_after_fork():
    if os.fork() == 0:
        time.sleep(600)
    os._exit(7)

def register_exit_handler(directory):
    atexit.register(os.mkdir, f"{directory}/exited")
    return [os.getpid(), os.getppid()]
"""


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner
        runner.run(pool.close_function_pool())


@pytest.fixture(autouse=True)
def _write_module(tmp_path):
    (tmp_path / "tools.py").write_text(SOURCE)


def start_call(directory, name, **options):
    return asyncio.create_task(
        call_function(f"tools:{name}", {"directory": str(directory)}, flow_directory=directory, **options)
    )


async def wait_for_pids(directory, count):
    await asyncio.to_thread(wait_until, lambda: len(read_pids(directory / "pids")) >= count)
    return read_pids(directory / "pids")


@pytest.mark.parametrize(("name", "message"), [("segfault", "killed by SIGSEGV"), ("exit_after_fork", "with code 7")])
def test_crash_does_not_affect_other_calls(runner, tmp_path, name, message):
    async def main():
        healthy_call = start_call(tmp_path, "wait_for_file")
        pids = await wait_for_pids(tmp_path, 1)
        with pytest.raises(StepError, match=message) as caught:
            await call_function(f"tools:{name}", {}, flow_directory=tmp_path)
        assert (caught.value.type, caught.value.retryable, caught.value.uncertain) == ("exception", True, True)
        (tmp_path / "release").touch()
        assert [await healthy_call] == pids

    runner.run(main())


def test_crash_during_import_fails_describe(runner, tmp_path):
    (tmp_path / "broken.py").write_text("import os\nos.kill(os.getpid(), 9)")
    with pytest.raises(StepError, match="broken:f was killed by SIGKILL") as caught:
        runner.run(describe_function("broken:f", flow_directory=tmp_path))
    assert not caught.value.uncertain


def test_cancel_kills_only_function_and_descendants(runner, tmp_path):
    async def main():
        healthy_call = start_call(tmp_path, "wait_for_file")
        await wait_for_pids(tmp_path, 1)
        blocked_call = start_call(tmp_path, "block_event_loop")
        healthy_pid, *blocked_pids = await wait_for_pids(tmp_path, 3)
        blocked_call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await blocked_call
        assert not any(map(is_running, blocked_pids))
        await pool.close_function_pool()
        (tmp_path / "release").touch()
        assert await healthy_call == healthy_pid

    runner.run(main())


def test_calls_over_limit_queue_per_function_without_timeout(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MEMORY_BUDGET_BYTES", 1)
    limit = pool.MIN_CONCURRENT_CALLS
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    queued = []

    @contextmanager
    def suspend_timeout():
        queued.append(None)
        try:
            yield
        finally:
            queued.pop()

    async def main():
        calls = [start_call(tmp_path, "wait_for_file", suspend_timeout=suspend_timeout) for _ in range(100)]
        pids = await wait_for_pids(tmp_path, limit)
        assert len(queued) == 100 - limit
        other_pid = await call_function("tools:get_pid", {}, flow_directory=tmp_path)
        calls.pop().cancel()
        (tmp_path / "release").touch()
        assert other_pid not in pids
        assert set(await asyncio.gather(*calls)) <= {*pids, other_pid}

    runner.run(main())


def test_killed_fork_server_is_replaced(runner, tmp_path):
    async def main():
        first_call = start_call(tmp_path, "wait_for_file")
        [pid] = await wait_for_pids(tmp_path, 1)
        server_pid = psutil.Process(pid).ppid()
        os.kill(server_pid, signal.SIGKILL)
        # This blocks the event loop, so the next call starts before the pool has read the end of the server's socket.
        wait_until(lambda: not psutil.pid_exists(server_pid))
        assert await call_function("tools:get_pid", {}, flow_directory=tmp_path) != pid
        (tmp_path / "release").touch()
        assert await first_call == pid

    runner.run(main())


def test_idle_processes_exit_normally(tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_TIMEOUT_SECONDS", 0.05)

    async def main():
        pids = await start_call(tmp_path, "register_exit_handler")
        await asyncio.to_thread(wait_until, lambda: not any(map(is_running, pids)))

    asyncio.run(main())
    assert (tmp_path / "exited").exists()


def test_node_error_types_for_crash_and_timeout(client, write_flow, tmp_path):
    flow = write_flow(f"""
        nodes:
          crash: {{type: python, call: "tools:segfault", idempotent: true, retries: 0, on_error: {{output: {{}}}}}}
          block:
            type: python
            call: tools:block_event_loop
            args: {{directory: "{tmp_path}"}}
            timeout: 1
            idempotent: true
            retries: 0
            on_error: {{output: {{}}}}
        outputs: {{types: ["{{{{ crash.error.type }}}}", "{{{{ block.error.type }}}}"]}}
    """)
    assert client.run(flow).outputs == {"types": ["exception", "timeout"]}
    assert not any(map(is_running, read_pids(tmp_path / "pids")))


def test_call_cancelled_in_queue_never_starts(client, write_flow, tmp_path, monkeypatch):
    monkeypatch.setattr(pool, "MAX_CONCURRENT_CALLS", 1)
    node = {"type": "python", "call": "tools:wait_for_file", "args": {"directory": str(tmp_path)}}
    run_id = client.start(write_flow(f"nodes: {json.dumps(dict.fromkeys('abcdef', node))}"))
    wait_until(lambda: read_pids(tmp_path / "pids"))
    record = client.cancel(run_id)
    pids = read_pids(tmp_path / "pids")
    assert (record.status, len(record.uncertain)) == ("cancelled", 1)
    assert [is_running(pid) for pid in pids] == [False]


EVENT_LOG = []
RELEASE_EVENT = threading.Event()


def block_in_thread():
    try:
        EVENT_LOG.append("started")
        RELEASE_EVENT.wait()
        EVENT_LOG.append("acted")
    finally:
        EVENT_LOG.append("ended")


async def block_in_coroutine():
    block_in_thread()


@pytest.mark.parametrize("function", [block_in_thread, block_in_coroutine])
def test_thread_function_interrupted_by_cancel(client, function):
    EVENT_LOG.clear()
    RELEASE_EVENT.clear()
    run_id = client.start(
        perdure.Flow(name="blocking", nodes={"block": perdure.Python(call=function, idempotent=True)})
    )
    wait_until(lambda: EVENT_LOG)
    assert client.cancel(run_id).status == "cancelled"
    RELEASE_EVENT.set()
    wait_until(lambda: "ended" in EVENT_LOG)
    assert EVENT_LOG == ["started", "ended"]


def test_main_script_functions_share_state(tmp_path):
    (tmp_path / "script.py").write_text("""
import asyncio, json, perdure, tools

calls = ["script"]

def append():
    calls.append("plain")

async def put():
    await queue.put("async")

async def main():
    global queue
    queue = asyncio.Queue()
    getter = asyncio.create_task(queue.get())
    nodes = {"a": perdure.Python(call=append), "b": perdure.Python(call=put), "c": perdure.Python(call=tools.get_pid)}
    async with perdure.AsyncClient() as client:
        record = await client.run(perdure.Flow(name="script", nodes=nodes))
    print(json.dumps([record.status, *calls, await getter]))

asyncio.run(main())
""")
    command = Command(tmp_path / "script.py", program=[sys.executable]).wait()
    assert command.json == ["completed", "script", "plain", "async"]
    assert command.stderr == ""
