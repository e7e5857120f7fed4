"""Webhooks that are sent to one shared server. Each test has its own flow, all of which are deployed at start."""

import json
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from urllib.parse import urlencode

import httpx
import pytest

import perdure
from perdure.webhooks.requests import MAX_BODY_BYTES
from support.api_server import ApiServer, assert_rejected
from support.commands import run_cli
from support.flows import wait_until
from support.model_server import ModelServer
from support.web_server import run_web_server
from support.webhook_flows import SHORT_INTERVALS, WebhookFlow, write_webhook_flow
from support.webhook_senders import OTHER_SECRET, SCHEME_NAMES, SECRET

FORM = {"content-type": "application/x-www-form-urlencoded"}
ANY_INPUT = {"inputs": {"text": {}}}
FLOWS = {
    **{scheme: {"scheme": scheme} for scheme in SCHEME_NAMES},
    "github-forms": {"scheme": "github"},
    "slack-forms": {"scheme": "slack"},
    "no-id": {},
    "concurrent": {},
    "ids": {"id": "{{ body.id }}"},
    "filtered": {"id": "{{ body.number }}", "when": "body.action == 'opened'"},
    "invalid": {},
    "variables": {"flow": ANY_INPUT, "inputs": {"text": ["{{ body }}", "{{ headers['x-team'] }}", "{{ query }}"]}},
    "url-part": {"flow": ANY_INPUT, "inputs": {"text": "{{ body | tojson if 'as_text' in query else body }}"}},
    "files": {"flow": {"inputs": {"text": {"type": "file"}}}},
    "rejected": {"scheme": "github", "rate_limit": 0.01},
    "large": {},
    "no-secret": {"webhook": {"signature": "token", "secret": {"env": "LATER_SECRET"}}},
    "rotation": {"webhook": {"signature": "github", "secret": [{"env": "HOOK_SECRET"}, {"env": "OLD_SECRET"}]}},
    "replayed": {"id": "{{ body.id }}"},
    "broken": {},
    "pruned": {"id": "{{ body.text }}"},
    "listed": {"when": "body.text"},
}


@pytest.fixture(scope="module")
def release_effects():
    return threading.Event()


@pytest.fixture(scope="module")
def effects_server(release_effects):
    """A server whose responses are blocked until `release_effects` is set."""
    with run_web_server(lambda _: release_effects.wait() and (200, {}, {})) as server:
        yield server
        release_effects.set()


@pytest.fixture(scope="module")
def notification_server():
    with run_web_server() as server:
        yield server


@pytest.fixture(scope="module")
def api_server(tmp_path_factory, shared_home, effects_server, notification_server):
    directory = tmp_path_factory.mktemp("webhooks")
    for name, options in FLOWS.items():
        write_webhook_flow(directory, name, **options)
    blocked_nodes = {"call": {"type": "http", "url": effects_server.url, "timeout": 600}}
    write_webhook_flow(directory, "bounded", flow={"nodes": blocked_nodes, "outputs": {}}, concurrency=2)
    approval_nodes = {"review": {"type": "approval", "message": "Continue?"}}
    write_webhook_flow(directory, "waiting", flow={"nodes": approval_nodes, "outputs": {}}, concurrency=1)
    notifications = [{"events": ["failed"], "url": {"env": "ALERT_URL"}}]
    write_webhook_flow(directory, "notified", flow={"notifications": notifications})
    variables = {"HOOK_SECRET": SECRET, "OLD_SECRET": OTHER_SECRET, "ALERT_URL": notification_server.url}
    with ModelServer() as model:
        llm_node = {"type": "llm", "model": "lab/small", "prompt": "{{ inputs.text }}"}
        llm_flow = {
            "providers": {"lab": model.provider()},
            "nodes": {"first": llm_node, "second": {**llm_node, "after": ["first"]}},
            "outputs": {},
        }
        write_webhook_flow(directory, "budget", flow=llm_flow, max_tokens=1)
        keyed_provider = {**model.provider(), "api_key_env": "LATER_API_KEY"}
        write_webhook_flow(directory, "no-key", flow={**llm_flow, "providers": {"lab": keyed_provider}})
        with ApiServer(directory, constants=SHORT_INTERVALS, PERDURE_HOME=shared_home, **variables) as server:
            yield server
    assert "Traceback" not in server.output


@pytest.fixture
def get_flow(api_server):
    return lambda name: WebhookFlow(api_server, name)


def list_outcomes(flow):
    return [(delivery["status"], delivery["duplicate_count"]) for delivery in flow.list_deliveries()]


@pytest.mark.parametrize("scheme", SCHEME_NAMES)
def test_retry_with_default_id_runs_once(get_flow, scheme):
    flow = get_flow(scheme)
    # Each sender changes its timestamp when it retries, and Stripe also changes `pending_webhooks`.
    for attempt, event_id in enumerate(["first", "first", "second"]):
        body = {"text": event_id, "id": event_id, "event_id": event_id, "pending_webhooks": attempt}
        response = flow.post(body, event_id=event_id, timestamp=int(time.time()) - attempt)
        assert response.status_code == (200 if scheme == "slack" or attempt == 1 else 202)
    assert_rejected(flow.post({"text": "forged"}, secret=OTHER_SECRET), 401)
    assert flow.wait_for_texts() == ["first", "second"]
    deliveries = flow.list_deliveries(status="started")
    assert [(item["event_id"], item["duplicate_count"]) for item in deliveries] == [("first", 1), ("second", 0)]
    assert {run["trigger"] for run in flow.list_runs()} == {"hook"}


def test_github_ping_starts_nothing_and_form_payload_runs(get_flow):
    flow = get_flow("github-forms")
    assert flow.post({"zen": "Keep it logically awesome."}, headers={"x-github-event": "ping"}).status_code == 200
    for _ in range(2):  # Separate events can have identical bodies.
        flow.post(urlencode({"payload": '{"text": "a+b & é"}'}).encode(), headers=FORM)
    assert flow.wait_for_texts() == ["a+b & é"] * 2
    assert list_outcomes(flow)[0] == ("handshake", 0)


def test_slack_handshakes_answered_and_forms_run(get_flow):
    flow = get_flow("slack-forms")
    handshake = {"type": "url_verification", "challenge": "3eZbrw1a"}
    assert flow.post(handshake).json() == {"challenge": "3eZbrw1a"}
    assert_rejected(flow.post(handshake, secret=OTHER_SECRET), 401)
    assert flow.post(b"ssl_check=1&token=abc", headers=FORM | {"x-slack-signature": None}).status_code == 200
    command = b"command=%2Fask&text=hello+there&trigger_id=1"
    interaction = urlencode({"payload": '{"type": "block_actions", "text": "clicked"}'}).encode()
    for content in (command, command, interaction):
        response = flow.post(content, headers=FORM)
        assert (response.status_code, response.content) == (200, b"")
    assert flow.wait_for_texts() == ["hello there", "clicked"]


def test_token_requests_without_idempotency_key_each_run(get_flow):
    flow = get_flow("no-id")
    flow.post({"text": "same"})
    flow.post({"text": "same"})
    assert flow.wait_for_texts() == ["same", "same"]


def test_concurrent_duplicates_run_once(get_flow):
    flow = get_flow("concurrent")
    with ThreadPoolExecutor(20) as executor:
        responses = list(executor.map(lambda _: flow.post({"text": "once"}, event_id="same"), range(20)))
    assert sorted(response.status_code for response in responses) == [200] * 19 + [202]
    assert len({response.json()["id"] for response in responses}) == 1
    assert flow.wait_for_texts() == ["once"]
    assert list_outcomes(flow) == [("started", 19)]


def test_ids_compared_as_complete_text(get_flow):
    flow = get_flow("ids")
    long_id = "x" * 50_000
    ids = [7, "7", 0, long_id + "a", long_id + "b", long_id + "a", {"a": 1, "b": 2}, {"b": 2, "a": 1}, "a\0/ é"]
    statuses = [flow.post({"id": event_id, "text": ""}).status_code for event_id in ids]
    assert statuses == [202, 200, 202, 202, 202, 200, 202, 200, 202]
    assert len(flow.wait_for_runs()) == 6
    assert max(len(delivery["event_id"]) for delivery in flow.list_deliveries()) == 200
    for body in ({"id": None}, {"id": ""}, {"id": " "}, {"id": True}, {"id": []}, {}):
        delivery = flow.get_delivery(flow.post(body | {"text": ""}))
        assert (delivery["status"], delivery["reason"][:4]) == ("invalid", "id: ")


def test_filtered_or_invalid_delivery_does_not_use_up_id(get_flow):
    flow = get_flow("filtered")
    flow.post({"action": "labeled", "number": 1}, event_id="a")
    flow.post({"action": "labeled", "number": 1}, event_id="a")
    flow.post({"ref": "a push has neither field"})
    flow.post({"action": "opened", "number": 1, "text": 5})
    flow.post({"action": "opened", "number": 1, "text": "corrected"})
    assert flow.wait_for_texts() == ["corrected"]
    assert list_outcomes(flow) == [("filtered", 1), ("filtered", 0), ("invalid", 0), ("started", 0)]


@pytest.mark.parametrize(
    ("content", "expected_reason", "expected_body"),
    [
        (b"<xml>\xe9</xml>", "the body is not valid JSON", r"<xml>\xe9</xml>"),
        (b'{"txet": "a"}', "inputs.text: the value has no 'text'", '{"txet": "a"}'),
        (b'{"text": 5}', "inputs.text: ", '{"text": 5}'),
        (b'{"text": 1e999}', "inputs.text: ", '{"text": 1e999}'),
        (b"", "inputs.text: ", ""),
    ],
)
def test_invalid_body_acknowledged_and_shown(get_flow, content, expected_reason, expected_body):
    flow = get_flow("invalid")
    delivery = flow.get_delivery(flow.post(content))
    assert (delivery["status"], delivery["body"], delivery["run"]) == ("invalid", expected_body, None)
    assert delivery["reason"].startswith(expected_reason)


def test_invalid_delivery_sends_failed_notification(get_flow, notification_server):
    delivery_id = get_flow("notified").post({"text": 5}).json()["id"]
    (request,) = wait_until(lambda: notification_server.requests)
    assert json.loads(request.body)["type"] == "failed"
    assert f"delivery {delivery_id} has started no run: inputs.text" in request.body.decode()


def test_request_text_stays_text_and_credentials_are_not_stored(get_flow, shared_home):
    flow = get_flow("variables")
    body = {"text": "{{ 7 * 7 }} {% if %} ${1}", "secret": {"env": "HOOK_SECRET"}}
    headers = {"X-Team": "{{ run.id }}", "cookie": "session=cookie-value"}
    response = flow.post(body, headers=headers, params={"tag": ["a", "{{ b }}"], "key": SECRET})
    assert flow.wait_for_texts() == [[body, "{{ run.id }}", {"tag": ["a", "{{ b }}"]}]]
    assert flow.get_delivery(response)["headers"].keys().isdisjoint({"authorization", "cookie"})
    with closing(sqlite3.connect(shared_home / "store.db", timeout=60)) as connection:
        queries = (f"SELECT * FROM {table} WHERE flow = 'variables'" for table in ("deliveries", "runs"))
        stored_text = repr([connection.execute(query).fetchall() for query in queries])
    assert "x-team" in stored_text
    assert SECRET not in stored_text
    assert "cookie-value" not in stored_text


def test_url_part_in_input_invalid_unless_converted_to_text(get_flow):
    flow = get_flow("url-part")
    body = {"properties": {"Link": {"id": "a", "type": "url", "url": "https://example.test/"}}}
    delivery = flow.get_delivery(flow.post(body))
    assert (delivery["status"], "`| tojson`" in delivery["reason"]) == ("invalid", True)
    flow.post(body, params={"as_text": "1"})
    assert [json.loads(text) for text in flow.wait_for_texts()] == [body]


def test_file_input_accepts_only_content(get_flow, client):
    flow = get_flow("files")
    stored_file = client.add_file(b"private", "private.txt")
    for value in (str(flow.path), flow.path.name, stored_file):
        delivery = flow.get_delivery(flow.post({"text": value}))
        assert delivery["status"] == "invalid"
        assert "data URL" in delivery["reason"]
    flow.post({"text": "data:text/plain,hello"})
    (file,) = flow.wait_for_texts()
    assert client.read_file(file) == b"hello"


def test_bad_signatures_counted_in_one_row_and_use_no_allowance(get_flow, api_server):
    flow = get_flow("rejected")
    for index in range(50):
        assert_rejected(flow.post({"text": f"junk {index}"}, secret=OTHER_SECRET), 401)
    assert flow.post({"text": "authentic"}).status_code == 202
    response = flow.post({"text": "over the limit"})
    assert "rate_limit of 0.01 per second" in assert_rejected(response, 429)
    assert 1 <= int(response.headers["retry-after"]) <= 100
    assert flow.wait_for_texts() == ["authentic"]
    wait_until(lambda: sum(item["duplicate_count"] + 1 for item in flow.list_deliveries(status="rejected")) == 51)
    rejections = flow.list_deliveries(status="rejected")
    assert len(rejections) <= 3  # There are two reasons, and the hour may have changed.
    assert "the signature does not match" in rejections[0]["reason"]
    assert "rejected a request for the webhook rejected/hook: the signature" in api_server.stderr
    assert "not stored" in assert_rejected(api_server.http.post(f"/api/deliveries/{rejections[0]['id']}/replay"), 409)


def test_body_accepted_up_to_size_limit(get_flow):
    flow = get_flow("large")
    content = b'{"text": "large"}'.ljust(MAX_BODY_BYTES)
    assert flow.post(content).status_code == 202
    assert "10,000,000 bytes" in assert_rejected(flow.post(content + b" "), 413)
    assert_rejected(httpx.post(flow.url, content=iter([content, b" "])), 413)
    assert flow.wait_for_texts() == ["large"]


def test_unknown_path_and_wrong_method_rejected(api_server):
    for path in ("/hooks/token/missing", "/hooks/toke/hook"):
        assert assert_rejected(api_server.http.post(path), 404) == "there is no webhook at this path"
    assert_rejected(api_server.http.get("/hooks/token/hook"), 405)
    assert_rejected(api_server.http.post("/hooks/no-id/hook"), 401)  # It has the server's token.


def test_listed_secrets_both_accepted(get_flow):
    flow = get_flow("rotation")
    assert [flow.post({"text": ""}, secret=key).status_code for key in (SECRET, OTHER_SECRET, "")] == [202, 202, 401]


def test_missing_secret_and_api_key_lose_nothing_once_set(get_flow, api_server):
    flow = get_flow("no-secret")
    api_server.expect("/hooks/no-secret/hook rejects every request: the environment variable LATER_SECRET is not set")
    for token in ("Bearer", "Bearer None", f"Bearer {SECRET}"):
        assert "LATER_SECRET" not in assert_rejected(flow.post({}, headers={"authorization": token}), 503)
    keyless_flow = get_flow("no-key")
    response = keyless_flow.post({"text": "kept"})
    assert "LATER_API_KEY" in wait_until(lambda: keyless_flow.get_delivery(response)["reason"])
    assert keyless_flow.get_delivery(response)["status"] == "pending"
    assert "pending" in assert_rejected(api_server.http.post(f"/api/deliveries/{response.json()['id']}/replay"), 409)

    (api_server.directory / ".env").write_text(f"LATER_SECRET={SECRET}\nLATER_API_KEY=scripted-key\n")
    wait_until(lambda: flow.post({"text": "accepted"}).is_success)
    assert flow.wait_for_texts() == ["accepted"]
    assert [run["status"] for run in keyless_flow.wait_for_runs()] == ["completed"]
    assert keyless_flow.get_delivery(response)["reason"] is None


def test_run_waits_at_budget(get_flow):
    flow = get_flow("budget")
    flow.post({"text": "hello"})
    wait_until(lambda: [run["status"] for run in flow.list_runs()] == ["waiting"])


def test_backlog_bounded_by_concurrency_and_delays_no_other_flow(get_flow, effects_server, release_effects):
    flow = get_flow("bounded")
    for index in range(6):
        assert flow.post({"text": str(index)}).status_code == 202
    wait_until(lambda: len(effects_server.requests) == 2)
    other_flow = get_flow("waiting")
    for _ in range(3):  # A run that waits releases its slot.
        other_flow.post({"text": ""})
    wait_until(lambda: [run["status"] for run in other_flow.list_runs()] == ["waiting"] * 3)
    wait_until(lambda: [status for status, _ in list_outcomes(flow)] == ["started"] * 2 + ["pending"] * 4)
    release_effects.set()
    assert len(flow.wait_for_runs()) == len(effects_server.requests) == 6


def test_replay_uses_present_flow_and_claims_id(get_flow, api_server):
    flow = get_flow("replayed")
    body = {"id": 1, "message": "hello"}
    original_id = flow.post(body).json()["id"]
    flow.edit_trigger(inputs={"text": "{{ body.message }}"})
    url = f"/api/deliveries/{original_id}/replay"
    replay_ids = {api_server.http.post(url, headers={"idempotency-key": "click"}).json()["id"] for _ in range(2)}
    assert flow.wait_for_texts() == ["hello"]
    original, replay = flow.list_deliveries(trigger="hook")
    assert replay_ids == {replay["id"]} == {original["replayed_by"]}
    assert (original["status"], replay["replay_of"]) == ("invalid", original_id)
    assert flow.post(body).json() == {"id": replay["id"], "status": "duplicate"}

    actions = api_server.http.get("/api/actions", params={"flow": "replayed"}).json()["actions"]
    assert [(action["kind"], action["target"]) for action in actions] == [("replay_delivery", original_id)]

    command = run_cli("deliveries", "replay", replay["id"], "--json")
    assert (command.status, command.json[0]["replay_of"]) == (0, replay["id"])
    assert flow.wait_for_texts() == ["hello", "hello"]


def test_invalid_edit_keeps_last_valid_version(get_flow, client):
    flow = get_flow("broken")
    flow.path.write_text(flow.path.read_text().replace("body.text", "bdy.text"))
    wait_until(lambda: any("unknown name 'bdy'" in (webhook.error or "") for webhook in client.webhooks()))
    flow.post({"text": "still served"})
    assert flow.wait_for_texts() == ["still served"]


def test_duplicate_after_prune_starts_no_run(get_flow, client):
    flow = get_flow("pruned")
    for body in ({"text": "old"}, {"text": 5}, {"text": "latest"}):
        flow.post(body, event_id="a")
        flow.wait_for_runs()
    assert client.prune(timedelta(0), flow="pruned").runs == 1  # A trigger's latest completed run is kept.
    assert flow.post({"text": "old"}).json()["status"] == "duplicate"
    assert flow.post({"text": 5}, event_id="a").json()["status"] == "invalid"
    assert list_outcomes(flow) == [("started", 0), ("invalid", 0)]


def test_token_for_other_flow_sees_no_delivery(get_flow, api_server, client):
    delivery_id = get_flow("invalid").post({}).json()["id"]
    token = client.create_token("webhooks-of-one-flow", "operator", flows=["large"]).token
    with httpx.Client(base_url=api_server.url, headers={"authorization": f"Bearer {token}"}) as http:
        assert [webhook["path"] for webhook in http.get("/api/webhooks").json()] == ["/hooks/large/hook"]
        assert delivery_id not in http.get("/api/deliveries").text
        assert http.get("/api/deliveries", params={"flow": "invalid"}).json()["deliveries"] == []
        assert_rejected(http.get(f"/api/deliveries/{delivery_id}"), 404)
        assert_rejected(http.post(f"/api/deliveries/{delivery_id}/replay"), 404)


def test_deliveries_listed_and_shown_in_every_interface(get_flow, api_server, client):
    flow = get_flow("listed")
    ids = [flow.post(body).json()["id"] for body in ({"text": ""}, b"\x1b[2J", {"text": "a"})]
    (run,) = flow.wait_for_runs()
    page = api_server.http.get("/api/deliveries", params={"flow": "listed", "limit": 2}).json()
    assert ([delivery["id"] for delivery in page["deliveries"]], page["next"]) == ([ids[2], ids[1]], ids[1])
    assert [delivery.id for delivery in client.deliveries(flow="listed", before=page["next"])] == [ids[0]]
    assert client.deliveries(flow="listed", trigger="other") == []
    assert client.delivery(ids[1]).body == "\x1b[2J"
    with pytest.raises(perdure.NotFound, match="there is no delivery"):
        client.delivery("missing")
    with pytest.raises(perdure.UsageError, match="did you mean 'invalid'"):
        client.deliveries(status="invalide")

    table = run_cli("deliveries", "--flow-name", "listed").stdout.splitlines()
    assert [line.split()[2] for line in table] == ["STATUS", "started", "invalid", "filtered"]
    assert table[1].endswith(run["id"])
    assert "Reason       the body is not valid JSON" in run_cli("deliveries", "show", ids[1]).stdout
