"""Signs requests as each kind of webhook sender does, without using the receiver's code."""

import base64
import hmac
import json
import time
import uuid

SECRET = "whsec_" + base64.b64encode(b"0123456789abcdefghijklmn").decode()
OTHER_SECRET = "whsec_" + base64.b64encode(b"another-secret-of-24byte").decode()
SCHEME_NAMES = ("standard", "github", "stripe", "slack", "token")


def encode_body(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


def sign_request(scheme, content, *, event_id=None, secret=SECRET, timestamp=None):
    """Return the headers that authenticate `content`, with `event_id` if the scheme has a header for it."""
    timestamp = str(int(time.time()) if timestamp is None else timestamp)

    def compute_hex_digest(prefix):
        return hmac.new(secret.encode(), prefix.encode() + content, "sha256").hexdigest()

    match scheme:
        case "standard":
            event_id = event_id or f"msg_{uuid.uuid4().hex}"
            key = base64.b64decode(secret.removeprefix("whsec_"))
            signature = base64.b64encode(hmac.digest(key, f"{event_id}.{timestamp}.".encode() + content, "sha256"))
            return {
                "webhook-id": event_id,
                "webhook-timestamp": timestamp,
                "webhook-signature": f"v1,{signature.decode()}",
            }
        case "github":
            signature = f"sha256={compute_hex_digest('')}"
            return {"x-github-delivery": event_id or str(uuid.uuid4()), "x-hub-signature-256": signature}
        case "stripe":
            return {"stripe-signature": f"t={timestamp},v1={compute_hex_digest(f'{timestamp}.')}"}
        case "slack":
            signature = f"v0={compute_hex_digest(f'v0:{timestamp}:')}"
            return {"x-slack-request-timestamp": timestamp, "x-slack-signature": signature}
        case "token":
            return {"authorization": f"Bearer {secret}", **({"idempotency-key": event_id} if event_id else {})}
    raise ValueError(f"unknown scheme {scheme!r}")
