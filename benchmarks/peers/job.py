"""The job that every runner executes."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

MODEL = "scripted"
API_KEY = "unused"


@dataclass(frozen=True)
class Job:
    """`flow_count` flows, `concurrency` at a time. Each makes `step_count` sequential calls, with `build_prompt`."""

    base_url: str
    flow_count: int
    concurrency: int
    step_count: int
    stream: bool
    directory: str
    """An empty directory for the runner's files. It is also PERDURE_HOME."""
    server_address: str | None
    """The address of the contender's Temporal server or database."""

    @classmethod
    def from_arguments(cls) -> Job:
        return cls(**json.loads(sys.argv[1]))

    async def run_flows(self, run_flow: Callable[[int], Awaitable[str]]) -> None:
        flow_indexes = iter(range(self.flow_count))

        async def run_remaining_flows() -> None:
            for index in flow_indexes:
                if not await run_flow(index):
                    raise RuntimeError(f"flow {index} returned no text")

        await asyncio.gather(*(run_remaining_flows() for _ in range(self.concurrency)))


def build_prompt(flow_index: int | str, step_index: int, previous_text: str) -> str:
    """Return a prompt from which the model server checks that each step is sent once, with the previous response."""
    return f"flow {flow_index} step {step_index}: {previous_text}"
