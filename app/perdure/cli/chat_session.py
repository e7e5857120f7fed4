"""`ChatSession`, the read-and-reply loop of `perdure chat`."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable

lazy from prompt_toolkit import PromptSession
lazy from prompt_toolkit.output import create_output

from perdure.cli import output
from perdure.cli.exit_codes import ExitCode, get_run_exit_code
from perdure.cli.generated_files import save_generated_files
from perdure.cli.run_watcher import watch_run
from perdure.cli.views import run_summary
from perdure.cli.views.chat import ChatView
from perdure.cli.views.transcript import format_transcript
from perdure_flow.errors import NotFound, UsageError
lazy from perdure.client.facade import AsyncClient
lazy from perdure.records import RunRecord
lazy from perdure_flow.conversation.chat_interface import Chat

_RECENT_TURN_COUNT = 3


class ChatSession:
    def __init__(
        self, client: AsyncClient, interface: Chat, thread_id: str, *, is_interactive: bool, as_json: bool
    ) -> None:
        self._client = client
        self._interface = interface
        self._thread_id = thread_id
        self._is_interactive = is_interactive
        self._as_json = as_json
        self.turn_count = 0

    async def run(self, start_turn: Callable[[str], Awaitable[str]]) -> ExitCode:
        """Run a turn for each message on stdin. `start_turn` starts a run for a message and returns its id."""
        hint = ". Ctrl-C cancels a reply, and Ctrl-D exits." if self._is_interactive else ""
        output.print_message(f"Thread {self._thread_id}{hint}", "dim")
        exit_code = await self._resume_thread()
        messages = _read_terminal_messages() if self._is_interactive else _read_piped_messages()
        while self._can_continue(exit_code):
            message = await anext(messages, None)
            if message is None:
                return ExitCode.SUCCESS
            exit_code = await self._watch_turn(start_turn(message))
        return exit_code

    def _can_continue(self, exit_code: ExitCode) -> bool:
        """At a terminal, the user may continue after a failed turn, but not past a paused turn or an open request."""
        return exit_code != ExitCode.WAITING if self._is_interactive else exit_code == ExitCode.SUCCESS

    async def _resume_thread(self) -> ExitCode:
        """Show the thread's recent turns, and finish those that a crash or an open request left unfinished."""
        try:
            thread = await self._client.thread(self._thread_id)
        except NotFound:
            return ExitCode.SUCCESS
        if self._is_interactive and thread.turns:
            messages = [message for turn in thread.turns[-_RECENT_TURN_COUNT:] for message in turn.messages]
            output.print_message(format_transcript(messages), "dim")
        for run in reversed(await self._client.runs(thread=self._thread_id)):
            if run.status not in ("interrupted", "waiting", "paused"):
                continue
            if run.status != "paused":  # A takeover does not end a pause, so the turn is only reported.
                output.print_message(f"Resuming run {run.id}, the thread's unfinished turn.", "yellow")
            await self._client.take_over(run.id)
            exit_code = await self._watch_turn(run.id)
            if exit_code != ExitCode.SUCCESS:
                return exit_code
        return ExitCode.SUCCESS

    async def _watch_turn(self, run: str | Awaitable[str]) -> ExitCode:
        """Watch one turn, print its reply and return its exit code."""
        view = ChatView(self._interface.speakers if sys.stderr.isatty() else ())
        try:
            with output.redirect_stdout_to_stderr():
                record = await watch_run(self._client, run, view)
        except UsageError as error:
            if not self._is_interactive:
                raise
            output.print_message(str(error), "red")
            return ExitCode.USAGE_ERROR
        self.turn_count += 1
        await self._report_turn(record, view.streamed_text)
        await save_generated_files(self._client, record)
        return get_run_exit_code(record.status)

    async def _report_turn(self, record: RunRecord, streamed_text: str) -> None:
        if record.status == "paused":
            output.print_message(f"Run {record.id} is paused, and the thread's next turn must wait for it.", "yellow")
        await run_summary.print_notices(self._client, record)
        if record.status in ("failed", "cancelled"):
            output.print_message(f"Run {record.id} {record.status}. Its message is not in the thread.", "yellow")
        if self._as_json:
            output.write_text(output.format_json(record, indent=None))
        elif record.status == "completed":
            reply = run_summary.format_outputs({"reply": record.outputs[self._interface.reply]})
            was_streamed = streamed_text.strip() == output.escape_controls(reply.replace("\r", "")).strip()
            if not (was_streamed and sys.stdout.isatty()):
                output.write_text(reply)


async def _read_terminal_messages() -> AsyncIterator[str]:
    """Yield messages, with line editing and history. Pasted text is one message, even if it has several lines."""
    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr), interrupt_exception=EOFError)
    while True:
        output.print_message("")
        try:
            text = await session.prompt_async([("bold", "> ")], handle_sigint=False, set_exception_handler=False)
        except EOFError:
            return
        if text.strip():
            yield text


async def _read_piped_messages() -> AsyncIterator[str]:
    if sys.stdin is None:
        return
    while line := await asyncio.to_thread(sys.stdin.buffer.readline):
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise UsageError("the messages on stdin are not UTF-8 text") from None
        if text.strip():
            yield text
