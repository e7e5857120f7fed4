import re

import pytest

from support.model_server import ScriptedResponse
from support.web_server import run_web_server


@pytest.fixture
def server():
    """Yield a web server that lists the paths of the requests that succeed in `accepted_paths`.

    It responds with status 400 to those in `failing_paths`, and closes the connection for those in `dropped_paths`.
    """
    failing_paths = set()
    dropped_paths = set()
    accepted_paths = []

    def handle_request(request):
        if request.path in dropped_paths:
            return None
        if request.path in failing_paths:
            return 400, {}, {}
        accepted_paths.append(request.path)
        return 200, {}, {"path": request.path}

    with run_web_server(handle_request) as server:
        server.failing_paths = failing_paths
        server.dropped_paths = dropped_paths
        server.accepted_paths = accepted_paths
        yield server


@pytest.fixture
def write_flow(write_flow, server):
    """As the shared fixture. In the flow, `POST /path` and `GET /path` are the keys of a request to `server`."""

    def write_flow_with_requests(text, name="flow.yaml"):
        keys = rf'type: http, method: \1, url: "{server.url}\2"'
        return write_flow(re.sub(r"(POST|GET) ((?:\{\{.*?\}\}|[\w/])+)", keys, text), name)

    return write_flow_with_requests


@pytest.fixture
def script_agent(model):
    """Return a function that makes the model call the tool `step` until its last turn, and fail once in one turn."""

    def script(turn_count, failing_turn=None):
        failed_prompts = set()

        def respond(request):
            turn = len(request.tool_results) + 1
            if turn == failing_turn and request.prompt.startswith("fail") and request.prompt not in failed_prompts:
                failed_prompts.add(request.prompt)
                return ScriptedResponse(status=400)
            if turn == turn_count:
                return "done"
            return ScriptedResponse(tool_calls=[("step", {"name": f"{request.prompt}{turn}"})])

        model.respond = respond

    return script
