"""The dependencies and caches that all the activities of one worker share."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from cachetools import LRUCache, TTLCache

from perdure_activities.notifications.dispatcher import NotificationDispatcher
from perdure_activities.notifications.notifier import Notifier
from perdure_activities.runtime.budget_guard import BudgetGuard
from perdure_activities.runtime.dispatch import OpHandler, find_op_handler
from perdure_activities.runtime.environment import Environment
from perdure_activities.runtime.outage_conditions import OutageConditions
from perdure_activities.runtime.provider_health import ProviderHealth
from perdure_activities.runtime.public_urls import PUBLIC_URL_VARIABLE, parse_public_url
from perdure_activities.secrets.secret_inputs import SecretVault
from perdure_flow.compiler.planner import CompiledFlow, plan_program
from perdure_flow.compiler.program import FlowModule, Program
from perdure_flow.compiler.snapshot import ROOT_MODULE_KEY
from perdure_flow.definition.node import Node
from perdure_flow.errors import StepError
from perdure_store.store import Store
lazy from perdure_activities.models.types import DeltaCallback, ModelRequest, ModelResponse
lazy from perdure_activities.runtime import model_calls
lazy from perdure_activities.runtime.step import Step
lazy from perdure_activities.tools.mcp import client as mcp_client
lazy from perdure_activities.tools.mcp.client import McpServer

_MAX_CACHED_FLOWS = 128
_MAX_CACHED_CONTEXTS = 32
_MAX_CACHED_ENVIRONMENTS = 128
_ENVIRONMENT_TTL_SECONDS = 2
"""Short, so that a long-lived worker sees a corrected `.env`."""


# These two are wrappers, so that the model client and the MCP client are imported only when they are first used.
async def _call_model(step: Step, request: ModelRequest, on_delta: DeltaCallback) -> ModelResponse:
    return await model_calls.call_model(step, request, on_delta)


async def _list_mcp_tools(step: Step, server: McpServer) -> list[dict[str, Any]]:
    return await mcp_client.list_mcp_tools(server)


def _create_environment(program: Program, module: FlowModule) -> Environment:
    """Read the `.env` files next to `module`, next to the main flow and in the working directory."""
    directories = dict.fromkeys((module.flow.directory, program.flow.directory, Path.cwd()))
    return Environment(*directories, secret_names=program.secret_variable_names)


@dataclass
class Services:
    """The dependencies of steps.

    All access to external systems goes through `find_op_handler`, `call_model`, `list_mcp_tools` and
    `create_environment`, so flow tests pass fakes for them.
    """

    store: Store
    ensure_local_model: Callable[[str], Awaitable[tuple[str, str]]]
    """Serves a Hugging Face repository, and returns its base URL and model name."""
    secret_vault: SecretVault
    host_id: str | None = None
    """This worker makes no model call or side effect for a run whose `host` is another id."""
    server_url: str | None = None
    """The address of the HTTP server in this process, if there is one."""
    has_scripted_effects: bool = False
    """Whether all side effects are fakes, so that a stopped one is never uncertain."""
    on_run_finished: Callable[[str], None] = lambda workflow_id: None
    find_op_handler: Callable[[Node, str], OpHandler] = find_op_handler
    call_model: Callable[[Step, ModelRequest, DeltaCallback], Awaitable[ModelResponse]] = _call_model
    list_mcp_tools: Callable[[Step, McpServer], Awaitable[list[dict[str, Any]]]] = _list_mcp_tools
    create_environment: Callable[[Program, FlowModule], Environment] = _create_environment
    budget_guard: BudgetGuard = field(default_factory=BudgetGuard)
    provider_health: ProviderHealth = field(default_factory=ProviderHealth)
    outage_conditions: OutageConditions = field(default_factory=OutageConditions)
    compiled_flows: LRUCache[str, CompiledFlow] = field(default_factory=lambda: LRUCache(_MAX_CACHED_FLOWS))
    """By snapshot digest."""
    context_variables: LRUCache[tuple[str, str], dict[str, Any]] = field(
        default_factory=lambda: LRUCache(_MAX_CACHED_CONTEXTS)
    )
    """The fields of `run` that come from its stored context, by run id and nonce."""
    _environments: TTLCache[tuple[str, str], Environment] = field(
        default_factory=lambda: TTLCache(_MAX_CACHED_ENVIRONMENTS, ttl=_ENVIRONMENT_TTL_SECONDS)
    )
    _compile_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _notification_dispatcher: NotificationDispatcher | None = None
    """A field, so that a copy of this object shares it."""

    def __post_init__(self) -> None:
        if self._notification_dispatcher is None:
            self._notification_dispatcher = NotificationDispatcher(self)

    @property
    def notification_dispatcher(self) -> NotificationDispatcher:
        assert self._notification_dispatcher is not None
        return self._notification_dispatcher

    @cached_property
    def notifier(self) -> Notifier:
        return Notifier(self)

    async def get_compiled_flow(self, digest: str) -> CompiledFlow:
        """Return the flow with the snapshot `digest`, compiling it if it is not cached.

        Validation errors are ignored, so that a run in flight can finish under a release with stricter validation.
        """
        if digest not in self.compiled_flows:
            async with self._compile_lock:
                if digest not in self.compiled_flows:
                    snapshot = await self.store.snapshots.load(digest)
                    if snapshot is None:
                        raise StepError("internal", f"the flow snapshot {digest} is not in this worker's store")
                    self.compiled_flows[digest] = await asyncio.to_thread(
                        lambda: plan_program(Program.from_snapshot(snapshot))
                    )
        return self.compiled_flows[digest]

    async def get_public_url(self, program: Program, run_id: str | None = None) -> str | None:
        """Return PERDURE_PUBLIC_URL, or else this process's server, or else the URL that `run_id` was created with.

        Raise UsageError if the variable is invalid.
        """
        return await self.find_public_url(self.get_environment(program, program.modules[ROOT_MODULE_KEY]), run_id)

    async def find_public_url(self, environment: Environment, run_id: str | None = None) -> str | None:
        """Like `get_public_url`, with the variables of `environment`."""
        if value := environment.get(PUBLIC_URL_VARIABLE):
            return parse_public_url(value)
        if self.server_url is not None or run_id is None:
            return self.server_url
        return (await self.store.run_contexts.get(run_id)).public_url

    def forget_environments(self) -> None:
        """Read the `.env` files again. A person may have corrected a key moments before resuming."""
        self._environments.clear()

    def get_environment(self, program: Program, module: FlowModule) -> Environment:
        cache_key = (program.digest, module.key)
        environment = self._environments.get(cache_key)
        if environment is None:
            environment = self._environments[cache_key] = self.create_environment(program, module)
        return environment

    def get_directory_environment(self, directory: str) -> Environment:
        """Return the variables of the flows in `directory`, for work that is not a step."""
        cache_key = ("", directory)
        environment = self._environments.get(cache_key)
        if environment is None:
            environment = self._environments[cache_key] = Environment(Path(directory), Path.cwd())
        return environment
