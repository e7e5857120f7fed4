"""Times the workloads that the other benchmarks omit, each at its full size and at a tenth of it.

    python benchmarks/wide.py [NAME...]

Runs use one open client, so no figure includes process start-up, except that of the `runs` command.
"""

import asyncio
import os
import sys
import time
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

from harness import LLM_NODE, build_chain, start_model_process, time_command, use_temporary_home, write_flow

import perdure
from perdure_flow.contracts.payloads import RunInfo
from support.flows import write_flow_file
from support.long_runs import AGENT_FLOW, CountingModel
from support.model_server import ModelServer

Client = perdure.AsyncClient
BRANCH_NODE = {"type": "branch", "source": {"n": 1}, "cases": {"one": {"field": "n", "op": "equals", "value": 1}}}
MERGE_NODE = {"type": "merge", "contexts": [[{"role": "user", "content": "hello"}]], "intents": ["more"]}


async def time_runs(*runs: Awaitable[perdure.RunRecord]) -> float:
    start_time = time.perf_counter()
    records = await asyncio.gather(*runs)
    assert all(record.status == "completed" for record in records), records[0].error
    return time.perf_counter() - start_time


async def time_chain(node: dict[str, object], client: Client, directory: Path, url: str, size: int) -> float:
    return await time_runs(client.run(write_flow(directory, url, build_chain(node, size))))


async def time_fan_out(client: Client, directory: Path, url: str, size: int) -> float:
    calls = {f"n{index}": {**LLM_NODE, "prompt": f"part {index}"} for index in range(size)}
    merge = {"type": "merge", "contexts": [f"{{{{ {name}.context }}}}" for name in calls]}
    return await time_runs(client.run(write_flow(directory, url, {**calls, "all": merge})))


async def time_slow_streams(client: Client, directory: Path, _: str, size: int) -> float:
    with start_model_process("--tokens", 400, "--trickle", 0.01) as url:
        flow = perdure.load(write_flow(directory, url, {"reply": LLM_NODE}))
        return await time_runs(*(client.run(flow) for _ in range(size)))


async def time_agent(client: Client, directory: Path, _: str, size: int) -> float:
    with ModelServer(CountingModel(), record=False) as model:
        flow = write_flow_file(directory / "agent.yaml", AGENT_FLOW, model)
        return await time_runs(client.run(flow, {"size": size}))


async def time_thread(client: Client, directory: Path, url: str, size: int) -> float:
    nodes = {"chat": {**LLM_NODE, "prompt": "{{ inputs.message }}", "history": "use"}}
    inputs = {"message": {"type": "string"}}
    flow = write_flow(directory, url, nodes, inputs=inputs, outputs={"reply": "{{ chat.text }}"})
    turns = [client.chat(flow, f"This is message {index}. " * 10, thread=f"of-{size}") for index in range(size // 2)]
    return sum([await time_runs(turn) for turn in turns])


async def time_attachment(client: Client, directory: Path, url: str, size: int) -> float:
    file = directory / "scan.png"
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(size * 10**6))
    nodes = {"read": {**LLM_NODE, "attachments": "{{ inputs.scan }}"}}
    flow = write_flow(directory, url, nodes, inputs={"scan": {"type": "file"}})
    return await time_runs(client.run(flow, {"scan": file}))


async def time_run_listing(client: Client, directory: Path, url: str, size: int) -> float:
    """Insert the runs directly into the store. The filters match no run, which is the worst case."""
    store = await client.session.get_store()
    fields = {"flow": "old", "queue": "old", "status": "completed", "finished": time.time()}
    runs = (RunInfo(id=f"{size}-{index}", snapshot="none") for index in range(size))
    await store.database.write(store.runs.build_insert_write(run, {}, workflow=run.id, **fields) for run in runs)
    filters = [(), ("--flow", "absent"), ("--status", "failed")]
    return max(time_command("runs", *options) for options in filters)


WORKLOADS = {
    "set": ("sequential `set` nodes", partial(time_chain, {"type": "set", "value": "{{ run.id }}"}), 500),
    "branch": ("sequential branches", partial(time_chain, BRANCH_NODE), 500),
    "merge": ("sequential merges", partial(time_chain, MERGE_NODE), 500),
    "calls": ("sequential model calls", partial(time_chain, LLM_NODE), 500),
    "fan-out": ("concurrent calls, then a merge", time_fan_out, 1000),
    "trickle": ("concurrent runs of 400 tokens, 10 ms apart", time_slow_streams, 100),
    "agent": ("turns of an agent with a shell tool", time_agent, 1000),
    "thread": ("messages of a thread, turn by turn", time_thread, 1000),
    "attachment": ("MB in an attachment", time_attachment, 20),
    "runs": ("stored runs under `perdure runs`", time_run_listing, 100_000),
}


async def main(names: list[str]) -> None:
    print("| workload | a tenth | full size | ms per unit, at full size |\n|---|---|---|---|")
    for name in names:
        title, time_workload, size = WORKLOADS[name]
        with use_temporary_home() as home, start_model_process() as url:
            async with Client() as client:
                warm_up_nodes = {"call": LLM_NODE, "route": BRANCH_NODE, "combine": MERGE_NODE}
                await client.run(write_flow(home, url, warm_up_nodes))
                small_seconds = await time_workload(client, home, url, size // 10)
                full_seconds = await time_workload(client, home, url, size)
        cells = f"{small_seconds:.2f} s | {full_seconds:.2f} s | {1000 * full_seconds / size:.3g}"
        print(f"| {size:,} {title} | {cells} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:] or list(WORKLOADS)))
