"""The proxy to a daemon's HTTP port. It rejects other accounts, cross-origin requests and requests without a token."""

import hmac
import re
import socket
import threading
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any
from urllib.parse import parse_qsl, urlencode

from perdure_worker.guard import COOKIE_PREFIX, LOOPBACK
from perdure_worker.guard.sockets import find_trusted_client

# Any port, because an SSH tunnel may change it.
_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
_COOKIE_MAX_AGE_SECONDS = 365 * 86_400
_BUFFER_BYTES = 2**16
_OTHER_ACCOUNT_RESPONSE = b"HTTP/1.0 403 Forbidden\r\n\r\nOnly the account that owns the data directory can connect.\n"


class AuthenticatingProxy(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, port: int, upstream_port: int, token: str | None, *, checks_account: bool) -> None:
        super().__init__((LOOPBACK, port), _ProxyRequestHandler)
        self.upstream_port = upstream_port
        self.token = token
        self._checks_account = checks_account
        # Browsers share cookies among the ports of a host, and each data directory has its own token.
        self.cookie_name = f"{COOKIE_PREFIX}{port}"

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Reject other accounts before they can occupy a thread or a descriptor.

        The token is not enough: they can see it in a browser's arguments, or in a cookie sent to a port of theirs.
        """
        if not self._checks_account or find_trusted_client(client_address, request.getsockname()):
            return True
        with suppress(OSError):
            request.send(_OTHER_ACCOUNT_RESPONSE)
        return False


class _ProxyRequestHandler(BaseHTTPRequestHandler):
    """Checks one request for each connection, and then copies bytes until either side closes."""

    server: AuthenticatingProxy
    rbufsize = 0  # Leaves the request's body in the socket.
    disable_nagle_algorithm = True
    timeout = 60

    def handle_request(self) -> None:
        path, _, query = self.path.partition("?")
        parameters = parse_qsl(query, keep_blank_values=True)
        if reason := self._get_rejection_reason():
            self.send_error(HTTPStatus.FORBIDDEN, explain=reason)
        elif self._is_valid_token(dict(parameters).get("token", "")):
            other_parameters = urlencode([(name, value) for name, value in parameters if name != "token"])
            self._redirect_with_cookie(f"http://{self.headers['Host']}/{path.lstrip('/')}", other_parameters)
        elif self.server.token is None or any(map(self._is_valid_token, self._get_presented_tokens())):
            self._forward_request()
        else:
            self.send_error(HTTPStatus.UNAUTHORIZED, explain="Open the link that `perdure show RUN_ID` prints")

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = handle_request

    def log_message(self, format: str, *args: object) -> None:
        """Log nothing: a request line can contain the token."""

    def _get_rejection_reason(self) -> str | None:
        host = self.headers.get("Host", "")
        if not _LOOPBACK_HOST.fullmatch(host):
            return "The Host header must be 127.0.0.1 or localhost"
        is_same_origin = self.headers.get("Sec-Fetch-Site", "none") in ("none", "same-origin")
        is_link = self.command == "GET" and self.headers.get("Sec-Fetch-Dest") == "document"
        if self.headers.get("Origin") not in (None, f"http://{host}") or not (is_same_origin or is_link):
            return "Cross-origin requests are not allowed"
        return None

    def _get_presented_tokens(self) -> list[str]:
        cookies = re.findall(rf"(?:^|;)\s*{self.server.cookie_name}=(\w+)", self.headers.get("Cookie", ""))
        return [*cookies, self.headers.get("X-Perdure-Token", "")]

    def _is_valid_token(self, candidate: str) -> bool:
        return self.server.token is not None and hmac.compare_digest(candidate.encode(), self.server.token.encode())

    def _redirect_with_cookie(self, url: str, query: str) -> None:
        attributes = f"Path=/; Max-Age={_COOKIE_MAX_AGE_SECONDS}; HttpOnly; SameSite=Lax"
        self.send_response(HTTPStatus.SEE_OTHER)
        self.send_header("Location", f"{url}?{query}" if query else url)
        self.send_header("Set-Cookie", f"{self.server.cookie_name}={self.server.token}; {attributes}")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def _forward_request(self) -> None:
        del self.headers["Connection"]
        self.headers["Connection"] = "close"
        lines = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.raw_items()), "", ""]
        try:
            upstream = socket.create_connection((LOOPBACK, self.server.upstream_port))
        except OSError as error:
            self.send_error(HTTPStatus.BAD_GATEWAY, explain=str(error))
            return
        with upstream, suppress(OSError):
            self.connection.settimeout(None)
            upstream.sendall("\r\n".join(lines).encode("latin-1"))
            request_thread = threading.Thread(target=_copy_stream, args=(self.connection, upstream), daemon=True)
            request_thread.start()
            _copy_stream(upstream, self.connection)
            request_thread.join()


def _copy_stream(source: socket.socket, destination: socket.socket) -> None:
    with suppress(OSError):
        while data := source.recv(_BUFFER_BYTES):
            destination.sendall(data)
    with suppress(OSError):
        destination.shutdown(socket.SHUT_WR)
