"""Workers on a shared task queue with a PostgreSQL store."""

import asyncio
import threading

import httpx
import psutil
import psycopg
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from sqlalchemy import text

from perdure_activities.runners import approval
from perdure_flow.errors import SetupError
from perdure_store.repositories import worker_heartbeats
from perdure_store.repositories.journal import CallState
from perdure_store.store import Store
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.postgres import find_free_port
from support.tls_proxy import create_certificate, run_tls_proxy
from support.web_server import run_web_server

LLM_FLOW = """
    inputs: {text: {type: string, default: hello}}
    nodes: {ask: {type: llm, model: lab, history: use, prompt: "{{ inputs.text }}", retry_interval: 0}}
    outputs: {reply: "{{ ask.text }}"}
    """
APPROVAL_FLOW = "nodes: {ask: {type: approval, message: ok}}\noutputs: {result: '{{ ask.comment }}'}"


def test_workers_share_runs_threads_and_approvals(cluster, model, write_flow, tmp_path):
    workers = cluster.add_workers(3)
    (tmp_path / "sibling.txt").write_text("content")
    pid_flow = write_flow(
        """
        nodes: {pid: {type: shell, script: "echo $PPID; cat sibling.txt", approve: true}}
        outputs: {result: "{{ pid.text.split() }}"}
        """,
        "pid.yaml",
    )
    flow = write_flow(LLM_FLOW)
    with cluster.open_client() as client:
        texts = [f"nul \0 and 😀 {n}" for n in range(9)]
        run_ids = [client.start(flow, {"text": text}, thread=f"t{n % 3}") for n, text in enumerate(texts)]
        assert [client.wait(run).outputs["reply"] for run in run_ids] == texts
        assert [message["content"] for message in client.thread("t1").messages[::2]] == texts[1::3]
        waiting = client.run(pid_flow)
        assert waiting.status == "waiting"
    pid, file_content = cluster.start_command("approve", waiting.id, "--json").wait().json["outputs"]["result"]
    assert file_content == "content"
    assert {worker.process.pid for worker in workers} >= {int(pid)}
    assert len(model.requests) == 9
    assert all(worker.process.poll() is None for worker in workers)


def test_stopped_worker_finishes_call_before_handover(cluster, model, write_flow, monkeypatch):
    resume_event = threading.Event()
    model.script(ScriptedResponse("first", resume_event=resume_event))
    flow = write_flow("""
        nodes:
          a: {type: llm, model: lab, prompt: one}
          b: {type: llm, model: lab, prompt: "after {{ a.text }}"}
        """)
    with cluster.open_client() as client:
        run = client.start(flow)
        assert client.show(run).status == "interrupted"
        assert "waiting for a `perdure worker`" in next(client.events(run)).text
        [worker] = cluster.add_workers(1)
        model.wait(1)
        assert client.show(run).status == "running"
        worker.process.terminate()
        worker.expect("Stopping")
        resume_event.set()
        assert worker.wait().status == 0
        assert [summary.id for summary in client.runs(status="interrupted")] == [run]
        [worker] = cluster.add_workers(1)
        assert client.wait(run).status == "completed"
        assert model.prompts == ["one", "after first"]
        worker.kill()
        monkeypatch.setattr(worker_heartbeats, "HEARTBEAT_TIMEOUT_SECONDS", 0)
        assert client.show(client.start(flow)).status == "interrupted"


def test_stopping_worker_skips_rate_limited_call(cluster, model, write_flow):
    resume_event = threading.Event()
    model.script(ScriptedResponse("first", resume_event=resume_event))
    flow = write_flow("""
        models: {limited: {model: lab/small, limits: {concurrency: 1}}}
        nodes:
          a: {type: llm, model: limited, prompt: one, retries: 0}
          b: {type: llm, model: limited, prompt: two, retries: 0}
        """)
    [worker] = cluster.add_workers(1)
    with (
        cluster.open_client() as client,
        psycopg.connect(cluster.env["PERDURE_DATABASE_URL"], autocommit=True) as connection,
    ):
        run = client.start(flow)
        model.wait(1)
        wait_until(lambda: connection.execute("SELECT count(*) FROM tickets").fetchone() == (2,))
        worker.process.terminate()
        wait_until(lambda: connection.execute("SELECT count(*) FROM tickets").fetchone() == (1,))
        resume_event.set()
        assert (worker.wait().status, len(model.requests)) == (0, 1)
        cluster.add_workers(1)
        assert client.wait(run).status == "completed"
    assert sorted(model.prompts) == ["one", "two"]


def test_call_recorded_by_another_attempt_is_not_sent(client, model, write_flow, shared_home):
    resume_event = threading.Event()
    model.script(ScriptedResponse("first", resume_event=resume_event))
    flow = write_flow(LLM_FLOW + "models: {lab: {model: lab/small, limits: {concurrency: 1}}}")
    client.start(flow)
    model.wait(1)
    waiting_run_id = client.start(flow)
    assert any("waiting for the rate limits" in event.text for event in client.events(waiting_run_id))

    async def record_call():
        store = await Store.open(shared_home)
        result = {"done": {"output": {"text": "recorded", "error": None}}}
        await store.database.write(
            [store.journal.build_call_write(CallState(waiting_run_id, "ask", "ask", 0, result=result))]
        )
        # A later attempt begins.
        await store.database.write([store.journal.build_call_write(CallState(waiting_run_id, "ask", "ask", 1))])
        await store.close()

    asyncio.run(record_call())
    resume_event.set()
    assert (client.wait(waiting_run_id).outputs, len(model.requests)) == ({"reply": "recorded"}, 1)


def test_approval_survives_lost_request_task(client, write_flow, monkeypatch):
    async def open_request_twice(node, step):
        """Repeat the step, as Temporal does after losing a task. The answer arrives between the two attempts."""
        await approval.open_request(node, step)
        await step.packer.commit(step.writes)
        step.writes.clear()
        await step.store.approval_requests.record_answer(
            step.run.id, step.input.extra["request"], {"approved": True, "comment": "early"}
        )
        return await approval.open_request(node, step)

    monkeypatch.setitem(approval.OP_HANDLERS, "ask", open_request_twice)
    run = client.start(write_flow(APPROVAL_FLOW))
    assert wait_until(lambda: client.show(run).outputs) == {"result": "early"}


def test_approval_redelivered_after_client_crash(cluster, write_flow):
    cluster.add_workers(1)
    with cluster.open_client() as client:
        run = client.run(write_flow(APPROVAL_FLOW)).id
        with psycopg.connect(cluster.env["PERDURE_DATABASE_URL"]) as connection:
            connection.execute(
                "UPDATE requests SET status = 'answered', answer = %s", [b'{"approved":true,"comment":"x"}']
            )
        assert wait_until(lambda: client.show(run).outputs) == {"result": "x"}


def test_frozen_transaction_does_not_block_other_workers(postgres, tmp_path):
    url = postgres.create_database()
    frozen = threading.Event()
    resumed = threading.Event()
    attempts = []

    def freeze_in_transaction(connection):
        connection.execute(text("INSERT INTO stops VALUES ('r', 'k') ON CONFLICT DO NOTHING"))
        attempts.append(connection)
        frozen.set()
        resumed.wait()

    async def main():
        first = await Store.open(tmp_path, url)
        second = await Store.open(tmp_path, url)
        frozen_task = asyncio.create_task(first.database.transact(freeze_in_transaction))
        try:
            await asyncio.to_thread(frozen.wait)
            await asyncio.wait_for(second.database.write([second.journal.build_stop_write("r", "k")]), 60)
        finally:
            resumed.set()
        await frozen_task
        await asyncio.gather(first.close(), second.close())

    asyncio.run(main())
    assert len(attempts) == 2


def test_tls_with_client_certificate_and_api_key(cluster, write_flow, tmp_path):
    server_files = create_certificate(tmp_path, "temporal.test")
    client_files = create_certificate(tmp_path, "client.test")
    with run_tls_proxy(cluster.env["TEMPORAL_ADDRESS"], server_files, trusted_certificate=client_files[0]) as proxy:
        cluster.env |= {
            "TEMPORAL_ADDRESS": proxy.address,
            "TEMPORAL_API_KEY": "the-api-key",
            "TEMPORAL_TLS_SERVER_NAME": "temporal.test",
            "TEMPORAL_TLS_SERVER_CA_CERT_PATH": server_files[0],
            "TEMPORAL_TLS_CLIENT_CERT_PATH": client_files[0],
            "TEMPORAL_TLS_CLIENT_KEY_PATH": client_files[1],
        }
        cluster.add_workers(1)
        with cluster.open_client() as client:
            assert client.run(write_flow(LLM_FLOW)).outputs == {"reply": "hello"}
        assert {request["authorization"] for request in proxy.requests} == {"Bearer the-api-key"}
        with cluster.open_client(TEMPORAL_TLS_SERVER_CA_CERT_PATH=client_files[0]) as client:
            with pytest.raises(SetupError, match=r"cannot reach Temporal.*InvalidCertificate"):
                client.run(write_flow(LLM_FLOW))
            assert len(client.runs()) == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TEMPORAL_NAMESPACE": "nope"}, "Namespace nope is not found"),
        ({"TEMPORAL_ADDRESS": "not an address"}, "cannot reach Temporal: invalid target URL"),
        ({"TEMPORAL_TLS_SERVER_CA_CERT_PATH": "absent.pem"}, "settings cannot be read.*absent.pem"),
    ],
)
def test_invalid_temporal_settings_create_no_run(cluster, write_flow, variables, message):
    with cluster.open_client(**variables) as client, pytest.raises(SetupError, match=message):
        client.start(write_flow(LLM_FLOW))
    with cluster.open_client() as client:
        assert client.runs() == []


def test_rejected_start_reports_run_id(cluster, write_flow):
    with (
        cluster.open_client(PERDURE_TASK_QUEUE="q" * 2000) as client,
        pytest.raises(SetupError, match="mine is stored"),
    ):
        client.start(write_flow(LLM_FLOW), id="mine")


def test_worker_without_database_url_is_rejected(cluster):
    worker = cluster.start_command("worker", PERDURE_DATABASE_URL="", PERDURE_TASK_QUEUE="").wait()
    assert worker.status == 2
    assert "needs PERDURE_DATABASE_URL" in worker.stderr


def test_metrics_and_traces(cluster, model, write_flow):
    model.script(ScriptedResponse(status=503))
    flow = write_flow(LLM_FLOW + "models: {lab: {model: lab/small, price: {input: 1, output: 2}}}")
    port = find_free_port()
    spans = []

    def collect_spans(request):
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            spans.extend(span for scope in resource.scope_spans for span in scope.spans)
        return 200, {}, b""

    with run_web_server(collect_spans) as collector:
        tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
        [worker] = cluster.add_workers(1, "--metrics", port, **tracing)
        assert cluster.start_command("run", flow, "--id", "traced", **tracing).wait().status == 0
        wait_until(lambda: "temporal_workflow_completed" in httpx.get(f"http://127.0.0.1:{port}/metrics").text)
        lines = httpx.get(f"http://127.0.0.1:{port}/metrics").text.splitlines()
        connections = psutil.Process(worker.process.pid).net_connections()
        listening_addresses = [connection.laddr for connection in connections if not connection.raddr]
        worker.process.terminate()
        worker.wait()

    def get_metric(name, label=""):
        [line] = [line for line in lines if line.startswith(f"perdure_model_{name}{{") and label in line]
        return float(line.rpartition(" ")[2])

    assert listening_addresses == [("127.0.0.1", port)]
    assert [get_metric("calls_total", f'outcome="{outcome}"') for outcome in ("ok", "unavailable")] == [1, 1]
    assert [get_metric("tokens_total", f'kind="{kind}"') for kind in ("prompt", "completion")] == [10, 5]
    assert get_metric("cost_microdollars_total") == 20
    assert any(line.startswith("temporal_num_pollers") for line in lines)  # The health check in docker-compose.yml.
    assert len({span.trace_id for span in spans if span.name.startswith(("StartWorkflow", "RunActivity"))}) == 1
    failed, succeeded = [span for span in spans if span.name == "RunActivity:perdure.llm"]
    attributes = {item.key: item.value.string_value or item.value.int_value for item in succeeded.attributes}
    assert {
        "perdure.run": "traced",
        "perdure.node": "ask",
        "gen_ai.usage.input_tokens": 10,
    }.items() <= attributes.items()
    assert failed.status.code == failed.status.STATUS_CODE_ERROR
