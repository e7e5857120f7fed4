"""How a stored notification reaches its receiver."""

import base64
import email
import email.policy
import json
import logging
import random
import socketserver
import threading
from datetime import timedelta
from unittest.mock import patch

import pytest
from standardwebhooks import Webhook

import perdure
from perdure_activities.notifications import attempts, dispatcher
from perdure_activities.notifications.messages import neutralize_markup
from support.api_server import ApiServer
from support.commands import run_cli
from support.flows import wait_until
from support.postgres import find_free_port
from support.receivers import run_receiver, wait_for_outcomes, write_notifying_flow

SECRET = "whsec_" + base64.b64encode(b"0123456789abcdef01234567").decode()
FROM_VARIABLE = {"env": "ALERT_URL"}


@pytest.fixture
def receiver():
    with run_receiver() as receiver:
        yield receiver


@pytest.fixture
def home(isolated_home, monkeypatch):
    """A data directory that no other process delivers from."""
    monkeypatch.setenv("PERDURE_HOME", str(isolated_home))
    return isolated_home


class SmtpHandler(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            command = line.decode().lower()
            if command.startswith("data"):
                self.wfile.write(b"354 continue\r\n")
                content = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.messages.append(email.message_from_bytes(content, policy=email.policy.default))
            is_refused = command.startswith("rcpt") and any(name in command for name in self.server.refused_names)
            self.wfile.write(b"450 try later\r\n" if is_refused else b"250 ok\r\n")


@pytest.fixture
def smtp_server():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SmtpHandler) as server:
        server.messages, server.refused_names = [], []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield server
        server.shutdown()


def wait_for_error(client, run_id):
    return wait_until(lambda: [record for record in client.notifications(run=run_id) if record.error])[0]


def test_signed_request_retried_keeps_id_and_verifies(client, receiver, tmp_path):
    receiver.response = lambda request: (500 if len(receiver.requests) == 1 else 204, {})
    (tmp_path / ".env").write_text(f"HOOK_SECRET={SECRET}\n")
    url = receiver.url.replace("//", "//user:pass%21@")
    flow = write_notifying_flow(tmp_path, None, notifications=[{"url": url, "secret": {"env": "HOOK_SECRET"}}])
    (notification,) = wait_for_outcomes(client, client.run(flow).id)
    assert (notification.status, notification.attempts, notification.error) == ("delivered", 2, None)
    assert len(receiver.requests) == 2
    for request in receiver.requests:
        assert Webhook(SECRET).verify(request.body, dict(request.headers))["type"] == "failed"
        assert request.headers["webhook-id"] == notification.id
        assert request.headers["authorization"] == f"Basic {base64.b64encode(b'user:pass!').decode()}"


def test_redirect_is_not_followed_and_retry_after_is_honoured(client, receiver, tmp_path):
    receiver.response = (307, {"Location": "/elsewhere", "Retry-After": 1800})
    notification = wait_for_error(client, client.run(write_notifying_flow(tmp_path, receiver.url)).id)
    assert "307; redirects are not followed" in notification.error
    assert (notification.next_attempt - notification.created).total_seconds() >= 1800
    assert [request.path for request in receiver.requests] == ["/hook"]


def test_status_410_fails_until_retried_by_hand(client, receiver, tmp_path):
    receiver.response = (410, {})
    (notification,) = wait_for_outcomes(client, client.run(write_notifying_flow(tmp_path, receiver.url)).id)
    assert (notification.status, notification.attempts) == ("failed", 1)
    receiver.response = (200, {})
    assert client.retry_notification(notification.id).status == "delivered"
    with pytest.raises(perdure.Conflict, match="is delivered"):
        client.retry_notification(notification.id)
    with pytest.raises(perdure.NotFound):
        client.retry_notification("msg_\0")


def test_retry_period_elapsed_fails_with_last_error(client, tmp_path, monkeypatch):
    monkeypatch.setattr(attempts, "RETRY_PERIOD_SECONDS", 0)
    flow = write_notifying_flow(tmp_path, f"http://127.0.0.1:{find_free_port()}/hook")
    (notification,) = wait_for_outcomes(client, client.run(flow).id)
    assert (notification.status, notification.error) == ("failed", "the connection failed: Connection refused")


def test_backoff_any_attempt_count_is_bounded():
    delays = [attempts.compute_backoff_seconds(count) for count in (1, 5, 20, 10**6)]
    assert delays[0] <= 0.5 < delays[1] < 200 < delays[2] <= 300 >= delays[3]


def test_hanging_receiver_delays_no_run_or_other_receiver(client, receiver, tmp_path):
    is_released = threading.Event()
    with run_receiver() as hanging_receiver:
        hanging_receiver.response = lambda request: (is_released.wait(60), (200, {}))[1]
        flow = write_notifying_flow(
            tmp_path, None, notifications=[{"url": hanging_receiver.url}, {"url": receiver.url}]
        )
        run_ids = {client.run(flow).id for _ in range(6)}
        assert {payload["run"]["id"] for payload in receiver.wait_for_payloads(6)} == run_ids
        assert hanging_receiver.accepted == []
        is_released.set()
        for run_id in run_ids:
            assert [record.status for record in wait_for_outcomes(client, run_id, 2)] == ["delivered"] * 2


def test_first_attempt_in_progress_at_close_is_completed(client, receiver, tmp_path, monkeypatch):
    is_released = threading.Event()

    async def release_receiver_and_time_out(self):
        threading.Timer(0.2, is_released.set).start()
        raise TimeoutError

    monkeypatch.setattr(dispatcher.NotificationDispatcher, "_flush", release_receiver_and_time_out)
    monkeypatch.setattr(attempts, "ATTEMPT_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(attempts, "LEASE_SECONDS", 60)
    receiver.response = lambda request: (is_released.wait(60), (200, {}))[1]
    with perdure.Client() as closing_client:
        run_id = closing_client.run(write_notifying_flow(tmp_path, receiver.url)).id
        wait_until(lambda: receiver.requests)
    assert [(record.status, record.attempts) for record in wait_for_outcomes(client, run_id)] == [("delivered", 1)]


def test_split_message_is_retried_only_for_refused_part(client, receiver, tmp_path):
    receiver.response = lambda request: (500 if len(receiver.requests) == 2 else 200, {})
    nodes = {"check": {"type": "fail", "message": "word " * 100}}
    with patch("apprise.plugins.custom_json.NotifyJSON.body_maxlen", 200):
        url = receiver.url.replace("http", "json") + "?overflow=split"
        (notification,) = wait_for_outcomes(client, client.run(write_notifying_flow(tmp_path, url, nodes)).id)
    assert (notification.status, notification.attempts) == ("delivered", 2)
    assert receiver.requests[-1].body == receiver.requests[1].body
    assert len(receiver.accepted) == len({request.body for request in receiver.requests})


def test_mail_with_refused_recipient_is_retried_only_for_that_recipient(client, smtp_server, tmp_path):
    smtp_server.refused_names = ["second"]
    url = (
        f"mailto://127.0.0.1:{smtp_server.server_address[1]}?from=a@example.com&to=first@example.com,second@example.com"
    )
    record = client.run(write_notifying_flow(tmp_path, url))
    assert wait_for_error(client, record.id).error == 'Sending email to "***@***" failed'
    smtp_server.refused_names = []
    assert wait_for_outcomes(client, record.id)[0].status == "delivered"
    assert [message["to"] for message in smtp_server.messages] == ["first@example.com", "second@example.com"]
    assert smtp_server.messages[0]["subject"] == "Perdure: alerting failed"
    assert "Error in check (failed): it broke" in smtp_server.messages[0].get_content()


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_hanging_receiver_times_out(client, receiver, tmp_path, monkeypatch, scheme):
    monkeypatch.setattr(attempts, "ATTEMPT_TIMEOUT_SECONDS", 0.2)
    is_released = threading.Event()
    receiver.response = lambda request: (is_released.wait(60), (200, {}))[1]
    (outcome,) = client.test_notifications(write_notifying_flow(tmp_path, receiver.url.replace("http", scheme)))
    is_released.set()
    assert (outcome.delivered, outcome.error) == (False, "the receiver did not respond within 0.2 s")


def test_apprise_message_has_no_mention_or_markup(client, receiver, tmp_path):
    nodes = {"check": {"type": "fail", "message": "{{ inputs.text }}"}}
    flow = write_notifying_flow(tmp_path, receiver.url.replace("http", "json"), nodes, inputs={"text": {}})
    record = client.run(flow, {"text": "@channel <!here>\n# [login](http://evil.example) a@b.example \x1b[2J"})
    (payload,) = receiver.wait_for_payloads(1)
    assert (payload["title"], payload["type"]) == ("Perdure: alerting failed", "failure")
    assert payload["message"].splitlines() == [
        f"Run {record.id} failed.",
        f"Details: perdure show {record.id}",
        "Error in check (failed): @\u200bchannel <\u200b!here> # [login]\u200b(http://evil.example) a@b.example [2J",
    ]


def test_markdown_service_gets_escaped_text_and_intact_link(client, receiver, tmp_path):
    (tmp_path / ".env").write_text("PERDURE_PUBLIC_URL=https://flows.example.com\n")
    url = receiver.url.replace("http", "json") + "?format=markdown"
    record = client.run(write_notifying_flow(tmp_path, url, {"check": {"type": "fail", "message": "*bold*"}}))
    (payload,) = receiver.wait_for_payloads(1)
    _, link, error = payload["message"].split("\n\n")
    assert link == f"[Open in Perdure](https://flows.example.com/#/runs/{record.id})"
    assert error.endswith(r"\*bold\*")


def test_neutralize_markup_random_text_has_no_active_sequence():
    generator = random.Random(1)
    pieces = ["@", "everyone", "here", "<", "!", "]", "(", "[", "a", " ", "\n", "\u200b", "\u202e", "\0", ">"]
    for _ in range(2000):
        text = neutralize_markup("".join(generator.choices(pieces, k=12)))
        assert not any(sequence in text for sequence in ("@everyone", "@here", "<!", "<@", "<a", "](", "\n", "\u202e"))


@pytest.mark.parametrize("scheme", ["http", "json"])
def test_failure_reveals_no_url(client, receiver, tmp_path, caplog, scheme):
    caplog.set_level(logging.INFO)
    receiver.response = (403, {})
    (tmp_path / ".env").write_text(f"ALERT_URL={receiver.url.replace('http', scheme)}/T0KEN\n")
    record = client.run(write_notifying_flow(tmp_path, FROM_VARIABLE))
    notification = wait_for_error(client, record.id)
    receiver.response = (200, {})
    wait_for_outcomes(client, record.id)
    assert notification.receiver == "ALERT_URL"
    assert "403" in notification.error
    assert "T0KEN" not in notification.model_dump_json() + caplog.text


def test_undelivered_notification_goes_only_to_its_own_url(home, receiver, tmp_path, monkeypatch, caplog):
    """Each client stands for a process, with its own variables and its own project."""
    monkeypatch.setattr(dispatcher, "_CLOSE_RETRY_SECONDS", 0)
    monkeypatch.setattr(dispatcher, "CLOSE_TIMEOUT_SECONDS", 60)
    flow = write_notifying_flow(tmp_path / "own", FROM_VARIABLE)
    other_flow = write_notifying_flow(tmp_path / "other", None, notifications=[])

    def run_with_url(flow, path):
        monkeypatch.setenv("ALERT_URL", receiver.url + path if path else "")
        with perdure.Client() as client:
            return client.run(flow).id

    def list_accepted():
        return [(request.path, json.loads(request.body)["run"]["id"]) for request in receiver.accepted]

    receiver.response = (503, {})
    first_id = run_with_url(flow, "/own")
    assert "1 notification of alerting to ALERT_URL could not be delivered yet: the receiver responded" in caplog.text
    receiver.response = lambda request: (404 if request.path.endswith("typo") else 200, {})
    run_with_url(other_flow, None)
    run_with_url(other_flow, "/other")
    assert list_accepted() == []
    run_with_url(other_flow, "/own")
    assert list_accepted() == [("/hook/own", first_id)]

    second_id = run_with_url(flow, "/typo")
    with perdure.Client() as client:
        client.prune(timedelta(0))
        assert [(record.run, record.status) for record in client.notifications()] == [(second_id, "pending")]
    third_id = run_with_url(flow, "/corrected")
    assert sorted(list_accepted()[1:]) == sorted([("/hook/corrected", second_id), ("/hook/corrected", third_id)])
    assert not any(b"/hook/" in path.read_bytes() for path in home.glob("*.db*"))


def test_receiver_down_and_sender_killed_gets_each_notification(receiver, tmp_path):
    receiver.response = (503, {"Retry-After": 2})  # A kill during an attempt would add its lease to the test's time.
    directory = write_notifying_flow(tmp_path / "flows", FROM_VARIABLE).parent
    with ApiServer(directory, ALERT_URL=receiver.url) as server:
        run_ids = {server.run("alerting")["id"] for _ in range(3)}
        wait_until(lambda: all(record["error"] for record in server.http.get("/api/notifications").json()))
        server.kill()
    receiver.response = (200, {})
    with ApiServer(directory, ALERT_URL=receiver.url) as server:
        assert {payload["run"]["id"] for payload in receiver.wait_for_payloads(3)} == run_ids
        wait_until(lambda: len(server.http.get("/api/notifications?status=delivered").json()) == 3)
        listing = server.http.get("/api/notifications")
        assert server.http.post(f"/api/notifications/{listing.json()[0]['id']}/retry").status_code == 409
        outcomes = server.http.post("/api/notifications/test", json={"flow": "alerting"}).json()
        assert outcomes == [{"receiver": "ALERT_URL", "delivered": True, "error": None}]
        assert receiver.url not in listing.text + server.output
    # An attempt in progress at the kill may have been accepted, and is then repeated with the same id.
    assert len({request.headers["webhook-id"] for request in receiver.accepted}) == 4


def test_commands_deliver_list_and_test(receiver, tmp_path):
    flow = write_notifying_flow(tmp_path, FROM_VARIABLE)
    variables = {"ALERT_URL": receiver.url}
    run_id = run_cli("run", flow, "--json", env=variables).json["id"]
    assert receiver.types == ["failed"]
    assert run_cli("notifications", "--run", run_id).stdout.split()[-3:] == ["ALERT_URL", "delivered", "1"]
    receiver.response = (401, {})
    command = run_cli("notifications", "test", flow, env=variables)
    assert (command.status, command.stderr) == (1, "ALERT_URL: not delivered: the receiver responded with status 401\n")
