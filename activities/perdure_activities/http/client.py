"""An HTTP client with Perdure's TLS, proxy and keep-alive settings."""

import asyncio
from functools import partial

import httpx

from perdure_activities.http.proxies import ProxyRouter
from perdure_activities.http.sockets import KEEPALIVE_OPTIONS
from perdure_activities.http.tls import get_tls_context


async def create_http_client() -> httpx.AsyncClient:
    """Return a client on httpx's default transport. It has no timeout and does not follow redirects."""
    return httpx.AsyncClient(transport=await create_http_transport(), timeout=None)


async def create_http_transport() -> httpx.AsyncBaseTransport:
    tls_context = await asyncio.to_thread(get_tls_context)
    create_transport = partial(httpx.AsyncHTTPTransport, verify=tls_context, socket_options=KEEPALIVE_OPTIONS)
    return ProxyRouter(lambda proxy: create_transport(proxy=proxy))
