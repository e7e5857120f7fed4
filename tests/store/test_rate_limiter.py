"""The shared queue for rate-limited calls: its scheduling on a fake clock, and its use by runs."""

import asyncio
import itertools
import json
import math
import sqlite3
import threading
import time
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sqlalchemy import create_engine, event, select

from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.errors import FlowError
from perdure_store import schema
from perdure_store.rate_limiter import queue as queue_module
from perdure_store.rate_limiter.client import RateLimiterClient
from perdure_store.rate_limiter.queue import LEASE_SECONDS, RateLimit, SyncRequest, Ticket, sync_queue
from support.effects import host_run_in_subprocess
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.stores import run_with_store

SYNC_INTERVAL_SECONDS = 0.25


class SimulatedQueue:
    """The shared queue and its clients, on a clock that the test advances."""

    def __init__(self):
        # Any thread may garbage-collect the connection.
        engine = create_engine("sqlite://", connect_args={"check_same_thread": False})
        self.connection = engine.connect()
        schema.metadata.create_all(self.connection, [schema.tickets, schema.gates, schema.pacers])
        self.now = 1e6
        self.tickets_by_client = {}
        self.start_times = {}
        self._ticket_numbers = itertools.count()

    def acquire_tickets(self, client_id, *limits, count=1, owner="run", tokens=1):
        ticket_ids = [f"{client_id}-{owner}-{next(self._ticket_numbers):05}" for _ in range(count)]
        tickets = [Ticket(ticket_id, json.dumps(limits), owner, tokens) for ticket_id in ticket_ids]
        self.tickets_by_client.setdefault(client_id, []).extend(tickets)
        self.sync(client_id, tickets)
        return ticket_ids

    def sync(self, client_id, new_tickets=(), released_tokens=None):
        released_tokens = released_tokens or {}
        tickets = [ticket for ticket in self.tickets_by_client[client_id] if ticket.id not in released_tokens]
        self.tickets_by_client[client_id] = tickets
        with mock.patch.object(queue_module, "time", SimpleNamespace(time=lambda: self.now)):
            response = sync_queue(self.connection, SyncRequest(client_id, tickets, new_tickets, released_tokens))
        for ticket in tickets:
            if ticket.id in response.start_delays:
                ticket.started = True
                self.start_times.setdefault(ticket.id, self.now + response.start_delays[ticket.id])

    def advance_clock(self, seconds, *, used_tokens=None, client_ids=None):
        """Let the clients synchronize for `seconds`. With `used_tokens`, each call ends as soon as it has started."""
        for _ in range(round(seconds / SYNC_INTERVAL_SECONDS)):
            self.now += SYNC_INTERVAL_SECONDS
            for client_id in client_ids or self.tickets_by_client:
                released_tokens = {
                    ticket.id: used_tokens
                    for ticket in self.tickets_by_client[client_id]
                    if used_tokens is not None and self.start_times.get(ticket.id, math.inf) <= self.now
                }
                self.sync(client_id, released_tokens=released_tokens)


def make_map_flow(limits, call_count, node_options=""):
    return f"""
        models: {{limited: {{model: lab/small, limits: {limits}}}}}
        nodes:
          each:
            type: map
            over: "{{{{ range({call_count}) }}}}"
            concurrency: {call_count}
            nodes: {{ask: {{type: llm, model: limited, prompt: "n{{{{ item }}}}", {node_options}}}}}
        """


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(120, 3000), st.integers(120, 3000), st.lists(st.booleans(), min_size=2, max_size=12))
def test_request_rates_never_exceeded(provider_rate, model_rate, model_limit_flags):
    queue = SimulatedQueue()
    provider_limit = RateLimit("provider", provider_rate, None, None)
    model_limit = RateLimit("model", model_rate, None, None)
    model_ticket_ids = []
    for index, has_model_limit in enumerate(model_limit_flags):
        client_id = f"worker{index % 3}"
        if has_model_limit:
            model_ticket_ids += queue.acquire_tickets(client_id, provider_limit, model_limit)
        else:
            queue.acquire_tickets(client_id, provider_limit)
    queue.advance_clock(7, used_tokens=1)
    assert len(queue.start_times) == len(model_limit_flags)
    model_start_times = [queue.start_times[ticket_id] for ticket_id in model_ticket_ids]
    for start_times, rate in ((queue.start_times.values(), provider_rate), (model_start_times, model_rate)):
        assert all(later - earlier >= 60 / rate for earlier, later in itertools.pairwise(sorted(start_times)))


@pytest.mark.parametrize("estimated_tokens", [20, 100, 500])
def test_token_rate_follows_actual_usage(estimated_tokens):
    queue = SimulatedQueue()
    queue.acquire_tickets("worker", RateLimit("provider", None, 6000, None), count=100, tokens=estimated_tokens)
    queue.advance_clock(60, used_tokens=100)
    assert 54 <= len(queue.start_times) <= 60


def test_new_run_not_starved_by_batch():
    queue = SimulatedQueue()
    limit = RateLimit("provider", 600, None, None)
    queue.acquire_tickets("worker1", limit, count=1000, owner="batch")
    queue.advance_clock(2, used_tokens=1)
    [ticket_id] = queue.acquire_tickets("worker2", limit, owner="chat")
    request_time = queue.now
    queue.advance_clock(1, used_tokens=1)
    assert queue.start_times[ticket_id] - request_time < 0.6


def test_saturated_model_does_not_block_other_models():
    queue = SimulatedQueue()
    provider_limit = RateLimit("provider", None, None, 3)
    saturated_ids = queue.acquire_tickets("worker", provider_limit, RateLimit("model", None, None, 1), count=500)
    other_ids = queue.acquire_tickets("worker", provider_limit, count=5)
    assert set(queue.start_times) == {saturated_ids[0], *other_ids[:2]}


def test_expired_client_loses_slot_until_next_sync():
    queue = SimulatedQueue()
    limit = RateLimit("provider", None, None, 1)
    queue.acquire_tickets("frozen", limit)
    first_id, second_id = queue.acquire_tickets("alive", limit, count=2)
    queue.advance_clock(LEASE_SECONDS - 1, client_ids=["alive"])
    assert first_id not in queue.start_times
    queue.advance_clock(2, client_ids=["alive"])
    assert first_id in queue.start_times
    queue.sync("frozen")
    queue.sync("alive", released_tokens={first_id: 1})
    assert second_id not in queue.start_times


def test_statement_rate_independent_of_waiter_count(tmp_path):
    async def measure_statement_rate(store):
        limiter = RateLimiterClient(store.database)
        acquisitions = [limiter.acquire_ticket([RateLimit("provider", None, None, 1)], "run", 1) for _ in range(1001)]
        _, first_start_future = acquisitions[0]
        await first_start_future
        statements = []
        event.listen(store.database.engine, "before_cursor_execute", lambda *_: statements.append(1))
        start_time = time.monotonic()
        await asyncio.sleep(1)
        statements_per_second = len(statements) / (time.monotonic() - start_time)
        for ticket, _ in acquisitions:
            limiter.release_ticket(ticket, 0)
        while await store.database.fetch_all(select(schema.tickets).limit(1)):
            await asyncio.sleep(0.01)
        return statements_per_second

    assert run_with_store(tmp_path, measure_statement_rate) < 40


def test_waiting_consumes_no_timeout_or_retries(client, model, write_flow):
    start_time = time.monotonic()  # A busy worker may send the first request long after its ticket has started.
    record = client.run(write_flow(make_map_flow("{requests_per_minute: 10}", 3, "timeout: 5, retries: 0")))
    assert record.status == "completed", record.error
    assert [node.attempts for path, node in client.steps(record.id).items() if path.endswith("ask")] == [1] * 3
    assert len(model.requests) == 3
    assert model.requests[-1].time - start_time > 10.1  # Longer than Temporal's activity timeout too.
    assert any("waiting for the rate limits" in event.text for event in client.events(record.id))


def test_estimates_updated_after_first_response(client, model, write_flow, shared_home):
    first_response_event = threading.Event()
    model.script(ScriptedResponse("first", usage=(10, 40), resume_event=first_response_event))
    model.script(ScriptedResponse("second", resume_event=threading.Event()))
    run_id = client.start(write_flow(make_map_flow("{concurrency: 1, tokens_per_minute: 1000000}", 4)))
    with closing(sqlite3.connect(shared_home / "store.db")) as connection:

        def read_estimates():
            return [tokens for (tokens,) in connection.execute("SELECT tokens FROM tickets WHERE owner = ?", [run_id])]

        wait_until(lambda: len(read_estimates()) == 4)
        assert min(read_estimates()) > 1000
        first_response_event.set()
        wait_until(lambda: read_estimates() == [50] * 3)
    client.cancel(run_id)


def test_provider_aliases_share_limit(client, model, write_flow):
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse("ok", delay_seconds=0.1, resume_event=resume_event)
    provider = json.dumps(model.provider(limits={"concurrency": 2}))
    text = "providers: {NAME: PROVIDER}\nmodels: {}\nnodes: {ask: {type: llm, model: NAME/NAME, prompt: hi}}"
    flows = [write_flow(text.replace("NAME", name).replace("PROVIDER", provider), f"{name}.yaml") for name in "ab"]
    run_ids = [client.start(flow) for flow in flows * 5]
    model.wait(2)
    resume_event.set()
    assert {client.wait(run_id).status for run_id in run_ids} == {"completed"}
    assert model.peak == 2


def test_cancel_releases_tickets(client, model, write_flow):
    model.script(ScriptedResponse("blocked", resume_event=threading.Event()))
    run_id = client.start(write_flow(make_map_flow("{concurrency: 1, requests_per_minute: 0.01}", 20)))
    model.wait(1)
    assert client.cancel(run_id).status == "cancelled"
    assert client.run(write_flow(make_map_flow("{concurrency: 1}", 2))).status == "completed"
    assert len(model.requests) == 3


def test_slot_of_other_process_released_after_kill(client, model, write_flow, monkeypatch):
    model.script(ScriptedResponse("blocked", resume_event=threading.Event()))
    flow = write_flow(make_map_flow("{concurrency: 1}", 1))
    with host_run_in_subprocess("limits-killed", flow):
        model.wait(1)
        run_id = client.start(flow)
        assert any("waiting for the rate limits" in event.text for event in client.events(run_id))
        assert len(model.requests) == 1
    monkeypatch.setattr(queue_module, "LEASE_SECONDS", 1)
    assert client.wait(run_id).status == "completed"
    client.cancel("limits-killed")


@pytest.mark.parametrize(
    ("limits", "message"),
    [("{concurrency: 0}", "concurrency"), ("{request_per_minute: 5}", "did you mean 'requests_per_minute'")],
)
def test_invalid_limits_rejected(write_flow, limits, message):
    with pytest.raises(FlowError, match=message):
        compile_flow(write_flow(make_map_flow(limits, 1)))
