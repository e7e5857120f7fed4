"""The parsing of a webhook's body, and the removal of its credentials."""

import gzip
import json
from urllib.parse import urlencode

import pytest

from perdure.webhooks.requests import MAX_FORM_FIELDS, MAX_JSON_VALUES, WebhookRequest

FORM = {"content-type": "application/x-www-form-urlencoded; charset=UTF-8"}


@pytest.mark.parametrize(
    ("headers", "content", "expected"),
    [
        ({}, b'{"a": 12345678901234567890123}', {"a": 12345678901234567890123}),
        ({"content-type": "text/plain"}, b"\xef\xbb\xbf[1]\r\n", [1]),
        ({}, rb'"\ud83d"', "\ufffd"),
        ({}, b" \n", None),
        ({"content-type": "text/plain; charset=utf-8"}, "[alert] café\n".encode(), "[alert] café\n"),
        ({"content-type": "text/plain"}, b"42", "42"),
        ({"content-type": "application/atom+xml"}, b"<feed/>", "<feed/>"),
        (FORM, b"a=1&", {"a": "1"}),
        (FORM, b'{"a": "b=c&d"}', {"a": "b=c&d"}),
        (FORM, b"text=caf%C3%A9+au+lait&empty=&tag=a&tag=b", {"text": "café au lait", "empty": "", "tag": ["a", "b"]}),
        (FORM, b"payload=%7B%7D", {"payload": "{}"}),
    ],
)
def test_body_parsed(headers, content, expected):
    assert WebhookRequest(headers, {}, content).parse_body() == expected


def test_separators_in_strings_do_not_count_as_values():
    body = ['\\",[{' * MAX_JSON_VALUES, *[0] * (MAX_JSON_VALUES - 1)]
    assert WebhookRequest({}, {}, json.dumps(body).encode()).parse_body() == body


def test_payload_field_parsed_as_json():
    request = WebhookRequest(FORM, {}, urlencode({"payload": '{"title": "a&b + é"}'}).encode())
    assert request.parse_body(has_payload_field=True) == {"title": "a&b + é"}
    with pytest.raises(ValueError, match="the form field `payload` is not valid JSON"):
        WebhookRequest(FORM, {}, b"payload=%7B").parse_body(has_payload_field=True)


@pytest.mark.parametrize(
    ("headers", "content", "expected"),
    [
        ({}, b'{"a": ', "not valid JSON"),
        ({}, b'{"a": NaN}', "not valid JSON"),
        ({}, '{"a": "é"}'.encode("latin-1"), "UTF-8"),
        ({}, '{"a": 1}'.encode("utf-16"), "UTF-8"),
        ({}, b"[" * 100_000, "recursion limit"),
        ({}, b"9" * 100_000, "out of range"),
        ({"content-encoding": "gzip"}, gzip.compress(b"{}"), "uncompressed"),
        ({"content-type": "text/csv"}, b"caf\xe9", "not UTF-8 text: byte 3"),
        ({}, b"[" + b"0," * MAX_JSON_VALUES + b"0]", "250,000 JSON values"),
        ({}, b"[" + b'"",' * 3 * MAX_JSON_VALUES + b"0]", "250,000 JSON values"),
        ({}, b'"' + rb"\"," * 2 * MAX_JSON_VALUES, "EOF while parsing a string"),
        (FORM, b"plain text", "neither JSON nor"),
        (FORM, b"a=%E9", "UTF-8 form"),
        (FORM, b"&".join([b"a=1"] * (MAX_FORM_FIELDS + 1)), "10,000 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_body_error_names_cause(headers, content, expected):
    with pytest.raises(ValueError, match=expected):
        WebhookRequest(headers, {}, content).parse_body()


def test_credentials_removed_by_header_name_and_by_value():
    kept_headers = {"idempotency-key": "1", "x-github-event": "push", "x-author": "me", "x-slack-retry-num": "1"}
    names = [
        "authorization",
        "proxy-authorization",
        "cookie",
        "x-hub-signature",
        "x-api-key",
        "cf-access-jwt-assertion",
    ]
    headers = {**kept_headers, **dict.fromkeys(names, "value"), "x-original-url": "/?key=long-secret"}
    request = WebhookRequest(headers, {"key": ["a", "long-secret"], "short": "me!", "page": "me!!"}, b"")
    sanitized = request.remove_credentials(["long-secret", "me!"])
    assert (sanitized.headers, sanitized.query) == (kept_headers, {"page": "me!!"})
