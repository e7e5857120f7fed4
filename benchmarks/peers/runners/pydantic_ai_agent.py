"""The agent that `pydantic_ai_temporal` runs."""

from collections.abc import AsyncIterable
from datetime import timedelta

from benchmarks.peers.job import MODEL, Job
from benchmarks.peers.runners.openai_client import create_openai_client
from pydantic_ai import Agent, AgentStreamEvent, RunContext
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


async def discard_events(context: RunContext[None], events: AsyncIterable[AgentStreamEvent]) -> None:
    """Consume the stream. A durable agent streams only if it has an event handler."""
    async for _ in events:
        pass


job = Job.from_arguments()
client = create_openai_client(job)
durability = TemporalDurability(
    event_stream_handler=discard_events if job.stream else None,
    # With 100 streams on one busy process, the default timeout of 60 s could expire and repeat a call.
    activity_config={"start_to_close_timeout": timedelta(minutes=5)},
)
model = OpenAIChatModel(MODEL, provider=OpenAIProvider(openai_client=client))
agent = Agent(model, name="peers", capabilities=[durability])
