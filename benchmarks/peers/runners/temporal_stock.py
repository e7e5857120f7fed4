"""The activity chain as Temporal's tutorials would run it."""

import asyncio

from benchmarks.peers.job import Job
from benchmarks.peers.runners.activity_chain import run_job

if __name__ == "__main__":
    asyncio.run(run_job(Job.from_arguments(), eager=False))
