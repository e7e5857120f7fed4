"""`{env: NAME}` in the fields of an `http` node."""

import json
import logging
from urllib.parse import parse_qsl

import pytest

import perdure
from support.web_server import run_web_server

SECRET = "s3cr&t/value+9f8e7d"


@pytest.fixture(autouse=True)
def write_env_file(tmp_path):
    (tmp_path / ".env").write_text(f"VENDOR='{SECRET}'\n")


def dump_records(client, record):
    records = [record, *client.calls(record.id, "send"), *client.events(record.id)]
    return "".join(item.model_dump_json() for item in records)


def test_secrets_in_query_json_and_form_are_sent_and_not_recorded(client, write_flow, caplog):
    caplog.set_level(logging.INFO, "httpx")
    with run_web_server(lambda request: (200, {}, request.path.encode() + request.body)) as server:
        flow = write_flow(f"""
            nodes:
              send:
                type: http
                method: POST
                url: {server.url}
                query: {{key: {{env: VENDOR}}}}
                json: {{auth: [{{key: {{env: VENDOR, prefix: " k "}}}}]}}
              form: {{type: http, method: POST, url: "{server.url}", form: {{key: {{env: VENDOR}}}}, after: send}}
        """)
        record = client.run(flow)
    json_request, form_request = server.requests
    assert parse_qsl(json_request.path.partition("?")[2]) == parse_qsl(form_request.body.decode()) == [("key", SECRET)]
    assert json.loads(json_request.body) == {"auth": [{"key": f" k {SECRET}"}]}
    assert record.nodes["form"].output["text"] == "/key=[secret VENDOR]"
    assert "9f8e7d" not in dump_records(client, record) + caplog.text


def test_data_that_resembles_secret_is_sent_unchanged(client, write_flow):
    with run_web_server() as server:
        flow = write_flow(f"""
            inputs: {{value: {{}}}}
            nodes:
              send:
                type: http
                method: POST
                url: {server.url}
                json:
                  input: "{{{{ inputs.value }}}}"
                  name: {{env: "{{{{ inputs.value.env }}}}"}}
                  stage: {{env: production}}
                  target: {{env: VENDOR, region: eu}}
        """)
        client.run(flow, {"value": {"env": "VENDOR"}})
    assert json.loads(server.requests[0].body) == {
        "input": {"env": "VENDOR"},
        "name": {"env": "VENDOR"},
        "stage": {"env": "production"},
        "target": {"env": "VENDOR", "region": "eu"},
    }


@pytest.mark.parametrize(("status", "expected_text"), [(404, "returned HTTP 404"), (301, "has moved to a URL at")])
def test_secret_url_is_absent_from_error(client, write_flow, tmp_path, status, expected_text):
    def handle_request(request):
        return status, {"Location": f"/v2{request.path}"}, f"Cannot POST {request.path}".encode()

    with run_web_server(handle_request) as server:
        (tmp_path / ".env").write_text(f"HOOK={server.url}/topics/private-topic?team=1")
        record = client.run(write_flow("nodes: {send: {type: http, method: POST, url: {env: HOOK}}}"))
    assert server.requests[0].path == "/topics/private-topic?team=1"
    assert record.error.message.startswith(f"POST [secret HOOK] {expected_text}")
    assert "private-topic" not in dump_records(client, record)


def test_secret_body_is_not_redirected_to_other_origin(client, write_flow):
    with run_web_server() as other, run_web_server(lambda request: (307, {"Location": other.url}, b"")) as server:
        node = f"{{type: http, method: POST, url: '{server.url}', json: {{key: {{env: VENDOR}}}}}}"
        record = client.run(write_flow(f"nodes: {{send: {node}}}"))
    assert "its body has a secret" in record.error.message
    assert other.requests == []


def test_approver_can_edit_body_but_cannot_add_or_move_secret(client, write_flow):
    with run_web_server() as server:
        body = "{text: a, auth: {key: {env: VENDOR}}}"
        record = client.run(
            write_flow(
                f"nodes: {{send: {{type: http, method: POST, url: '{server.url}', json: {body}, approve: true}}}}"
            )
        )
        auth = record.requests[0].arguments["json"]["auth"]
        assert auth == {"key": {"env": "VENDOR"}}
        for text in ({"env": "HOME"}, {"env": "VENDOR"}):
            with pytest.raises(perdure.UsageError, match="only the flow can name a secret"):
                client.approve(record.id, arguments={"json": {"text": text, "auth": auth}})
        client.approve(record.id, arguments={"json": {"text": "b", "auth": auth}})
    assert json.loads(server.requests[0].body) == {"text": "b", "auth": {"key": SECRET}}


def test_secret_object_in_python_flow_equals_file_syntax():
    node = perdure.Http(url="https://a.test", query={"key": [perdure.Secret(env="VENDOR")]})
    assert node.query == {"key": [{"env": "VENDOR"}]}
