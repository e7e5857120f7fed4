"""LangGraph with its SQLite checkpointer, saving each step before the next starts."""

import asyncio
from typing import Any, TypedDict

from benchmarks.peers.job import API_KEY, MODEL, Job, build_prompt
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, StateGraph
from openai import DefaultAioHttpClient


class State(TypedDict):
    flow: int
    text: str


async def main(job: Job) -> None:
    http = DefaultAioHttpClient()
    model = ChatOpenAI(
        model=MODEL,
        base_url=job.base_url,
        api_key=API_KEY,
        streaming=job.stream,
        use_responses_api=False,
        http_async_client=http,
    )

    def build_node(step: int) -> Any:
        async def call_model(state: State) -> dict[str, str]:
            return {"text": (await model.ainvoke(build_prompt(state["flow"], step, state["text"]))).text}

        return call_model

    builder = StateGraph(State).add_sequence([(f"step{step}", build_node(step)) for step in range(job.step_count)])
    builder.add_edge(START, "step0")
    async with http, AsyncSqliteSaver.from_conn_string(f"{job.directory}/checkpoints.sqlite") as saver:
        graph = builder.compile(checkpointer=saver)

        async def run_chain(flow: int) -> str:
            state = await graph.ainvoke(
                {"flow": flow, "text": ""}, {"configurable": {"thread_id": str(flow)}}, durability="sync"
            )
            return str(state["text"])

        await job.run_flows(run_chain)


if __name__ == "__main__":
    asyncio.run(main(Job.from_arguments()))
