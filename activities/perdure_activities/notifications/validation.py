"""Checking a flow's receivers against this process's environment, before anything depends on them."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path

from perdure_activities.notifications.routes import MissingVariable, read_destination, validate_destination
from perdure_activities.runtime.environment import Environment
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.notifications import Notification, is_http_url
from perdure_flow.errors import Fault, UsageError
from perdure_flow.loader.shared_models import find_receiver_file

_logger = logging.getLogger("perdure")


@dataclass
class ReceiverFaults:
    missing: list[Fault] = field(default_factory=list)
    """For variables that are not set. Another process, such as a worker, may have them."""
    invalid: list[Fault] = field(default_factory=list)


def find_receiver_faults(flow: Flow, *, imports_apprise: bool = True) -> ReceiverFaults:
    """Return why this process cannot notify each receiver of the compiled `flow`. It blocks, and sends nothing.

    Without `imports_apprise`, which takes about a second, any URL with a scheme other than http(s) is accepted.
    """
    faults = ReceiverFaults()
    if not flow.notifications:
        return faults
    environment = Environment(flow.directory, Path.cwd())
    for receiver in flow.notifications:
        try:
            destination = read_destination(receiver, environment.get)
        except MissingVariable as error:
            advice = "set it, or put it in a `.env` file beside the flow"
            faults.missing.append(_create_fault(flow, receiver, f"{error}, so nothing can be sent; {advice}"))
            continue
        is_apprise_url = "://" in destination.url and not is_http_url(destination.url)
        if (imports_apprise or not is_apprise_url) and (reason := validate_destination(receiver, destination)):
            faults.invalid.append(_create_fault(flow, receiver, reason))
    return faults


async def warn_about_receivers(
    flow: Flow, logged_warnings: set[str] | None = None, *, imports_apprise: bool = True
) -> None:
    """Log each fault of the flow's receivers that is not in `logged_warnings`, and add it to that set."""
    logged_warnings = set() if logged_warnings is None else logged_warnings
    try:
        faults = await asyncio.to_thread(find_receiver_faults, flow, imports_apprise=imports_apprise)
        messages = [str(fault) for fault in (*faults.invalid, *faults.missing)]
    except UsageError as error:
        messages = [str(error)]
    for message in messages:
        if message not in logged_warnings:
            logged_warnings.add(message)
            _logger.warning("%s", message)


def _create_fault(flow: Flow, receiver: Notification, message: str) -> Fault:
    return Fault(message, ("notifications",), find_receiver_file(flow.directory, receiver) or flow.document.file)
