"""The `prune` command."""

from typing import Annotated

from typer import Option
lazy from rich import filesize

from perdure.ages import parse_age
from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client


def prune_store(
    older_than: Annotated[str, Option(metavar="AGE", help="The time since they finished, such as 30d, 12h or 2w.")],
    flow: Annotated[
        str | None, Option(metavar="NAME", help="Only runs and batches of the flow with this name.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Count them without deleting anything.")] = False,
    as_json: options.Json = False,
) -> None:
    """Delete old runs and batches, and the values that only they refer to.

    A run or batch that has not finished, such as a paused one, is never deleted.
    """
    age = parse_age("--older-than", older_than)
    result = run_with_client(lambda client: client.prune(age, flow=flow, dry_run=dry_run))
    if as_json:
        output.write_json(result)
        return
    action = "Would delete" if dry_run else "Deleted"
    runs = output.format_count(result.runs, "run", "runs")
    batches = output.format_count(result.batches, "batch", "batches")
    values = output.format_count(result.values, "large value", "large values")
    output.write_text(f"{action} {runs}, {batches} and {values} ({filesize.decimal(result.value_bytes)}).")


command = prune_store
