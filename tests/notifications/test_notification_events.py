"""Which changes of runs and batches are notified, and how often."""

import asyncio

import pytest
from temporalio.client import Client as TemporalClient

import perdure
from perdure.runs import termination_watcher
from perdure_activities.notifications import notifier
from perdure_flow.compiler.compiler import compile_flow
from perdure_store.repositories.runs import RunRepository
from perdure_worker.embedded import temporal_server
from support.commands import run_cli
from support.flows import wait_until
from support.receivers import FAILING_NODES, run_receiver, wait_for_outcomes, write_notifying_flow

APPROVAL = {"type": "approval", "message": "Ship it?"}
SET = {"type": "set", "value": 1}
ROW_INPUTS = {"n": {"type": "integer"}}
FAIL_IF_ODD = {"check": {"type": "fail", "message": "odd", "when": "inputs.n % 2 == 1"}}


@pytest.fixture
def receiver():
    with run_receiver() as receiver:
        yield receiver


def list_rows(count):
    return [{"n": number} for number in range(count)]


def list_events(client, run_id, count):
    return [record.event for record in wait_for_outcomes(client, run_id, count)]


def terminate_workflow(home, workflow_id):
    async def terminate():
        temporal = await TemporalClient.connect(temporal_server.ensure_running(home).address)
        await temporal.get_workflow_handle(workflow_id).terminate()

    asyncio.run(terminate())


def test_failed_run_posts_error_and_link(client, receiver, tmp_path):
    (tmp_path / ".env").write_text("PERDURE_PUBLIC_URL=https://flows.example.com/\n")
    record = client.run(write_notifying_flow(tmp_path, receiver.url))
    (notification,) = wait_for_outcomes(client, record.id)
    (payload,) = receiver.payloads
    assert payload.pop("timestamp").endswith("Z")
    assert payload == {
        "type": "failed",
        "run": {"id": record.id, "flow": "alerting", "status": "failed", "error": record.error.model_dump()},
        "url": f"https://flows.example.com/#/runs/{record.id}",
    }
    assert (notification.status, notification.attempts, notification.run) == ("delivered", 1, record.id)


def test_event_without_receiver_stores_nothing(client, receiver, tmp_path):
    completed = client.run(write_notifying_flow(tmp_path, receiver.url, {"a": SET}, events=["failed"]))
    waiting = client.run(write_notifying_flow(tmp_path, receiver.url, {"a": APPROVAL}, events=["failed"]))
    assert client.cancel(waiting.id).status == "cancelled"
    assert client.notifications(run=completed.id) == client.notifications(run=waiting.id) == []


def test_finish_activity_repeated_notifies_once(client, receiver, tmp_path, monkeypatch):
    finish = RunRepository.finish
    finished_ids = []

    async def finish_and_lose_result(self, run, *arguments):
        await finish(self, run, *arguments)
        finished_ids.append(run.id)
        if len(finished_ids) == 1:
            raise RuntimeError("the result was lost")

    monkeypatch.setattr(RunRepository, "finish", finish_and_lose_result)
    record = client.run(write_notifying_flow(tmp_path, receiver.url, {"a": SET}))
    wait_until(lambda: len(finished_ids) == 2)
    assert list_events(client, record.id, 1) == receiver.types == ["completed"]


def test_each_pause_notifies_once(client, receiver, tmp_path):
    record = client.run(write_notifying_flow(tmp_path, receiver.url, on_error="pause"))
    wait_for_outcomes(client, record.id)
    assert client.resume(record.id).status == "paused"
    assert list_events(client, record.id, 2) == ["paused", "paused"]
    assert [payload["run"]["error"]["message"] for payload in receiver.payloads] == ["it broke"] * 2
    client.cancel(record.id)


def test_request_beside_running_branch_links_to_its_page(client, receiver, tmp_path):
    (tmp_path / ".env").write_text("PERDURE_PUBLIC_URL=https://flows.example.com\n")
    nodes = {"ask": APPROVAL, "busy": {"type": "shell", "command": ["sleep", "60"]}}
    run_id = client.start(write_notifying_flow(tmp_path, receiver.url, nodes))
    (payload,) = receiver.wait_for_payloads(1)
    record = client.show(run_id)
    client.request_cancel(run_id)
    (request,) = record.requests
    assert record.nodes["busy"].status in ("pending", "running")
    assert payload["url"] == f"https://flows.example.com/#/runs/{run_id}?request={request.id}"
    assert (payload["type"], payload["request"]["node"], payload["request"]["message"]) == (
        "waiting",
        "ask",
        "Ship it?",
    )


def test_each_request_of_loop_notifies(client, receiver, tmp_path):
    nodes = {"passes": {"type": "loop", "max": 2, "nodes": {"ask": APPROVAL}}}
    record = client.run(write_notifying_flow(tmp_path, receiver.url, nodes, events=["waiting"]))
    for count in (1, 2):
        receiver.wait_for_payloads(count)
        client.approve(record.id)
    assert [payload["request"]["node"] for payload in receiver.payloads] == ["passes[0].ask", "passes[1].ask"]


def test_requests_of_map_notify_once_while_any_is_open(client, receiver, tmp_path):
    receiver.response = (503, {"Retry-After": 3600})
    nodes = {"each": {"type": "map", "over": list(range(12)), "nodes": {"ask": APPROVAL}}}
    record = client.run(write_notifying_flow(tmp_path, receiver.url, nodes))
    (notification,) = wait_until(lambda: [item for item in client.notifications(run=record.id) if item.error])
    first_request = min(record.requests, key=lambda request: request.created)
    client.approve(record.id, first_request.id)
    receiver.response = (200, {})
    assert client.retry_notification(notification.id).status == "delivered"
    (payload,) = receiver.payloads
    assert payload["request_count"] == 11
    assert payload["request"]["id"] != first_request.id
    assert len(client.notifications(run=record.id)) == 1
    client.cancel(record.id)


def test_later_requests_of_map_are_delayed_and_merged(client, receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(notifier, "REQUEST_INTERVAL_SECONDS", 3600)
    body = {"passes": {"type": "loop", "max": 3, "nodes": {"ask": APPROVAL}}}
    nodes = {"each": {"type": "map", "over": [1], "nodes": body}}
    record = client.run(write_notifying_flow(tmp_path, receiver.url, nodes, events=["waiting"]))
    wait_for_outcomes(client, record.id)
    client.approve(record.id)
    client.approve(record.id)
    delayed, delivered = client.notifications(run=record.id)
    assert (delivered.status, delayed.status, delayed.attempts) == ("delivered", "pending", 0)
    client.retry_notification(delayed.id)
    assert receiver.payloads[1]["request"]["node"] == "each[0].passes[2].ask"
    client.cancel(record.id)


@pytest.mark.parametrize("fields", [{"nodes": {"ask": APPROVAL}}, {"nodes": FAILING_NODES, "on_error": "pause"}])
def test_wait_or_pause_ended_before_delivery_is_obsolete(client, receiver, tmp_path, fields):
    receiver.response = (503, {"Retry-After": 3600})
    record = client.run(write_notifying_flow(tmp_path, receiver.url, events=["waiting", "paused"], **fields))
    (notification,) = wait_until(lambda: [item for item in client.notifications(run=record.id) if item.error])
    finished = client.approve(record.id) if record.requests else client.skip(record.id, "check")
    assert finished.status == "completed"
    receiver.response = (200, {})
    assert client.retry_notification(notification.id).status == "obsolete"
    assert len(receiver.requests) == 1


def test_reminders_of_map_items_are_merged(client, receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(notifier, "_REMINDER_INTERVAL_SHARE", 3600)
    wait = {"type": "wait", "reminder_interval": 1}
    nodes = {"each": {"type": "map", "over": list(range(3)), "nodes": {"vendor": wait}}}
    run_id = client.start(write_notifying_flow(tmp_path, receiver.url, nodes))
    receiver.wait_for_payloads(1)
    wait_until(lambda: len({event.node for event in client.events(run_id) if event.type == "reminder"}) == 3)
    client.cancel(run_id)
    assert receiver.payloads[0]["request"]["kind"] == "wait"
    assert list_events(client, run_id, 1) == ["reminder"]


def test_trigger_failures_in_short_time_notify_once(receiver, tmp_path):
    compiled_flow = compile_flow(write_notifying_flow(tmp_path, receiver.url, name=tmp_path.name))

    async def report_failures():
        async with perdure.AsyncClient() as client:
            services = await client.session.get_activity_services()
            for event_id in ("a", "a", "b"):
                await services.notifier.notify_trigger_failure(compiled_flow, "nightly", event_id, "no such input")
            return await client.notifications(flow=tmp_path.name)

    (notification,) = asyncio.run(report_failures())
    (payload,) = receiver.wait_for_payloads(1)
    assert (notification.trigger, payload["trigger"], payload["run"]["id"]) == ("nightly", "nightly", None)
    assert payload["run"]["error"]["type"] == "trigger"


def test_pause_without_worker_notifies_reason(receiver, tmp_path):
    with perdure.Client() as client:
        run_id = client.run(write_notifying_flow(tmp_path, receiver.url, {"ask": APPROVAL}, events=["paused"])).id
    with perdure.Client() as client:
        client.pause(run_id, "the vendor is closed")
    assert [payload["reason"] for payload in receiver.wait_for_payloads(1)] == ["the vendor is closed"]


def test_terminated_run_without_waiter_notifies_failure(shared_home, receiver, tmp_path, monkeypatch):
    monkeypatch.setattr(termination_watcher, "POLL_INTERVAL_SECONDS", 0.1)
    flow = write_notifying_flow(tmp_path, receiver.url, {"ask": APPROVAL}, events=["failed"])

    async def run_until_notified():
        async with perdure.AsyncClient(queue=f"queue-{tmp_path.name}") as client:
            worker_task = asyncio.create_task(client.work())
            record = await client.run(flow)
            await asyncio.to_thread(terminate_workflow, shared_home, record.id)
            await asyncio.to_thread(receiver.wait_for_payloads, 1)
            worker_task.cancel()

    asyncio.run(run_until_notified())
    (payload,) = receiver.payloads
    assert (payload["type"], payload["run"]["status"]) == ("failed", "cancelled")
    assert payload["run"]["error"]["message"] == "its workflow was terminated in Temporal"


def test_batch_notifies_once_per_finish(client, receiver, tmp_path):
    flow = write_notifying_flow(tmp_path, receiver.url, FAIL_IF_ODD, inputs=ROW_INPUTS)
    batch = client.batch(flow, list_rows(6))
    wait_for_outcomes(client, batch.id)
    (payload,) = receiver.payloads
    assert payload["batch"] == {"id": batch.id, "rows": 6, "completed": 3, "failed": 3, "cancelled": 0}
    assert (payload["type"], payload["run"]["error"]["message"]) == ("failed", "row 2: odd")

    client.batch(flow, list_rows(6), id=batch.id)  # Attaching is not a change.
    flow = write_notifying_flow(tmp_path, receiver.url, {"a": SET}, inputs=ROW_INPUTS)
    client.batch(flow, list_rows(6), id=batch.id, retry_failed=True)
    assert list_events(client, batch.id, 2) == receiver.types == ["failed", "completed"]


def test_batch_repeated_with_other_receivers_and_triggers_notifies_new_receiver(client, receiver, tmp_path):
    nodes = {"ask": APPROVAL}
    flow = write_notifying_flow(tmp_path, f"{receiver.url}/old", nodes, ["completed"], inputs=ROW_INPUTS)
    batch = client.batch(flow, list_rows(1))
    triggers = {"nightly": {"interval": 3600, "inputs": {"n": 1}}}
    write_notifying_flow(tmp_path, f"{receiver.url}/new", nodes, ["completed"], inputs=ROW_INPUTS, triggers=triggers)
    assert client.batch(flow, list_rows(1), id=batch.id).status == "waiting"
    client.approve(f"{batch.id}:1")
    assert list_events(client, batch.id, 1) == ["completed"]
    assert [request.path for request in receiver.requests] == ["/hook/new"]


def test_batch_of_invalid_rows_notifies_failure(client, receiver, tmp_path):
    batch = client.batch(write_notifying_flow(tmp_path, receiver.url, inputs=ROW_INPUTS), [{"n": "many"}])
    wait_for_outcomes(client, batch.id)
    assert receiver.payloads[0]["run"]["error"]["type"] == "invalid_input"


@pytest.mark.parametrize(
    ("fields", "event"),
    [
        ({"nodes": {"ask": APPROVAL}}, "waiting"),
        ({"nodes": {"check": {"type": "shell", "command": ["false"]}}, "on_error": "pause"}, "paused"),
    ],
)
def test_batch_with_blocked_rows_notifies_once(client, receiver, tmp_path, fields, event):
    batch = client.batch(write_notifying_flow(tmp_path, receiver.url, inputs=ROW_INPUTS, **fields), list_rows(15))
    assert batch.status == event
    assert list_events(client, batch.id, 1) == receiver.types == [event]
    client.cancel_batch(batch.id)


def test_batch_out_of_budget_notifies_pause_once(client, receiver, write_flow):
    flow = write_flow(f"""
        notifications: [{{url: "{receiver.url}"}}]
        inputs: {{n: {{type: integer}}}}
        nodes: {{reply: {{type: llm, model: lab, prompt: hello}}}}
    """)
    batch = client.batch(flow, list_rows(10), max_tokens=1)
    assert list_events(client, batch.id, 1) == ["paused"]
    assert "budget" in receiver.payloads[0]["reason"]
    client.cancel_batch(batch.id)


def test_batches_on_shared_queue_without_client_notify_with_workers_variable(cluster, receiver, tmp_path):
    flows = [
        write_notifying_flow(tmp_path / name, {"env": "ALERT_URL"}, nodes, inputs=ROW_INPUTS, on_error=policy)
        for name, nodes, policy in [
            ("failed", FAIL_IF_ODD, "interrupt"),
            ("paused", FAIL_IF_ODD, "pause"),
            ("waiting", {"ask": APPROVAL}, "interrupt"),
        ]
    ]
    with cluster.open_client(ALERT_URL=f"{receiver.url}/client") as client:
        batch_ids = [client.start_batch(flow, list_rows(12)) for flow in flows]
    cluster.add_workers(2, ALERT_URL=receiver.url)
    receiver.wait_for_payloads(3)
    with cluster.open_client() as client:
        for batch_id in batch_ids:
            client.wait_batch(batch_id)
        assert [list_events(client, batch_id, 1) for batch_id in batch_ids] == [["failed"], ["paused"], ["waiting"]]
    assert [request.path for request in receiver.requests] == ["/hook"] * 3


def test_flow_test_sends_nothing(receiver, tmp_path):
    flow = write_notifying_flow(tmp_path, receiver.url, {"a": SET})
    (tmp_path / "flow.cases.yaml").write_text("- name: completes\n")
    command = run_cli("test", flow)
    assert command.status == 0, command.stdout + command.stderr
    assert receiver.requests == []
