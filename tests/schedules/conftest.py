import asyncio
import json
import time
import uuid
from dataclasses import replace

import pytest
from temporalio.client import Client

from perdure.schedules.policies import create_queued_firing
from perdure_worker.embedded import temporal_server
from perdure_worker.temporal.schedules import format_schedule_id
from support.api_server import ApiServer
from support.flows import wait_until
from support.stores import run_with_store

FAST_CONSTANTS = {
    "perdure.schedules.runner._MAX_POLL_SECONDS": 0.1,
    "perdure.schedules.runner._DRIFT_CHECK_SECONDS": 0.5,
    "perdure.triggers.deployments.POLL_INTERVAL_SECONDS": 0.1,
    "perdure.triggers.deployments.REMOVAL_DELAY_SECONDS": 0.1,
}


class ScheduledFlow:
    """A served flow with a unique name, and one schedule that is named `t`."""

    def __init__(self, server, client, home):
        self.name = f"flow_{uuid.uuid4().hex[:8]}"
        self.path = server.directory / f"{self.name}.yaml"
        self.url = f"/api/schedules/{self.name}/t"
        self.id = None
        self._server = server
        self._client = client
        self._home = home

    def write(self, trigger, *, nodes=None, version=1, **keys):
        flow = {
            "name": self.name,
            "triggers": {"t": trigger},
            "nodes": nodes or {"a": {"type": "set", "value": {"x": 1}}},
            "outputs": {"time": "{{ run.scheduled_at }}", "version": version},
            **keys,
        }
        temporary_path = self.path.with_suffix(".tmp")
        temporary_path.write_text(json.dumps(flow))
        temporary_path.replace(self.path)
        wait_until(self.is_listed, 30)
        self.id = self._server.http.get(self.url).json()["id"]
        return self

    def is_listed(self):
        return self._server.http.get(self.url).is_success

    def get_record(self):
        return self._client.schedule(self.id)

    def list_firings(self, **fields):
        """Return the firings that have these `fields`, in the order of their times."""
        firings = sorted(self._client.schedule_firings(self.id, limit=1000), key=lambda firing: firing.time.timestamp())
        return [firing for firing in firings if fields.items() <= dict(firing).items()]

    def wait_for_firings(self, count, **fields):
        return wait_until(lambda: len(firings := self.list_firings(**fields)) >= count and firings)

    def simulate_outage(self, seconds):
        """Leave the schedule's row as an outage of `seconds` would."""

        async def move_cursor(store):
            while not await store.schedules.save(
                replace(await store.schedules.get(self.id), cursor=time.time() - seconds)
            ):
                pass

        run_with_store(self._home, move_cursor)

    def queue_firing(self, scheduled_time):
        """Queue `scheduled_time`, as if it had become due together with the next one."""

        async def save_firing(store):
            firing = create_queued_firing(self.id, scheduled_time, "schedule", scheduled_time)
            while not await store.schedules.save(await store.schedules.get(self.id), [firing]):
                pass

        run_with_store(self._home, save_firing)

    def call_temporal(self, method, **arguments):
        """Call a method of the Temporal schedule's handle, as Temporal UI would."""

        async def call():
            client = await Client.connect(temporal_server.ensure_running(self._home).address)
            return await getattr(client.get_schedule_handle(format_schedule_id(self.id)), method)(**arguments)

        return asyncio.run(call())


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_home):
    with ApiServer(tmp_path_factory.mktemp("flows"), constants=FAST_CONSTANTS, PERDURE_HOME=shared_home) as server:
        yield server


@pytest.fixture
def flow(server, client, shared_home):
    """Yield a flow that is not written yet. Its schedule and its unfinished runs are removed afterwards."""
    flow = ScheduledFlow(server, client, shared_home)
    yield flow
    flow.path.unlink(missing_ok=True)
    wait_until(lambda: not flow.is_listed())
    for run in client.runs(flow=flow.name):
        if run.finished is None:
            client.request_cancel(run.id)
