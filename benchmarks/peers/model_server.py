"""A scripted OpenAI chat server. Its responses are prebuilt, so that it takes little CPU from the contenders."""

import asyncio
import json
import re
import sys
import time
from typing import Any

from benchmarks.peers.job import MODEL


def _format_response(body: bytes, content_type: str = "application/json") -> bytes:
    return f"HTTP/1.1 200 OK\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n".encode() + body


def _build_completion(tokens: list[str], *, stream: bool) -> bytes:
    envelope = {"id": "chatcmpl-1", "created": 1, "model": MODEL}
    usage = {"prompt_tokens": 10, "completion_tokens": len(tokens), "total_tokens": 10 + len(tokens)}
    if not stream:
        choice = {"index": 0, "message": {"role": "assistant", "content": "".join(tokens)}, "finish_reason": "stop"}
        return _format_response(
            json.dumps({**envelope, "object": "chat.completion", "choices": [choice], "usage": usage}).encode()
        )
    deltas = [{"role": "assistant", "content": ""}, *({"content": token} for token in tokens), {}]
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None if delta else "stop"}]} for delta in deltas
    ]
    chunks.append({"choices": [], "usage": usage})
    events = [json.dumps({**envelope, "object": "chat.completion.chunk", **chunk}) for chunk in chunks]
    return _format_response(
        "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode(), "text/event-stream"
    )


class ScriptedServer:
    def __init__(self, delay_seconds: float, token_count: int) -> None:
        tokens = ["w0", *(f" w{index}" for index in range(1, token_count))]
        self._text = "".join(tokens).encode()
        self._responses = {stream: _build_completion(tokens, stream=stream) for stream in (False, True)}
        self._delay_seconds = delay_seconds
        self._calls: list[dict[str, Any]] = []

    async def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"content-length: *(\d+)", head, re.IGNORECASE)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"GET /calls "):
                    writer.write(_format_response(json.dumps(self._calls).encode()))
                else:
                    writer.write(await self._handle_completion(body))
        except asyncio.IncompleteReadError, ConnectionError:
            writer.close()

    async def _handle_completion(self, body: bytes) -> bytes:
        stream = bool(json.loads(body).get("stream"))
        label = re.search(rb"flow (\d+) step (\d+):", body)
        flow, step = map(int, label.groups()) if label else (-1, -1)
        has_previous_text = step == 0 or self._text in body
        self._calls.append(
            {
                "time": time.perf_counter(),
                "flow": flow,
                "step": step,
                "stream": stream,
                "has_previous_text": has_previous_text,
            }
        )
        await asyncio.sleep(self._delay_seconds)
        return self._responses[stream]


async def main(delay_seconds: float, token_count: int) -> None:
    server = await asyncio.start_server(
        ScriptedServer(delay_seconds, token_count).handle_connection, "127.0.0.1", 0, backlog=2048
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    # The pipe closes when the parent exits, even on SIGKILL.
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), int(sys.argv[2])))
