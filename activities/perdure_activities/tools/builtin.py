"""Dispatch of a built-in tool call to its implementation."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from perdure_activities.runtime.environment import Environment
from perdure_activities.tools.commands.executor import build_script_command, run_process
from perdure_activities.tools.files import operations, search
from perdure_activities.tools.files.workspace import Workspace
from perdure_activities.tools.output_format import format_command_output
from perdure_flow.errors import StepError

_FILE_TOOLS: dict[str, Callable[..., str]] = {
    "read": operations.read_file,
    "list": operations.list_directory,
    "glob": search.glob_files,
    "grep": search.grep_files,
    "edit": operations.edit_file,
    "write": operations.write_file,
}


async def run_builtin(
    name: str,
    arguments: Mapping[str, Any],
    *,
    workspace: Path,
    environment: Environment,
    tool_env: Collection[str] = (),
) -> str:
    """Run the built-in tool `name`, and return its output with secrets redacted.

    `arguments` must already be valid for the tool's `parameters` schema.
    """
    redactor = environment.get_redactor(for_tools=True)
    if name == "bash":
        text = await _run_bash(arguments["command"], workspace, environment.get_tool_variables(tool_env))
    else:
        try:
            text = await asyncio.to_thread(lambda: _FILE_TOOLS[name](Workspace(workspace, redactor), **arguments))
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StepError("invalid_input", f"cannot {name} {arguments.get('path', '.')!r}: {reason}") from error
    return redactor.redact_text(text)


async def _run_bash(command: str, workspace: Path, variables: dict[str, str]) -> str:
    result = await run_process(build_script_command(command), env=variables, cwd=workspace, ok_exit_codes=None)
    return format_command_output(result.text, result.stderr, result.exit_code)
