"""A server gives a worker to the runs whose host is dead, without keeping one for each of their task queues."""

import asyncio
import threading
import time
import uuid
from contextlib import asynccontextmanager

import pytest
from sqlalchemy import select

import perdure
from perdure.executions import failure_log
from perdure.web import recovery, run_adoption
from perdure.web.catalog import FlowCatalog
from perdure.web.context import open_server_context
from perdure_store.database import StoreUnavailable
from perdure_store.repositories import takeovers
from perdure_store.schema import runs
from perdure_worker.host import Host
from perdure_worker.settings import Settings
from perdure_worker.temporal.gateway import WorkflowGateway
from perdure_worker.temporal.wake_times import NO_TIMER_WAKE_TIME
from support.model_server import ScriptedResponse

APPROVAL_FLOW = "nodes: {review: {type: approval, message: Continue?}}"
DEADLINE_FLOW = """
    nodes:
      review: {type: approval, message: Continue?, timeout: TIMEOUT, on_reject: continue}
      say: {type: llm, model: lab, prompt: "{{ run.id }}", after: review}
      again: {type: approval, message: Again?, timeout: 86400, after: say}
"""


@pytest.fixture(autouse=True)
def _shorten_intervals(monkeypatch):
    monkeypatch.setattr(recovery, "_POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(recovery, "_BACKLOG_POLL_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr(run_adoption, "WAKE_LEAD_SECONDS", 0.05)
    monkeypatch.setattr(run_adoption, "COMMAND_PRIORITY_SECONDS", 0.1)


async def start_run(client, flow):
    """Run `flow` until it waits or finishes, and return the run's id."""
    return (await client.run(flow)).id


@pytest.fixture
def leave_waiting(write_flow):
    """Return a function that starts work whose deadline passes only after the work's host has closed."""

    async def leave_waiting(text, start_work=start_run, open_client=perdure.AsyncClient):
        """Return the result of `start_work(client, flow)`. Repeat with a longer timeout if it was too slow."""
        for timeout_seconds in (2, 8, 32):
            flow = write_flow(text.replace("TIMEOUT", str(timeout_seconds)), f"flow_{uuid.uuid4().hex}.yaml")
            async with open_client() as client:
                host = await client.session.get_host()
                await host.ensure_worker(host.task_queue)
                earliest_deadline = time.time() + timeout_seconds
                result = await start_work(client, flow)
            if time.time() < earliest_deadline:
                return result
            flow.unlink()  # No server continues the work of this attempt.
        raise AssertionError(f"the host did not close within {timeout_seconds} s")

    return leave_waiting


@asynccontextmanager
async def serve_directory(directory):
    """Yield the context and the host of a server that has no HTTP routes."""
    async with open_server_context(Settings(), FlowCatalog(directory)) as context:
        task = asyncio.create_task(recovery.execute_runs(context, grace_seconds=0))
        try:
            async with asyncio.timeout(120):
                yield context, await context.client.session.get_host()
        finally:
            if not task.cancel():
                task.result()


async def wait_for_request(client, run_id, node):
    while True:
        record = await client.show(run_id)
        if record.status == "waiting" and [request.node for request in record.requests] == [node]:
            return
        await asyncio.sleep(0.02)


async def wait_for_status(client, run_id, status):
    while (await client.show(run_id)).status != status:
        await asyncio.sleep(0.02)


async def wait_until_released(context, host, run_id):
    """Wait until the run has a wake time and no worker, and return that time."""
    query = select(runs.c.wake_time).where(runs.c.id == run_id)
    while not (wake_time := (await context.components.store.database.fetch_scalars(query))[0]) or host.adopted_queues:
        await asyncio.sleep(0.02)
    return wake_time


@pytest.mark.parametrize("store_kind", ["sqlite", "postgresql"])
def test_restarted_server_reuses_queue_and_takes_over_in_bulk(tmp_path, write_flow, monkeypatch, request, store_kind):
    if store_kind == "postgresql":
        monkeypatch.setenv("PERDURE_DATABASE_URL", request.getfixturevalue("postgres").create_database())
    monkeypatch.setattr(takeovers, "_RECENT_RUN_COUNT", 1)
    flow = write_flow(APPROVAL_FLOW)
    described_ids = set()
    describe = WorkflowGateway.describe

    async def record_and_describe(self, workflow_id):
        described_ids.add(workflow_id)
        return await describe(self, workflow_id)

    async def main():
        async with serve_directory(tmp_path) as (context, first_host):
            run_ids = [(await context.client.run(flow)).id for _ in range(3)]
        monkeypatch.setattr(WorkflowGateway, "describe", record_and_describe)
        async with serve_directory(tmp_path) as (context, host):
            for run_id in run_ids:
                while (await context.components.store.runs.get(run_id)).host != host.id:
                    await asyncio.sleep(0.02)
            assert described_ids == {run_ids[-1]}
            assert (host.task_queue, host.adopted_queues) == (first_host.task_queue, set())
            assert (await context.client.approve(run_ids[0])).status == "completed"
            async with serve_directory(tmp_path) as (_, concurrent_host):
                assert concurrent_host.task_queue != host.task_queue

    asyncio.run(main())


def test_deadline_fires_after_restart(tmp_path, leave_waiting, model, monkeypatch):
    monkeypatch.setattr(takeovers, "_RECENT_RUN_COUNT", 0)

    @asynccontextmanager
    async def open_server_client():
        async with serve_directory(tmp_path) as (context, _):
            yield context.client

    async def main():
        run_id = await leave_waiting(DEADLINE_FLOW, open_client=open_server_client)
        async with open_server_client() as client:
            await wait_for_request(client, run_id, "again")
        assert model.prompts.count(run_id) == 1

    asyncio.run(main())


def test_command_runs_have_worker_only_while_timer_is_due(tmp_path, write_flow, leave_waiting, model, monkeypatch):
    monkeypatch.setattr(run_adoption, "MAX_WAKING_QUEUES", 1)
    monkeypatch.setattr(run_adoption, "_WAKING_SECONDS", 3600)
    queue_counts = []
    adopt_task_queue = Host.adopt_task_queue

    async def adopt_and_count(self, task_queue):
        await adopt_task_queue(self, task_queue)
        queue_counts.append(len(self.adopted_queues))

    async def main():
        timed_ids = [await leave_waiting(DEADLINE_FLOW) for _ in range(2)]
        async with perdure.AsyncClient() as client:
            untimed_id = await start_run(client, write_flow(APPROVAL_FLOW))
        monkeypatch.setattr(Host, "adopt_task_queue", adopt_and_count)
        async with serve_directory(tmp_path) as (context, host):
            for run_id in timed_ids:
                await wait_for_request(context.client, run_id, "again")
            for run_id in timed_ids:
                [request] = (await context.client.show(run_id)).requests
                wake_time = await wait_until_released(context, host, run_id)
                assert wake_time == pytest.approx(request.expires.timestamp(), abs=120)
            assert await wait_until_released(context, host, untimed_id) == NO_TIMER_WAKE_TIME
            assert set(queue_counts) == {1}
            assert (await context.client.approve(timed_ids[0])).status == "completed"
            async with perdure.AsyncClient() as other_client:
                await other_client.request_cancel(untimed_id)
            await wait_for_status(context.client, untimed_id, "cancelled")
        assert [model.prompts.count(run_id) for run_id in timed_ids] == [1, 1]

    asyncio.run(main())


def test_interrupted_and_unserved_runs_on_adopted_queue_are_not_resumed(tmp_path, write_flow, leave_waiting, model):
    call_flow = write_flow("nodes: {say: {type: llm, model: lab, prompt: '{{ run.id }}'}}", "call.yaml")

    async def start_runs(client, flow):
        model.script(ScriptedResponse("never", resume_event=threading.Event()))
        interrupted_id = await client.start(call_flow)
        while interrupted_id not in model.prompts:
            await asyncio.sleep(0.02)
        unserved_flow = write_flow(flow.read_text(), f"private/{flow.name}")
        return interrupted_id, await start_run(client, unserved_flow), await start_run(client, flow)

    async def main():
        run_ids = interrupted_id, _, served_id = await leave_waiting(DEADLINE_FLOW, start_runs)
        async with serve_directory(tmp_path) as (context, host):
            await wait_for_request(context.client, served_id, "again")
            await wait_until_released(context, host, served_id)
            assert (await context.client.show(interrupted_id)).status == "interrupted"
        assert [model.prompts.count(run_id) for run_id in run_ids] == [1, 0, 1]

    asyncio.run(main())


def test_command_run_that_server_left_in_step_is_resumed(tmp_path, leave_waiting, model):
    async def main():
        run_id = await leave_waiting(DEADLINE_FLOW)
        model.script(ScriptedResponse("never", resume_event=threading.Event()))
        async with serve_directory(tmp_path):
            while run_id not in model.prompts:
                await asyncio.sleep(0.02)
        async with serve_directory(tmp_path) as (context, _):
            await wait_for_request(context.client, run_id, "again")

    asyncio.run(main())


def test_command_batch_deadlines_fire_and_batch_survives_restart(tmp_path, write_flow, leave_waiting, model):
    async def start_batch(client, flow):
        return (await client.batch(flow, [{}, {}])).id

    async def main():
        async with perdure.AsyncClient() as client:
            untimed_id = await start_batch(client, write_flow(APPROVAL_FLOW))
        batch_id = await leave_waiting(DEADLINE_FLOW, start_batch)
        row_ids = [f"{batch_id}:{row}" for row in (1, 2)]
        model.script(ScriptedResponse("never", resume_event=threading.Event()))
        async with serve_directory(tmp_path):
            while not set(row_ids).intersection(model.prompts):
                await asyncio.sleep(0.02)
        async with serve_directory(tmp_path) as (context, host):
            for row_id in row_ids:
                await wait_for_request(context.client, row_id, "again")
            assert (await context.components.store.batches.get(untimed_id)).host != host.id

    asyncio.run(main())


def test_run_whose_variable_server_lacks_keeps_waiting_until_it_is_set(tmp_path, leave_waiting, monkeypatch, caplog):
    flow_text = """
        nodes:
          fetch: {type: shell, command: [printenv, KEY], env: {KEY: {env: FINISHED_KEY}}}
          review: {type: approval, message: Continue?, timeout: TIMEOUT, on_reject: continue, after: fetch}
          send: {type: shell, command: [printenv, KEY], env: {KEY: {env: VENDOR_KEY}}, after: review}
    """

    async def main():
        with monkeypatch.context() as patch:
            patch.setenv("VENDOR_KEY", "from-the-command")
            patch.setenv("FINISHED_KEY", "no-longer-needed")
            run_id = await leave_waiting(flow_text)
        async with serve_directory(tmp_path) as (context, _):
            while "VENDOR_KEY" not in caplog.text:
                await asyncio.sleep(0.02)
            assert (await context.client.show(run_id)).status == "waiting"
            monkeypatch.setenv("VENDOR_KEY", "from-the-server")
            await wait_for_status(context.client, run_id, "completed")

    asyncio.run(main())
    assert caplog.text.count("VENDOR_KEY") == 1


def test_server_recovers_from_store_outage_failed_start_and_dead_worker(tmp_path, write_flow, monkeypatch, caplog):
    flow = write_flow("nodes: {a: {type: set, value: 1}}")
    outage_errors = [StoreUnavailable("locked")] * 3 + [PermissionError("unreadable directory")]
    list_snapshots = takeovers.TakeoverRepository.list_snapshots

    async def fail_or_list_snapshots(*arguments):
        if outage_errors:
            raise outage_errors.pop()
        return await list_snapshots(*arguments)

    async def fail_to_start(*_):
        raise perdure.SetupError("Temporal is unreachable")

    async def main():
        async with serve_directory(tmp_path) as (context, host):
            with monkeypatch.context() as patch, pytest.raises(perdure.SetupError):
                patch.setattr(context.components.gateway, "start_run", fail_to_start)
                await context.client.start(flow, id="start-failed-in-server")
            await wait_for_status(context.client, "start-failed-in-server", "completed")
            await host._workers[host.task_queue].worker.shutdown()
            assert (await context.client.show("start-failed-in-server")).status == "completed"
            while outage_errors or not host.is_serving(host.task_queue):
                await asyncio.sleep(0.02)

    monkeypatch.setattr(takeovers.TakeoverRepository, "list_snapshots", fail_or_list_snapshots)
    asyncio.run(main())
    assert caplog.text.count("locked") == 1


def test_failure_log_with_thousands_of_errors_is_bounded(caplog):
    log = failure_log.FailureLog()
    for number in range(2000):
        log.log_error(f"cannot take over run-{number // 2}", perdure.SetupError("lost"))
    assert len(set(caplog.messages)) == len(caplog.messages) == 21
    assert "not logged" in caplog.messages[-1]
