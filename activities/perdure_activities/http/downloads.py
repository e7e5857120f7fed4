"""Downloads an attachment for a provider that cannot fetch URLs itself.

The URL may come from a run's inputs, so only public hosts and the hosts that the flow names are allowed.
"""

import asyncio
import ipaddress
import socket
from collections.abc import Container

import httpx

from perdure_activities.http.client import create_http_client
from perdure_activities.http.media_types import UNKNOWN_MEDIA_TYPE, guess_media_type
from perdure_activities.http.proxies import InvalidProxyError
from perdure_activities.http.status import is_retryable_status
from perdure_flow.definition.inputs import MAX_FILE_BYTES
from perdure_flow.errors import StepError

_MAX_REDIRECTS = 5


async def download_attachment(url: str, trusted_hosts: Container[str]) -> tuple[bytes, str]:
    """Return the content and media type at `url`, or raise StepError.

    `trusted_hosts` may have private IP addresses. They are written as in a URL, including their ports.
    """
    try:
        current_url = httpx.URL(url)
        for _ in range(_MAX_REDIRECTS + 1):
            request = await _build_request(current_url, is_trusted=current_url.netloc.decode() in trusted_hosts)
            async with await create_http_client() as client:
                response = await client.send(request, stream=True)
                if not response.has_redirect_location:
                    return await _read_attachment(response, current_url)
            current_url = current_url.join(response.headers["location"])
    except (httpx.InvalidURL, ValueError, OverflowError) as error:
        raise StepError("invalid_input", f"invalid attachment URL: {error}") from error
    except InvalidProxyError as error:
        raise StepError("invalid_input", f"cannot fetch an attachment from {current_url.host}: {error}") from error
    except (httpx.HTTPError, OSError) as error:
        message = f"cannot fetch an attachment from {current_url.host}: {str(error) or type(error).__name__}"
        raise StepError("unavailable", message, retryable=True) from error
    message = f"the attachment at {current_url.host} was redirected more than {_MAX_REDIRECTS} times"
    raise StepError("invalid_input", message)


async def _build_request(url: httpx.URL, *, is_trusted: bool) -> httpx.Request:
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError("the URL must start with http:// or https://")
    headers = {"host": url.netloc.decode(), "user-agent": "perdure", "accept": "*/*"}
    if is_trusted:
        return httpx.Request("GET", url, headers=headers)
    host = url.raw_host.decode()
    address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    ip_addresses = [str(socket_address[0]) for *_, socket_address in address_infos]
    if not all(ipaddress.ip_address(address).is_global for address in ip_addresses):
        raise StepError("invalid_input", f"{host} is a private address; to fetch from it, write its host in the flow")
    # Connecting by name would resolve the host again, and could get a different address.
    pinned_url = url.copy_with(host=ip_addresses[0])
    return httpx.Request("GET", pinned_url, headers=headers, extensions={"sni_hostname": host})


async def _read_attachment(response: httpx.Response, url: httpx.URL) -> tuple[bytes, str]:
    label = f"the attachment {url.host}{url.path}"
    if not response.is_success:
        is_retryable = is_retryable_status(response.status_code)
        message = f"{label} returned HTTP {response.status_code}"
        raise StepError("unavailable" if is_retryable else "invalid_input", message, retryable=is_retryable)
    content = bytearray()
    async for chunk in response.aiter_bytes():
        content += chunk
        if len(content) > MAX_FILE_BYTES:
            raise StepError("limit", f"{label} is larger than {MAX_FILE_BYTES:,} bytes")
    media_type = response.headers.get("content-type", UNKNOWN_MEDIA_TYPE).partition(";")[0].strip().lower()
    if media_type == UNKNOWN_MEDIA_TYPE:
        media_type = guess_media_type(url.path)
    return bytes(content), media_type
