"""An input declared with `secret: true` reaches side effects, and nothing that is stored or shown."""

import json
import subprocess

import pytest

import perdure
from perdure_activities.secrets.secret_inputs import StepSecrets
from support.commands import TerminalCommand, run_cli
from support.web_server import run_web_server

PASSWORD = "correct horse&battery"


def find_files_containing(directory, text):
    """Search in a subprocess: closing a database file here would release this process's SQLite locks on it."""
    command = ["grep", "-rlF", "--include=*.db*", text, directory]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()


@pytest.fixture
def echo_server():
    with run_web_server(lambda request: (200, {}, {"echo": request.body.decode()})) as server:
        yield server


@pytest.fixture
def flow(write_flow, echo_server):
    child = f"""
        inputs: {{token: {{type: string, secret: true, pattern: "^[a-z0-9 &]+$"}}}}
        nodes:
          login: {{type: http, method: POST, url: "{echo_server.url}", json: {{token: "{{{{ inputs.token }}}}"}}}}
        outputs: {{echo: "{{{{ login.data.echo }}}}"}}
    """
    write_flow(child, "child.yaml")
    return write_flow("""
        inputs: {password: {type: string, secret: true, maxLength: 30}}
        nodes:
          child: {type: flow, file: child.yaml, inputs: {token: "{{ inputs.password }}"}}
          report: {type: llm, model: lab, prompt: "{{ child.echo }}", when: "'secret' not in inputs.password"}
        outputs: {echo: "{{ child.echo }}"}
    """)


def list_tokens(server):
    return [json.loads(request.body)["token"] for request in server.requests]


@pytest.mark.parametrize("password", [PASSWORD, "zq91x"])
def test_secret_reaches_only_side_effect(client, flow, echo_server, model, shared_home, password):
    record = client.run(flow, {"password": password})
    assert (record.status, record.inputs) == ("completed", {"password": "[secret password]"})
    assert json.loads(record.outputs["echo"]) == {"token": "[secret password]"}
    assert client.rerun(record.id, "child").status == "completed"
    assert list_tokens(echo_server) == [password, password]
    assert len(model.requests) == 2
    assert password not in repr(model.requests)
    assert find_files_containing(shared_home, password) == []


def test_batch_masks_secret_column(client, flow, echo_server, shared_home, tmp_path):
    (tmp_path / "rows.csv").write_text(f"Password\n{PASSWORD}\n{PASSWORD * 2}\n[secret password]\n")
    batch = client.batch(flow, tmp_path / "rows.csv", tmp_path / "results.csv")
    assert (batch.completed, batch.failed) == (1, 2)
    assert list_tokens(echo_server) == [PASSWORD]
    assert "horse" not in (tmp_path / "results.csv").read_text() + repr(client.batch_rows(batch.id))
    assert find_files_containing(shared_home, "horse") == []


def test_batch_does_not_quote_malformed_row(client, flow, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f'{{"password": "{PASSWORD}"}}\n{{"password": "{PASSWORD}"\n')
    batch = client.batch(flow, tmp_path / "rows.jsonl", tmp_path / "results.jsonl")
    assert (batch.completed, batch.failed) == (1, 1)
    assert "horse" not in (tmp_path / "results.jsonl").read_text()


@pytest.mark.parametrize("password", ['p@s"s', "4821", "48214821999", "pässword-1"])
def test_encoded_secret_is_redacted(client, write_flow, tmp_path, password):
    (tmp_path / "encoders.py").write_text(
        "import json, urllib.parse\n"
        "def encode(text):\n"
        "    number = int(text) if text.isdigit() else text\n"
        "    return {text: [urllib.parse.quote(text), json.dumps(text)[1:-1], repr(text.encode())[2:-1], number]}\n"
    )
    flow = write_flow("""
        inputs: {password: {type: string, secret: true}}
        nodes: {a: {type: python, call: "encoders:encode", args: {text: "{{ inputs.password }}"}}}
        outputs: {value: "{{ a.value }}"}
    """)
    assert client.run(flow, {"password": password}).outputs["value"] == {"[secret password]": ["[secret password]"] * 4}


def test_command_reads_secret_without_line_break_or_echo(flow, echo_server, tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    assert run_cli("run", flow, "-f", f"password={tmp_path / 'password'}").status == 0
    with TerminalCommand("run", flow, "-f", "password=/dev/stdin") as terminal:
        terminal.answer("password:", PASSWORD)
        assert terminal.wait().status == 0
    assert "horse" not in terminal.screen
    assert list_tokens(echo_server) == [PASSWORD, PASSWORD]


def test_validation_error_omits_secret(client, flow):
    with pytest.raises(perdure.FlowError, match=r"inputs\.password") as raised:
        client.start(flow, {"password": PASSWORD * 2})
    assert "horse" not in str(raised.value)


def test_edited_request_keeps_secret(write_flow, echo_server):
    body = '{token: "{{ inputs.password }}", amount: 1}'
    flow = write_flow(f"""
        inputs: {{password: {{type: string, secret: true}}}}
        nodes:
          pay: {{type: http, method: POST, url: "{echo_server.url}", json: {body}, approve: true}}
    """)
    with perdure.Client() as first_client:
        waiting_record = first_client.run(flow, {"password": PASSWORD})
    displayed_json = waiting_record.requests[0].arguments["json"]
    assert displayed_json == {"token": "[secret password]", "amount": 1}
    with perdure.Client() as second_client:
        assert (
            second_client.approve(waiting_record.id, arguments={"json": {**displayed_json, "amount": 2}}).status
            == "completed"
        )
    assert json.loads(echo_server.requests[0].body) == {"token": PASSWORD, "amount": 2}


def test_edited_request_encodes_secret(client, write_flow, echo_server):
    flow = write_flow(f"""
        inputs: {{password: {{type: string, secret: true}}}}
        nodes:
          pay:
            type: http
            method: POST
            url: "{echo_server.url}/?amount=1&token={{{{ inputs.password }}}}"
            body: "amount=1&token={{{{ inputs.password | urlencode }}}}"
            approve: true
    """)
    waiting_record = client.run(flow, {"password": PASSWORD})
    edits = {
        name: waiting_record.requests[0].arguments[name].replace("amount=1", "amount=2") for name in ("url", "body")
    }
    assert client.approve(waiting_record.id, arguments=edits).status == "completed"
    (request,) = echo_server.requests
    expected = "amount=2&token=correct%20horse%26battery"
    assert (request.path, request.body.decode()) == (f"/?{expected}", expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [('{"p": "%s"}', '{"p": "a\\"&b"}'), ("<p>%s</p>", "<p>a&quot;&amp;b</p>"), ("use %s", 'use a"&b'), ("%s", 'a"&b')],
)
def test_secret_is_escaped_for_edited_body(body, expected):
    secrets = StepSecrets({"password": 'a"&b'})
    secrets.reveal("[secret password]")
    assert secrets.expand_placeholders({"body": body % "[secret password]"}) == {"body": expected}


@pytest.mark.parametrize(
    "flow_text",
    [
        'nodes: {a: {type: set, value: "Bearer {{ inputs.password }}"}}',
        'nodes: {a: {type: llm, prompt: "{{ inputs.password }}"}}',
        'nodes: {a: {type: shell, command: [ls], progress: "{{ inputs.password }}"}}',
        'nodes: {a: {type: map, over: [1], vars: {p: "{{ inputs.password }}"}, nodes: {b: {type: set, value: 1}}}}',
        'nodes: {a: {type: flow, file: open.yaml, inputs: {text: "{{ inputs.password }}"}}}',
        'nodes: {a: {type: set, value: 1}}\noutputs: {p: "{{ inputs.password }}"}',
    ],
)
def test_check_rejects_recorded_use_of_secret(write_flow, flow_text):
    write_flow("inputs: {text: {type: string}}\nnodes: {a: {type: set, value: 1}}", "open.yaml")
    (error,) = perdure.check(write_flow(f"inputs: {{password: {{type: string, secret: true}}}}\n{flow_text}"))
    assert "the input 'password' is secret" in error.message


@pytest.mark.parametrize(
    "declaration",
    [
        "type: integer, secret: true",
        "type: string, secret: true, default: x",
        "type: object, properties: {code: {type: string, secret: true}}",
        "type: array, items: {type: string, secret: true}",
    ],
)
def test_check_rejects_invalid_secret_declaration(write_flow, declaration):
    (error,) = perdure.check(write_flow(f"inputs: {{pin: {{{declaration}}}}}\nnodes: {{a: {{type: set, value: 1}}}}"))
    assert "a secret input" in error.message


def test_response_that_echoes_secret_is_not_stored_as_file(client, write_flow):
    with run_web_server(lambda request: (200, {"Content-Type": "application/octet-stream"}, request.body)) as server:
        flow = write_flow(f"""
            inputs: {{password: {{type: string, secret: true}}}}
            nodes: {{echo: {{type: http, method: POST, url: "{server.url}", body: "{{{{ inputs.password }}}}"}}}}
        """)
        output = client.run(flow, {"password": PASSWORD}).nodes["echo"].output
    assert (output["text"], output["file"]) == ("[secret password]", None)
