"""A failed start or takeover leaves work that can be resumed, and a finished one leaves no worker behind."""

import asyncio

import pytest

import perdure
from perdure_worker import host
from perdure_worker.temporal.gateway import WorkflowGateway

FLOW = "nodes: {review: {type: approval, message: Continue?}}"


def fail_once(monkeypatch, owner, name):
    original = getattr(owner, name)

    async def fail(*_, **__):
        monkeypatch.setattr(owner, name, original)
        raise perdure.SetupError("Temporal is unreachable")

    monkeypatch.setattr(owner, name, fail)


@pytest.mark.parametrize("method", ["release_lost_work", "adopt_task_queue"])
@pytest.mark.parametrize("same_client", [True, False])
def test_failed_takeover_is_rolled_back(client, write_flow, monkeypatch, method, same_client):
    with perdure.Client() as first_client:
        run_id = first_client.run(write_flow(FLOW)).id
        batch_id = first_client.batch(write_flow(FLOW), [{}]).id
    with perdure.Client() as second_client:
        for resume, execution_id in ((second_client.resume, run_id), (second_client.resume_batch, batch_id)):
            fail_once(monkeypatch, host.Host, method)
            with pytest.raises(perdure.SetupError):
                resume(execution_id)
        successor = second_client if same_client else client
        assert successor.approve(run_id).status == "completed"
        assert successor.resume_batch(batch_id).status == "waiting"
        assert successor.approve(f"{batch_id}:1").status == "completed"


def test_resume_starts_run_whose_start_failed(client, write_flow, monkeypatch):
    fail_once(monkeypatch, WorkflowGateway, "start_run")
    with pytest.raises(perdure.SetupError):
        client.start(write_flow(FLOW), id="start-failed")
    assert client.show("start-failed").status == "interrupted"
    assert client.resume("start-failed").status == "waiting"


def test_worker_of_adopted_queue_stops_when_idle(write_flow, monkeypatch):
    monkeypatch.setattr(host, "IDLE_CHECK_SECONDS", 0.2)
    with perdure.Client() as first_client:
        run_id = first_client.run(write_flow(FLOW)).id

    async def main():
        async with perdure.AsyncClient() as client, asyncio.timeout(60):
            await client.resume(run_id)
            client_host = await client.session.get_host()
            workers = client_host._workers
            await asyncio.sleep(0.6)
            assert len(workers) == 1
            assert (await client.approve(run_id)).status == "completed"
            while workers:
                await asyncio.sleep(0.05)

    asyncio.run(main())
