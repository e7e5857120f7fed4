"""Omits the optional features that OpenAI rejects for an unverified organisation."""

import re
from collections.abc import Hashable
from threading import Lock

from cachetools import TTLCache

from perdure_activities.models.endpoint import Endpoint
from perdure_activities.models.types import JsonObject, ModelError

_REJECTION_PATTERNS = {
    "summary": re.compile(r"reasoning\.summary|verified to \w+ reasoning summar"),
    "stream": re.compile(r"verified to stream this model"),
}
# OpenAI says that a verification takes up to 15 minutes to apply.
_TTL_SECONDS = 15 * 60
_rejected_features: TTLCache[Hashable, frozenset[str]] = TTLCache(maxsize=256, ttl=_TTL_SECONDS)
_lock = Lock()  # Each blocking client has its own thread.


def remove_rejected_features(body: JsonObject, endpoint: Endpoint) -> JsonObject:
    """Return `body` without the features that `endpoint` has recently rejected."""
    with _lock:
        features = _rejected_features.get(_get_cache_key(endpoint), frozenset())
    if "summary" in features and isinstance(body.get("reasoning"), dict):
        body = {**body, "reasoning": {name: value for name, value in body["reasoning"].items() if name != "summary"}}
    if "stream" in features and body.get("stream"):
        body = {name: value for name, value in body.items() if name != "stream_options"} | {"stream": False}
    return body


def record_rejected_features(error: ModelError, endpoint: Endpoint) -> None:
    """Remember the features that `error` rejects, so that later requests to `endpoint` omit them."""
    if error.type not in ("bad_request", "auth"):
        return
    text = f"{error.parameter} {error.message}"
    if features := {feature for feature, pattern in _REJECTION_PATTERNS.items() if pattern.search(text)}:
        key = _get_cache_key(endpoint)
        with _lock:
            _rejected_features[key] = _rejected_features.get(key, frozenset()) | features


def _get_cache_key(endpoint: Endpoint) -> Hashable:
    return endpoint.base_url, endpoint.model, hash(tuple(endpoint.headers.items()))
