"""The `actions` command."""

from typing import Annotated

from typer import Option

from perdure.ages import parse_age
from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure.cli.views.actions import write_actions


def list_actions(
    flow: Annotated[
        str | None, Option("--flow-name", "--flow", metavar="NAME", help="Only actions on the flow with this name.")
    ] = None,
    run: Annotated[str | None, Option(metavar="ID", help="Only actions on this run.")] = None,
    batch: Annotated[str | None, Option(metavar="ID", help="Only actions on this batch and its rows.")] = None,
    actor: Annotated[str | None, Option(metavar="NAME", help="Only this actor's, such as token:ci.")] = None,
    kind: Annotated[str | None, Option("--kind", metavar="KIND", help="Only this kind, such as approve.")] = None,
    target: Annotated[str | None, Option(metavar="NAME", help="Only on this node, prompt, schedule or token.")] = None,
    since: Annotated[str | None, Option(metavar="AGE", help="Only actions within AGE, such as 30min or 2d.")] = None,
    limit: Annotated[int, Option("--limit", "-n", metavar="N", min=1, max=10**9, help="List at most N.")] = 50,
    before: Annotated[str | None, Option(metavar="ID", help="Only actions older than this `id` of --json.")] = None,
    as_json: options.Json = False,
) -> None:
    """List who approved, cancelled or edited what, newest first."""
    max_age = None if since is None else parse_age("--since", since)
    actions = run_with_client(
        lambda client: client.actions(
            flow=flow,
            run=run,
            batch=batch,
            actor=actor,
            kind=kind,
            target=target,
            since=max_age,
            limit=limit,
            before=before,
        )
    )
    if as_json:
        output.write_json(actions)
    elif actions:
        write_actions(actions)
    else:
        output.print_message("No actions.")


command = list_actions
