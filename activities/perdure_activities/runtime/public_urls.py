"""The URLs at which other systems and people reach `perdure serve`."""

import re
from urllib.parse import quote, urlencode

from perdure_flow.errors import UsageError

PUBLIC_URL_VARIABLE = "PERDURE_PUBLIC_URL"
MISSING_PUBLIC_URL_MESSAGE = (
    f"the flow reads run.callback_urls, which needs the address of a `perdure serve`; set {PUBLIC_URL_VARIABLE} to it,"
    " such as https://flows.example.com, or start the run through that server"
)
_BASE_URL = re.compile(r"https?://[^\s/?#@]+(/[^\s?#]*)?", re.IGNORECASE)


def parse_public_url(value: str) -> str:
    """Return `value` without a trailing slash. Raise UsageError if it cannot be the base of other URLs."""
    if not _BASE_URL.fullmatch(value.strip()):
        raise UsageError(
            f"{PUBLIC_URL_VARIABLE} must be an http(s) URL with no credentials, query or fragment,"
            " such as https://flows.example.com"
        )
    return value.strip().rstrip("/")


def format_run_url(public_url: str, run_id: str, request_id: str | None = None) -> str:
    """Return the URL of a run's page in the console, optionally showing one request."""
    query = f"?{urlencode({'request': request_id})}" if request_id else ""
    return f"{public_url}/#/runs/{quote(run_id, safe='')}{query}"
