"""A cluster as processes on loopback: a PostgreSQL database, a Temporal server and `perdure worker` processes."""

import os
import uuid
from contextlib import contextmanager
from unittest import mock

import perdure
from perdure_worker.embedded import temporal_server
from support.commands import Command
from support.postgres import PostgresServer


class Cluster:
    """Starts workers, commands and clients on a unique task queue, so that clusters can share a Temporal server."""

    def __init__(self, directory, database_url, temporal_address):
        self.directory = directory
        self.workers = []
        self.env = {
            "PERDURE_DATABASE_URL": database_url,
            "TEMPORAL_ADDRESS": temporal_address,
            "PERDURE_TASK_QUEUE": f"queue-{uuid.uuid4().hex[:8]}",
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers:
            worker.kill()

    def start_command(self, *arguments, **env):
        """Start a command with its own data directory, as if on a separate machine."""
        home = self.directory / f"home-{uuid.uuid4().hex[:8]}"
        return Command(*arguments, cwd=self.directory, env={**self.env, "PERDURE_HOME": str(home), **env})

    def add_workers(self, count, *arguments, **env):
        """Start `count` workers, and return them once they are ready."""
        new_workers = [self.start_command("worker", *arguments, **env) for _ in range(count)]
        self.workers += new_workers
        for worker in new_workers:
            worker.expect("Working on")
        return new_workers

    @contextmanager
    def open_client(self, **env):
        with mock.patch.dict(os.environ, self.env | env), perdure.Client(home=self.directory / "home") as client:
            yield client


@contextmanager
def start_cluster(directory):
    """Yield a cluster with dedicated Temporal and PostgreSQL servers, and its `PostgresServer`."""
    try:
        with PostgresServer() as postgres:
            server = temporal_server.ensure_running(directory)
            with Cluster(directory, postgres.create_database(), server.address) as cluster:
                yield cluster, postgres
    finally:
        temporal_server.stop_server(directory, force=True)
