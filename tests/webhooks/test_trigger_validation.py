"""What `check` reports about a webhook trigger."""

import pytest

import perdure
from support.webhook_flows import write_webhook_flow

INPUTS = {
    "text": {"type": "string"},
    "count": {"type": "integer", "default": 1},
    "paper": {"type": "file", "default": None},
    "password": {"type": "string", "secret": True, "default": None},
}
TEXT = {"text": "{{ body.text }}"}


@pytest.mark.parametrize(
    ("trigger", "expected_path", "expected_message"),
    [
        ({"inputs": {}}, "inputs", "the flow's input 'text' is required"),
        ({"inputs": TEXT | {"cuont": 1}}, "inputs.cuont", "unknown input; did you mean 'count'?"),
        ({"inputs": TEXT | {"count": "many"}}, "inputs.count", "integer"),
        ({"inputs": TEXT | {"paper": "/etc/hostname"}}, "inputs.paper", "must be a file value or a data URL"),
        ({"inputs": TEXT | {"password": "{{ body.password }}"}}, "inputs.password", "cannot set a secret input"),
        ({"inputs": {"text": "{{ bdy.text }}"}}, "inputs.text", "unknown name 'bdy'; did you mean 'body'?"),
        ({"inputs": {"text": "{{ body.text "}}, "inputs.text", "bad template"),
        ({"id": "body.id"}, "id", "must be a template that reads the request"),
        ({"id": "{{ headers['X-GitHub-Delivery'] }}"}, "id", "did you mean 'x-github-delivery'?"),
        ({"when": "headers.authorization == 'a'"}, "when", "may contain a credential"),
        ({"when": "{{ body.a }} == 1"}, "when", "must be one expression"),
        ({"when": "inputs.text"}, "when", "unknown name 'inputs'"),
        ({"concurrency": 0}, "concurrency", "1"),
        ({"webhook": {"signature": "gitlab", "secret": {"env": "A"}}}, "webhook.signature", "'standard', 'github'"),
        ({"webhook": {"signature": "token", "secret": "hunter2"}}, "webhook.secret", "{env: NAME}"),
        ({"webhook": {"signature": "token", "secret": {"evn": "A", "env": "A"}}}, "webhook.secret.evn", "unknown key"),
        ({"webhook": {"signature": "token"}}, "webhook.secret", "required"),
    ],
)
def test_invalid_trigger_reported_with_location(tmp_path, trigger, expected_path, expected_message):
    (error,) = perdure.check(write_webhook_flow(tmp_path, "checked", flow={"inputs": INPUTS}, **trigger))
    assert ".".join(map(str, error.path)) == f"triggers.hook.{expected_path}"
    assert expected_message in error.message
    assert "hunter2" not in error.message
    assert error.line


def test_trigger_with_every_key_valid(tmp_path):
    path = write_webhook_flow(
        tmp_path,
        "checked",
        flow={"inputs": INPUTS},
        webhook={"signature": "github", "secret": [{"env": "NEW"}, {"env": "OLD"}]},
        id="{{ headers['x-github-delivery'] }}",
        when="body.action == 'opened' and query.team",
        inputs={"text": "{% for item in body.items %}{{ item }}{% endfor %}", "count": 2},
        concurrency=1,
        rate_limit=0.5,
        max_cost=1,
        max_tokens=1000,
    )
    assert perdure.check(path) == []
