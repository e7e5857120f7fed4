"""Connection to Temporal: the user's cluster, or the embedded server."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from temporalio.api.operatorservice.v1 import ListSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.service import GrpcCompression, RPCError

from perdure_flow.errors import SetupError
from perdure_store.store import Store
from perdure_worker import telemetry
from perdure_worker.embedded import temporal_server
from perdure_worker.settings import Settings
from perdure_worker.temporal.data_converter import create_data_converter

_EMBEDDED_CONNECT_TIMEOUT_SECONDS = 20


@dataclass
class TemporalConnection:
    client: Client
    has_flow_attribute: bool
    """Whether the namespace has the search attribute that filters runs by flow."""


async def connect_to_temporal(settings: Settings, store: Store) -> TemporalConnection:
    """Connect to the cluster in `settings`, or else to the embedded server. Raise `SetupError` on failure."""
    options: dict[str, Any] = {
        "data_converter": create_data_converter(store.blobs, encrypts=settings.encryption_key is not None),
        "interceptors": telemetry.get_interceptors(),
        "runtime": telemetry.get_runtime(settings.metrics_address, logs_retries=settings.logs_retries),
    }
    try:
        if settings.cluster is not None:
            client = await Client.connect(**settings.cluster, **options)
            await _check_namespace(client)
            return TemporalConnection(client, await _has_flow_attribute(client))
        client = await _connect_to_embedded_server(settings.home, options)
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"cannot reach Temporal: {error}") from None
    return TemporalConnection(client, has_flow_attribute=True)


async def _connect_to_embedded_server(home: Path, options: dict[str, Any]) -> Client:
    """Start the embedded server and connect to it. Replace it if it hangs, because no watchdog is running yet."""

    async def connect_to_address(address: str) -> Client:
        return await Client.connect(
            address, namespace=temporal_server.NAMESPACE, grpc_compression=GrpcCompression.NONE, **options
        )

    server = await asyncio.to_thread(temporal_server.ensure_running, home)
    try:
        return await asyncio.wait_for(connect_to_address(server.address), _EMBEDDED_CONNECT_TIMEOUT_SECONDS)
    except RuntimeError, TimeoutError:
        if not await asyncio.to_thread(temporal_server.is_healthy, home):
            await asyncio.to_thread(temporal_server.kill_server, home, server)
    server = await asyncio.to_thread(temporal_server.ensure_running, home)
    return await connect_to_address(server.address)


async def _check_namespace(client: Client) -> None:
    """Raise `SetupError` for a nonexistent namespace or an unauthorized API key. Connecting checks neither."""
    try:
        request = DescribeNamespaceRequest(namespace=client.namespace)
        await client.workflow_service.describe_namespace(request, retry=True)
    except RPCError as error:
        raise SetupError(f"cannot use Temporal's namespace {client.namespace}: {error.message}") from None


async def _has_flow_attribute(client: Client) -> bool:
    try:
        response = await client.operator_service.list_search_attributes(
            ListSearchAttributesRequest(namespace=client.namespace)
        )
    except RPCError:
        return False
    return temporal_server.FLOW_ATTRIBUTE in response.custom_attributes
