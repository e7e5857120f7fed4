"""Selecting the task queue and the host of a new run or batch."""

from dataclasses import dataclass

from perdure.lazy_resource import LazyResource
from perdure_flow.errors import UsageError
from perdure_store.rows import StoredRun
from perdure_worker.settings import Settings
from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure_activities.runners.llm.config import prepare_models
lazy from perdure_activities.runtime.public_urls import MISSING_PUBLIC_URL_MESSAGE
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.planner import CompiledFlow
lazy from perdure_flow.compiler.program import find_secret_variable_names
lazy from perdure_flow.nodes import Llm
lazy from perdure_worker.host import Host


@dataclass(frozen=True)
class Placement:
    """Where a run or batch executes. Each field has the name of its column."""

    queue: str
    host: str | None
    """None on a shared queue."""
    cluster: str


class PlacementSelector:
    def __init__(
        self,
        settings: Settings,
        gateway: WorkflowGateway,
        host: LazyResource[Host],
        activity_services: LazyResource[Services],
    ) -> None:
        self._settings = settings
        self._gateway = gateway
        self._host = host
        self._activity_services = activity_services

    async def select_placement(self, compiled_flow: CompiledFlow, *, priced: bool = False) -> Placement:
        """Return the shared queue if one is configured, and otherwise start a worker on this process's own queue."""
        activity_services = await self._activity_services.get()
        activity_services.compiled_flows[compiled_flow.program.digest] = compiled_flow
        if compiled_flow.callback_references and await activity_services.get_public_url(compiled_flow.program) is None:
            raise UsageError(MISSING_PUBLIC_URL_MESSAGE)
        if self._settings.shared_queue is not None:
            # Connect before anything is stored. Otherwise a start that raised an error would be executed later.
            cluster = await self._gateway.get_cluster()
            return Placement(self._settings.shared_queue, None, str(cluster))
        await self.check_requirements(compiled_flow, priced=priced)
        await activity_services.notifier.check_receivers(compiled_flow.program.flow)
        return await self.select_local_placement()

    async def select_local_placement(self) -> Placement:
        """Start a worker on this process's own task queue, and return that queue."""
        host = await self._host.get()
        await host.ensure_worker(host.task_queue)
        cluster = await self._gateway.get_cluster()
        return Placement(host.task_queue, host.id, str(cluster))

    async def check_requirements(self, compiled_flow: CompiledFlow, *, priced: bool = False) -> None:
        """Raise UsageError if this process lacks an API key that the flow needs or, if `priced`, a model's price."""
        activity_services = await self._activity_services.get()
        program = compiled_flow.program
        for module in program.modules.values():
            activity_services.get_environment(program, module)
        if any(isinstance(site.node, Llm) for site in compiled_flow.sites.values()):
            await prepare_models(compiled_flow, activity_services, requires_prices=priced)

    async def check_snapshot_requirements(self, snapshot_digest: str, *, priced: bool = False) -> None:
        """Call `check_requirements` for the flow of a stored snapshot."""
        activity_services = await self._activity_services.get()
        await self.check_requirements(await activity_services.get_compiled_flow(snapshot_digest), priced=priced)

    async def check_takeover_requirements(self, run: StoredRun) -> None:
        """Raise UsageError if this process lacks what it needs to continue `run`.

        A server must also have the `{env: NAME}` variables of a command's run, because nobody is there to supply them.
        """
        await self.check_snapshot_requirements(run.snapshot)
        host = self._host.get_if_open()
        prefix = None if host is None else host.server_prefix
        if prefix is not None and not run.queue.startswith(prefix) and not (run.host or "").startswith(prefix):
            await self._check_secret_variables(run)

    async def _check_secret_variables(self, run: StoredRun) -> None:
        activity_services = await self._activity_services.get()
        compiled_flow = await activity_services.get_compiled_flow(run.snapshot)
        nodes = await activity_services.store.journal.list_nodes(run.id, with_outputs=False)
        completed_paths = {node.path for node in nodes if node.status == "completed"}
        for ref in sorted(compiled_flow.sites.keys() - completed_paths):
            site = compiled_flow.sites[ref]
            environment = activity_services.get_environment(site.program, site.module)
            for name in sorted(find_secret_variable_names(site.node.model_dump(mode="json", by_alias=True))):
                if environment.get(name) is None:
                    raise UsageError(f"the node {ref} needs the environment variable {name}, which the server lacks")
