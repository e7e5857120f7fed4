"""Compares the CPU time per model call of Perdure's model client and the official `openai` package.

    python benchmarks/stream_cpu.py

The scripted server runs in another process and is not counted. The clients alternate, and each figure is the median
of the rounds.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import NamedTuple

import openai
from harness import start_model_process

from perdure_activities.models import ModelRequest, send_model_request
from perdure_activities.runtime.environment import Environment
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider


class Workload(NamedTuple):
    token_count: int
    token_interval_seconds: float
    concurrency: int
    call_count: int


WORKLOADS = {
    "2,000 tokens in one write": Workload(2000, 0, 1, 3),
    "2,000 tokens, 1 ms apart": Workload(2000, 0.001, 1, 1),
    "a 5-token response": Workload(5, 0, 1, 100),
    "1,000 concurrent streams, 20 tokens 0.2 s apart": Workload(20, 0.2, 1000, 1000),
}
type CallModel = Callable[[], Awaitable[str]]
type ClientFactory = Callable[[str], AbstractAsyncContextManager[CallModel]]


@asynccontextmanager
async def open_perdure_client(url: str) -> AsyncIterator[CallModel]:
    providers = {"lab": Provider(base_url=url)}
    environment = Environment()

    async def call_model() -> str:
        fragments: list[str] = []
        config = ModelConfig(model="lab/small")
        request = ModelRequest(
            config=config, providers=providers, environment=environment, messages=[{"role": "user", "content": "Hi"}]
        )
        await send_model_request(request, lambda kind, text: fragments.append(text))
        return "".join(fragments)

    yield call_model


@asynccontextmanager
async def open_openai_client(url: str) -> AsyncIterator[CallModel]:
    client = openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=None)

    async def call_model() -> str:
        stream = await client.chat.completions.create(
            model="small",
            messages=[{"role": "user", "content": "Hi"}],
            stream=True,
            stream_options={"include_usage": True},
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])

    async with client:
        yield call_model


async def measure_cpu_time(open_client: ClientFactory, url: str, workload: Workload) -> float:
    """Return the CPU time per call in milliseconds, after one warm-up call."""
    async with open_client(url) as call_model:
        await call_model()
        start_time = time.process_time()
        for _ in range(workload.call_count // workload.concurrency):
            texts = await asyncio.gather(*(call_model() for _ in range(workload.concurrency)))
            assert all(text == "word " * workload.token_count for text in texts)
        return (time.process_time() - start_time) * 1000 / workload.call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    round_count = parser.parse_args().rounds
    print(f"| CPU ms per call | Perdure | openai {openai.__version__} | share |\n|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        perdure_samples = []
        openai_samples = []
        with start_model_process("--tokens", workload.token_count, "--trickle", workload.token_interval_seconds) as url:
            for _ in range(round_count):
                perdure_samples.append(asyncio.run(measure_cpu_time(open_perdure_client, url, workload)))
                openai_samples.append(asyncio.run(measure_cpu_time(open_openai_client, url, workload)))
        perdure_ms = statistics.median(perdure_samples)
        openai_ms = statistics.median(openai_samples)
        print(f"| {name} | {perdure_ms:.2f} | {openai_ms:.2f} | {perdure_ms / openai_ms:.0%} |", flush=True)


if __name__ == "__main__":
    main()
