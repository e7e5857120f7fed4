import os

import pytest

from perdure_activities.http.tls import get_tls_context
from support.model_server import ModelServer


@pytest.fixture
def server():
    with ModelServer() as model_server:
        yield model_server


@pytest.fixture
def clean_network_settings(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)
    get_tls_context.cache_clear()
    yield
    get_tls_context.cache_clear()
