"""Signature verification, against each sender's published example and an independent signer."""

import random
import time

import pytest
import standardwebhooks.webhooks

from perdure.webhooks.requests import WebhookRequest
from perdure.webhooks.schemes import SCHEMES, SignatureError
from support.webhook_senders import OTHER_SECRET, SCHEME_NAMES, SECRET, sign_request

CONTENT = '{"text": "café"}'.encode()
SIGNED_SCHEME_NAMES = ("standard", "github", "stripe", "slack")
TIMESTAMPED_SCHEME_NAMES = ("standard", "stripe", "slack")
STANDARD_EXAMPLE_SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
SLACK_EXAMPLE_BODY = (
    b"token=xyzz0WbapA4vBCDEFasx0q6G&team_id=T1DC2JH3J&team_domain=testteamnow&channel_id=G8PSS9T3V&channel_name=foobar"
    b"&user_id=U2CERLKJA&user_name=roadrunner&command=%2Fwebhook-collect&text=&response_url=https%3A%2F%2Fhooks.slack.com"
    b"%2Fcommands%2FT1DC2JH3J%2F397700885554%2F96rGlfmibIGlgcZRskXaIFfN"
    b"&trigger_id=398738663015.47445629121.803a0bc887a14d10d2c447fce8b6703c"
)


def find_error(scheme, headers, content=CONTENT, secrets=(SECRET,)):
    try:
        SCHEMES[scheme].verify(WebhookRequest(headers, {}, content), secrets)
    except SignatureError as error:
        return str(error)
    return None


def test_github_published_example_accepted():
    headers = {"x-hub-signature-256": "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"}
    assert find_error("github", headers, b"Hello, World!", ["It's a Secret to Everybody"]) is None


def test_slack_published_example_accepted(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1531420618)
    headers = {
        "x-slack-request-timestamp": "1531420618",
        "x-slack-signature": "v0=a2114d57b48eac39b9ad189dd8316235a7b4a8d21a10bd27519666489c69b503",
    }
    assert find_error("slack", headers, SLACK_EXAMPLE_BODY, ["8f742231b10e8888abcd99yyyzzz85a5"]) is None


@pytest.mark.parametrize("prefix", ["webhook", "svix"])
def test_standard_published_example_accepted(monkeypatch, prefix):
    class FrozenDatetime(standardwebhooks.webhooks.datetime):
        @classmethod
        def now(cls, tz=None):
            return cls.fromtimestamp(time.time(), tz)

    monkeypatch.setattr(time, "time", lambda: 1614265330)
    monkeypatch.setattr(standardwebhooks.webhooks, "datetime", FrozenDatetime)
    headers = {
        f"{prefix}-id": "msg_p5jXN8AQM9LWM0D4loKWxJek",
        f"{prefix}-timestamp": "1614265330",
        f"{prefix}-signature": "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE=",
    }
    assert find_error("standard", headers, b'{"test": 2432232314}', [STANDARD_EXAMPLE_SECRET]) is None
    assert SCHEMES["standard"].get_event_id(WebhookRequest(headers, {}, b""), None) == "msg_p5jXN8AQM9LWM0D4loKWxJek"


def test_standard_published_challenge_answered_with_newest_secret():
    request = WebhookRequest({"webhook-challenge": "0njH7N3kV5eXPB+/eh+eoA2Ahvz2JgNp0iC/BLOl6yM="}, {}, b"")
    response = SCHEMES["standard"].answer_probe(request, [STANDARD_EXAMPLE_SECRET, SECRET])
    assert response.headers == {"webhook-challenge-response": "v1,2WoO4Z1kjgoudcvk4PX/8LDD6FNJDEUHMtYqZpNx/FA="}


@pytest.mark.parametrize("scheme", SCHEME_NAMES)
def test_signature_with_any_listed_secret_accepted_and_other_rejected(scheme):
    headers = sign_request(scheme, CONTENT)
    assert find_error(scheme, headers, secrets=[OTHER_SECRET, SECRET]) is None
    assert "does not match" in find_error(scheme, headers, secrets=[OTHER_SECRET])
    assert "header is missing" in find_error(scheme, {})


@pytest.mark.parametrize("scheme", SIGNED_SCHEME_NAMES)
def test_signature_covers_raw_bytes(scheme):
    assert find_error(scheme, sign_request(scheme, b"\xff\xfe"), b"\xff\xfe") is None
    assert "does not match" in find_error(scheme, sign_request(scheme, CONTENT), CONTENT + b"\n")


@pytest.mark.parametrize("scheme", TIMESTAMPED_SCHEME_NAMES)
@pytest.mark.parametrize(("offset_seconds", "is_accepted"), [(-200, True), (200, True), (-400, False), (400, False)])
def test_timestamp_accepted_only_within_tolerance(scheme, offset_seconds, is_accepted):
    error = find_error(scheme, sign_request(scheme, CONTENT, timestamp=int(time.time()) + offset_seconds))
    assert error is None if is_accepted else "300 s from the server's clock" in error


def test_several_signatures_during_rotation_accepted():
    timestamp = int(time.time())
    old, new = (
        sign_request("standard", CONTENT, event_id="a", timestamp=timestamp, secret=s) for s in (OTHER_SECRET, SECRET)
    )
    signatures = f"{old['webhook-signature']} v1a,AAAA {new['webhook-signature']}"
    assert find_error("standard", new | {"webhook-signature": signatures}) is None

    old, new = (sign_request("stripe", CONTENT, timestamp=timestamp, secret=s) for s in (OTHER_SECRET, SECRET))
    new_signature = new["stripe-signature"].rpartition("=")[2]
    assert find_error("stripe", {"stripe-signature": f"{old['stripe-signature']},v1={new_signature},v0=00"}) is None
    assert find_error("stripe", {"stripe-signature": f"{old['stripe-signature']},v0={new_signature}"})


def test_standard_id_not_covered_by_signature_rejected():
    headers = sign_request("standard", CONTENT, event_id="first")
    svix_headers = {name.replace("webhook", "svix"): value for name, value in headers.items()}
    assert find_error("standard", headers | {"webhook-id": "second"})
    assert find_error("standard", svix_headers | {"webhook-id": "second"})


@pytest.mark.parametrize("secret", ["whsec_", "!!!!", "a", "sécret", "whpk_" + SECRET.removeprefix("whsec_")])
def test_standard_unusable_secret_reported(secret):
    assert "whsec_" in SCHEMES["standard"].validate_secret(secret)


@pytest.mark.parametrize("scheme", SIGNED_SCHEME_NAMES)
def test_corrupted_header_rejected_with_few_distinct_messages(scheme):
    generator = random.Random(1)
    errors = set()
    for _ in range(500):
        headers = sign_request(scheme, CONTENT)
        headers.pop("x-github-delivery", None)
        name = generator.choice(sorted(headers))
        index = generator.randrange(len(headers[name]))
        replacement = generator.choice(["é", "\xff", "=,=", "9" * 5000, "-", "²", "nan"])
        corrupted = headers[name][:index] + replacement + headers[name][index + 1 :]
        errors.add(find_error(scheme, headers | {name: corrupted}))
    assert None not in errors
    assert len(errors) <= 3
