"""Maps a provider's error response to an error type, and decides whether the call may be retried."""

import re
from collections.abc import Mapping
from typing import Any

from perdure_activities.http.status import classify_status, parse_retry_after
from perdure_activities.models.types import JsonObject, ModelError
from perdure_flow.errors import ErrorType
from perdure_flow.surrogates import replace_surrogates

_RETRYABLE_ERROR_TYPES = ("rate_limit", "unavailable", "timeout")
# Statuses that have a specific meaning in model APIs.
_PROVIDER_STATUSES: dict[int, ErrorType] = {402: "quota", 409: "unavailable", 413: "context_length"}
# Error codes that take precedence over the HTTP status. The numeric codes are Zhipu's and MiniMax's.
_OVERRIDING_CODES: dict[ErrorType, str] = {
    "quota": "insufficient_quota billing_hard_limit_reached credit_balance_exhausted usage_limit_reached billing_error "
    "organization_spend_limit_exceeded project_spend_limit_exceeded organization_usage_limit_exceeded "
    "enforced_spend_limit_reached 1008 2056 1113 1304 1308 1310",
    "context_length": "context_length_exceeded exceed_context_size_error request_too_large 1261",
    "refused": "content_filter content_policy_violation invalid_prompt 1301",
    "auth": "invalid_api_key api_key_invalid",
}
# Error codes that are used when there is no error status, as for an error inside a 200 response.
_FALLBACK_CODES: dict[ErrorType, str] = {
    "auth": "authentication_error permission_error unauthenticated permission_denied 1004 2049",
    "rate_limit": "rate_limit_error rate_limit_exceeded resource_exhausted 1002 1302 1303 1305",
    "bad_request": "invalid_request_error not_found_error invalid_argument not_found failed_precondition 2013",
}
_MESSAGE_PATTERNS: dict[ErrorType, re.Pattern[str]] = {
    "context_length": re.compile(
        r"(maximum|exceed\w*|larger than|longer than)\b.{0,40}\bcontext"
        r"|prompt is too long|input token count.{0,30}exceeds"
    ),
    "quota": re.compile(
        r"credit balance is too low|insufficient balance|reached your specified.{0,30} usage limit|key limit exceeded"
    ),
}
_ERROR_STATUS = re.compile(r"[45][0-9][0-9]")


def find_embedded_error(body: JsonObject) -> Any:
    """Return the error object in a response body or an event, or None. It may be present despite a 200 status."""
    if error := body.get("error"):
        return error
    base_response = body.get("base_resp")
    if base_response and (code := base_response.get("status_code")):
        return {"code": code, "message": base_response.get("status_msg")}
    return body if body.get("object") == "error" else None


def classify_error(error: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelError:
    """Return the ModelError for `error`, which is a response body or the error object inside one."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = find_embedded_error(error) or error
    fields: JsonObject = error if isinstance(error, dict) else {"message": error}
    message = replace_surrogates(str(fields.get("message") or fields.get("detail") or error or ""))
    details = _get_details(fields)
    error_type = _get_error_type(fields, details, message.lower(), status)
    headers = headers or {}
    should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
    summary = f"returned HTTP {status}" if status else "failed"
    model_error = ModelError(
        error_type,
        f"{summary}: {message}" if message else summary,
        retryable=error_type in _RETRYABLE_ERROR_TYPES if should_retry is None else should_retry,
        retry_after_seconds=_get_retry_after_seconds(headers, details),
    )
    model_error.status = status or model_error.status
    model_error.parameter = str(fields["param"]) if fields.get("param") else None
    return model_error


def find_error_type(codes_by_type: dict[ErrorType, str], codes: set[str]) -> ErrorType | None:
    """Return the first error type whose space-separated codes include one of `codes`."""
    for error_type, type_codes in codes_by_type.items():
        if codes.intersection(type_codes.split()):
            return error_type
    return None


def _get_details(fields: JsonObject) -> list[JsonObject]:
    details = fields.get("details")
    items = details if isinstance(details, list) else [details]
    return [item for item in items if isinstance(item, dict)]


def _get_error_type(fields: JsonObject, details: list[JsonObject], message: str, status: int | None) -> ErrorType:
    codes = {str(item.get(key)).lower() for item in (fields, *details) for key in ("code", "type", "status", "reason")}
    codes |= {str(item.get("error_code")) for item in details}
    if error_type := find_error_type(_OVERRIDING_CODES, codes):
        return error_type
    # OpenRouter reports a moderation flag with the same status as a rejected key.
    metadata = fields.get("metadata")
    if isinstance(metadata, dict) and metadata.keys() & {"reasons", "flagged_input"}:
        return "refused"
    # Gemini uses the same message for its daily and per-minute limits.
    if any("PerDay" in str(item.get("violations")) for item in details):
        return "quota"
    status = status or next((int(code) for code in codes if _ERROR_STATUS.fullmatch(code)), None)
    if status != 429:
        for error_type, pattern in _MESSAGE_PATTERNS.items():
            if pattern.search(message):
                return error_type
    if status:
        return _PROVIDER_STATUSES.get(status) or classify_status(status, default="bad_request")
    return find_error_type(_FALLBACK_CODES, codes) or "unavailable"


def _get_retry_after_seconds(headers: Mapping[str, str], details: list[JsonObject]) -> float | None:
    milliseconds = parse_retry_after(headers.get("retry-after-ms", ""))
    if milliseconds is not None:
        return milliseconds / 1000
    retry_delays = [str(item.get("retryDelay")).removesuffix("s") for item in details]
    for text in (headers.get("retry-after", ""), *retry_delays):
        seconds = parse_retry_after(text)
        if seconds is not None:
            return seconds
    return None
