"""`Settings`: the locations of a process's store and Temporal server, with defaults from environment variables."""

import asyncio
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

lazy from temporalio.envconfig import ClientConfig, ClientConnectConfig

from perdure_flow import data_directories
from perdure_flow.errors import SetupError
from perdure_worker.embedded import temporal_server
from perdure_worker.encryption import ENCRYPTION_KEY_VARIABLE, Keyring
from perdure_worker.local_model import ollama_server
lazy from perdure_store.store import Store

SHARED_QUEUE = "perdure"


@dataclass
class Settings:
    home: Path = field(default_factory=data_directories.get_data_directory)
    database_url: str | None = field(default_factory=lambda: os.environ.get("PERDURE_DATABASE_URL") or None, repr=False)
    queue: str | None = field(default_factory=lambda: os.environ.get("PERDURE_TASK_QUEUE") or None)
    encryption_key: str | None = field(
        default_factory=lambda: os.environ.get(ENCRYPTION_KEY_VARIABLE) or None, repr=False
    )
    metrics_address: str | None = None
    """Only a worker sets it, because only one process can listen on a port."""
    grace_seconds: float = 0
    """The time that the calls in progress of the runs that this process hosts get to finish when it stops."""
    logs_retries: bool = True
    """Whether Temporal's SDK logs each poller's retries during an outage. A server logs the outage once instead."""

    @cached_property
    def cluster(self) -> ClientConnectConfig | None:
        """The connection options from Temporal's environment variables or profile, or None if they name no server."""
        try:
            config = ClientConfig.load_client_connect_config()
        except (RuntimeError, ValueError, OSError) as error:
            raise SetupError(f"Temporal's settings cannot be read: {error}") from None
        return config if config.get("target_host") else None

    @property
    def shared_queue(self) -> str | None:
        """The task queue of the workers that execute new runs, or None if this process executes them itself."""
        return self.queue or (SHARED_QUEUE if self.database_url and self.cluster else None)

    def get_ui_link(self, workflow_id: str) -> str | None:
        """Return the URL of `workflow_id` in Temporal UI, or None. PERDURE_TEMPORAL_UI gives a cluster's UI."""
        query = ""
        if self.cluster is not None:
            root_url = os.environ.get("PERDURE_TEMPORAL_UI")
            namespace = self.cluster.get("namespace", "default")
        else:
            server = temporal_server.find_running(self.home)
            root_url = server.ui_url if server else None
            namespace = temporal_server.NAMESPACE
            if server and server.ui_token:
                query = f"?token={server.ui_token}"
        if not root_url:
            return None
        return f"{root_url.rstrip('/')}/namespaces/{namespace}/workflows/{quote(workflow_id, safe='')}{query}"

    async def open_store(self) -> Store:
        """Open the store. Raise `SetupError` if it is encrypted with a key that `encryption_key` lacks."""
        # This is checked here because every command opens the store, including those that never connect to a daemon.
        await asyncio.to_thread(temporal_server.restart_if_unguarded, self.home)
        await asyncio.to_thread(ollama_server.restart_if_unguarded, self.home)
        keyring = Keyring(self.encryption_key)
        store = await Store.open(self.home, self.database_url, keyring)
        if not await store.encryption_keys.register(keyring.key_ids):
            await store.close()
            raise keyring.create_missing_key_error("the store")
        return store
