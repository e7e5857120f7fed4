"""The `serve` command."""

import asyncio
import gc
import os
import signal
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from perdure.cli import output
from perdure.cli.commands.worker import GraceSeconds
from perdure.cli.event_loop import handle_signals
from perdure.cli.exit_codes import SIGNAL_EXIT_CODE_BASE, ExitCode, exit_immediately
lazy from perdure.web.flow_descriptions import list_flow_summaries
lazy from perdure.web.server import Server
lazy from perdure_flow.data_directories import get_data_directory

_MAX_FLOW_LIST_WIDTH = 300
_GC_THRESHOLDS = (20_000, 3, 3)
"""A workflow that leaves the worker's cache is old cyclic garbage. With rare full collections, thousands accumulate."""
_GIL_SWITCH_INTERVAL_SECONDS = 0.001
"""The store's writer reacquires the GIL after each database call. By default a busy event loop keeps it for 5 ms."""


def serve_flows(
    directory: Annotated[Path, Argument(metavar="DIRECTORY", help="The directory whose flows are served.")] = Path(),
    port: Annotated[int, Option(metavar="N", min=0, max=65_535, help="The port. 0 selects a free one.")] = 8700,
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    grace_seconds: GraceSeconds = 3,
) -> None:
    """Serve a directory's flows over HTTP, with a web console."""
    sys.setswitchinterval(_GIL_SWITCH_INTERVAL_SECONDS)
    asyncio.run(_run_server(directory, host, port, grace_seconds))


async def _run_server(directory: Path, host: str, port: int, grace_seconds: float) -> None:
    server = Server(directory, host, port, grace_seconds=grace_seconds)

    def on_signal(signal_number: int) -> None:
        if not server.request_shutdown():
            exit_immediately(SIGNAL_EXIT_CODE_BASE + signal_number)

    with handle_signals(on_signal, signal.SIGINT, signal.SIGTERM):
        async with server:
            gc.freeze()  # Full collections then skip the imported modules.
            gc.set_threshold(*_GC_THRESHOLDS)
            _print_banner(server)
            await server.run()
        output.print_message("Stopped. Unfinished runs will resume at the next start.")
        exit_immediately(ExitCode.SUCCESS)


def _print_banner(server: Server) -> None:
    flows = list_flow_summaries(server.catalog)
    for flow in flows:
        if flow.faults:
            cause = ": ".join(filter(None, (flow.faults[0].field, flow.faults[0].message)))
            output.print_message(f"{flow.file} cannot run yet: {cause}", "yellow")
    valid_names = ", ".join(flow.name for flow in flows if not flow.faults) or "no flow yet"
    flow_list = output.format_line(valid_names, _MAX_FLOW_LIST_WIDTH)
    is_service = "JOURNAL_STREAM" in os.environ and not sys.stdout.isatty()  # systemd sets it.
    advice = "" if is_service else " Press Ctrl-C to stop."
    output.print_message(f"Serving {flow_list} from {server.catalog.directory}.{advice}")
    if not ip_address(server.bound_address).is_loopback:
        output.print_message("Other machines can connect over plain HTTP. Put a TLS proxy in front.", "yellow")
    # A token that the user set is a secret that they store elsewhere, so it must not appear in logs.
    if server.has_environment_token:
        console_link = f"{server.url}/ (sign in with PERDURE_TOKEN)"
    elif is_service:  # Other accounts can read the journal.
        token_file = get_data_directory() / "tokens" / server.catalog.key
        console_link = f"{server.url}/ (sign in with the token in {token_file})"
    else:
        console_link = f"{server.url}/#token={server.token}"
    output.write_text(f"Console:  {console_link}\nAPI docs: {server.url}/docs/")


command = serve_flows
