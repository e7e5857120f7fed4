"""Deliveries during kills, Temporal outages and restores."""

import asyncio
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

import perdure
from support.api_server import ApiServer, assert_rejected
from support.flows import wait_until
from support.webhook_flows import SHORT_INTERVALS, WebhookFlow, write_webhook_flow
from support.webhook_senders import OTHER_SECRET, SECRET

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def unreachable_address():
    """Yield a loopback address that refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused_socket.getsockname()[1]}"


def test_acknowledged_deliveries_run_once_when_servers_are_killed(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    measure_kills = runpy.run_path(str(BENCHMARKS / "webhooks.py"))["measure_kills"]
    report = asyncio.run(measure_kills(tmp_path / "flows", delivery_count=30, kill_count=2, server_count=2))
    assert (report["acknowledged"], report["runs"], report["effects"], report["events_lost"]) == (30, 27, 27, 0)


def test_cluster_runs_what_servers_without_temporal_acknowledged(tmp_path, cluster, unreachable_address):
    """One server cannot reach Temporal, and another fails between storing a run and starting its workflow."""
    directory = tmp_path / "flows"
    directory.mkdir()
    write_webhook_flow(directory, "orders", "standard", concurrency=2)
    variables = cluster.env | {"HOOK_SECRET": SECRET, "PERDURE_ENCRYPTION_KEY": "k" * 32}
    failing_start = {"perdure_worker.temporal.gateway.WorkflowGateway.start_run": None, **SHORT_INTERVALS}
    texts = [f"zanzibar-{index}" for index in range(5)]
    with (
        ApiServer(directory, **variables | {"TEMPORAL_ADDRESS": unreachable_address}) as disconnected_server,
        ApiServer(directory, constants=failing_start, **variables) as failing_server,
        ThreadPoolExecutor(10) as executor,
    ):
        flows = [WebhookFlow(server, "orders") for server in (disconnected_server, failing_server)]
        futures = [executor.submit(flow.post, {"text": text}, event_id=text) for text in texts for flow in flows]
        assert sorted(future.result().status_code for future in futures) == [200] * 5 + [202] * 5
        for flow in flows:
            assert_rejected(flow.post({}, secret=OTHER_SECRET), 401)
        wait_until(lambda: len(flows[0].list_runs()) >= 2)
        wait_until(lambda: all(delivery["reason"] for delivery in flows[0].list_deliveries()))
        wait_until(lambda: sum(row["duplicate_count"] + 1 for row in flows[0].list_deliveries(status="rejected")) == 2)
        assert len(flows[0].list_deliveries(status="pending")) == 5
        disconnected_server.kill()
        failing_server.kill()

    no_reconciliation = {"perdure.webhooks.trigger_queue._RECONCILE_INTERVAL_SECONDS": 3600}
    with ApiServer(directory, constants=no_reconciliation, **variables) as server:
        assert sorted(WebhookFlow(server, "orders").wait_for_texts()) == texts
    with psycopg.connect(cluster.env["PERDURE_DATABASE_URL"]) as connection:
        rows = [row for table in ("deliveries", "blobs") for row in connection.execute(f"SELECT * FROM {table}")]
    assert "zanzibar" not in repr(rows)


def test_backlog_is_limited_and_held_after_restore(tmp_path, unreachable_address):
    directory = tmp_path / "flows"
    directory.mkdir()
    write_webhook_flow(directory, "orders")
    constants = {"perdure.webhooks.receiver.MAX_PENDING_DELIVERIES": 1, **SHORT_INTERVALS}
    variables = {"PERDURE_HOME": tmp_path / "home", "TEMPORAL_ADDRESS": unreachable_address, "HOOK_SECRET": SECRET}
    with ApiServer(directory, constants=constants, **variables) as server:
        flow = WebhookFlow(server, "orders")
        delivery_id = flow.post({"text": "kept"}, event_id="a").json()["id"]
        wait_until(lambda: "Temporal" in (flow.list_deliveries()[0]["reason"] or ""))
        response = flow.post({"text": "over the limit"})
        assert "limit of 1 pending deliveries" in assert_rejected(response, 429)
        assert response.headers["retry-after"] == "60"

    with perdure.Client(home=tmp_path / "home") as client:
        client.backup(tmp_path / "backup.zip")
    with perdure.Client(home=tmp_path / "restored") as client:
        client.restore(tmp_path / "backup.zip")
        delivery = client.delivery(delivery_id)
        assert (delivery.status, delivery.body) == ("held", '{"text": "kept"}')
        assert "may have run" in delivery.reason
        assert client.replay_delivery(delivery_id).status == "pending"
