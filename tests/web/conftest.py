import pytest

from support.api_server import ApiServer
from support.flows import write_flow_file
from support.model_server import ModelServer

FLOWS = {
    "echo": """
        description: Says it back.
        inputs: {text: {type: string}, extra: {default: null}}
        nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.text }}", retries: 0}}
        outputs: {text: "{{ say.text }}"}
    """,
    "ask": """
        nodes:
          draft: {type: llm, model: lab, prompt: draft}
          review: {type: approval, message: "Send {{ draft.text }}?", schema: {type: integer}}
        outputs: {answer: "{{ review.data }}"}
    """,
    "read": """
        inputs: {paper: {type: file}, history: {type: array, default: []}}
        nodes:
          say: {type: llm, model: lab, context: "{{ inputs.history }}", prompt: Read, attachments: "{{ inputs.paper }}"}
        outputs: {text: "{{ say.text }}"}
    """,
    "bot": """
        inputs: {message: {type: string}, picture: {type: file, default: null}}
        nodes:
          say:
            type: llm
            model: lab
            history: use
            prompt: "{{ inputs.message }}"
            attachments: "{{ inputs.picture }}"
            retries: 1
            retry_interval: 0.01
        outputs: {reply: "{{ say.text }}"}
    """,
}


@pytest.fixture(scope="session")
def _shared_servers(tmp_path_factory, shared_home):
    directory = tmp_path_factory.mktemp("served")
    with ModelServer() as model_server:
        for name, text in FLOWS.items():
            write_flow_file(directory / f"{name}.yaml", text, model_server)
        with ApiServer(directory, PERDURE_HOME=shared_home) as api_server:
            yield api_server, model_server


@pytest.fixture
def api_server(_shared_servers):
    """The server that is shared by all the tests that do not stop it."""
    api_server, _ = _shared_servers
    return api_server


@pytest.fixture
def http(api_server):
    return api_server.http


@pytest.fixture
def model_server(_shared_servers):
    """The scripted server behind the served flows' `model: lab`."""
    _, model_server = _shared_servers
    model_server.requests.clear()
    return model_server


@pytest.fixture
def add_flow(api_server, model_server):
    """A function that writes a file to the served directory. The file is deleted after the test."""
    paths = []

    def write_served_file(name, text):
        paths.append(write_flow_file(api_server.directory / name, text, model_server))
        return paths[-1]

    yield write_served_file
    for path in paths:
        path.unlink(missing_ok=True)
