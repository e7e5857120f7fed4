"""Measures a token's latency to an event subscriber, and one worker's memory use under many slow streams.

python benchmarks/streams.py [--streams 1000]
"""

import argparse
import asyncio
import subprocess
import threading
import time
from statistics import median, quantiles

from harness import LLM_NODE, PERDURE_COMMAND, measure_command, use_temporary_home, write_flow

import perdure
from support.model_server import ModelServer, ScriptedResponse

TOKEN_COUNT = 200
TOKEN_INTERVAL_SECONDS = 0.02


async def stream_timestamps(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    await reader.readuntil(b"\r\n\r\n")
    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n")
    await asyncio.sleep(0.5)  # Time for the subscriber to connect.
    for _ in range(TOKEN_COUNT):
        await asyncio.sleep(TOKEN_INTERVAL_SECONDS)
        writer.write(b'data: {"choices": [{"delta": {"content": "%.6f "}}]}\n\n' % time.monotonic())
    writer.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n')
    await reader.read(2**20)
    writer.close()


def measure_token_latency() -> None:
    """Print the latency of tokens. Each token's text is the time at which the server sent it."""
    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(stream_timestamps, "127.0.0.1", 0))
    port = server.sockets[0].getsockname()[1]
    threading.Thread(target=loop.run_forever, daemon=True).start()

    async def report_latency(client: perdure.AsyncClient, run_id: str, title: str, goal_ms: int) -> None:
        delays = [
            1000 * (time.monotonic() - float(send_time))
            async for event in client.events(run_id)
            if event.type == "text"
            for send_time in event.text.split()
        ]
        assert len(delays) == TOKEN_COUNT
        summary = f"median {median(delays):.0f} ms, 95th percentile {quantiles(delays, n=20)[-1]:.0f} ms"
        print(f"Token latency to a subscriber in {title}: {summary} (goal: {goal_ms} ms)")

    async def run_flows(flow: object) -> None:
        async with perdure.AsyncClient() as client:
            await report_latency(client, await client.start(flow), "the same process", 20)
            command = [*PERDURE_COMMAND, "run", flow, "--id", "other", "--quiet"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL):
                while len(await client.runs()) < 2:
                    await asyncio.sleep(0.05)
                await report_latency(client, "other", "another process", 100)

    with use_temporary_home() as home:
        asyncio.run(run_flows(write_flow(home, f"http://127.0.0.1:{port}/v1", {"reply": LLM_NODE})))


def measure_slow_streams(stream_count: int) -> None:
    """Run streams that outlast the heartbeat timeout, so that a worker that misses heartbeats would repeat some."""
    with (
        use_temporary_home() as home,
        ModelServer(lambda _: ScriptedResponse(["word "] * 200, event_interval_seconds=0.2)) as model,
    ):
        map_node = {
            "type": "map",
            "over": list(range(stream_count)),
            "concurrency": stream_count,
            "nodes": {"reply": {**LLM_NODE, "prompt": "{{ item }}"}},
            "outputs": {"text": "{{ reply.text }}"},
        }
        seconds, megabytes = measure_command("run", write_flow(home, model.url, {"streams": map_node}))
        repeated_count = len(model.prompts) - len(set(model.prompts))
        print(
            f"{stream_count:,} streams of 40 s: {model.peak:,} concurrent, {repeated_count} repeated, "
            f"{seconds:.1f} s, {megabytes:.0f} MB"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    stream_count = parser.parse_args().streams
    measure_token_latency()
    if stream_count:
        measure_slow_streams(stream_count)


if __name__ == "__main__":
    main()
