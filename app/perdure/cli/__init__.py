"""The entry point of the `perdure` command."""

import gc
import pkgutil
import sys
from importlib import import_module
from typing import Annotated
lazy from importlib.metadata import version

import typer

from perdure.cli import commands, output
from perdure.cli.exit_codes import ExitCode
from perdure_flow.errors import PerdureError, UsageError

# `--help` lists these commands first, and then any others alphabetically.
_HELP_ORDER = (
    *("init", "run", "check", "test", "chat", "batch"),
    *("runs", "show", "pause", "resume", "skip", "cancel", "approve", "reject", "signal", "rerun", "retry"),
    *("models", "graph", "schema"),
    *("serve", "schedules", "deliveries", "notifications", "tokens", "actions"),
    *("worker", "prune", "backup", "restore", "down"),
    *("threads", "prompt"),
)
# Imports allocate many objects and free few, so frequent garbage collection only slows start-up.
_GC_THRESHOLD = 50_000


def main() -> None:
    gc.set_threshold(_GC_THRESHOLD)
    try:
        app = create_app(sys.argv[1] if len(sys.argv) > 1 else None)
        app(prog_name="perdure")
    except PerdureError as error:
        output.print_message(str(error), "red")
        sys.exit(ExitCode.USAGE_ERROR if isinstance(error, UsageError) else ExitCode.FAILURE)
    finally:
        gc.freeze()  # Skips the garbage collection at interpreter shutdown.


def create_app(command_name: str | None = None) -> typer.Typer:
    """Create the Typer application. If `command_name` is a command, import and register only that one."""
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    names = _list_command_names()
    if command_name in names:
        names = [command_name]
    for name in names:
        command = import_module(f"{commands.__name__}.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name=name)(command)
    return app


def _list_command_names() -> list[str]:
    module_names = {module.name for module in pkgutil.iter_modules(commands.__path__)}
    return [*_HELP_ORDER, *sorted(module_names.difference(_HELP_ORDER))]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        output.write_text(f"perdure {version('perdure')}")
        raise typer.Exit


def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """LLM workflows that finish."""
