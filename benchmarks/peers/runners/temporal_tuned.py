"""The activity chain with eager start, for Perdure's tuned server."""

import asyncio

from benchmarks.peers.job import Job
from benchmarks.peers.runners.activity_chain import run

if __name__ == "__main__":
    asyncio.run(run(Job.given(), eager=True))
