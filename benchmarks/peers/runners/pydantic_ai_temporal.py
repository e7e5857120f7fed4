"""A Pydantic AI agent made durable by its Temporal capability."""

import asyncio

from temporalio import workflow

# Passed through, so that the sandbox does not build the agent again for each run.
with workflow.unsafe.imports_passed_through():
    from benchmarks.peers.job import build_prompt
    from benchmarks.peers.runners.pydantic_ai_agent import agent, client, job
    from pydantic_ai.durable_exec.temporal import PydanticAIPlugin, PydanticAIWorkflow
    from temporalio.client import Client
    from temporalio.worker import Worker


@workflow.defn
class Chain(PydanticAIWorkflow):
    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, flow: int) -> str:
        text = ""
        for step in range(job.step_count):
            result = await agent.run(build_prompt(flow, step, text))
            text = result.output
        return text


async def main() -> None:
    temporal = await Client.connect(str(job.server_address), plugins=[PydanticAIPlugin()])
    async with client, Worker(temporal, task_queue="peers", workflows=[Chain]):
        await job.run_flows(
            lambda flow: temporal.execute_workflow(Chain.run, flow, id=f"flow-{flow}", task_queue="peers")
        )


if __name__ == "__main__":
    asyncio.run(main())
