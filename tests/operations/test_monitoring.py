"""The health, readiness and metrics routes of `perdure serve`, and its behaviour during outages."""

import asyncio
import re
import socket
import sqlite3
from contextlib import closing

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from perdure.web.catalog import FlowCatalog
from perdure.web.context import open_server_context
from perdure.web.monitoring import process_metrics, store_metrics
from perdure.web.monitoring.cached_result import CachedResult
from perdure.web.server import Server
from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server
from perdure_worker.settings import Settings
from support.commands import Command
from support.flows import wait_until
from support.postgres import PostgresServer, find_free_port

SHORT_INTERVALS = {
    "perdure.web.monitoring.exporter.CACHE_SECONDS": 0,
    "perdure.web.monitoring.readiness.CACHE_SECONDS": 0,
    "perdure.web.monitoring.readiness.CHECK_TIMEOUT_SECONDS": 1,
    "perdure.web.recovery._POLL_INTERVAL_SECONDS": 0.1,
    "perdure.web.startup._RETRY_SECONDS": 0.1,
}
SET_FLOW = "nodes: {a: {type: set, value: 1}}"


class MonitoredServer(Command):
    """A server on a known port, which a test can probe before it prints its address."""

    def __init__(self, directory, *options, **environment):
        port = find_free_port()
        variables = {"PERDURE_TOKEN": "editor-token", **environment}
        super().__init__("serve", directory, "--port", port, *options, env=variables, constants=SHORT_INTERVALS)
        headers = {"authorization": "Bearer editor-token"}
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60)

    def __exit__(self, *_):
        self.http.close()
        self.kill()
        print(self.stderr)

    def get_anonymously(self, path):
        return self.http.get(path, headers={"authorization": ""})

    def wait_for_failed_checks(self, expected):
        def has_expected_checks():
            assert self.process.poll() is None, self.stderr
            try:
                response = self.get_anonymously("/readyz")
            except httpx.TransportError:
                return False
            return (response.status_code, response.json()) == (
                503 if expected else 200,
                {"ready": not expected, "failed": expected},
            )

        wait_until(has_expected_checks)
        assert self.get_anonymously("/healthz").status_code == 200

    def run_flow(self, name):
        return self.http.post("/api/runs?wait=true", json={"flow": name}).json()

    def get_sample(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").raise_for_status().text)
        samples = (sample for family in families for sample in family.samples)
        return next((sample.value for sample in samples if (sample.name, sample.labels) == (name, labels)), None)


def test_metrics_count_runs_requests_calls_and_responses(tmp_path, write_flow):
    write_flow("nodes: {say: {type: llm, model: lab, prompt: hi}, review: {type: approval, message: ok?}}", "ask.yaml")
    receivers = "notifications: [{events: [failed], url: {env: ALERT_URL}}]"
    write_flow(f"{receivers}\nnodes: {{stop: {{type: fail, message: broken}}}}", "broken.yaml")
    timed_flow = write_flow(f"triggers: {{yearly: {{cron: '0 0 1 1 *'}}}}\n{SET_FLOW}", "timed.yaml")
    # A socket that is bound and does not listen refuses connections.
    receiver = socket.socket()
    receiver.bind(("127.0.0.1", 0))
    with receiver, MonitoredServer(tmp_path, ALERT_URL=f"http://127.0.0.1:{receiver.getsockname()[1]}") as server:
        server.wait_for_failed_checks([])
        get_sample = server.get_sample
        assert get_sample("perdure_runs_finished_total", flow="broken", status="failed") == 0
        assert get_sample("perdure_flow_invalid", flow="timed") == 0
        run_id = server.run_flow("ask")["id"]
        server.run_flow("broken")
        assert get_sample("perdure_runs", flow="ask", status="waiting") == 1
        assert get_sample("perdure_open_requests", flow="ask") == 1
        assert get_sample("perdure_oldest_request_age_seconds", flow="ask") > 0
        assert get_sample("perdure_runs_finished_total", flow="broken", status="failed") == 1
        assert get_sample("perdure_model_calls_total", model="lab/small", outcome="ok") == 1
        assert get_sample("perdure_model_tokens_total", model="lab/small", kind="completion") > 0
        assert get_sample("perdure_pending_notifications", flow="broken") == 1
        assert get_sample("process_resident_memory_bytes") > 0

        assert server.get_anonymously(f"/api/runs/{run_id}").status_code == 401
        assert server.get_anonymously("/metrics").status_code == 401
        assert server.http.request("BREW", "/secret-path").is_client_error
        assert get_sample("perdure_http_requests_total", method="GET", route="/api/runs/{id}", status="401") == 1
        assert not re.search(f"{run_id}|secret-path|BREW", server.http.get("/metrics").text)

        server.http.post(f"/api/runs/{run_id}/approve?wait=true").raise_for_status()
        assert get_sample("perdure_runs", flow="ask", status="waiting") == 0
        assert get_sample("perdure_runs_finished_total", flow="ask", status="completed") == 1
        timed_flow.write_text(timed_flow.read_text().replace("type: set", "type: unknown"))
        wait_until(lambda: get_sample("perdure_flow_invalid", flow="timed") == 1)


def test_readiness_reports_locked_store_until_it_is_released(tmp_path, shared_home):
    temporal_address = temporal_server.ensure_running(shared_home).address
    home = tmp_path / "home"
    with MonitoredServer(tmp_path, PERDURE_HOME=str(home), TEMPORAL_ADDRESS=temporal_address) as server:
        server.wait_for_failed_checks([])
        with closing(sqlite3.connect(home / "store.db", timeout=60)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            server.wait_for_failed_checks(["store"])
            assert server.get_sample("perdure_ready", check="store") == 0
        server.wait_for_failed_checks([])


def test_server_started_without_store_and_temporal_becomes_ready(tmp_path, write_flow, isolated_home):
    write_flow(SET_FLOW)
    temporal_address = temporal_server.ensure_running(isolated_home).address
    temporal_server.stop_server(isolated_home, force=True)
    with PostgresServer() as postgres:
        database_url = postgres.create_database()
        postgres.kill()
        with MonitoredServer(tmp_path, PERDURE_DATABASE_URL=database_url, TEMPORAL_ADDRESS=temporal_address) as server:
            server.wait_for_failed_checks(["store"])
            assert server.http.get("/api/runs").status_code == 503
            postgres.start()
            server.wait_for_failed_checks(["temporal", "worker"])
            assert server.http.get("/api/runs").status_code == 200
            temporal_server.ensure_running(isolated_home)
            server.wait_for_failed_checks([])
            assert server.run_flow("flow")["status"] == "completed"
            assert server.get_sample("perdure_runs_finished_total", flow="flow", status="completed") == 1
            temporal_server.stop_server(isolated_home, force=True)
            server.wait_for_failed_checks(["temporal"])
            assert "waiting for the store" in server.stderr
            assert "Traceback" not in server.stderr


def test_sigterm_lets_side_effect_finish_within_grace_period(tmp_path, write_flow, client):
    script = "touch started; while [ ! -e proceed ]; do sleep 0.05; done"
    write_flow(f"nodes: {{send: {{type: shell, command: [sh, -c, '{script}']}}}}")
    with MonitoredServer(tmp_path, "--grace", 120) as server:
        server.wait_for_failed_checks([])
        run_id = server.http.post("/api/runs", json={"flow": "flow"}).json()["id"]
        wait_until((tmp_path / "started").exists)
        server.process.terminate()
        with pytest.raises(httpx.TransportError):
            wait_until(lambda: not server.get_anonymously("/healthz"))
        (tmp_path / "proceed").touch()
        assert server.wait().status == 0
    assert client.resume(run_id).status == "completed"


def test_invalid_database_url_exits_instead_of_waiting(tmp_path):
    with MonitoredServer(tmp_path, PERDURE_DATABASE_URL="mysql://localhost/db") as server:
        assert (server.wait().status, "must have the form" in server.stderr) == (1, True)


def test_token_is_not_printed_to_journal(tmp_path):
    with Command("serve", tmp_path, "--port", 0, env={"JOURNAL_STREAM": "8:1"}) as server:
        token_file = wait_until(lambda: re.search(r"the token in (\S+)\)", server.stdout))[1]
        with open(token_file) as stream:
            assert stream.read() not in server.stdout + server.stderr


def test_background_task_that_ends_stops_server(tmp_path, monkeypatch):
    monkeypatch.setattr(Server, "_list_background_work", lambda *_: [asyncio.sleep(0)])
    monkeypatch.setattr("perdure.web.server.set_metric_recorder", lambda _: None)

    async def main():
        async with Server(tmp_path, "127.0.0.1", 0) as server:
            await server.run()

    with pytest.raises(SetupError, match="has ended unexpectedly"):
        asyncio.run(main())


def test_finished_run_is_counted_once_after_it_leaves_recent_window(tmp_path, write_flow, monkeypatch):
    flow = write_flow(SET_FLOW)

    async def main():
        async with open_server_context(Settings(), FlowCatalog(tmp_path)) as context:
            metrics = store_metrics.StoreMetrics(context)
            counts = []
            for delay_seconds in (600, 0, 600):
                monkeypatch.setattr(store_metrics, "_COMMIT_DELAY_SECONDS", delay_seconds)
                await context.client.run(flow)
                [family] = [family for family in await metrics.collect() if family.name == "perdure_runs_finished"]
                counts.append(sum(sample.value for sample in family.samples))
            return counts

    assert asyncio.run(main()) == [1, 2, 3]


def test_model_label_beyond_limit_is_other(monkeypatch):
    monkeypatch.setattr(process_metrics, "_MAX_MODEL_NAMES", 2)
    recorder = process_metrics.PrometheusRecorder()
    for model_name in "abcda":
        recorder.add("test_calls", "Calls", 1, {"model": model_name})
    [family] = process_metrics._get_counter("test_calls", "Calls", ("model",)).collect()
    counts = {sample.labels["model"]: sample.value for sample in family.samples if sample.name.endswith("_total")}
    assert counts == {"a": 2, "b": 1, "other": 2}


def test_cached_result_with_many_callers_computes_once():
    calls = []

    async def compute():
        calls.append(None)
        await asyncio.sleep(0)
        return len(calls)

    async def main():
        result = CachedResult(compute, 3600)
        return {*await asyncio.gather(*(result.get() for _ in range(100))), await result.get()}

    assert asyncio.run(main()) == {1}
