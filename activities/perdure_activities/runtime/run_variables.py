"""The value of `run` in templates."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from perdure_activities.runtime.callback_urls import get_wait_paths, load_callback_urls
from perdure_activities.runtime.public_urls import format_run_url
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.callback_references import CALLBACK_URLS_FIELD
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.templates.jinja_environment import NodeOutputs

_CONTEXT_FIELDS = frozenset(("started_at", "scheduled_at", "previous"))


def format_timestamp(time: datetime) -> str:
    """Return `time` in ISO 8601, to the second."""
    return time.isoformat(timespec="seconds").replace("+00:00", "Z")


async def load_run_variables(
    services: Services, compiled_flow: CompiledFlow, run: RunInfo, wait_paths: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Return the fields of `run` that the flow reads, other than `id` and `idempotency_key`.

    `wait_paths` has the paths of the waits in `callback_urls`, by name. The default is for the flow's `outputs`.
    """
    variables: dict[str, Any] = {}
    if wait_paths is None:
        wait_paths = get_wait_paths(compiled_flow, "", "")
    if wait_paths:
        variables[CALLBACK_URLS_FIELD] = await load_callback_urls(services, compiled_flow, run.id, wait_paths)
    if not _CONTEXT_FIELDS.isdisjoint(compiled_flow.run_fields):
        cache_key = (run.id, run.nonce)
        context_variables = services.context_variables.get(cache_key)
        if context_variables is None:
            context_variables = services.context_variables[cache_key] = await _load_context_variables(services, run)
        variables |= context_variables
    if "url" in compiled_flow.run_fields:
        public_url = await services.get_public_url(compiled_flow.program, run.id)
        variables["url"] = public_url and format_run_url(public_url, run.id)
    return variables


async def _load_context_variables(services: Services, run: RunInfo) -> dict[str, Any]:
    context = await services.store.run_contexts.get(run.id)
    previous = None if context.previous is None else NodeOutputs(await services.store.blobs.unpack(context.previous))
    started_at = context.started_at and format_timestamp(datetime.fromtimestamp(context.started_at, UTC))
    return {"started_at": started_at, "scheduled_at": context.scheduled_at, "previous": previous}
