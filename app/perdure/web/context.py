"""`ServerContext`, the objects that a server's routes and background tasks share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from perdure.client.components import Components
from perdure.client.facade import AsyncClient
from perdure.client.session import Session
from perdure.triggers.deployments import DeploymentWatcher
from perdure.web.catalog import FlowCatalog
from perdure.web.scope import CatalogScope
from perdure.webhooks.dispatcher import DeliveryDispatcher
from perdure.webhooks.receiver import WebhookReceiver
from perdure_worker.settings import Settings


@dataclass(frozen=True)
class ServerContext:
    catalog: FlowCatalog
    scope: CatalogScope
    client: AsyncClient
    """A client that sees only the runs in `scope`, although its store may contain others."""
    components: Components
    """The services behind `client`."""
    queue_prefix: str
    """The prefix of the task queues of this directory's servers, which identifies the runs that they started."""
    deployments: DeploymentWatcher
    delivery_dispatcher: DeliveryDispatcher
    webhook_receiver: WebhookReceiver
    shutdown_event: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the server starts to shut down, so that waiting requests can end."""


@asynccontextmanager
async def open_server_context(settings: Settings, catalog: FlowCatalog) -> AsyncIterator[ServerContext]:
    """Open the store and a client that is scoped to `catalog`, and close them on exit."""
    queue_prefix = f"perdure-serve-{catalog.key}-"
    session = Session(settings, server_prefix=queue_prefix)
    scope = CatalogScope(catalog, await session.get_store())
    async with AsyncClient.from_session(session, scope=scope) as client:
        components = await client.get_components()
        services = await session.get_activity_services()
        deployments = DeploymentWatcher(catalog, services, settings.shared_queue)
        await deployments.refresh()
        dispatcher = DeliveryDispatcher(deployments, services, components.trigger_launcher)
        receiver = WebhookReceiver(deployments, services, dispatcher)
        yield ServerContext(catalog, scope, client, components, queue_prefix, deployments, dispatcher, receiver)
