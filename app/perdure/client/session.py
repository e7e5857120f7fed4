"""`Session`: the resources of one client. Each is opened when it is first needed."""

import asyncio
from collections.abc import Callable

from perdure.lazy_resource import LazyResource
from perdure_flow.errors import UsageError
from perdure_worker.encryption import ENCRYPTION_KEY_VARIABLE, Keyring, get_local_key
from perdure_worker.settings import Settings
lazy from perdure_activities.runtime.services import Services
lazy from perdure_activities.secrets.secret_inputs import SecretVault
lazy from perdure_store.store import Store
lazy from perdure_worker.host import Host
lazy from perdure_worker.local_model.ollama_server import ensure_model
lazy from perdure_worker.temporal.connection import TemporalConnection, connect_to_temporal


class Session:
    """Owns the store, the Temporal connection and the host.

    `create_activity_services` replaces the constructor of `Services`, so that flow tests can supply fakes.
    `server_prefix` is the start of the host's id and task queue, if the session belongs to a server.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        create_activity_services: Callable[..., Services] | None = None,
        server_prefix: str | None = None,
    ) -> None:
        self.settings = settings
        self._create_activity_services = create_activity_services
        self._server_prefix = server_prefix
        self._store = LazyResource(settings.open_store)
        self._connection = LazyResource(self._connect)
        self.lazy_activity_services = LazyResource(self._open_activity_services)
        self.lazy_host = LazyResource(self._open_host)

    async def get_store(self) -> Store:
        return await self._store.get()

    async def get_connection(self) -> TemporalConnection:
        return await self._connection.get()

    async def get_activity_services(self) -> Services:
        return await self.lazy_activity_services.get()

    async def get_host(self) -> Host:
        return await self.lazy_host.get()

    async def close(self) -> None:
        """Stop the host's workers, try the pending notifications, and then close the store."""
        for resource in (self._store, self._connection, self.lazy_activity_services, self.lazy_host):
            resource.forbid_opening()
        if (host := self.lazy_host.detach()) is not None:
            await host.close()
        if (activity_services := self.lazy_activity_services.get_if_open()) is not None:
            await activity_services.notification_dispatcher.close()
        if (store := self._store.detach()) is not None:
            await store.close()

    async def _connect(self) -> TemporalConnection:
        return await connect_to_temporal(self.settings, await self.get_store())

    async def _open_activity_services(self) -> Services:
        store = await self.get_store()
        create_services = self._create_activity_services or Services
        return create_services(store, self._ensure_local_model, SecretVault(store.database, self._create_secret_cipher))

    async def _open_host(self) -> Host:
        connection = await self.get_connection()
        activity_services = await self.get_activity_services()
        activity_services.notification_dispatcher.start()
        return await Host.open(self.settings, connection.client, activity_services, server_prefix=self._server_prefix)

    def _create_secret_cipher(self) -> Keyring:
        """Return the cipher for secret inputs. It uses the data directory's key, unless the store is PostgreSQL."""
        if self.settings.database_url is None:
            return Keyring(get_local_key(self.settings.home))
        if self.settings.encryption_key is None:
            raise UsageError(
                f"a secret input on a PostgreSQL store needs {ENCRYPTION_KEY_VARIABLE}, set for every process"
            )
        return Keyring(self.settings.encryption_key)

    async def _ensure_local_model(self, repository: str) -> tuple[str, str]:
        return await asyncio.to_thread(ensure_model, self.settings.home, repository)
