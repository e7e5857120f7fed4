"""The TLS context for all outgoing HTTPS requests."""

import os
import ssl
from functools import cache

lazy import certifi
lazy import httpx2


@cache
def get_tls_context() -> ssl.SSLContext:
    """Return a context that trusts the operating system's certificate store and certifi's root certificates.

    `SSL_CERT_FILE` and `SSL_CERT_DIR` replace both, if either is set. The first call is slow.
    """
    certificate_file = os.environ.get("SSL_CERT_FILE") or None
    certificate_directory = os.environ.get("SSL_CERT_DIR") or None
    if certificate_file or certificate_directory:
        context = ssl.create_default_context(cafile=certificate_file, capath=certificate_directory)
    else:
        # The providers' SDKs use this function, which knows where each platform keeps its store.
        context = httpx2.create_ssl_context()
        # A minimal container image may have no system store.
        context.load_verify_locations(certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context
