"""Selects the proxy for a request from the standard environment variables, or the operating system's settings."""

from collections.abc import Callable, Container
from contextlib import suppress
from ipaddress import ip_address, ip_network
from urllib.request import getproxies, proxy_bypass

import httpx
from cachetools import LRUCache

_MAX_CACHED_ORIGINS = 256
_MAX_PORT = 65_535

TransportFactory = Callable[[httpx.Proxy | None], httpx.AsyncBaseTransport]


class ProxyRouter(httpx.AsyncBaseTransport):
    """Sends each request through the transport that `create_transport` returns for its proxy, or for None.

    Requests to `direct_hosts` never use a proxy. Unlike httpx's own selection, this supports IP ranges in `NO_PROXY`,
    and an invalid proxy URL fails only the requests that would use it.
    """

    def __init__(self, create_transport: TransportFactory, *, direct_hosts: Container[str] = ()) -> None:
        self._create_transport = create_transport
        self._direct_hosts = direct_hosts
        self._transports_by_proxy: dict[str | None, httpx.AsyncBaseTransport] = {}
        # Reading the proxy settings scans the whole environment, which is too slow for every request.
        self._transports_by_origin: LRUCache[tuple[str, bytes], httpx.AsyncBaseTransport]
        self._transports_by_origin = LRUCache(_MAX_CACHED_ORIGINS)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        origin = (request.url.scheme, request.url.netloc)
        transport = self._transports_by_origin.get(origin)
        if transport is None:
            transport = self._select_transport(request.url)
            self._transports_by_origin[origin] = transport
        return await transport.handle_async_request(request)

    async def aclose(self) -> None:
        for transport in self._transports_by_proxy.values():
            await transport.aclose()

    def _select_transport(self, url: httpx.URL) -> httpx.AsyncBaseTransport:
        proxy_url = None if url.host in self._direct_hosts else select_proxy(url)
        if proxy_url not in self._transports_by_proxy:
            proxy = _parse_proxy(proxy_url) if proxy_url else None
            self._transports_by_proxy[proxy_url] = self._create_transport(proxy)
        return self._transports_by_proxy[proxy_url]


class InvalidProxyError(httpx.ProxyError):
    """The configured proxy URL is invalid, so the request was not sent."""


def select_proxy(url: httpx.URL) -> str | None:
    """Return the URL of the proxy for `url`, or None for a direct connection."""
    proxies = getproxies()
    proxy_url = proxies.get(url.scheme) or proxies.get("all")
    if not proxy_url or proxy_bypass(url.netloc.decode()):
        return None
    no_proxy_entries = proxies.get("no", "").lower().split(",")
    if any(_matches_no_proxy_entry(url, entry.strip()) for entry in no_proxy_entries):
        return None
    return proxy_url if "://" in proxy_url else f"http://{proxy_url}"


def _matches_no_proxy_entry(url: httpx.URL, entry: str) -> bool:
    """Match the forms that the providers' SDKs support and `proxy_bypass` does not."""
    if entry == "*":
        return True
    if entry.startswith("*."):
        return url.host.endswith(entry.removeprefix("*"))
    if "://" in entry:
        return entry.rstrip("/") in (f"{url.scheme}://{url.host}", f"{url.scheme}://{url.netloc.decode()}")
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(entry, strict=False)
    return False


def _parse_proxy(proxy_url: str) -> httpx.Proxy:
    # The message omits the URL, which may contain a password.
    message = "the proxy URL must have the scheme http, https, socks5 or socks5h, a host and a valid port"
    try:
        proxy = httpx.Proxy(proxy_url)
    except httpx.InvalidURL, ValueError:
        raise InvalidProxyError(message) from None
    if not proxy.url.host or not is_valid_port(proxy.url.port):
        raise InvalidProxyError(message)
    return proxy


def is_valid_port(port: int | None) -> bool:
    return port is None or 0 <= port <= _MAX_PORT
