"""The `shell` node."""

import re
from typing import Any, Literal

from pydantic import field_validator

from perdure_flow.definition.base import Secret
from perdure_flow.definition.node import Node, ValidationErrors, register
lazy from perdure_flow.compiler.program import NodeSite


@register
class Shell(Node):
    """Runs a program or a shell script."""

    runner = "perdure_activities.runners.shell"
    templated = ("command", "env", "stdin", "cwd")
    gives = ("text", "stderr", "exit_code")

    type: Literal["shell"] = "shell"
    command: list[str | bool | int | float] = []
    """The program and its arguments. Each is a template, and no shell interprets them. A file value becomes the path
    of a temporary copy."""
    script: str | None = None
    """A shell script. It is never rendered as a template, so pass values in `env` or `stdin`."""
    env: dict[str, str | bool | int | float | Secret] = {}
    """Environment variables to add to those of the worker. `{env: NAME}` is a secret."""
    stdin: str | None = None
    """The standard input: text, or the bytes of a file value."""
    cwd: str | None = None
    """The working directory. The default is the flow's directory."""
    ok_exit_codes: list[int] = [0]
    """The exit codes that count as success."""

    @field_validator("command", mode="before")
    @classmethod
    def _reject_command_string(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError('must be a list, as in [grep, -e, "{{ inputs.word }}"]; use `script` for a shell line')
        return value

    def faults(self, site: NodeSite) -> ValidationErrors:
        if bool(self.command) == (self.script is not None):
            yield (), "needs `command` or `script`, not both"
        # Only names of this flow are errors. A script may contain other programs' templates, such as docker's {{.Id}}.
        for name in dict.fromkeys(re.findall(r"\{\{\s*(\w+)", self.script or "")):
            if name in site.symbols or name in self.vars:
                yield ("script",), f'a script is never a template; put {name} in `env` and read it as "$NAME"'
        for name in self.env:
            if not name or "=" in name:
                yield ("env", name), "is not a valid name for an environment variable"
