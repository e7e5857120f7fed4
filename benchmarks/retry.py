"""Recovers many runs that failed or paused in an outage with one `perdure retry`, counting at the provider.

    python benchmarks/retry.py [--runs 1000] [--provider-concurrency 8] [--provider-rate 12] [--kill]

Each run makes two model calls, and the outage hits the second. Half of the runs pause. The other half set `retries: 0`
and fail, so that a 429 fails their reruns too. The provider's limits are not stated in the flow or to `retry`.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path
from typing import Any

from harness import use_temporary_home

import perdure
from support.commands import Command
from support.flows import wait_until, write_flow_file
from support.limited_provider import LimitedProvider
from support.model_server import ModelServer

FLOW = """
    inputs: {n: {type: integer}}
    outage_timeout: 2
    nodes:
      draft: {type: llm, model: lab, prompt: "draft {{ inputs.n }}"}
      review: {type: llm, model: lab, prompt: "review {{ draft.text }}", POLICY}
    """
POLICIES = ("retry_interval: 1", "retries: 0")
SETUP_CONCURRENCY = 100
TIMEOUT_SECONDS = 3600


async def create_runs(flows: list[Path], run_count: int) -> list[str]:
    """Execute `run_count` runs until each fails or pauses, and return their statuses."""
    semaphore = asyncio.Semaphore(SETUP_CONCURRENCY)
    async with perdure.AsyncClient() as client:

        async def run_flow(index: int) -> str:
            async with semaphore:
                return (await client.run(flows[index % len(flows)], {"n": index})).status

        return await asyncio.gather(*map(run_flow, range(run_count)))


def measure_retry(title: str, provider: LimitedProvider, server: ModelServer) -> dict[str, Any]:
    """Run `perdure retry`, print what the provider has counted meanwhile, and return the retry's record."""
    paid_count = provider.paid_prompts.total()
    request_count = len(server.requests)
    rejected_count = provider.rejected_count
    server.peak = 0
    start_time = time.perf_counter()
    command = Command("retry", "--json").wait(TIMEOUT_SECONDS)
    report = {
        "seconds": round(time.perf_counter() - start_time, 1),
        "exit_code": command.status,
        **{status: count for status, count in command.json["counts"].items() if count},
        "requests": len(server.requests) - request_count,
        "paid_calls": provider.paid_prompts.total() - paid_count,
        "responses_429": provider.rejected_count - rejected_count,
        "peak_concurrency": server.peak,
    }
    print(f"{title}: {json.dumps(report)}", flush=True)
    return command.json


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--provider-concurrency", type=int, default=8, help="requests in progress")
    parser.add_argument("--provider-rate", type=float, default=12, help="requests per second")
    parser.add_argument("--latency", type=float, default=0.5, help="seconds per response")
    parser.add_argument("--kill", action="store_true", help="kill a first retry halfway")
    options = parser.parse_args()
    with use_temporary_home() as directory, ModelServer() as server:
        provider = LimitedProvider(
            server,
            concurrency=options.provider_concurrency,
            requests_per_second=options.provider_rate,
            latency_seconds=options.latency,
        )
        flows = [
            write_flow_file(directory / f"flow{index}.yaml", FLOW.replace("POLICY", policy), server)
            for index, policy in enumerate(POLICIES)
        ]
        provider.outage_status = 503
        statuses = asyncio.run(create_runs(flows, options.runs))
        print(f"outage: {statuses.count('paused')} runs paused, {statuses.count('failed')} failed", flush=True)

        provider.outage_status = 401
        measure_retry("retry with a rejected key", provider, server)
        provider.outage_status = None
        provider.is_limited = True
        if options.kill:
            with Command("retry"):
                wait_until(lambda: provider.paid_prompts.total() >= 1.5 * options.runs, TIMEOUT_SECONDS)
        record = measure_retry("retry", provider, server)
        assert record["counts"]["completed"] == record["total"], record["messages"]
        assert measure_retry("second retry", provider, server)["total"] == 0

        repeated_count = provider.paid_prompts.total() - len(provider.paid_prompts)
        print(f"{len(provider.paid_prompts):,} distinct calls were paid for, and {repeated_count} of them twice")
        assert len(provider.paid_prompts) == 2 * options.runs
        # A kill loses the responses that are in flight.
        assert repeated_count <= (options.provider_concurrency if options.kill else 0)


if __name__ == "__main__":
    main()
