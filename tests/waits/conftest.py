import json

import pytest

from support.api_server import ApiServer
from support.flows import write_flow_file
from support.web_server import run_web_server


@pytest.fixture(scope="module")
def server(tmp_path_factory, shared_home):
    """The server behind callback URLs. It receives the events of runs that the test's client hosts, too."""
    with ApiServer(tmp_path_factory.mktemp("served"), PERDURE_HOME=shared_home) as server:
        yield server


@pytest.fixture
def vendor():
    """A server that records each `callback` in `urls`. A request for a path in `failing_paths` gets 400.

    One for a path in `disconnecting_paths` is recorded, and gets no response.
    """

    def handle_request(request):
        if request.path in vendor.failing_paths:
            return 400, {}, {}
        body = json.loads(request.body or "{}")
        if "callback" in body:
            vendor.urls.append(body["callback"])
            vendor.bodies.append(body)
        return None if request.path in vendor.disconnecting_paths else (200, {}, body)

    with run_web_server(handle_request) as vendor:
        vendor.urls = []
        vendor.bodies = []
        vendor.failing_paths = set()
        vendor.disconnecting_paths = set()
        yield vendor


@pytest.fixture
def write_job_flow(tmp_path, model, server, vendor):
    """Return a function that writes a flow whose URLs lead to `server`. `POST_TO /x` is a POST to the vendor."""

    def write_flow(text, name="flow.yaml", directory=tmp_path):
        (directory / ".env").write_text(f"PERDURE_PUBLIC_URL={server.url}\n")
        post_fields = f"type: http, method: POST, url: {vendor.url}"
        return write_flow_file(directory / name, text.replace("POST_TO ", post_fields), model)

    return write_flow
