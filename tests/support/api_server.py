"""Runs `perdure serve` as a subprocess on a free port, and provides assertions and locators for its tests.

with ApiServer(directory) as api_server:         # PERDURE_HOME is inherited; keywords set environment variables
    api_server.http.post("/api/runs", json=...)  # an httpx client that sends the token
    page.goto(api_server.link)                   # the console's sign-in link; see also `url` and `token`
"""

import json
import re

import httpx

from support.commands import Command
from support.flows import wait_until

_START_TIMEOUT_SECONDS = 200
_STOP_TIMEOUT_SECONDS = 30


class ApiServer(Command):
    def __init__(self, directory, *options, program=None, constants=None, **environment):
        variables = {name: str(value) for name, value in environment.items()}
        arguments = ("serve", directory, "--port", 0, *options)
        super().__init__(*arguments, cwd=directory, env=variables, program=program, constants=constants)
        try:
            self.url, printed_token = wait_until(self._match_console_link, _START_TIMEOUT_SECONDS).groups()
        except BaseException:
            self.kill()
            raise
        self.directory = directory
        self.token = printed_token or variables["PERDURE_TOKEN"]
        self.link = f"{self.url}/#token={self.token}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {self.token}"},
            limits=httpx.Limits(max_connections=None),
            timeout=60,
        )

    def __exit__(self, *_):
        self.http.close()
        self.stop()
        print(self.output)

    @property
    def output(self):
        return self.stdout + self.stderr

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.wait(_STOP_TIMEOUT_SECONDS).status

    def run(self, flow, inputs=None, *, wait=True, **fields):
        """Start a run, and return its record."""
        body = {"flow": flow, "inputs": inputs or {}, **fields}
        response = self.http.post("/api/runs", params={"wait": wait}, json=body)
        assert response.is_success, response.text
        return response.json()

    def events(self, run_id, **headers):
        """Yield the run's events as they arrive."""
        with self.http.stream("GET", f"/api/runs/{run_id}/events", headers=headers) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():
                if line.startswith("data: "):
                    yield json.loads(line.removeprefix("data: "))

    def _match_console_link(self):
        assert self.process.poll() is None, self.output
        return re.search(r"(http://[^/\s]+)/(?:#token=(\S+))?\s", self.output)


def assert_rejected(response, status, field=None):
    """Assert the error response's status and the field that it names, and return its message."""
    assert response.status_code == status, response.text
    assert response.json()["error"]["param"] == field, response.text
    return response.json()["error"]["message"]


def get_button(parent, name):
    """Return the locator of a button in `parent`, which is a console page or a locator."""
    return parent.get_by_role("button", name=name, exact=True)


def get_run_status(page):
    return page.get_by_role("status", name="Run status")
