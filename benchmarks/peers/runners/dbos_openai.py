"""DBOS with each call of the `openai` client as a step: on SQLite, its default, or on PostgreSQL."""

import asyncio

from benchmarks.peers.job import MODEL, Job, build_prompt
from benchmarks.peers.runners.openai_client import create_openai_client
from dbos import DBOS
from openai.types.chat import ChatCompletionMessageParam

job = Job.from_arguments()
client = create_openai_client(job)


@DBOS.step(retries_allowed=True)
async def call_model(text: str) -> str:
    messages: list[ChatCompletionMessageParam] = [{"role": "user", "content": text}]
    if not job.stream:
        return (await client.chat.completions.create(model=MODEL, messages=messages)).choices[0].message.content or ""
    chunks = await client.chat.completions.create(model=MODEL, messages=messages, stream=True)
    return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks if chunk.choices])


@DBOS.workflow()
async def run_chain(flow: int) -> str:
    text = ""
    for step in range(job.step_count):
        text = await call_model(build_prompt(flow, step, text))
    return text


async def main() -> None:
    async with client:
        await job.run_flows(run_chain)


if __name__ == "__main__":
    database = job.server_address or f"sqlite:///{job.directory}/dbos.sqlite"
    DBOS(config={"name": "peers", "system_database_url": database, "enable_otlp": False})
    DBOS.launch()
    asyncio.run(main())
    DBOS.destroy()
