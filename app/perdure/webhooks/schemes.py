"""The signature schemes: how each kind of sender signs a request, identifies an event and tests an endpoint."""

import hmac
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, override

from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from perdure.webhooks.requests import WebhookRequest
from perdure_flow.definition.webhook_trigger import SignatureScheme

TIMESTAMP_TOLERANCE_SECONDS = 300
"""The tolerance of the libraries of Standard Webhooks, Stripe and Slack."""
_TIMESTAMP = re.compile(r"[0-9]{1,15}")
_MISMATCH_MESSAGE = "the signature does not match the body and the secret"
_MAX_SSL_CHECK_BYTES = 1000


class SignatureError(Exception):
    """A request is not authentic. The message contains nothing from the request, so there are few distinct ones."""


@dataclass(frozen=True)
class Acknowledgement:
    """The 2xx response to a request."""

    status_code: int
    body: dict[str, Any] | None = None
    headers: dict[str, str] = field(default_factory=dict)


class Scheme(ABC):
    has_payload_field = False
    """Whether the sender can send its JSON in the form field `payload`."""
    requires_empty_response = False
    """Whether the sender needs status 200 and no body."""

    @abstractmethod
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        """Raise SignatureError unless `request` is signed with one of `secrets`."""

    @abstractmethod
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        """Return the id that stays the same when the sender retries, or None if every request is a new event."""

    def validate_secret(self, secret: str) -> str | None:
        """Return an error message if `secret` cannot be a secret of this scheme."""
        return None

    def answer_probe(self, request: WebhookRequest, secrets: Sequence[str]) -> Acknowledgement | None:
        """Return the response if `request` is a test of the endpoint that needs no signature."""
        return None

    def answer_handshake(self, request: WebhookRequest, body: Any) -> Acknowledgement | None:
        """Return the response if the verified `request` is a test of the endpoint, and not an event."""
        return None


class StandardScheme(Scheme):
    """Standard Webhooks with a symmetric key. Svix sends the same headers with its own prefix."""

    @override
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        prefix = self._get_header_prefix(request)
        headers = {f"webhook-{name}": _get_header(request, prefix + name) for name in ("signature", "id", "timestamp")}
        _check_timestamp(headers["webhook-timestamp"])
        for secret in secrets:
            try:
                Webhook(secret).verify(request.content, headers, json_parse=False)
            except WebhookVerificationError:
                continue
            return
        raise SignatureError(_MISMATCH_MESSAGE)

    @override
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        return request.headers.get(f"{self._get_header_prefix(request)}id")

    @override
    def validate_secret(self, secret: str) -> str | None:
        # A public key is no secret, so it must never become the key of an HMAC.
        if secret.startswith(("whpk_", "whsk_")):
            return "is an asymmetric key, but only `whsec_` secrets are supported"
        try:
            Webhook(secret)
        except ValueError, EmptyWebhookSecretError:
            return "is not `whsec_` followed by Base64"
        return None

    @override
    def answer_probe(self, request: WebhookRequest, secrets: Sequence[str]) -> Acknowledgement | None:
        if not (challenge := request.headers.get("webhook-challenge")):
            return None
        response = Webhook(secrets[0]).endpoint_verification_response(challenge)
        return Acknowledgement(204, headers={"webhook-challenge-response": response})

    def _get_header_prefix(self, request: WebhookRequest) -> str:
        # The id that was verified must be the one that identifies the event, so the id headers decide.
        return "svix-" if "svix-id" in request.headers and "webhook-id" not in request.headers else "webhook-"


class GitHubScheme(Scheme):
    has_payload_field = True

    @override
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        signature = _get_header(request, "x-hub-signature-256")
        _check_match([signature], (f"sha256={_compute_hmac(secret, '', request)}" for secret in secrets))

    @override
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        # The header is not signed. But the body has no id, and separate events can have identical bodies.
        return request.headers.get("x-github-delivery") or request.content_digest

    @override
    def answer_handshake(self, request: WebhookRequest, body: Any) -> Acknowledgement | None:
        return (
            Acknowledgement(200, {"status": "handshake"}) if request.headers.get("x-github-event") == "ping" else None
        )


class StripeScheme(Scheme):
    @override
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        items = [item.strip().partition("=") for item in _get_header(request, "stripe-signature").split(",")]
        timestamp = next((value for name, _, value in items if name == "t"), "")
        _check_timestamp(timestamp)
        signatures = [value for name, _, value in items if name == "v1"]
        _check_match(signatures, (_compute_hmac(secret, f"{timestamp}.", request) for secret in secrets))

    @override
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        return _get_text_field(body, "id") or request.content_digest


class SlackScheme(Scheme):
    has_payload_field = True
    requires_empty_response = True  # Slack shows the response to a slash command in the channel.

    @override
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        signature = _get_header(request, "x-slack-signature")
        timestamp = _get_header(request, "x-slack-request-timestamp")
        _check_timestamp(timestamp)
        _check_match([signature], (f"v0={_compute_hmac(secret, f'v0:{timestamp}:', request)}" for secret in secrets))

    @override
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        # A command or an interaction has no `event_id`, but its `trigger_id` makes its body unique.
        return _get_text_field(body, "event_id") or request.content_digest

    @override
    def answer_probe(self, request: WebhookRequest, secrets: Sequence[str]) -> Acknowledgement | None:
        content = request.content
        is_ssl_check = len(content) <= _MAX_SSL_CHECK_BYTES and b"ssl_check=1" in content.split(b"&")
        return Acknowledgement(200) if is_ssl_check and not content.startswith(b"{") else None

    @override
    def answer_handshake(self, request: WebhookRequest, body: Any) -> Acknowledgement | None:
        if _get_text_field(body, "type") != "url_verification":
            return None
        return Acknowledgement(200, {"challenge": _get_text_field(body, "challenge")})


class TokenScheme(Scheme):
    @override
    def verify(self, request: WebhookRequest, secrets: Sequence[str]) -> None:
        scheme, _, token = _get_header(request, "authorization").partition(" ")
        if scheme.lower() != "bearer":
            raise SignatureError("the authorization header is not `Bearer TOKEN`")
        expected_tokens = (secret.strip() for secret in secrets)
        _check_match([token.strip()], expected_tokens, "the bearer token does not match the secret")

    @override
    def get_event_id(self, request: WebhookRequest, body: Any) -> str | None:
        return request.headers.get("idempotency-key") or None


SCHEMES: dict[SignatureScheme, Scheme] = {
    "standard": StandardScheme(),
    "github": GitHubScheme(),
    "stripe": StripeScheme(),
    "slack": SlackScheme(),
    "token": TokenScheme(),
}


def _get_header(request: WebhookRequest, name: str) -> str:
    if not (value := request.headers.get(name)):
        raise SignatureError(f"the {name} header is missing")
    return value


def _get_text_field(body: Any, name: str) -> str | None:
    value = body.get(name) if isinstance(body, dict) else None
    return value if isinstance(value, str) else None


def _check_timestamp(timestamp: str) -> None:
    if not _TIMESTAMP.fullmatch(timestamp):
        raise SignatureError("the signature's timestamp is missing or is not an integer")
    if abs(time.time() - int(timestamp)) > TIMESTAMP_TOLERANCE_SECONDS:
        raise SignatureError(
            f"the signature's timestamp is more than {TIMESTAMP_TOLERANCE_SECONDS} s from the server's clock"
        )


def _compute_hmac(secret: str, prefix: str, request: WebhookRequest) -> str:
    """Return the hexadecimal HMAC-SHA256 of `prefix` and the raw body."""
    mac = hmac.new(secret.encode(errors="surrogateescape"), prefix.encode(), "sha256")
    mac.update(request.content)
    return mac.hexdigest()


def _check_match(received: list[str], expected: Iterable[str], message: str = _MISMATCH_MESSAGE) -> None:
    """Raise SignatureError unless a value is in both, comparing in constant time. Headers are decoded as Latin-1."""
    for expected_value in expected:
        expected_bytes = expected_value.encode(errors="surrogateescape")
        if any(hmac.compare_digest(value.encode("latin-1"), expected_bytes) for value in received):
            return
    raise SignatureError(message)
