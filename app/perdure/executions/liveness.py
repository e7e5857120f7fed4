"""Determining whether a worker is executing a run or batch. This needs no Temporal server."""

from collections.abc import Iterable
from pathlib import Path

from perdure.lazy_resource import LazyResource
from perdure_store.rows import StoredExecution
from perdure_store.store import Store
from perdure_worker.host_lock import is_host_alive
lazy from perdure_worker.host import Host


class WorkerLiveness:
    def __init__(self, store: Store, data_directory: Path, host: LazyResource[Host]) -> None:
        self._store = store
        self._data_directory = data_directory
        self._host = host

    def is_local_host(self, host_id: str | None) -> bool:
        """Return whether `host_id` identifies this client's host."""
        local_host = self._host.get_if_open()
        return local_host is not None and local_host.id == host_id

    def is_hosted(self, execution_id: str, host_id: str | None) -> bool:
        """Return whether an execution needs no takeover, because its host is alive or it is on a shared queue."""
        if host_id is None:
            return True
        local_host = self._host.get_if_open()
        if local_host is not None and local_host.id == host_id:
            return execution_id not in local_host.incomplete_takeovers
        return is_host_alive(self._data_directory, host_id)

    def is_host_alive(self, host_id: str) -> bool:
        return self.is_local_host(host_id) or is_host_alive(self._data_directory, host_id)

    async def list_served_queues(self, executions: Iterable[StoredExecution]) -> set[str]:
        """Return the shared queues that have a worker. Skip the query if none of `executions` is on a shared queue."""
        if any(execution.host is None for execution in executions):
            return await self._store.worker_heartbeats.list_served_queues()
        return set()

    def has_worker(self, execution: StoredExecution, served_queues: set[str]) -> bool:
        if execution.host is None:
            return execution.queue in served_queues
        return self.is_hosted(execution.id, execution.host)
