"""Writes flows that have a webhook trigger, and sends to and inspects them through an `ApiServer`."""

import json
import uuid

from support.flows import wait_until
from support.webhook_senders import encode_body, sign_request

SHORT_INTERVALS = {
    "perdure.webhooks.dispatcher._POLL_INTERVAL_SECONDS": 0.1,
    "perdure.webhooks.start_throttle._MAX_DELAY_SECONDS": 0.02,
    "perdure.webhooks.trigger_queue._MAX_RETRY_DELAY_SECONDS": 0.5,
}
"""The `constants` of an `ApiServer` that polls and retries sooner."""


def write_webhook_flow(directory, name, scheme="token", *, flow=None, **trigger):
    """Write a flow with the trigger `hook`, and return its path. By default, it outputs the `text` of the body."""
    trigger = {
        "webhook": {"signature": scheme, "secret": {"env": "HOOK_SECRET"}},
        "inputs": {"text": "{{ body.text }}"},
        **trigger,
    }
    definition = {
        "name": name,
        "inputs": {"text": {"type": "string"}},
        "triggers": {"hook": trigger},
        "nodes": {"copy": {"type": "set", "value": "{{ inputs.text }}"}},
        "outputs": {"text": "{{ copy.value }}"},
        **(flow or {}),
    }
    path = directory / f"{name}.json"
    path.write_text(json.dumps(definition, indent=1))
    return path


class WebhookFlow:
    """The served flow `name`, which `write_webhook_flow` wrote."""

    def __init__(self, api_server, name):
        self.name = name
        self.path = api_server.directory / f"{name}.json"
        self.url = f"{api_server.url}/hooks/{name}/hook"
        self._http = api_server.http
        self._scheme = json.loads(self.path.read_text())["triggers"]["hook"]["webhook"]["signature"]

    def edit_trigger(self, **changes):
        """Change the trigger, and wait until the server has a second trigger that marks this version."""
        definition = json.loads(self.path.read_text())
        marker = f"version_{uuid.uuid4().hex}"
        definition["triggers"] = dict.fromkeys(("hook", marker), definition["triggers"]["hook"] | changes)
        self.path.write_text(json.dumps(definition))
        marker_url = self.url.removesuffix("hook") + marker
        wait_until(lambda: self._http.post(marker_url).status_code != 404)

    def post(self, body, *, headers=None, params=None, **signing_options):
        """Send a signed request, without the server's token. A header whose value is None is omitted."""
        content = encode_body(body)
        request = self._http.build_request("POST", self.url, content=content, params=params)
        del request.headers["authorization"]
        all_headers = sign_request(self._scheme, content, **signing_options) | (headers or {})
        request.headers.update({name: value for name, value in all_headers.items() if value is not None})
        return self._http.send(request)

    def list_deliveries(self, **filters):
        """Return the flow's deliveries, oldest first."""
        response = self._http.get("/api/deliveries", params={"flow": self.name, "limit": 500, **filters})
        return response.json()["deliveries"][::-1]

    def get_delivery(self, response):
        """Return the record of the delivery that `response` names."""
        assert response.is_success, response.text
        return self._http.get(f"/api/deliveries/{response.json()['id']}").json()

    def list_runs(self):
        return self._http.get("/api/runs", params={"flow": self.name, "limit": 500}).json()["runs"]

    def wait_for_runs(self):
        """Wait until no delivery is pending and every run has finished, and return the runs in delivery order."""
        wait_until(lambda: not self.list_deliveries(status="pending"))
        wait_until(lambda: all(run["finished"] for run in self.list_runs()))
        run_ids = [delivery["run"] for delivery in self.list_deliveries(status="started")]
        assert sorted(run_ids) == sorted(run["id"] for run in self.list_runs())
        return [self._http.get(f"/api/runs/{run_id}").json() for run_id in run_ids]

    def wait_for_texts(self):
        return [run["outputs"]["text"] for run in self.wait_for_runs()]
