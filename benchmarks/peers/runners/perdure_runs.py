"""Perdure's Python API, with a run for each flow."""

import asyncio

from benchmarks.peers.job import Job
from benchmarks.peers.runners.perdure_flow_file import write_flow

import perdure


async def main(job: Job) -> None:
    flow = perdure.load(write_flow(job))
    async with perdure.AsyncClient() as client:

        async def run_chain(flow_index: int) -> str:
            record = await client.run(flow, {"flow": flow_index})
            return record.outputs["text"]

        await job.run_flows(run_chain)


if __name__ == "__main__":
    asyncio.run(main(Job.from_arguments()))
