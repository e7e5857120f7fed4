"""Watches a run until it finishes or pauses: shows its events, prompts for its requests and cancels it on Ctrl-C."""

import asyncio
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import NoReturn

from perdure.cli.event_loop import cancel_and_wait, handle_signals, run_with_client, wait_for_first
from perdure.cli.exit_codes import ExitCode, get_run_exit_code
from perdure.cli.generated_files import save_generated_files
from perdure.cli.output import print_message, redirect_stdout_to_stderr
from perdure.cli.terminal_input import has_terminal
from perdure.cli.views import run_summary
from perdure.cli.views.base import RunView
from perdure.cli.views.factory import create_run_view
lazy from perdure.cli.approval_prompt import prompt_for_answer
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import Request, RunRecord

_FINAL_EVENTS_TIMEOUT_SECONDS = 5
_START_GRACE_SECONDS = 2
_STATUS_POLL_SECONDS = 0.05
_REQUEST_POLL_SECONDS = 0.5
_ANSWER_DELIVERY_SECONDS = 1


def watch_run_and_exit(
    start_run: Callable[[AsyncClient], Awaitable[str]],
    *,
    as_json: bool,
    quiet: bool,
    files_directory: Path | None,
    queue: str | None = None,
) -> NoReturn:
    """Watch the run whose id `start_run` returns, print its result and exit with its exit code."""

    async def watch(client: AsyncClient) -> ExitCode:
        return await watch_and_report_run(
            client, start_run(client), as_json=as_json, quiet=quiet, files_directory=files_directory
        )

    sys.exit(run_with_client(watch, queue=queue))


async def watch_and_report_run(
    client: AsyncClient,
    pending_run_id: Awaitable[str],
    *,
    as_json: bool,
    quiet: bool,
    files_directory: Path | None = None,
    is_cancelling: bool = False,
) -> ExitCode:
    """Watch a run, print its result, save its generated files and return the exit code."""
    view = create_run_view(quiet=quiet)
    with redirect_stdout_to_stderr():
        record = await watch_run(client, pending_run_id, view, print_header=not quiet, is_cancelling=is_cancelling)
    if is_cancelling and record.status == "completed":
        print_message(f"Run {record.id} had already completed, so nothing was cancelled or undone.", "yellow")
    if not quiet or record.status != "completed":
        run_summary.print_status(record)
    await run_summary.print_notices(client, record)
    are_files_saved = await save_generated_files(client, record, files_directory)
    run_summary.write_result(record, as_json=as_json)
    return get_run_exit_code(record.status) if are_files_saved else ExitCode.FAILURE


async def watch_run(
    client: AsyncClient,
    run: str | Awaitable[str],
    view: RunView,
    *,
    print_header: bool = False,
    is_cancelling: bool = False,
) -> RunRecord:
    """Show a run in `view` until it finishes, pauses, or waits only for events or, with no terminal, for a person.

    `run` is the run id, or an awaitable that starts the run and returns its id. Ctrl-C cancels the run, and a second
    Ctrl-C cancels the calling task. If `is_cancelling`, cancellation has been requested, so only the requests of the
    run's undos still need an answer.
    """
    watcher = _RunWatcher(client, view, is_cancelling)
    with handle_signals(watcher.on_interrupt, signal.SIGINT):
        run_id = run if isinstance(run, str) else await run
        watcher.mark_started()
        if print_header:
            print_message(f"Run {run_id}", "bold")
            if link := await client.temporal_link(run_id):
                print_message(link, "dim")
            view.outage_hint = f"Ctrl-C undoes the run. To stop and keep its work instead: perdure pause {run_id}"
        try:
            return await watcher.watch(run_id)
        except asyncio.CancelledError:
            with suppress(OSError):  # The terminal may have been closed.
                print_message(f"Run {run_id} is unfinished. To resume it: perdure resume {run_id}", "yellow")
            raise


class _RunWatcher:
    def __init__(self, client: AsyncClient, view: RunView, is_cancelling: bool) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._client = client
        self._view = view
        self._is_cancelling = is_cancelling
        self._has_started = False
        self._interrupted = asyncio.Event()
        self._requests_changed = asyncio.Event()
        self._has_pause_event = asyncio.Event()
        self._has_wait_request = asyncio.Event()
        self._last_event_id = 0

    def on_interrupt(self, _signal_number: int) -> None:
        if self._interrupted.is_set():
            self._task.cancel()
        self._interrupted.set()
        # Let a start that is nearly complete finish, so that the run is cancelled instead of being left half created.
        asyncio.get_running_loop().call_later(_START_GRACE_SECONDS, self._abort_incomplete_start)

    def mark_started(self) -> None:
        self._has_started = True

    async def watch(self, run_id: str) -> RunRecord:
        self._view.open()
        events_task = asyncio.ensure_future(self._show_events(run_id, through_requests=True))
        try:
            record = await self._wait_or_cancel(run_id)
            await cancel_and_wait(events_task)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._show_events(run_id, through_requests=False), _FINAL_EVENTS_TIMEOUT_SECONDS)
            return record
        finally:
            await cancel_and_wait(events_task)
            self._view.close()

    def _abort_incomplete_start(self) -> None:
        if not self._has_started:
            self._task.cancel()

    async def _wait_or_cancel(self, run_id: str) -> RunRecord:
        """Wait for the run. After Ctrl-C, request cancellation and wait for its undos."""
        record: RunRecord = await wait_for_first(self._wait_for_run(run_id), self._interrupted.wait())
        # If the interrupt came first, `record` is the result of `Event.wait`.
        if not self._interrupted.is_set() or getattr(record, "finished", None):
            return record
        self._view.show_notice("Cancelling and undoing completed steps. Press Ctrl-C again to leave that to `resume`.")
        self._is_cancelling = True
        await self._client.request_cancel(run_id)
        return await self._wait_for_run(run_id)

    async def _wait_for_run(self, run_id: str) -> RunRecord:
        if has_terminal():
            with suppress(EOFError):
                record: RunRecord = await wait_for_first(
                    self._client.wait(run_id, through_requests=True),
                    self._wait_for_pause(run_id),
                    self._wait_until_only_events_remain(run_id),
                    self._prompt_for_answers(run_id),
                )
                return record
        while True:
            record = await self._client.wait(run_id)
            if record.finished is not None or self._is_paused(record) or self._filter_answerable_requests(record):
                return record
            await asyncio.sleep(_STATUS_POLL_SECONDS)

    async def _wait_for_pause(self, run_id: str) -> RunRecord:
        """Return the record when the run is paused. A `run_paused` event may be of a pause that has since ended."""
        while True:
            await self._has_pause_event.wait()
            self._has_pause_event.clear()
            record = await self._client.wait(run_id)
            if self._is_paused(record):
                return record

    async def _wait_until_only_events_remain(self, run_id: str) -> RunRecord:
        """Return the record when the run waits for nothing but events, for which there is nothing to prompt."""
        await self._has_wait_request.wait()
        while True:
            record = await self._client.wait(run_id)
            if {request.kind for request in self._filter_answerable_requests(record)} == {"wait"}:
                return record
            await asyncio.sleep(_REQUEST_POLL_SECONDS)

    def _is_paused(self, record: RunRecord) -> bool:
        """Return whether the run is paused, and no pending cancellation will end the pause."""
        return record.status == "paused" and not self._is_cancelling

    async def _show_events(self, run_id: str, *, through_requests: bool) -> None:
        events = self._client.events(run_id, after=self._last_event_id, through_requests=through_requests)
        async with aclosing(events):
            async for event in events:
                self._last_event_id = event.id
                self._view.show_event(event)
                if event.type == "request" and event.data["kind"] == "wait":
                    self._has_wait_request.set()
                elif event.type in ("request", "answered", "run_waiting"):
                    self._requests_changed.set()
                elif event.type == "run_paused":
                    self._has_pause_event.set()

    async def _prompt_for_answers(self, run_id: str) -> None:
        while True:
            await self._requests_changed.wait()
            self._requests_changed.clear()
            while requests := await self._list_answerable_requests(run_id):
                with self._view.pause():
                    was_closed = await wait_for_first(
                        prompt_for_answer(self._client, requests[0]), self._wait_until_closed(run_id, requests[0].id)
                    )
                    if was_closed:
                        print_message("That request no longer needs an answer here.", "dim")

    async def _list_answerable_requests(self, run_id: str) -> list[Request]:
        requests = self._filter_answerable_requests(await self._client.show(run_id))
        return [request for request in requests if request.kind != "wait"]

    def _filter_answerable_requests(self, record: RunRecord) -> list[Request]:
        """Return the open requests, except those that a pending cancellation will withdraw."""
        return [request for request in record.requests if not self._is_cancelling or "~undo" in request.node]

    async def _wait_until_closed(self, run_id: str, request_id: str) -> bool:
        """Return True when the request has been answered elsewhere, has expired, or its node has been cancelled."""
        while any(request.id == request_id for request in await self._list_answerable_requests(run_id)):
            await asyncio.sleep(_REQUEST_POLL_SECONDS)
        await asyncio.sleep(_ANSWER_DELIVERY_SECONDS)  # The answer may be this process's, still being sent to Temporal.
        return True
