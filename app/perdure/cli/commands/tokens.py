"""The `tokens` command and its subcommands."""

from typing import Annotated

from typer import Argument, Context, Option, Typer

from perdure.access.permissions import Role
from perdure.cli import options, output
from perdure.cli.event_loop import run_with_client
from perdure_flow.errors import UsageError
lazy from perdure.access.records import TokenRecord

command = Typer(help="Create, list and revoke tokens for the HTTP API and the console.", rich_markup_mode=None)
TokenName = Annotated[str, Argument(metavar="NAME", help="The token's name, which its actions are recorded under.")]
_FLOW_FILE_SUFFIXES = (".yaml", ".yml", ".json")


@command.callback(invoke_without_command=True)
def _list_tokens_by_default(context: Context, as_json: options.Json = False) -> None:
    if context.invoked_subcommand is None:
        list_tokens(as_json=as_json)


@command.command(name="create")
def create_token(
    name: TokenName,
    role: Annotated[
        Role,
        Option(
            help="A viewer reads. An approver also answers requests. An operator also starts and controls runs. An"
            " editor also changes prompts, tokens and the arguments of a request."
        ),
    ],
    flow_names: Annotated[
        list[str] | None,
        Option(
            "--flow-name", metavar="NAME", help="Limit the token to the flow with this name. Repeat it for several."
        ),
    ] = None,
    directory: Annotated[
        str | None, Option("--directory", metavar="DIRECTORY", help="Limit the token to the servers of this directory.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Create a token, and print it once."""
    for flow_name in flow_names or ():
        if flow_name.lower().endswith(_FLOW_FILE_SUFFIXES):
            raise UsageError(f"--flow-name takes a flow's name, not a file such as {flow_name}")
    token = run_with_client(lambda client: client.create_token(name, role, flows=flow_names, directory=directory))
    if as_json:
        output.write_json(token)
        return
    output.write_text(token.token)
    location = token.directory or "every directory that is served with this store"
    output.print_message(f"Created the {role} token {name}. It cannot be shown again.")
    output.print_message(f"It is valid in {location}. Its flows: {_format_flows(token)}.")


@command.command(name="list")
def list_tokens(as_json: options.Json = False) -> None:
    """List the named tokens, without their secrets."""
    tokens = run_with_client(lambda client: client.tokens())
    if as_json:
        output.write_json(tokens)
    elif tokens:
        output.write_table(("NAME", "ROLE", "CREATED", "BY", "DIRECTORY", "FLOWS"), map(_build_token_row, tokens))
    else:
        output.print_message("No tokens. Create one: perdure tokens create NAME --role ROLE")


@command.command(name="revoke")
def revoke_token(name: TokenName) -> None:
    """Revoke a token on every server."""
    run_with_client(lambda client: client.revoke_token(name))
    output.print_message(f"Revoked the token {name}.")


def _build_token_row(token: TokenRecord) -> tuple[str, ...]:
    created = output.format_timestamp(token.created)
    return token.name, token.role, created, token.actor, token.directory or "all", _format_flows(token)


def _format_flows(token: TokenRecord) -> str:
    return "all" if token.flows is None else ", ".join(token.flows)
