import threading
from types import SimpleNamespace

import pytest

from support.web_server import run_web_server


@pytest.fixture
def shop():
    """Yield a server that records requests. `/hold...` responds once `release` is set, and `/drop` disconnects."""
    release = threading.Event()

    def handle_request(request):
        if request.path.startswith("/hold"):
            release.wait(120)
        if request.path == "/drop":
            raise ConnectionResetError
        return 200, {}, {"id": "p1"}

    with run_web_server(handle_request) as server:
        yield SimpleNamespace(
            url=server.url,
            release=release,
            list_paths=lambda: [request.path for request in server.requests],
            list_keys=lambda path: [
                request.headers["Idempotency-Key"] for request in server.requests if request.path == path
            ],
        )
        release.set()
