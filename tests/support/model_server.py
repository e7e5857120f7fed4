"""A scripted model provider on a loopback socket. It supports all four protocols, with and without streaming.

    with ModelServer() as server:
        flow = {"providers": {"lab": server.provider()}, ...}     # then `model: lab/anything`

        server.script("first response", {"topic": "billing"})     # a queue; a dict or list is sent as JSON text
        server.script(ScriptedResponse(status=429, headers={"retry-after": "1"}))
        server.script(ScriptedResponse(tool_calls=[("stock", {"sku": "A1"})]))
        server.respond = lambda request: request.prompt.upper()   # used when the queue is empty; the default echoes

        resume_event = threading.Event()                          # sends "one ", then waits for resume_event.set()
        server.script(ScriptedResponse("one two", resume_event=resume_event, pause_after_fragments=1))
        server.wait(lambda: server.active == 1)
        ...                                                       # cancel the run
        server.wait(lambda: server.requests[0].client_disconnected)

        server.prompts                                            # the last user text of each request, in order
        server.requests[0].body["temperature"]

`respond` runs on the server's thread and must not block: use `delay_seconds` or `resume_event` instead. If it raises
an exception, `close` raises it again.

As a script, it prints its URL and serves until it is stopped: `python tests/support/model_server.py --tokens 2000`.
"""

import argparse
import asyncio
import json
import re
import sys
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

if not __package__:
    sys.path[0] = str(Path(__file__).parents[1])

from support.model_formats import RESPONSE_FORMATS

_HEAD_TERMINATOR = b"\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"


@dataclass
class ScriptedResponse:
    text: str | list[str] = ""
    """A string is streamed one word at a time, and a list one item at a time."""
    thought: str = ""
    tool_calls: list = field(default_factory=list)
    """(name, arguments) pairs. Arguments that are a string are sent unchanged."""
    finish: str | None = None
    """The finish reason. `stop`, `length`, `tool_calls` and `content_filter` are translated for the protocol."""
    usage: tuple[int, int] = (10, 5)
    """Prompt and completion tokens."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    body: dict | str | bytes | None = None
    """The complete response body, which replaces the generated one or the default error for `status`."""
    chunks: list | None = None
    """Raw chunks of an event stream, which replace the generated events."""
    delay_seconds: float = 0
    """The delay before the first byte."""
    event_interval_seconds: float = 0
    resume_event: threading.Event | None = None
    """Wait for this event before the first byte, or after `pause_after_fragments` fragments of text."""
    pause_after_fragments: int = 0
    drop_connection: bool = False
    """Close the connection after the text, before the response is complete."""

    @property
    def fragments(self):
        return re.findall(r"\s*\S+\s?|\s+", self.text) if isinstance(self.text, str) else self.text


@dataclass
class RecordedRequest:
    number: int
    """Counts from 0, in order of arrival."""
    method: str
    path: str
    headers: dict
    """The names are in lower case."""
    body: dict
    time: float = field(default_factory=time.monotonic)
    client_disconnected: bool = False
    """The client closed the connection before the response was complete."""

    @property
    def protocol(self):
        for name, response_format in RESPONSE_FORMATS.items():
            if re.search(response_format.path_pattern, self.path):
                return name
        return None

    @property
    def model(self):
        return self.body.get("model") or re.search(r"models/(.*):", self.path)[1]

    @property
    def messages(self):
        return self.body.get("messages") or self.body.get("input") or self.body.get("contents") or []

    @property
    def prompt(self):
        """The text of the last user message that has any."""
        for message in reversed(self.messages):
            if message.get("role") == "user" and (text := _get_text(message.get("content") or message.get("parts"))):
                return text
        return ""

    @property
    def system(self):
        """The text of all system prompts."""
        contents = [message["content"] for message in self.messages if message.get("role") == "system"]
        contents += [self.body.get("system"), self.body.get("instructions")]
        contents.append(self.body.get("systemInstruction", {}).get("parts"))
        return "\n\n".join(filter(None, map(_get_text, contents)))

    @property
    def tool_results(self):
        """The contents of the tool messages, for `openai-chat`."""
        return [message["content"] for message in self.messages if message.get("role") == "tool"]


def _get_text(content):
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or [] if "text" in part)


class ModelServer:
    def __init__(self, respond=None, *, host="127.0.0.1", port=0, record=True, tls=None):
        self.respond = respond or (lambda request: request.prompt)
        self.requests = []
        self.listings = []
        """The GET requests, which are not in `requests`."""
        self.models = ["small", "large"]
        self.connections = 0
        """The number of open connections, including idle ones."""
        self.accepted = 0
        """The total number of connections that have been accepted."""
        self.active = 0
        """The number of requests in progress."""
        self.peak = 0
        """The maximum that `active` has reached."""
        self._records_requests = record
        self._request_count = 0
        self._scripted_responses = deque()
        self._errors = []
        self._transports = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        create_listener = self._loop.create_server(lambda: _ServerConnection(self), host, port, backlog=4096, ssl=tls)
        self._listener = asyncio.run_coroutine_threadsafe(create_listener, self._loop).result()
        self.port = self._listener.sockets[0].getsockname()[1]
        self.root = f"{'https' if tls else 'http'}://{host}:{self.port}"
        """The server's URL without a path."""
        self.url = f"{self.root}/v1"

    def provider(self, protocol="openai-chat", **fields):
        """Return an entry for a flow's `providers` that points to this server."""
        return {"protocol": protocol, "base_url": self.url, **fields}

    def script(self, *responses):
        """Queue `responses` for the next requests."""
        self._scripted_responses.extend(responses)

    @property
    def prompts(self):
        return [request.prompt for request in self.requests]

    def wait(self, condition, timeout_seconds=60):
        """Block until `condition()` is true or, if `condition` is a number, until that many requests have arrived."""
        deadline = time.monotonic() + timeout_seconds
        while not (condition() if callable(condition) else self._request_count >= condition):
            assert time.monotonic() < deadline, f"timed out; the latest prompts are {self.prompts[-20:]}"
            time.sleep(0.01)

    def close(self):
        if not self._loop.is_closed():
            asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        if self._errors:
            raise self._errors.pop(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    async def _shut_down(self):
        self._listener.close()
        for transport in list(self._transports):
            transport.abort()
        await asyncio.sleep(0)
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

    def _select_response(self, request):
        if request.method == "GET":
            self.listings.append(request)
            gemini_models = [{"name": f"models/{name}"} for name in self.models]
            return ScriptedResponse(body={"data": [{"id": name} for name in self.models], "models": gemini_models})
        if self._records_requests:
            self.requests.append(request)
        request.number = self._request_count  # Several requests may have been parsed since the last response.
        self._request_count += 1
        try:
            response = self._scripted_responses.popleft() if self._scripted_responses else self.respond(request)
        except Exception as error:
            self._errors.append(error)
            return ScriptedResponse(status=400, body={"error": {"message": f"the script raised {error!r}"}})
        if isinstance(response, ScriptedResponse):
            return response
        return ScriptedResponse(response if isinstance(response, str) else json.dumps(response))


class _ServerConnection(asyncio.Protocol):
    def __init__(self, server):
        self._server = server
        self._buffer = bytearray()
        self._task = None
        self._request = None

    def connection_made(self, transport):
        self._transport = transport
        self._server._transports.add(transport)
        self._server.connections += 1
        self._server.accepted += 1

    def connection_lost(self, error):
        self._server._transports.discard(self._transport)
        self._server.connections -= 1
        if self._task and not self._task.done():
            self._request.client_disconnected = True
            self._task.cancel()

    def data_received(self, data):
        self._buffer += data
        head_length = self._buffer.find(_HEAD_TERMINATOR)
        if head_length < 0:
            return
        request_line, *header_lines = self._buffer[:head_length].decode("latin-1").split("\r\n")
        headers = {}
        for line in header_lines:
            name, _, value = line.partition(":")
            headers[name.lower()] = value.strip()
        body_start = head_length + len(_HEAD_TERMINATOR)
        body_end = body_start + int(headers.get("content-length", 0))
        if len(self._buffer) < body_end:
            return
        body = json.loads(self._buffer[body_start:body_end] or b"{}")
        del self._buffer[:body_end]
        method, path, _ = request_line.split(maxsplit=2)
        self._request = RecordedRequest(self._server._request_count, method, path, headers, body)
        self._task = asyncio.create_task(self._handle_request(self._request))

    async def _handle_request(self, request):
        server = self._server
        server.active += 1
        server.peak = max(server.peak, server.active)
        try:
            await self._send_response(request, server._select_response(request))
        except Exception as error:
            server._errors.append(error)
            self._transport.abort()
        finally:
            server.active -= 1

    async def _send_response(self, request, response):
        if response.delay_seconds:
            await asyncio.sleep(response.delay_seconds)
        events, body = _render_response(request, response)
        if events is None or not response.pause_after_fragments:
            await _wait_for_event(response.resume_event)
        if events is None:
            head = _format_head(response, {"content-type": "application/json", "content-length": len(body)})
            self._transport.write(head + (body[: len(body) // 2] if response.drop_connection else body))
        else:
            await self._send_stream(response, events)
        if response.drop_connection:
            self._transport.close()

    async def _send_stream(self, response, events):
        pending = [_format_head(response, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})]
        fragment_count = 0
        for is_text, event in events:
            pending.append(b"%x\r\n%b\r\n" % (len(event), event))
            if is_text:
                fragment_count += 1
            should_pause = is_text and response.resume_event and fragment_count == response.pause_after_fragments
            if should_pause or response.event_interval_seconds:
                self._transport.write(b"".join(pending))
                pending.clear()
                if should_pause:
                    await _wait_for_event(response.resume_event)
                else:
                    await asyncio.sleep(response.event_interval_seconds)
        if not response.drop_connection:
            pending.append(_LAST_CHUNK)
        self._transport.write(b"".join(pending))


async def _wait_for_event(event):
    while event and not event.is_set():
        await asyncio.sleep(0.02)


def _format_head(response, default_headers):
    headers = default_headers | {name.lower(): value for name, value in response.headers.items()}
    lines = [f"HTTP/1.1 {response.status} -", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join(lines).encode() + _HEAD_TERMINATOR


def _encode_value(value):
    if isinstance(value, bytes):
        return value
    text = value if isinstance(value, str) else json.dumps(value)
    return text.encode()


def _render_response(request, response):
    """Return `(events, None)` for a stream, where each event is `(is_text, data)`, and otherwise `(None, body)`."""
    if response.chunks is not None:
        return [(True, _encode_value(chunk)) for chunk in response.chunks if chunk], None
    if response.body is not None:
        return None, _encode_value(response.body)
    if response.status == 200 and request.protocol is None:
        response.status = 404
    if response.status != 200:
        message = "".join(response.fragments) or f"scripted status {response.status}"
        return None, _encode_value({"error": {"message": message}})
    formatter = RESPONSE_FORMATS[request.protocol](request, response)
    if not (request.body.get("stream") or ":stream" in request.path):
        return None, _encode_value(formatter.build_body())
    events = [(False, event) for event in formatter.build_opening_events()]
    events += [(True, formatter.build_text_event(fragment)) for fragment in response.fragments]
    if not response.drop_connection:
        events += [(False, event) for event in formatter.build_closing_events()]
    return [(is_text, formatter.format_event(event).encode()) for is_text, event in events], None


def main():
    parser = argparse.ArgumentParser(description="Serve scripted model responses.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=0, help="tokens per response; 0 echoes the prompt")
    parser.add_argument("--delay", type=float, default=0, help="seconds before each response")
    parser.add_argument("--trickle", type=float, default=0, help="seconds between tokens")
    options = parser.parse_args()

    def build_response(request):
        text = ["word "] * options.tokens or request.prompt
        return ScriptedResponse(text, delay_seconds=options.delay, event_interval_seconds=options.trickle)

    server = ModelServer(build_response, host=options.host, port=options.port, record=False)
    print(server.url, flush=True)
    threading.Event().wait()


if __name__ == "__main__":
    main()
