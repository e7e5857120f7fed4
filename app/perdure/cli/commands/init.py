"""The `init` command."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument

from perdure.cli import output
lazy from perdure.starter import write_project

_NEXT_COMMANDS = (
    "perdure test flow.yaml",
    "perdure run flow.yaml -i message='Are you open on Sunday?'",
    "perdure batch flow.yaml messages.csv -o replies.csv",
    "perdure serve",
)


def create_project(
    directory: Annotated[
        Path, Argument(metavar="DIRECTORY", help="The project's directory. It is created if necessary.")
    ] = Path(),
) -> None:
    """Create a small project that runs without an API key."""
    output.write_text("\n".join(map(str, write_project(directory))))
    next_commands = list(_NEXT_COMMANDS)
    if directory != Path():
        next_commands.insert(0, f"cd {shlex.quote(str(directory))}")
    output.print_message("\nNext:\n" + "\n".join(f"  {line}" for line in next_commands))


command = create_project
