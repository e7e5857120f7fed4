"""Sends signed webhooks to `perdure serve`, and prints a report as JSON.

    python benchmarks/webhooks.py kills     # 10,000 deliveries, a tenth of them duplicates, while servers are killed
    python benchmarks/webhooks.py latency   # the time to acknowledge 20 deliveries a second, while their runs execute

Each run posts its event's number to an effects server. The exit code is 1 unless every acknowledged
event had exactly one run and one effect.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from aiohttp import web
from harness import LLM_NODE, start_model_process, use_temporary_home

import perdure
from support.api_server import ApiServer
from support.webhook_flows import write_webhook_flow
from support.webhook_senders import SECRET, encode_body, sign_request

FLOW_NAME = "webhook-benchmark"
DUPLICATE_SHARE = 0.1
SENDER_COUNT = 16
PADDING = "x" * 8000
"""About the size of one of GitHub's events."""
GOAL_MILLISECONDS = 50
POLL_INTERVAL_SECONDS = 0.05
STALL_TIMEOUT_SECONDS = 120


class Scenario:
    """The servers, the sender and the effects that they have caused."""

    def __init__(self, directory: Path, session: aiohttp.ClientSession, client: perdure.AsyncClient) -> None:
        self.directory = directory
        self.session = session
        self.client = client
        self.servers: list[ApiServer] = []
        self.effect_counts: Counter[int] = Counter()
        self.acknowledged_counts: Counter[int] = Counter()
        self.status_counts: Counter[str] = Counter()
        self.uncertain_count = 0
        self.random = random.Random(1)

    async def record_effect(self, request: web.Request) -> web.Response:
        self.effect_counts[(await request.json())["number"]] += 1
        return web.json_response({})

    async def start_server(self) -> ApiServer:
        return await asyncio.to_thread(ApiServer, self.directory, HOOK_SECRET=SECRET)

    async def send_event(self, number: int) -> None:
        """Send the event until it gets a 2xx, as a sender that retries does."""
        content = encode_body({"number": number, "padding": PADDING})
        while True:
            url = f"{self.random.choice(self.servers).url}/hooks/{FLOW_NAME}/hook"
            headers = sign_request("standard", content, event_id=f"event-{number}")
            try:
                async with self.session.post(url, data=content, headers=headers) as response:
                    self.status_counts[str(response.status)] += 1
                    if response.ok:
                        self.acknowledged_counts[number] += 1
                        return
                    assert response.status == 429, await response.text()
                    delay_seconds = float(response.headers["retry-after"])
            except aiohttp.ClientError:
                self.status_counts["no response"] += 1
                delay_seconds = 0.25
            await asyncio.sleep(delay_seconds)

    async def kill_servers(self, kill_count: int, get_progress: Callable[[], float]) -> None:
        """Kill and replace a server at evenly spaced values of `get_progress`, which rises from 0 to 1."""
        for kill_number in range(1, kill_count + 1):
            while get_progress() < kill_number / (kill_count + 1):
                await asyncio.sleep(POLL_INTERVAL_SECONDS / 10)
            index = kill_number % len(self.servers)
            self.servers[index].kill()
            self.servers[index] = await self.start_server()
            print(f"kill {kill_number} of {kill_count}", file=sys.stderr)

    async def wait_until_idle(self) -> None:
        """Wait until no delivery is pending and no run is unfinished, answering each request of an uncertain effect."""
        effect_count = -1
        while True:
            if self.effect_counts.total() != effect_count:
                effect_count = self.effect_counts.total()
                deadline = time.monotonic() + STALL_TIMEOUT_SECONDS
            assert time.monotonic() < deadline, f"no effect for {STALL_TIMEOUT_SECONDS} s:\n{self.servers[0].output}"
            await asyncio.sleep(10 * POLL_INTERVAL_SECONDS)
            if await self.client.deliveries(flow=FLOW_NAME, status="pending", limit=1):
                continue
            await self._answer_requests()
            if all(run.finished for run in await self.client.runs(flow=FLOW_NAME, limit=10**9)):
                return

    async def _answer_requests(self) -> None:
        """Repeat an effect that a kill interrupted only if the effects server lacks it, as an operator would."""
        for summary in await self.client.runs(flow=FLOW_NAME, status="waiting"):
            run = await self.client.show(summary.id)
            operation = "reject" if self.effect_counts[run.inputs["number"]] else "approve"
            server = self.servers[0]
            url = f"{server.url}/api/runs/{run.id}/{operation}"
            headers = {"authorization": f"Bearer {server.token}"}
            with suppress(aiohttp.ClientError):
                async with self.session.post(url, headers=headers) as response:
                    self.uncertain_count += response.ok

    async def build_report(self) -> dict[str, Any]:
        deliveries = await self.client.deliveries(flow=FLOW_NAME, status="started", limit=10**9)
        run_count = len(await self.client.runs(flow=FLOW_NAME, limit=10**9))
        return {
            "acknowledged": self.acknowledged_counts.total(),
            "events": len(self.acknowledged_counts),
            "responses": dict(sorted(self.status_counts.items())),
            "duplicates_counted": sum(delivery.duplicate_count for delivery in deliveries),
            "runs": run_count,
            "effects": self.effect_counts.total(),
            "events_lost": sum(number not in self.effect_counts for number in self.acknowledged_counts),
            "events_repeated": sum(count > 1 for count in self.effect_counts.values()),
            "uncertain_effects_answered": self.uncertain_count,
        }


@asynccontextmanager
async def open_scenario(directory: Path, server_count: int, model_url: str | None = None) -> AsyncIterator[Scenario]:
    """Start the effects server and `server_count` servers. With `model_url`, each run calls that model first."""
    directory.mkdir()
    async with aiohttp.ClientSession() as session, perdure.AsyncClient() as client:
        scenario = Scenario(directory, session, client)
        application = web.Application()
        application.router.add_post("/", scenario.record_effect)
        runner = web.AppRunner(application, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        effect_node = {
            "type": "http",
            "method": "POST",
            "url": f"http://127.0.0.1:{runner.addresses[0][1]}/",
            "json": {"number": "{{ inputs.number }}"},
        }
        flow = {"inputs": {"number": {"type": "integer"}}, "nodes": {"effect": effect_node}, "outputs": {}}
        if model_url is not None:
            flow["providers"] = {"lab": {"base_url": model_url}}
            flow["nodes"] = {"draft": LLM_NODE, "effect": {**effect_node, "after": ["draft"]}}
        write_webhook_flow(directory, FLOW_NAME, "standard", flow=flow, inputs={"number": "{{ body.number }}"})
        try:
            for _ in range(server_count):
                scenario.servers.append(await scenario.start_server())
            yield scenario
        finally:
            for server in scenario.servers:
                server.kill()
            await runner.cleanup()


async def measure_kills(directory: Path, delivery_count: int, kill_count: int, server_count: int) -> dict[str, Any]:
    async with open_scenario(directory, server_count) as scenario:
        event_count = delivery_count - int(delivery_count * DUPLICATE_SHARE)
        duplicated_numbers = scenario.random.sample(range(event_count), delivery_count - event_count)
        # Half of the duplicates race their originals, and the others arrive at any later time.
        positions = [(float(number), number) for number in range(event_count)]
        for index, number in enumerate(duplicated_numbers):
            positions.append((number if index % 2 else scenario.random.uniform(number, event_count), number))
        numbers = iter([number for _, number in sorted(positions)])

        async def send_events() -> None:
            for number in numbers:
                await scenario.send_event(number)

        def get_progress() -> float:
            return (scenario.acknowledged_counts.total() + len(scenario.effect_counts)) / (delivery_count + event_count)

        start_time = time.monotonic()
        killer = asyncio.create_task(scenario.kill_servers(kill_count, get_progress))
        await asyncio.gather(*(send_events() for _ in range(SENDER_COUNT)))
        await scenario.wait_until_idle()
        if get_progress() == 1:
            await killer
        killer.cancel()
        elapsed_seconds = round(time.monotonic() - start_time, 1)
        return {**await scenario.build_report(), "kills": kill_count, "seconds": elapsed_seconds}


async def measure_latency(directory: Path, delivery_count: int, rate: float, model_url: str | None) -> dict[str, Any]:
    """Send at fixed times whether or not earlier requests have returned, and measure from those times."""
    async with open_scenario(directory, 1, model_url) as scenario:
        await scenario.send_event(-1)  # The first run imports modules.
        await scenario.wait_until_idle()
        server_process = psutil.Process(scenario.servers[0].process.pid)
        initial_cpu_seconds = sum(server_process.cpu_times()[:2])
        start_time = time.monotonic()

        async def time_event(number: int) -> float:
            send_time = start_time + number / rate
            await asyncio.sleep(send_time - time.monotonic())
            await scenario.send_event(number)
            return 1000 * (time.monotonic() - send_time)

        latencies = await asyncio.gather(*map(time_event, range(delivery_count)))
        backlog = len(scenario.acknowledged_counts) - len(scenario.effect_counts)
        await scenario.wait_until_idle()
        cpu_seconds = sum(server_process.cpu_times()[:2]) - initial_cpu_seconds
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        share_within_goal = sum(latency <= GOAL_MILLISECONDS for latency in latencies) / delivery_count
        return {
            **await scenario.build_report(),
            **{f"p{percentile}_ms": round(percentiles[percentile - 1], 1) for percentile in (50, 95, 99)},
            "max_ms": round(max(latencies), 1),
            f"share_within_{GOAL_MILLISECONDS}_ms": round(share_within_goal, 4),
            "unfinished_at_last_delivery": backlog,
            "server_cpu_ms_per_run": round(1000 * cpu_seconds / delivery_count, 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="scenario", required=True)
    kills_parser = subparsers.add_parser("kills")
    kills_parser.add_argument("--deliveries", type=int, default=10_000)
    kills_parser.add_argument("--kills", type=int, default=10)
    kills_parser.add_argument("--servers", type=int, default=1, help="`serve` processes that share the store")
    latency_parser = subparsers.add_parser("latency")
    latency_parser.add_argument("--deliveries", type=int, default=1200)
    latency_parser.add_argument("--rate", type=float, default=20, help="deliveries per second")
    latency_parser.add_argument("--model-call", action="store_true", help="call a scripted model before the effect")
    options = parser.parse_args()
    with use_temporary_home() as home:
        if options.scenario == "kills":
            report = asyncio.run(measure_kills(home / "flows", options.deliveries, options.kills, options.servers))
        else:
            with start_model_process() if options.model_call else nullcontext() as model_url:
                report = asyncio.run(measure_latency(home / "flows", options.deliveries, options.rate, model_url))
    print(json.dumps(report, indent=1))
    is_exactly_once = report["events"] == report["runs"] == report["effects"] and not report["events_lost"]
    sys.exit(0 if is_exactly_once else 1)


if __name__ == "__main__":
    main()
