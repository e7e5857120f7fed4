"""Selects the view of a run that suits stderr."""

import sys

from perdure.cli.views.base import RunView
from perdure.cli.views.plain import PlainView
lazy from perdure.cli.views.terminal import TerminalView
lazy from perdure_worker.embedded.progress import console


def create_run_view(*, quiet: bool = False) -> RunView:
    """Create a view. It treats events from before this call as past events."""
    if quiet:
        return RunView()
    if sys.stderr.isatty() and console.is_interactive:
        return TerminalView()
    return PlainView()
