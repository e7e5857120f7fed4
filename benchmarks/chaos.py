"""Runs a batch on three workers while they are killed and frozen, and Temporal and PostgreSQL are restarted.

    python benchmarks/chaos.py

Each row makes three model calls, a tenth of which fail, and then a POST that must not be repeated. The server counts
the calls and the POSTs. A PostgreSQL trigger records when each call's result is first committed. A call that reaches
the model server after that time is a repeat of a recorded call. The first call sets `retries`, and the others use the
default handling of outages.
"""

import argparse
import json
import math
import random
import signal
import sys
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import psycopg
from harness import use_temporary_home

import perdure
from perdure_worker.embedded import temporal_server
from support.cluster import Cluster, start_cluster
from support.flows import wait_until, write_flow_file
from support.model_server import ModelServer, RecordedRequest, ScriptedResponse
from support.postgres import PostgresServer

FLOW = """
    inputs: {n: {type: integer}}
    nodes:
      a: {type: llm, model: lab, retries: 20, retry_interval: 0.2, prompt: "a {{ inputs.n }}"}
      b: {type: llm, model: lab, retry_interval: 0.2, prompt: "b {{ inputs.n }} {{ a.text }}"}
      c: {type: llm, model: lab, retry_interval: 0.2, prompt: "c {{ inputs.n }} {{ b.text }}"}
      pay:
        type: http
        after: [c]
        method: POST
        url: LEDGER
        json: {n: "{{ inputs.n }}"}
        on_error: {output: {}}
    outputs: {a: "{{ a.text }}", b: "{{ b.text }}", c: "{{ c.text }}", paid: "{{ pay.error }}"}
    """
COMMIT_TRIGGER_SQL = """
    CREATE TABLE recorded (run text, path text, time float);
    CREATE FUNCTION record_commit() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
        INSERT INTO recorded VALUES (NEW.run, NEW.path, extract(epoch FROM clock_timestamp())); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER record_commit AFTER INSERT OR UPDATE ON calls INITIALLY DEFERRED
        FOR EACH ROW WHEN (NEW.result IS NOT NULL) EXECUTE FUNCTION record_commit();
    """
BATCH_ID = "chaos"
FAULT_KINDS = ("kill", "freeze", "temporal", "postgres", "kill", "long freeze")
# A long freeze exceeds the heartbeat timeout, so the worker's activities are reassigned while it is stopped.
FREEZE_SECONDS = {"freeze": 6, "long freeze": 40}
PROVIDER_ERROR_RATE = 0.1
REQUESTS_PER_ROW = 4

type CallKey = tuple[str, int]
"""A node's name and a row number."""


class ReceivedCall(NamedTuple):
    arrival_time: float
    response_text: str | None
    """None if the server returned an error."""
    quoted_text: str
    """The previous node's response, as the prompt contained it."""


class RecordingServer:
    """Acts as the model provider and the payment ledger, and records every request."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.calls: dict[CallKey, list[ReceivedCall]] = defaultdict(list)
        self.effect_counts: Counter[int] = Counter()

    def respond(self, request: RecordedRequest) -> ScriptedResponse:
        if request.path == "/ledger":
            self.effect_counts[request.body["n"]] += 1
            return ScriptedResponse(body={}, delay_seconds=0.05)
        node, row_number, *quoted_words = request.prompt.split()
        if not row_number.isdigit():
            return ScriptedResponse("OK")  # An outage probe.
        text = None if self.random.random() < PROVIDER_ERROR_RATE else f"answer{request.number}"
        self.calls[node, int(row_number)].append(ReceivedCall(time.time(), text, "".join(quoted_words)))
        if text is None:
            return ScriptedResponse(status=self.random.choice((429, 500, 503)))
        return ScriptedResponse(text, delay_seconds=0.1)


class FaultInjector:
    def __init__(self, cluster: Cluster, postgres: PostgresServer, seed: int) -> None:
        self.cluster = cluster
        self.postgres = postgres
        self.random = random.Random(seed)
        self.running_workers = cluster.add_workers(3)
        self.resume_timers: list[threading.Timer] = []

    def inject_fault(self, kind: str) -> None:
        if kind == "postgres":
            self.postgres.kill()
            time.sleep(self.random.uniform(0, 2))
            self.postgres.start()
        elif kind == "temporal":
            record = json.loads((self.cluster.directory / "temporal/daemon.json").read_text())
            psutil.Process(record["pid"]).kill()
            time.sleep(self.random.uniform(0.5, 2))
            temporal_server.ensure_running(self.cluster.directory)
        elif kind == "kill":
            self._pop_random_worker().kill()
            self.running_workers += self.cluster.add_workers(1)
        else:
            worker = self._pop_random_worker()
            worker.process.send_signal(signal.SIGSTOP)
            timer = threading.Timer(FREEZE_SECONDS[kind], self._resume_worker, [worker])
            self.resume_timers.append(timer)
            timer.start()

    def _pop_random_worker(self) -> Any:
        wait_until(lambda: self.running_workers)
        return self.running_workers.pop(self.random.randrange(len(self.running_workers)))

    def _resume_worker(self, worker: Any) -> None:
        worker.process.send_signal(signal.SIGCONT)
        self.running_workers.append(worker)


def count_finished_rows(client: perdure.Client) -> int:
    batch = client.show_batch(BATCH_ID)
    return batch.completed + batch.failed


def answer_requests(client: perdure.Client, server: RecordingServer, row_count: int, timeout_seconds: float) -> int:
    """Until every row has finished, approve the repeat of each uncertain POST that the ledger did not receive.

    Return the number of requests answered.
    """
    deadline = time.monotonic() + timeout_seconds
    request_count = 0
    while count_finished_rows(client) < row_count and time.monotonic() < deadline:
        for request in client.requests():
            assert request.kind == "uncertain", request
            row_number = client.show(request.run).inputs["n"]
            client.answer(request.run, request.id, approved=not server.effect_counts[row_number])
            request_count += 1
        time.sleep(0.5)
    return request_count


def is_row_consistent(server: RecordingServer, result: dict[str, Any]) -> bool:
    """Return whether each output was a response for this row, to a prompt that quoted the previous output."""
    previous_text = ""
    for node in "abc":
        text = result["outputs"][node]
        calls = server.calls[node, result["inputs"]["n"]]
        if not any(call.response_text == text and call.quoted_text == previous_text for call in calls):
            return False
        previous_text = text
    return True


def audit_results(
    server: RecordingServer, results: list[dict[str, Any]], commit_times: dict[CallKey, float]
) -> dict[str, int]:
    completed = [result for result in results if result["status"] == "completed"]
    call_count = sum(map(len, server.calls.values()))
    success_counts = [sum(call.response_text is not None for call in calls) for calls in server.calls.values()]
    late_call_count = sum(
        call.arrival_time > commit_times.get(key, math.inf) for key, calls in server.calls.items() for call in calls
    )
    return {
        "completed": len({result["inputs"]["n"] for result in completed}),
        "rows_doubled": len(results) - len({result["inputs"]["n"] for result in results}),
        "rows_mixed_up": sum(not is_row_consistent(server, result) for result in completed),
        "calls": call_count,
        "provider_errors": call_count - sum(success_counts),
        "calls_recorded": len(commit_times.keys() & server.calls.keys()),
        "calls_repeated": sum(count - 1 for count in success_counts if count),
        "recorded_calls_repeated": late_call_count,
        "effects": len(server.effect_counts),
        "effects_doubled": server.effect_counts.total() - len(server.effect_counts),
    }


def read_commit_times(database_url: str) -> dict[CallKey, float]:
    with psycopg.connect(database_url) as connection:
        commits = connection.execute("SELECT path, run, min(time) FROM recorded GROUP BY path, run")
        return {(path, int(run_id.rpartition(":")[2])): commit_time for path, run_id, commit_time in commits}


def run_batch_with_faults(directory: Path, row_count: int, faults: list[str], seed: int) -> dict[str, Any]:
    server = RecordingServer(seed)
    start_time = time.monotonic()
    timeout_seconds = 180 + row_count / 5
    output_path = directory / "out.jsonl"
    with start_cluster(directory) as (cluster, postgres), ModelServer(server.respond, record=False) as model:
        injector = FaultInjector(cluster, postgres, seed)
        database_url = cluster.env["PERDURE_DATABASE_URL"]
        with psycopg.connect(database_url) as connection:
            connection.execute(COMMIT_TRIGGER_SQL)
        flow = write_flow_file(directory / "chaos.yaml", FLOW.replace("LEDGER", f"{model.root}/ledger"), model)
        with cluster.open_client() as client:
            rows = [{"n": number} for number in range(1, row_count + 1)]
            client.start_batch(flow, rows, output_path, id=BATCH_ID, concurrency=min(row_count // 4, 200))
            for number, kind in enumerate(faults, 1):
                model.wait(int(REQUESTS_PER_ROW * row_count * number / (len(faults) + 1)), timeout_seconds)
                print(f"{time.monotonic() - start_time:.0f} s: {kind}", file=sys.stderr)
                injector.inject_fault(kind)
            for timer in injector.resume_timers:
                timer.join()
            request_count = answer_requests(client, server, row_count, timeout_seconds)
            assert count_finished_rows(client) == row_count, client.show_batch(BATCH_ID)
            client.wait_batch(BATCH_ID)
        results = [json.loads(line) for line in output_path.read_text().splitlines()]
        return {
            "rows": row_count,
            "faults": Counter(faults),
            **audit_results(server, results, read_commit_times(database_url)),
            "effects_asked_about": request_count,
            "workers_that_died": sum(worker.process.poll() is not None for worker in injector.running_workers),
            "deadlocks": postgres.log.count("deadlock detected"),
            "seconds": round(time.monotonic() - start_time),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    faults = [FAULT_KINDS[index % len(FAULT_KINDS)] for index in range(options.faults)]
    random.Random(options.seed).shuffle(faults)
    with use_temporary_home() as directory:
        print(json.dumps(run_batch_with_faults(directory, options.rows, faults, options.seed)))


if __name__ == "__main__":
    main()
