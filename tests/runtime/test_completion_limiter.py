"""The limit on the activity completions that a worker sends concurrently for one workflow."""

import asyncio
from datetime import timedelta

import psutil
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure_activities.runtime.completion_limiter import MAX_CONCURRENT_COMPLETIONS, CompletionLimiter
from perdure_worker.embedded import temporal_server

ACTIVITY_COUNT = MAX_CONCURRENT_COMPLETIONS + 5


@workflow.defn
class FanOutWorkflow:
    @workflow.run
    async def run(self) -> None:
        timeout = timedelta(minutes=2)
        await asyncio.gather(
            *(workflow.execute_activity("complete", start_to_close_timeout=timeout) for _ in range(ACTIVITY_COUNT))
        )


def test_limit_is_per_workflow_and_skipped_on_cancellation():
    async def run():
        limiter = CompletionLimiter()
        slot_holders = []
        completions_sent = asyncio.Event()

        async def run_activity(workflow_id):
            await limiter.acquire_completion_slot(workflow_id)
            slot_holders.append(workflow_id)
            await completions_sent.wait()

        workflow_ids = ["busy"] * ACTIVITY_COUNT + ["other"]
        tasks = [asyncio.create_task(run_activity(workflow_id)) for workflow_id in workflow_ids]
        await asyncio.sleep(0.01)
        assert slot_holders == ["busy"] * MAX_CONCURRENT_COMPLETIONS + ["other"]
        tasks[MAX_CONCURRENT_COMPLETIONS].cancel()  # It has its result, so it completes immediately instead of failing.
        await asyncio.sleep(0.01)
        assert slot_holders.count("busy") == MAX_CONCURRENT_COMPLETIONS + 1
        completions_sent.set()
        await asyncio.gather(*tasks)
        return len(slot_holders)

    assert asyncio.run(run()) == ACTIVITY_COUNT + 1


def test_sdk_holds_slot_until_server_has_result(shared_home):
    """The limiter relies on the SDK ending an activity's task only after the completion RPC has returned."""
    server = temporal_server.ensure_running(shared_home)
    server_process = psutil.Process(server.pid)
    limiter = CompletionLimiter()
    barrier = asyncio.Barrier(ACTIVITY_COUNT + 1)
    slot_holders = []

    @activity.defn(name="complete")
    async def complete_activity() -> None:
        await barrier.wait()  # All activities have started.
        await barrier.wait()  # The server is suspended.
        await limiter.acquire_completion_slot("fan-out")
        slot_holders.append(activity.info().activity_id)

    async def run():
        client = await Client.connect(server.address)
        async with Worker(
            client,
            task_queue="fan-out",
            workflows=[FanOutWorkflow],
            activities=[complete_activity],
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            handle = await client.start_workflow(FanOutWorkflow.run, id="fan-out", task_queue="fan-out")
            await barrier.wait()
            server_process.suspend()
            try:
                await barrier.wait()
                await asyncio.sleep(1)
                assert len(slot_holders) == MAX_CONCURRENT_COMPLETIONS
            finally:
                server_process.resume()
            await handle.result()
        assert len(slot_holders) == ACTIVITY_COUNT

    asyncio.run(run())
