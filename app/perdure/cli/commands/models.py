"""The `models` command."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated
lazy import asyncio

from typer import Argument, Option

from perdure.cli import options, output
from perdure.cli.exit_codes import ExitCode
lazy from perdure_activities.models.endpoint import KEYLESS_MODEL
lazy from perdure_activities.models.model_list import ModelList, list_models
lazy from perdure_activities.runtime.environment import Environment
lazy from perdure_flow.compiler.compiler import load
lazy from perdure_flow.loader.shared_models import load_shared_models
lazy from perdure_flow.models.providers import BUILTIN_PROVIDERS, LOCAL_PROVIDER, resolve_provider
lazy from perdure_flow.plugins import get_entry_points

_MAX_ERROR_WIDTH = 300


def print_models(
    provider: Annotated[str | None, Argument(help="List only this provider's models.")] = None,
    flow: Annotated[Path | None, Option("--flow", metavar="FLOW", help="Include this flow's providers.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the models that your API keys give access to."""
    model_lists = asyncio.run(_fetch_model_lists(provider, flow))
    if as_json:
        output.write_json([asdict(model_list) for model_list in model_lists])
    else:
        _write_model_lists(model_lists, is_filtered=provider is not None)
    has_error = any(model_list.error or model_list.missing for model_list in model_lists)
    sys.exit(ExitCode.FAILURE if provider and has_error else ExitCode.SUCCESS)


async def _fetch_model_lists(provider_name: str | None, flow: Path | None) -> list[ModelList]:
    """Fetch the models of `provider_name`, or of every provider except the local one."""
    directory = flow.absolute().parent if flow else Path.cwd()
    declared_providers = load_shared_models(directory).providers | (load(flow).providers if flow else {})
    environment = Environment(directory, Path.cwd())
    if provider_name:
        names = [provider_name]
    else:
        names = list({**BUILTIN_PROVIDERS, **get_entry_points("perdure.providers"), **declared_providers})
    remote_names = [name for name in names if resolve_provider(name, declared_providers).use != LOCAL_PROVIDER]
    return await asyncio.gather(*(list_models(name, declared_providers, environment) for name in remote_names))


def _write_model_lists(model_lists: list[ModelList], *, is_filtered: bool) -> None:
    model_names = [name for model_list in model_lists for name in model_list.models]
    if model_names:
        output.write_text("\n".join(map(output.format_line, model_names)))
    unconfigured_providers = []
    for model_list in model_lists:
        if model_list.error:
            error = output.format_line(model_list.error, _MAX_ERROR_WIDTH)
            output.print_message(f"{model_list.provider} {error}", "yellow")
        if model_list.missing:
            unconfigured_providers.append(f"{model_list.provider} ({model_list.missing})")
    if unconfigured_providers:
        output.print_message(f"Not set up: {', '.join(unconfigured_providers)}", "dim")
    if not model_names or not is_filtered:
        output.print_message(f"With no key: local/OWNER/NAME from Hugging Face, such as {KEYLESS_MODEL}", "dim")


command = print_models
