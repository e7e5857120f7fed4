"""The receivers that a flow notifies about its runs."""

from functools import lru_cache
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field
lazy from apprise import Apprise
lazy from apprise.logger import quiet_logs

from perdure_flow.definition.base import DefinitionModel, Secret
from perdure_flow.definition.node import ValidationErrors

NotificationEvent = Literal["failed", "paused", "waiting", "completed", "reminder"]
_MAX_URL_LENGTH = 8000


class Notification(DefinitionModel):
    """A receiver, and the events that are sent to it."""

    url: str | Secret
    """An http(s) URL, which receives a JSON POST, or an Apprise URL. Use `{env: NAME}` if it contains a token."""
    events: Annotated[list[NotificationEvent], Field(min_length=1)] = ["failed", "paused", "waiting", "reminder"]
    """The events to send. The default is all but `completed`."""
    secret: Secret | None = None
    """Signs each request to an http(s) URL, as Standard Webhooks specifies."""

    def iter_validation_errors(self) -> ValidationErrors:
        if isinstance(self.url, str) and (message := validate_receiver_url(self.url, self.secret is not None)):
            yield ("url",), message


def is_http_url(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


@lru_cache(maxsize=256)
def validate_receiver_url(url: str, is_signed: bool) -> str | None:
    """Return why `url` cannot receive notifications, or None. The message never quotes it, since it may be a secret.

    For a scheme other than http(s) this imports Apprise, which is slow.
    """
    if len(url) > _MAX_URL_LENGTH:
        return f"is longer than {_MAX_URL_LENGTH:,} characters"
    if "{{" in url:
        return "cannot be a template; to read a variable, write {env: NAME}"
    if "://" not in url or not url.isprintable():
        return "must be a URL, such as https://example.com/alerts or slack://TOKEN"
    if is_http_url(url):
        return None if _has_valid_host(url) else "must have a valid host and port"
    if is_signed:
        return "must be an http(s) URL, because the receiver has a `secret`"
    with quiet_logs():
        service = Apprise.instantiate(url)
    if service is None:
        return "is not a URL that Apprise supports: its scheme is unknown, or a part that the service needs is invalid"
    return None


def _has_valid_host(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0 and " " not in parts.netloc
    except ValueError:
        return False
