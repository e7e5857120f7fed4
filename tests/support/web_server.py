"""A loopback HTTP server that records each request and returns the response that a test specifies."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

_POLL_INTERVAL_SECONDS = 0.02


@contextmanager
def run_web_server(handle_request=lambda request: (200, {}, {"ok": True})):
    """Run a server, and yield an object with its `url` and the `requests` that it has received.

    `handle_request(request)` returns `(status, headers, body)`. A body that is not bytes is sent as JSON, and a
    `Content-Length` in `headers` is sent unchanged. If it returns None, the connection is closed without a response.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def respond(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            request = SimpleNamespace(
                method=self.command, path=self.path, headers=self.headers, body=body, peer=self.client_address
            )
            requests.append(request)
            response = handle_request(request)
            if response is None:
                self.close_connection = True
                return
            status, headers, content = response
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in {"Content-Length": len(content), **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(_POLL_INTERVAL_SECONDS,), daemon=True).start()
        try:
            yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", requests=requests)
        finally:
            server.shutdown()
