"""A data directory with its embedded Temporal server. Scenarios use it one after another."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

import perdure
from perdure_worker.embedded import temporal_server


@dataclass
class Deployment:
    directory: Path
    client: perdure.AsyncClient
    """Reads records and reaches Temporal. It never works on a run: only commands do, so that faults can hit them."""

    @property
    def home(self):
        return self.directory / "home"

    async def get_temporal_client(self):
        return (await self.client.session.get_connection()).client

    def find_processes(self, directory):
        """Return the processes whose working directory is in `directory`. It is private, so they are all ours."""
        assert directory.is_relative_to(self.directory)
        processes = psutil.process_iter(["cwd"])
        return [process for process in processes if Path(process.info["cwd"] or "/").is_relative_to(directory)]


@asynccontextmanager
async def open_deployment(directory):
    directory.mkdir()
    try:
        async with perdure.AsyncClient(home=directory / "home") as client:
            deployment = Deployment(directory, client)
            await deployment.get_temporal_client()
            yield deployment
    finally:
        await asyncio.to_thread(temporal_server.stop_server, directory / "home", force=True)
