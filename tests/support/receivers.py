"""A notification receiver on loopback, and flows that notify it."""

import json
from contextlib import contextmanager

from support.flows import wait_until
from support.web_server import run_web_server

ALL_EVENTS = ["failed", "paused", "waiting", "completed", "reminder"]
FAILING_NODES = {"check": {"type": "fail", "message": "it broke"}}


class Receiver:
    """Responds with `response`, which is `(status, headers)` or a function that returns one for a request."""

    def __init__(self):
        self.response = (200, {})
        self.accepted = []
        self.requests = []
        self.url = None

    @property
    def payloads(self):
        return [json.loads(request.body) for request in self.accepted]

    @property
    def types(self):
        return [payload["type"] for payload in self.payloads]

    def wait_for_payloads(self, count):
        wait_until(lambda: len(self.accepted) >= count)
        return self.payloads

    def handle_request(self, request):
        status, headers = self.response(request) if callable(self.response) else self.response
        if status < 300:
            self.accepted.append(request)
        return status, headers, b""


@contextmanager
def run_receiver():
    receiver = Receiver()
    with run_web_server(receiver.handle_request) as server:
        receiver.url = f"{server.url}/hook"
        receiver.requests = server.requests
        yield receiver


def write_notifying_flow(directory, url, nodes=FAILING_NODES, events=ALL_EVENTS, **fields):
    """Write a flow that sends `events` to `url`, unless `fields` has other `notifications`. Return its path."""
    flow = {"name": "alerting", "notifications": [{"url": url, "events": events}], "nodes": nodes, **fields}
    directory.mkdir(exist_ok=True)
    path = directory / "flow.yaml"
    path.write_text(json.dumps(flow))
    return path


def wait_for_outcomes(client, run_id, count=1):
    """Return the notifications of a run or batch, oldest first, once there are `count` and none is pending."""

    def list_if_finished():
        records = client.notifications(run=run_id)
        return len(records) >= count and all(record.status != "pending" for record in records) and records

    return wait_until(list_if_finished)[::-1]
