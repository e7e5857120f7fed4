import uuid
from contextlib import ExitStack

import httpx
import pytest

from support.api_server import ApiServer
from support.flows import write_flow_file
from support.model_server import ModelServer
from support.web_server import run_web_server

CHAT_FLOW = """
    inputs: {message: {type: string}, paper: {type: file, default: null}, rows: {default: null}}
    nodes: {say: {type: llm, model: lab, history: use, prompt: "{{ inputs.message }}"}}
    outputs: {reply: "{{ say.text }}"}
"""
FLOWS = {
    "public": CHAT_FLOW,
    "classified": CHAT_FLOW,
    "ask": """
        nodes: {review: {type: approval, message: "Go on?", on_reject: continue}}
        outputs: {actor: "{{ review.actor }}"}
    """,
    "classified-ask": """
        triggers:
          nightly: {cron: "0 0 29 2 *"}
          hook: {webhook: {signature: token, secret: {env: HOOK_SECRET}}}
        notifications: [{events: [waiting], url: {env: RECEIVER_URL}}]
        nodes: {review: {type: approval, message: "Go on?"}, done: {type: wait}}
    """,
    "command": """
        nodes: {say: {type: shell, command: [echo, original], approve: true}}
        outputs: {text: "{{ say.text }}"}
    """,
}


@pytest.fixture(scope="package")
def _servers(tmp_path_factory, shared_home):
    directory = tmp_path_factory.mktemp("access")
    with ModelServer() as model_server, run_web_server() as receiver:
        for name, text in FLOWS.items():
            write_flow_file(directory / f"{name}.yaml", text, model_server)
        variables = {"HOOK_SECRET": "the-hook-secret-0123456789", "RECEIVER_URL": receiver.url}
        with ApiServer(directory, PERDURE_HOME=shared_home, **variables) as api_server:
            yield api_server, model_server


@pytest.fixture(scope="package")
def api_server(_servers):
    api_server, _ = _servers
    return api_server


@pytest.fixture(scope="package")
def model_server(_servers):
    _, model_server = _servers
    return model_server


@pytest.fixture(scope="package")
def operations(api_server):
    """The method, path and description of each operation in the OpenAPI document."""
    paths = api_server.http.get("/openapi.json").json()["paths"]
    return [(method.upper(), path, operation) for path in paths for method, operation in paths[path].items()]


@pytest.fixture
def connect(api_server):
    """A function that returns an HTTP client which sends a token."""
    with ExitStack() as stack:

        def open_http_client(secret):
            headers = {"authorization": f"Bearer {secret}"}
            # Plain HTTP needs no certificates, which are slow to load.
            return stack.enter_context(httpx.Client(base_url=api_server.url, headers=headers, timeout=60, verify=False))

        yield open_http_client


@pytest.fixture
def sign_in(client, connect):
    """A function that creates a token and returns its HTTP client, which has the token's name as `token_name`."""

    def create_token_client(role, **options):
        token = client.create_token(f"{role}-{uuid.uuid4().hex[:8]}", role, **options)
        http = connect(token.token)
        http.token_name = token.name
        return http

    return create_token_client


@pytest.fixture
def add_flow(api_server, model_server):
    """A function that serves another flow until the test ends."""
    paths = []

    def write_served_flow(name, text):
        paths.append(write_flow_file(api_server.directory / f"{name}.yaml", text, model_server))
        return paths[-1]

    yield write_served_flow
    for path in paths:
        path.unlink()
