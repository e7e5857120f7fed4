"""Formats a run's status, errors, open requests and outputs."""

import shlex
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from perdure.cli import output
from perdure.cli.output import escape_controls, format_json, format_line
from perdure.cli.views.failed_items import format_failed_items
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import Request, RunRecord

_MAX_LISTED_PATHS = 50
_MAX_LISTED_FAILED_STEPS = 10
_MAX_LISTED_WAITS = 10
_MAX_REASON_WIDTH = 1000


class Notice(NamedTuple):
    text: str
    style: str


def print_status(record: RunRecord) -> None:
    output.print_message(format_status(record), output.STATUS_STYLES[record.status])


async def print_notices(client: AsyncClient, record: RunRecord) -> None:
    for notice in await build_notices(client, record):
        output.print_message(notice.text, notice.style)


def write_result(record: RunRecord, *, as_json: bool) -> None:
    if as_json:
        output.write_json(record)
    elif record.outputs:
        output.write_text(format_outputs(record.outputs))


def format_status(record: RunRecord) -> str:
    """Return one line with the run's status, duration, usage and reused nodes."""
    status = record.status.capitalize()
    if record.finished:
        status += f" in {output.format_elapsed_time(record.created, record.finished)}"
    parts = [status]
    if usage := output.format_usage(record.usage):
        parts.append(usage)
    if reused_names := [name for name, node in record.nodes.items() if node.reused]:
        parts.append(f"reused {format_line(', '.join(reused_names))}")
    return ", ".join(parts)


async def build_notices(client: AsyncClient, record: RunRecord) -> list[Notice]:
    """Return the run's errors and open requests, with the commands to run next."""
    failed_items = [Notice(line, "yellow") for line in await format_failed_items(client, record)]
    return [*failed_items, *_iter_record_notices(record)]


def _iter_record_notices(record: RunRecord) -> Iterator[Notice]:
    if record.reason:
        yield Notice(f"Reason for the pause: {format_line(record.reason, _MAX_REASON_WIDTH)}", "yellow")
    error = record.error
    if error and (record.status == "failed" or error.type != "cancelled"):
        attempts = f" after {error.attempts} attempts" if error.attempts > 1 else ""
        subject = error.node or ("The last step" if record.status == "paused" else "The run")
        yield Notice(f"{subject} failed{attempts} ({error.type}): {error.message}", "red")
    elif error and not error.message.startswith("the run was cancelled"):
        yield Notice(f"The run ended because {error.message}.", "yellow")
    if len(record.failed_steps) > 1:
        paths = output.format_list(record.failed_steps, _MAX_LISTED_FAILED_STEPS)
        yield Notice(f"Failed steps: {paths}", "red")
    if record.uncertain:
        paths = output.format_list(record.uncertain, _MAX_LISTED_PATHS)
        yield Notice(f"Uncertain, and may have taken effect: {paths}", "yellow")
    if record.pending_undos:
        paths = output.format_list(record.pending_undos, _MAX_LISTED_PATHS)
        yield Notice(f"Not undone: {paths}. To run these undos: perdure cancel {record.id}", "yellow")
    for path, undo in record.undos.items():
        if undo.error:
            outcome = "may or may not have been undone" if undo.status == "uncertain" else "could not be undone"
            yield Notice(f"{path} {outcome} ({undo.error.type}): {undo.error.message}", "red")
    yield from _iter_request_notices(record)
    if record.status == "interrupted":
        yield Notice(f"No worker is executing this run. To resume it: perdure resume {record.id}", "yellow")
    if record.advice:
        yield Notice(record.advice, "cyan")


def _iter_request_notices(record: RunRecord) -> Iterator[Notice]:
    waits = [request for request in record.requests if request.kind == "wait"]
    for request in record.requests:
        if request.kind != "wait":
            yield Notice("\n".join(format_request(request)), "")
            data_option = " --data JSON" if request.kind in ("approval", "undo") and request.schema_ else ""
            arguments = f"{record.id} {request.id}"
            yield Notice(f"  perdure approve {arguments}{data_option}\n  perdure reject {arguments}", "cyan")
    for request in waits[:_MAX_LISTED_WAITS]:
        yield Notice("\n".join(format_request(request)), "")
        yield Notice(f"  {shlex.join(('perdure', 'signal', record.id, request.node))} --data JSON", "cyan")
    if len(waits) > _MAX_LISTED_WAITS:
        yield Notice(f"{len(waits) - _MAX_LISTED_WAITS:,} more waits are open; `--json` lists them all.", "")
    if record.status == "waiting" and any(request.expires or request.reminder_interval for request in record.requests):
        commands = f"`perdure serve` for the flow's directory, or `perdure resume {record.id}`"
        yield Notice(f"Timeouts and reminders take effect only in a running process: {commands}.", "dim")


def format_request(request: Request) -> list[str]:
    """Return a heading and the details of `request`. Nothing is truncated: the user must see what they approve."""
    if request.tool:
        action = f"wants to call {request.tool}"
    elif request.kind == "node":
        action = "wants to run"
    else:
        action = "asks"
    heading = "waits for an event" if request.kind == "wait" else f"{action} (request {request.id})"
    lines = [f"{request.node} {heading}"]
    lines += [f"  {line}" for line in escape_controls(request.message or "").splitlines()]
    for name, value in (request.arguments or {}).items():
        if isinstance(value, str) and "\n" in value:
            lines.append(f"  {format_line(name)}:")
            lines += [f"    | {line}" for line in escape_controls(value).split("\n")]
        else:
            lines.append(f"  {format_line(name)}: {format_json(value, indent=None)}")
    if request.expires:
        lines.append(f"  expires {request.expires.astimezone():%Y-%m-%d %H:%M:%S}")
    return lines


def format_outputs(outputs: dict[str, Any]) -> str:
    """Return a single output unchanged. Return several as JSON or, for a terminal, as one paragraph each."""
    if len(outputs) > 1 and not sys.stdout.isatty():
        return format_json(outputs)
    texts = {name: value if isinstance(value, str) else format_json(value) for name, value in outputs.items()}
    if len(texts) == 1:
        return next(iter(texts.values()))
    return "\n".join(f"{name}: " + text.strip().replace("\n", "\n  ") for name, text in texts.items())
