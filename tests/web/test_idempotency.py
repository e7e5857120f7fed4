"""A client's retry attaches to the work that its first attempt started."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from support.api_server import ApiServer, assert_rejected
from support.effects import create_note_node, read_notes
from support.flows import wait_until
from support.model_server import ScriptedResponse

CHARGE_FLOW = f"""
    inputs: {{message: {{type: string}}}}
    nodes:
      charge: {create_note_node("{{ inputs.message }}")}
      say: {{type: llm, model: lab, history: use, prompt: "{{{{ inputs.message }}}}", after: charge, retries: 0}}
    outputs: {{reply: "{{{{ say.text }}}}"}}
"""


@pytest.fixture
def message():
    return uuid.uuid4().hex


@pytest.fixture
def count_charges(add_flow, api_server, message):
    add_flow("charge.yaml", CHARGE_FLOW)
    return lambda: read_notes(api_server.directory).count(message)


def build_chat_body(message, **fields):
    return {"model": "charge", "messages": [{"role": "user", "content": message}], **fields}


def post_attempt(http, path, body, retry_count, **options):
    return http.post(path, json=body, headers={"x-stainless-retry-count": str(retry_count)}, **options)


def create_client(served, on_retry, **options):
    """Return an OpenAI client that calls `on_retry` before it sends each retry."""

    def inspect_request(request):
        if request.headers["x-stainless-retry-count"] != "0":
            on_retry()

    http_client = openai.DefaultHttpxClient(event_hooks={"request": [inspect_request]})
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=served.token, http_client=http_client, **options)


def test_retry_after_client_timeout_attaches_to_first_run(api_server, model_server, message, count_charges):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("first", resume_event=resume_event), "second")
    with create_client(api_server, resume_event.set, timeout=0.5, max_retries=20) as client:
        first = client.chat.completions.create(**build_chat_body(message))
        assert (first.choices[0].message.content, count_charges()) == ("first", 1)
        second = client.chat.completions.create(**build_chat_body(message), timeout=60)
    assert (second.choices[0].message.content, count_charges()) == ("second", 2)


@pytest.mark.parametrize("stop_method", ["stop", "kill"])
def test_retry_attaches_after_server_restart(tmp_path, write_flow, model, message, stop_method):
    write_flow(CHARGE_FLOW)
    model.script(ScriptedResponse("never", resume_event=threading.Event()))
    restarted = threading.Event()
    with (
        ApiServer(tmp_path) as first,
        create_client(first, lambda: restarted.wait(120), max_retries=1) as client,
        ThreadPoolExecutor() as pool,
    ):
        completion = pool.submit(client.chat.completions.create, **build_chat_body(message, model="flow"))
        model.wait(1)
        getattr(first, stop_method)()
        with ApiServer(tmp_path, "--port", urlsplit(first.url).port):
            restarted.set()
            assert completion.result().choices[0].message.content == message
    assert read_notes(tmp_path) == [message]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [200, 401])
def test_retry_after_lost_response_gets_same_result(http, model_server, message, count_charges, stream, status):
    model_server.script(ScriptedResponse("the reply", status=status))
    body = build_chat_body(message, stream=stream)
    first, retry = (post_attempt(http, "/v1/chat/completions", body, count) for count in (0, 1))
    assert (retry.status_code, retry.headers["x-request-id"]) == (first.status_code, first.headers["x-request-id"])
    assert ("the reply" if status == 200 else "failed at say") in retry.text
    assert (count_charges(), len(model_server.requests)) == (1, 1)


def test_overlapping_identical_requests_keep_separate_runs(http, model_server, message, count_charges):
    resume_event = threading.Event()
    model_server.script(
        "answered",
        ScriptedResponse("one", resume_event=resume_event),
        ScriptedResponse("two", resume_event=resume_event),
    )
    body = build_chat_body(message, stream=True)
    post_attempt(http, "/v1/chat/completions", body, 0)
    run_ids = set()
    for _ in range(2):
        with http.stream("POST", "/v1/chat/completions", json=body, headers={"x-stainless-retry-count": "0"}) as stream:
            run_ids.add(stream.headers["x-request-id"])
    resume_event.set()
    assert {post_attempt(http, "/v1/chat/completions", body, 1).headers["x-request-id"] for _ in range(2)} == run_ids
    assert count_charges() == 3


def test_retry_without_earlier_attempt_starts_run(http, message, count_charges):
    body = {"flow": "charge", "inputs": {"message": message}}
    assert post_attempt(http, "/api/runs?wait=true", body, 1).status_code == 201
    assert post_attempt(http, "/api/runs?wait=true", body, 1).status_code == 201
    assert post_attempt(http, "/api/runs?wait=true", body, 3).status_code == 201
    assert count_charges() == 3


def test_idle_stream_sends_keep_alive_comments(http, model_server, message, count_charges):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("late", resume_event=resume_event))
    with http.stream("POST", "/v1/chat/completions", json=build_chat_body(message, stream=True)) as stream:
        lines = stream.iter_lines()
        assert ": keep-alive" in lines
        resume_event.set()
        assert "data: [DONE]" in lines


@pytest.mark.parametrize("route", ["completions", "runs", "rerun", "batches"])
def test_idempotency_key_starts_work_once(api_server, http, message, count_charges, route):
    inputs = {"message": message}
    path, body = {
        "completions": ("/v1/chat/completions", build_chat_body(message)),
        "runs": ("/api/runs", {"flow": "charge", "inputs": inputs}),
        "rerun": ("/api/runs/{}/rerun", {"inputs": inputs}),
        "batches": ("/api/batches", {"flow": "charge", "rows": [inputs]}),
    }[route]
    if route == "rerun":
        path = path.format(api_server.run("charge", {"message": "origin"})["id"])

    def post(key):
        response = http.post(path, params={"wait": True}, json=body, headers={"Idempotency-Key": key})
        assert response.is_success, response.text
        return response.json()["id"]

    with ThreadPoolExecutor() as pool:
        ids = {*pool.map(post, [message] * 4), post(message)}
    assert (len(ids), count_charges()) == (1, 1)
    assert post(f"{message}-other") not in ids
    assert count_charges() == 2


def test_idempotency_key_binds_to_first_accepted_request(http, message):
    def post(inputs):
        return http.post("/api/runs?wait=true", json={"flow": "echo", "inputs": inputs}, headers=headers)

    headers = {"Idempotency-Key": message}
    assert_rejected(post({}), 422, "inputs.text")
    assert post({"text": "a", "extra": 1}).status_code == 201
    assert post({"extra": 1, "text": "a"}).status_code == 200
    assert "another path or body" in assert_rejected(post({"text": "b"}), 422, "Idempotency-Key")


def test_retried_approval_does_not_answer_next_request(api_server, http, add_flow, message):
    add_flow("twice.yaml", "nodes: {one: {type: approval, message: a}, two: {type: approval, message: b, after: one}}")
    path = f"/api/runs/{api_server.run('twice')['id']}/approve?wait=true"
    for _ in range(2):
        record = http.post(path, headers={"Idempotency-Key": message}).json()
        assert [request["node"] for request in record["requests"]] == ["two"]


def test_retried_batch_retry_runs_failed_rows_once(http, model_server, message):
    model_server.script(ScriptedResponse(finish="content_filter"), ScriptedResponse(finish="content_filter"))
    batch = http.post("/api/batches?wait=true", json={"flow": "echo", "rows": [{"text": message}]}).json()
    for _ in range(2):
        response = http.post(f"/api/batches/{batch['id']}/retry?wait=true", headers={"Idempotency-Key": message})
        assert response.json()["failed"] == 1
    assert len(model_server.requests) == 2


def test_retried_optimisation_makes_no_new_model_call(http, model_server, message):
    resume_event = threading.Event()
    model_server.script(
        ScriptedResponse('{"prompt": "Please: {{ inputs.text }}", "notes": "Politer."}', resume_event=resume_event)
    )
    options = {
        "url": "/api/prompts/flows/echo/say.prompt/optimise",
        "json": {},
        "headers": {"Idempotency-Key": message},
    }
    with pytest.raises(httpx.ReadTimeout):
        http.post(**options, timeout=httpx.Timeout(60, read=0.2))
    wait_until(lambda: model_server.requests)
    resume_event.set()
    assert "Please: " in http.post(**options).text
    assert len(model_server.requests) == 1
