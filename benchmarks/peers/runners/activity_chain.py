"""Plain Temporal activities over httpx: the baseline cost of Temporal itself."""

import json
import math
from datetime import timedelta
from itertools import cycle

import httpx
from benchmarks.peers.job import MODEL, Job, build_prompt
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

# One httpx pool slows down with the square of its connections.
CONNECTIONS_PER_CLIENT = 8


@workflow.defn
class Chain:
    @workflow.run
    async def run(self, flow: int, step_count: int) -> str:
        text = ""
        for step in range(step_count):
            text = await workflow.execute_activity(
                "call_model", build_prompt(flow, step, text), start_to_close_timeout=timedelta(minutes=5)
            )
        return text


async def run_job(job: Job, *, eager: bool) -> None:
    client_count = math.ceil(job.concurrency / CONNECTIONS_PER_CLIENT)
    tls = httpx.create_ssl_context()  # Shared, because creating one is slow.
    clients = cycle([httpx.AsyncClient(base_url=job.base_url, timeout=300, verify=tls) for _ in range(client_count)])

    @activity.defn
    async def call_model(text: str) -> str:
        body = {"model": MODEL, "messages": [{"role": "user", "content": text}], "stream": job.stream}
        async with next(clients).stream("POST", "chat/completions", json=body) as response:
            if not job.stream:
                return str(json.loads(await response.aread())["choices"][0]["message"]["content"])
            chunks = [json.loads(line[6:]) async for line in response.aiter_lines() if line.startswith("data: {")]
        return "".join(choice["delta"].get("content", "") for chunk in chunks for choice in chunk["choices"])

    temporal = await Client.connect(str(job.server_address))
    sandbox = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("benchmarks"))
    async with Worker(
        temporal, task_queue="peers", workflows=[Chain], activities=[call_model], workflow_runner=sandbox
    ):
        await job.run_flows(
            lambda flow: temporal.execute_workflow(
                Chain.run, args=[flow, job.step_count], id=f"flow-{flow}", task_queue="peers", request_eager_start=eager
            )
        )
