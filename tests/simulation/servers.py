"""The model server and the effects server of one scenario. Both write every request to the ledger."""

import asyncio
import hashlib
import json
import re
import time
from contextlib import asynccontextmanager, suppress

from simulation.generator import NO_KEY
from simulation.ledger import TOKENS_PER_RESPONSE, UNDO, Entry, find_receipts, get_lineage
from support.model_formats import ChatFormat
from support.model_server import RecordedRequest, ScriptedResponse

MAX_TOOL_CALLS_PER_TURN = 2


class Servers:
    """First set `scenario`, `list_runs` and `on_arrival`. A response waits for `on_arrival(entry)`."""

    def __init__(self, ledger):
        self.scenario = None
        self.list_runs = None
        self.on_arrival = None
        self._ledger = ledger
        self._handlers = set()

    @asynccontextmanager
    async def listen(self):
        """Yield the ports of the model server and the effects server."""
        listeners = [await asyncio.start_server(self._handle_connection, "127.0.0.1", 0) for _ in range(2)]
        try:
            yield [listener.sockets[0].getsockname()[1] for listener in listeners]
        finally:
            for listener in listeners:
                listener.close()
            for handler in self._handlers:
                handler.cancel()
            for outcome in await asyncio.gather(*self._handlers, return_exceptions=True):
                if isinstance(outcome, Exception):
                    raise outcome

    def _handle_connection(self, reader, writer):
        self._handlers.add(asyncio.create_task(self._serve_request(reader, writer)))

    async def _serve_request(self, reader, writer):
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = int(re.search(r"content-length: *(\d+)", head, re.IGNORECASE)[1])
                body = (await reader.readexactly(length)).decode()
                if head.startswith("POST /effects"):
                    entry = self._add_entry(body)
                    await self._respond(entry, "text/plain", f"receipt-{entry.receipt}", reader, writer)
                else:
                    await self._serve_model_call(RecordedRequest(0, "POST", "", {}, json.loads(body)), reader, writer)
        finally:
            writer.close()

    async def _serve_model_call(self, request, reader, writer):
        if not request.prompt.startswith(self.scenario.id):
            # A probe, which distinguishes an outage from the failure of one request.
            status = self._consume_provider_failure() or 200
            writer.write(_format_response(status, *_format_completion(request, ScriptedResponse("OK"))))
            return
        turn = sum(message["role"] == "assistant" for message in request.messages)
        entry = self._add_entry(await self._identify_run(request.prompt), turn, request.messages)
        request.number = entry.receipt
        tools = _choose_tools(self.scenario.get_step(entry.operation).tools, request.messages)
        tool_calls = [(tool, {"operation": f"{entry.operation}.{tool}"}) for tool in tools]
        scripted_response = ScriptedResponse(
            f"receipt-{entry.receipt}", tool_calls=tool_calls, usage=(TOKENS_PER_RESPONSE, 1)
        )
        await self._respond(entry, *_format_completion(request, scripted_response), reader, writer)

    async def _identify_run(self, prompt):
        """Return `prompt`, with the id and a key of its lineage's latest run if it has no key."""
        lineage, operation, key, *quoted_words = prompt.split()
        if key != NO_KEY:
            return prompt
        run = [run for run in await self.list_runs() if get_lineage(run.id) == lineage][-1]
        return " ".join([run.id, operation, f"{NO_KEY}-{run.created}", *quoted_words])

    def _consume_provider_failure(self):
        """Return the status of the provider's failure, or None if it has none."""
        failure = self._ledger.provider_failure
        if failure and failure.remaining_count:
            failure.remaining_count -= 1
            if not failure.remaining_count:
                self._ledger.provider_failure = None
        return failure and failure.status

    def _add_entry(self, message, turn=0, messages=None):
        message, _, code_version = message.partition(" code-")
        run, operation, key, *quoted_words = message.split()
        kind = "undo" if operation.endswith(UNDO) else "effect"
        if self.scenario.get_step(operation).type == "llm":
            kind = "call"
        entries = self._ledger.entries
        entry = Entry(len(entries), kind, run, operation, key, time.time(), turn, find_receipts(quoted_words))
        entry.request_digest = hashlib.sha256(json.dumps(messages or quoted_words).encode()).hexdigest()[:12]
        entry.code_version = int(code_version) if code_version else None
        entries.append(entry)
        return entry

    async def _respond(self, entry, content_type, body, reader, writer):
        step = self.scenario.get_step(entry.operation)
        is_first = not any(
            (get_lineage(earlier.run), earlier.operation) == (get_lineage(entry.run), entry.operation)
            for earlier in self._ledger.entries[: entry.receipt]
        )
        if is_first and step.fails_first:
            entry.status = 400
        disconnection = asyncio.create_task(_wait_for_disconnection(reader, entry))
        try:
            hold_seconds = await self.on_arrival(entry)
            if entry.kind == "call" and (failure := self._ledger.provider_failure):
                entry.drops_connection = False
                entry.in_outage = failure.remaining_count is None
                entry.status = self._consume_provider_failure()
            latency_seconds = step.first_duration_seconds if is_first else 0
            await asyncio.wait([disconnection], timeout=max(hold_seconds, latency_seconds, 0.005))
            if disconnection.done():
                return
            response = _format_response(entry.status, content_type, body)
            if entry.drops_connection:
                response = response[: len(response) - len(body) * 2 // 3] if entry.kind == "call" else b""
            writer.write(response)
            entry.delivered = not entry.drops_connection
        finally:
            disconnection.cancel()
            entry.closed = entry.closed or time.time()


async def _wait_for_disconnection(reader, entry):
    with suppress(ConnectionError):
        await reader.read()
    entry.closed = time.time()


def _choose_tools(tools, messages):
    """Call each tool once, and once more with the same arguments if its result was an error."""
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls") or []}
    results = {tool: [] for tool in tools}
    for message in messages:
        if message["role"] == "tool":
            results[names[message["tool_call_id"]]].append(message["content"])
    remaining = [tool for tool in tools if len(results[tool]) < 2 and not find_receipts(results[tool])]
    return remaining[:MAX_TOOL_CALLS_PER_TURN]


def _format_completion(request, scripted_response):
    response_format = ChatFormat(request, scripted_response)
    if not request.body.get("stream"):
        return "application/json", json.dumps(response_format.build_body())
    events = [
        *response_format.build_opening_events(),
        response_format.build_text_event(scripted_response.text),
        *response_format.build_closing_events(),
    ]
    return "text/event-stream", "".join(map(response_format.format_event, events))


def _format_response(status, content_type, body):
    """Return an HTTP response. Unless `status` is 200, an error replaces `body`."""
    if status != 200:
        content_type = "application/json"
        body = json.dumps({"error": {"message": f"simulated status {status}"}})
    headers = f"content-type: {content_type}\r\ncontent-length: {len(body)}\r\nconnection: close"
    return f"HTTP/1.1 {status} -\r\n{headers}\r\n\r\n{body}".encode()
