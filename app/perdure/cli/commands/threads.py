"""The `threads` command and its subcommands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.views.transcript import format_transcript

command = Typer(help="List, show, export and delete conversations.", rich_markup_mode=None)
ThreadId = Annotated[str, Argument(metavar="ID", help="The thread id.")]


@command.callback(invoke_without_command=True)
def _list_threads_by_default(context: Context, as_json: options.Json = False) -> None:
    if context.invoked_subcommand is None:
        list_threads(as_json=as_json)


@command.command(name="list")
def list_threads(
    flow: Annotated[str | None, Option(metavar="NAME", help="Only threads of the flow with this name.")] = None,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=10_000, help="List at most N.")] = 50,
    offset: Annotated[int, Option(metavar="N", min=0, max=10**9, help="Skip the first N.")] = 0,
    as_json: options.Json = False,
) -> None:
    """List threads, most recently used first."""
    threads = run_with_client(lambda client: client.threads(flow=flow, limit=limit, offset=offset))
    if as_json:
        output.write_json(threads)
    elif not threads:
        output.print_message("No threads.")
    else:
        rows = [
            (thread.id, thread.flow, thread.turns, output.format_timestamp(thread.updated), thread.title)
            for thread in threads
        ]
        output.write_table(("ID", "FLOW", "TURNS", "LAST USED", "TITLE"), rows)


@command.command(name="show")
def show_thread(id: ThreadId, as_json: options.Json = False) -> None:
    """Print a thread's conversation. With --json, each turn includes its run id."""
    thread = run_with_client(lambda client: client.thread(id))
    if as_json:
        output.write_json(thread)
    elif thread.turns:
        output.write_text("\n\n".join(format_transcript(turn.messages) for turn in thread.turns))
    else:
        output.print_message("No turn of this thread has completed.")


@command.command(name="export")
def export_thread(
    id: ThreadId,
    output_file: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="A .csv, .tsv, .jsonl or .xlsx file to write.")
    ] = None,
) -> None:
    """Write a thread's messages to a table, or print them as a context in JSON."""
    if output_file is None:
        thread = run_with_client(lambda client: client.thread(id))
        output.write_json(thread.messages)
    else:
        run_with_client(lambda client: client.export_thread(id, output_file))
        output.print_message(f"Wrote {output_file}")


@command.command(name="delete")
def delete_thread(id: ThreadId) -> None:
    """Delete a thread. The records of its runs remain until they are pruned."""
    run_with_client(lambda client: client.delete_thread(id))
    output.print_message(f"Deleted thread {id}. The records of its runs remain: perdure runs --thread {id}")
