"""Workflow tasks on a worker that is slow or dead."""

import asyncio
import signal
import uuid
from datetime import timedelta

from temporalio.api.enums.v1 import EventType, PendingWorkflowTaskState, TimeoutType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import PollWorkflowTaskQueueRequest

import perdure
from perdure_worker.temporal import gateway
from perdure_worker.temporal.workflow_tasks import fail_started_workflow_task
from perdure_workflows.runtime.activity_scheduler import TASK_TIMEOUT
from support.effects import host_run_in_subprocess

# Its steps are local activities, so its worker is nearly always inside a workflow task.
LOCAL_STEPS_FLOW = """
    nodes:
      each: {type: map, over: "{{ range(150) | list }}", concurrency: 1, nodes: {copy: {type: set, value: 1}}}
    """


def run_with_temporal(test):
    async def run():
        async with perdure.AsyncClient() as client:
            return await test((await client.session.get_connection()).client)

    return asyncio.run(run())


async def stop_inside_workflow_task(process, handle):
    while True:
        process.send_signal(signal.SIGSTOP)
        description = await handle.describe()
        assert description.close_time is None, "the run finished before its worker was stopped"
        task = description.raw_description.pending_workflow_task
        if task.state == PendingWorkflowTaskState.PENDING_WORKFLOW_TASK_STATE_STARTED:
            return
        process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.01)


async def list_lost_tasks(handle):
    """Return "failed" or "timed out" for each started workflow task that did not complete."""
    outcomes = []
    async for event in handle.fetch_history_events():
        if event.event_type == EventType.EVENT_TYPE_WORKFLOW_TASK_FAILED:
            outcomes.append("failed")
        elif event.workflow_task_timed_out_event_attributes.timeout_type == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE:
            outcomes.append("timed out")
    return outcomes


def test_suspended_worker_keeps_workflow_task(write_flow):
    async def test(temporal):
        with host_run_in_subprocess("suspended", write_flow(LOCAL_STEPS_FLOW)) as process:
            handle = temporal.get_workflow_handle("suspended")
            await stop_inside_workflow_task(process, handle)
            await asyncio.sleep(3.5)  # Longer than the SDK's deadlock timeout and the sticky queue's timeout together.
            process.send_signal(signal.SIGCONT)
            await handle.result()
        assert await list_lost_tasks(handle) == []

    run_with_temporal(test)


def test_resume_fails_workflow_task_of_killed_worker(client, write_flow):
    async def test(temporal):
        with host_run_in_subprocess("killed-in-task", write_flow(LOCAL_STEPS_FLOW)) as process:
            handle = temporal.get_workflow_handle("killed-in-task")
            await stop_inside_workflow_task(process, handle)
        assert client.resume("killed-in-task").status == "completed"
        assert await list_lost_tasks(handle) == ["failed"]

    run_with_temporal(test)


def test_short_task_timeout_is_replaced_by_continue_as_new(client, write_flow, monkeypatch):
    monkeypatch.setattr(gateway, "HOSTED_TASK_TIMEOUT", timedelta(seconds=10))
    flow = write_flow("nodes: {a: {type: set, value: 1}, b: {type: set, value: '{{ a.value + 1 }}'}}")
    assert client.run(flow, id="short-timeout").nodes["b"].output["value"] == 2

    async def test(temporal):
        description = await temporal.get_workflow_handle("short-timeout").describe()
        assert description.raw_description.execution_config.default_workflow_task_timeout.ToTimedelta() == TASK_TIMEOUT

    run_with_temporal(test)


def test_started_workflow_task_is_failed_on_every_attempt():
    async def test(temporal):
        queue = uuid.uuid4().hex
        handle = await temporal.start_workflow("unused", id=queue, task_queue=queue, task_timeout=timedelta(minutes=2))
        await handle.signal("between the scheduled and the started event")
        poll = PollWorkflowTaskQueueRequest(namespace=temporal.namespace, task_queue=TaskQueue(name=queue))
        for attempt in (1, 2, 3):
            assert (await temporal.workflow_service.poll_workflow_task_queue(poll)).attempt == attempt
            await fail_started_workflow_task(temporal, (await handle.describe()).raw_description)
        await handle.terminate()

    run_with_temporal(test)
