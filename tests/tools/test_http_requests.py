"""Sending HTTP requests, and building their URLs."""

import asyncio
import gzip
import json
import socket
from urllib.parse import parse_qsl, unquote

import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from perdure_activities.tools.http_requests import client
from perdure_activities.tools.http_requests.client import close_clients, send_request
from perdure_activities.tools.http_requests.url_builder import build_url
from perdure_flow.errors import StepError
from support.web_server import run_web_server


def send_sync(method, url, request_count=1, **options):
    async def main():
        try:
            results = [await send_request(method, url, **options) for _ in range(request_count)]
            return results[-1]
        finally:
            await close_clients()

    return asyncio.run(main())


def format_url(template, *values):
    first, *following_texts = template.split("{}")
    pairs = (((value, True), (text, False)) for value, text in zip(values, following_texts, strict=True))
    return build_url([(first, False), *(segment for pair in pairs for segment in pair)])


def test_request_has_query_headers_json_and_idempotency_key():
    with run_web_server() as server:
        query = {"q": "a&b=c", "tag": [1, True], "none": None}
        result = send_sync(
            "post", f"{server.url}/x?k=1", query=query, headers={"X-A": "Zoë"}, json_body=[1], idempotency_key="key"
        )
    [request] = server.requests
    assert (request.method, request.path) == ("POST", "/x?k=1&q=a%26b%3Dc&tag=1&tag=true")
    assert request.headers["X-A"].encode("latin-1").decode() == "Zoë"
    assert (request.headers["Idempotency-Key"], json.loads(request.body)) == ("key", [1])
    assert (result.status, result.data, result.text) == (200, {"ok": True}, '{"ok": true}')


@pytest.mark.parametrize(
    ("status", "error_type", "retryable"),
    [(404, "http", False), (401, "auth", False), (429, "rate_limit", True), (503, "unavailable", True)],
)
def test_error_status_classification(status, error_type, retryable):
    with run_web_server(lambda _: (status, {"Retry-After": "7"}, b"why")) as server:
        with pytest.raises(StepError, match=f"returned HTTP {status}: why") as caught:
            send_sync("GET", f"{server.url}/?token=hidden")
        assert send_sync("GET", server.url, ok_status=[status]).data is None
    assert (caught.value.type, caught.value.retryable, caught.value.retry_after_seconds) == (error_type, retryable, 7)
    assert "hidden" not in caught.value.message


def test_header_with_line_break_rejected():
    with run_web_server() as server, pytest.raises(StepError, match="X-A contains a line break"):
        send_sync("GET", server.url, headers={"X-A": "a\r\nX-B: b"})
    assert server.requests == []


def test_custom_headers_dropped_on_cross_origin_redirect():
    with run_web_server() as other_server:
        with run_web_server(
            lambda request: (307, {"Location": other_server.url if request.path == "/b" else "/b"}, b"")
        ) as server:
            assert send_sync("POST", server.url, headers={"X-Key": "k"}, body="hello").status == 200
        assert [request.headers["X-Key"] for request in server.requests + other_server.requests] == ["k", "k", None]
    assert other_server.requests[0].body == b"hello"


def test_moved_post_and_redirect_loop_fail():
    with run_web_server(lambda _: (301, {"Location": "/new"}, b"")) as server:
        with pytest.raises(StepError, match="has moved"):
            send_sync("POST", server.url, body="x")
        with pytest.raises(StepError, match="more than 10 times"):
            send_sync("GET", server.url)


def test_connection_reused_without_cookies():
    with run_web_server(lambda request: (302, {"Location": "/b", "Set-Cookie": "a=1"}, b"")) as server:
        send_sync("GET", server.url, request_count=2, ok_status=[302])
    first, second = server.requests
    assert (second.peer, second.headers["Cookie"]) == (first.peer, None)


def test_size_limit_applies_to_decompressed_body(monkeypatch):
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 2**20)
    compressed = gzip.compress(b"0" * 2**21)
    with (
        run_web_server(lambda _: (200, {"Content-Encoding": "gzip"}, compressed)) as server,
        pytest.raises(StepError, match="1 MB"),
    ):
        send_sync("GET", server.url)


TRUNCATED = {"Content-Length": 100, "Connection": "close"}


@pytest.mark.parametrize(
    ("responses", "expected"),
    [
        ([None], True),
        ([(200, TRUNCATED, b"part")], True),
        ([(200, {}, b"x" * 2000)], True),
        ([(200, {"Content-Encoding": "gzip"}, b"not gzip")], True),
        ([(502, {}, b"")], True),
        ([(504, {}, b"")], True),
        ([(303, {"Location": "/result"}, b""), (404, {}, b"")], True),
        ([(302, {"Location": "{closed}"}, b"")], True),
        ([(307, {"Location": "/other"}, b""), None], True),
        ([(307, {"Location": "{closed}"}, b"")], False),
        ([(308, {"Location": "/other"}, b""), (400, {}, b"")], False),
        ([(301, {"Location": "/other"}, b"")], False),
        ([(400, TRUNCATED, b"part")], False),
        ([(429, {}, b"")], False),
        ([(500, {}, b"")], False),
        ([(503, {}, b"x" * 2000)], False),
    ],
)
def test_failed_post_uncertain_only_if_possibly_processed(responses, expected, closed_url, monkeypatch):
    monkeypatch.setattr(client, "MAX_RESPONSE_BYTES", 1000)
    remaining = iter(responses)

    def respond(request):
        response = next(remaining)
        if response and response[1].get("Location") == "{closed}":
            return response[0], {"Location": closed_url}, b""
        return response

    with run_web_server(respond) as server, pytest.raises(StepError) as caught:
        send_sync("POST", server.url, body="x")
    assert caught.value.uncertain is expected


@pytest.fixture
def closed_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound_socket.getsockname()[1]}/"


def test_unsent_post_not_uncertain(closed_url):
    with run_web_server() as server:
        for url in (closed_url, server.url.replace("http:", "https:")):
            with pytest.raises(StepError) as caught:
                send_sync("POST", url, body="x")
            assert (caught.value.type, caught.value.uncertain) == ("unavailable", False)


def test_success_outside_ok_status_uncertain():
    with run_web_server() as server, pytest.raises(StepError, match="returned HTTP 200") as caught:
        send_sync("POST", server.url, body="x", ok_status=[201])
    assert caught.value.uncertain


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1).filter(lambda text: text not in (".", "..")))
@example("../../a?b=c#d\r\n%2e%2e@x")
def test_url_value_confined_to_its_component(value):
    url = httpx.URL(format_url("{}/users/{}/posts?q={}&n=1", "https://shop.test/v1/", value, value))
    segments = [unquote(segment) for segment in url.raw_path.decode().partition("?")[0].split("/")]
    assert (url.host, segments, url.fragment) == ("shop.test", ["", "v1", "users", value, "posts"], "")
    assert parse_qsl(url.query.decode()) == [("q", value), ("n", "1")]


@pytest.mark.parametrize(
    ("template", "values", "expected"),
    [
        (" {}\n", ["https://a.test/x?y=1#z"], "https://a.test/x?y=1#z"),
        ("https://{}.a.test/", ["eu-1"], "https://eu-1.a.test/"),
        ("http://{}:{}/x", ["a.test", "8080"], "http://a.test:8080/x"),
        ("https://a.test/?q={}", [""], "https://a.test/?q="),
    ],
)
def test_url_values_substituted(template, values, expected):
    assert format_url(template, *values) == expected


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("https://a.test/x/{}/y", [".."]),
        ("https://a.test/x/{}{}", [".", "."]),
        ("https://a.test/x/{}", [""]),
        ("https://a.test{}", [".b.test"]),
        ("{}{}", ["https://a.test", "@b.test"]),
        ("https://{}.a.test/", ["b.test/"]),
        ("https://a.test:{}/", ["1@b.test"]),
        ("{}/x", ["https://a.test/?"]),
        ("{}", ["file:///x"]),
    ],
)
def test_url_value_changing_target_rejected(template, values):
    with pytest.raises(StepError) as caught:
        format_url(template, *values)
    assert caught.value.type == "invalid_input"
