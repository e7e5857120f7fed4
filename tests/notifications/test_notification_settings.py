"""Declaring receivers in a flow and in `perdure.yaml`, and the errors in them."""

import json
import re

import pytest

import perdure
from perdure_activities.notifications import attempts
from perdure_flow.compiler.compiler import compile_flow
from support.commands import run_cli
from support.model_server import ScriptedResponse
from support.receivers import run_receiver, wait_for_outcomes, write_notifying_flow


@pytest.mark.parametrize(
    ("receiver", "expected_message"),
    [
        ({"url": "nope://T0KEN"}, "is not a URL that Apprise supports"),
        ({"url": "T0KEN"}, "must be a URL"),
        ({"url": "https://:80/T0KEN"}, "must have a valid host and port"),
        ({"url": "https://host:port/T0KEN"}, "must have a valid host and port"),
        ({"url": "{{ inputs.T0KEN }}"}, "cannot be a template"),
        ({"url": "json://host/T0KEN", "secret": {"env": "A"}}, "must be an http(s) URL"),
        ({"url": "https://host/T0KEN", "events": ["faild"]}, "must be 'failed'"),
        ({"url": "https://host/T0KEN", "events": []}, "at least 1"),
    ],
)
@pytest.mark.parametrize("file_name", ["flow.yaml", "perdure.yaml"])
def test_invalid_receiver_is_located_and_not_quoted(tmp_path, receiver, expected_message, file_name):
    flow = write_notifying_flow(tmp_path, None, notifications=[receiver] if file_name == "flow.yaml" else [])
    if file_name == "perdure.yaml":
        (tmp_path / file_name).write_text(json.dumps({"notifications": [receiver]}))
    (fault,) = perdure.check(flow)
    assert (fault.file, fault.path[:2]) == (str(tmp_path / file_name), ("notifications", 0))
    assert expected_message in fault.message
    assert "T0KEN" not in str(fault)


@pytest.mark.parametrize(
    ("variables", "expected_message"),
    [
        ("", "the environment variable ALERT_URL is not set"),
        ("ALERT_URL=T0KEN\nHOOK_SECRET=c2VjcmV0", "the value of ALERT_URL must be a URL"),
        ("ALERT_URL=https://host.invalid/\nHOOK_SECRET=T0KEN", "the value of HOOK_SECRET must be Base64"),
    ],
)
def test_unusable_variable_warns_once_and_runs_start(client, tmp_path, caplog, variables, expected_message):
    (tmp_path / ".env").write_text(variables)
    receiver = {"url": {"env": "ALERT_URL"}, "secret": {"env": "HOOK_SECRET"}}
    (tmp_path / "perdure.yaml").write_text(json.dumps({"notifications": [receiver]}))
    flow = write_notifying_flow(tmp_path, None, {"a": {"type": "set", "value": 1}}, notifications=[])
    assert [client.run(flow).status for _ in range(2)] == ["completed"] * 2
    assert caplog.text.count(f"{tmp_path / 'perdure.yaml'}: notifications: {expected_message}") == 1
    assert "T0KEN" not in caplog.text


def test_check_warns_about_unset_variable_and_fails_for_invalid_value(tmp_path):
    flow = write_notifying_flow(tmp_path, None, notifications=[{"url": {"env": "UNSET"}}, {"url": {"env": "INVALID"}}])
    command = run_cli("check", flow, env={"INVALID": "T0KEN"})
    assert command.status == 2
    assert re.search("warning: .* the environment variable UNSET is not set", command.stderr)
    assert "the value of INVALID must be a URL" in command.stderr
    assert "T0KEN" not in command.stderr


def test_variable_unset_for_retry_period_fails_notification_until_retried(client, tmp_path, monkeypatch):
    monkeypatch.setattr(attempts, "RETRY_PERIOD_SECONDS", 0)
    record = client.run(write_notifying_flow(tmp_path, {"env": "ALERT_URL"}))
    (notification,) = wait_for_outcomes(client, record.id)
    assert (notification.status, notification.error) == ("failed", "the environment variable ALERT_URL is not set")
    with run_receiver() as receiver:
        (tmp_path / ".env").write_text(f"ALERT_URL={receiver.url}")
        assert client.retry_notification(notification.id).status == "delivered"


def test_project_receivers_add_to_those_of_flow_without_duplicates(client, tmp_path):
    with run_receiver() as receiver:
        project_receivers = [{"url": receiver.url}, {"url": f"{receiver.url}/project"}]
        (tmp_path / "perdure.yaml").write_text(json.dumps({"notifications": project_receivers}))
        record = client.run(write_notifying_flow(tmp_path, receiver.url))
        assert len(wait_for_outcomes(client, record.id, 2)) == 2
        assert sorted(request.path for request in receiver.requests) == ["/hook", "/hook/project"]


def test_prompt_optimiser_runs_have_no_receivers(client, write_flow, model, tmp_path):
    (tmp_path / "perdure.yaml").write_text("notifications: [{url: {env: UNSET_ALERT_URL}}]")
    flow = write_flow("nodes: {reply: {type: llm, model: lab, prompt: Say hello}}")
    assert len(compile_flow(flow).program.flow.notifications) == 1
    model.script(*[ScriptedResponse(status=400)] * 10)
    with pytest.raises(perdure.SetupError, match=r"run (\S+) ") as raised:
        client.optimise_prompt(flow, "reply")
    run_id = re.search(r"run (\S+) ", str(raised.value))[1]
    assert client.notifications(run=run_id) == []
