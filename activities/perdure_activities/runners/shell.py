"""The runner of the `shell` node."""

import os
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

from perdure_activities.runners.shell_files import ShellFiles
from perdure_activities.runtime.step import Step
from perdure_activities.tools.access import get_command_variables
from perdure_activities.tools.commands.argument_parser import Argument
from perdure_activities.tools.commands.code_injection import reject_code_injection
from perdure_activities.tools.commands.executor import build_script_command, run_process
from perdure_flow.nodes import Shell
from perdure_flow.python_code.scripts import list_scripts
from perdure_flow.templates.jinja_environment import to_text
from perdure_flow.templates.template import Segment, is_template, parse_template
lazy from perdure_activities.tools.functions.step_functions import pause_if_script_changed

_CONCATENATION = re.compile(r"""[~+%]|\b(format|join)\b|['"]\s*[|.]\s*replace\b""")


async def run(node: Shell, step: Step) -> dict[str, Any]:
    files = ShellFiles(step)
    scripts = list_scripts(node.command, node.script, node.cwd)
    try:
        async with pause_if_script_changed(step, scripts) if scripts else nullcontext():
            return await _run_command(node, step, files)
    finally:
        await files.remove_copies()


async def _run_command(node: Shell, step: Step, files: ShellFiles) -> dict[str, Any]:
    command = []
    for entry in node.command:
        source = entry if isinstance(entry, str) else to_text(entry)
        command += [
            Argument(segments, _is_composed(source, node.vars)) for segments in await files.render_arguments(source)
        ]
    env = {**get_command_variables(node, step), "PERDURE_IDEMPOTENCY_KEY": step.idempotency_key}
    for name, value in node.env.items():
        if isinstance(value, str):
            env[name] = await files.render_variable(value)
        else:
            env |= step.texts({name: value})
    cwd = step.folder / (step.text("cwd") or ".")
    stdin_segments: list[Segment] = []
    stdin = None
    if node.stdin is not None:
        stdin_segments, stdin = await files.render_stdin(node.stdin)
    reject_code_injection(command, Argument(stdin_segments), search_path=env.get("PATH", os.defpath), cwd=cwd)
    result = await run_process(
        [argument.text for argument in command] if node.script is None else build_script_command(node.script),
        env=env,
        cwd=cwd,
        stdin=stdin,
        ok_exit_codes=node.ok_exit_codes,
    )
    return asdict(result)


def _is_composed(source: Any, variables: Mapping[str, Any]) -> bool:
    """Return whether `source` builds text from parts inside an expression, or in one of the node's `variables`."""
    if not isinstance(source, str) or not is_template(source):
        return False
    if any(_CONCATENATION.search(expression) for expression in re.findall(r"\{\{(.*?)\}\}", source, re.DOTALL)):
        return True
    for path, _ in parse_template(source).references:
        name = path[1] if path[0] == "vars" and len(path) > 1 else path[0]
        variable = variables.get(str(name))
        if isinstance(variable, str) and is_template(variable):
            other_variables = {key: value for key, value in variables.items() if key != name}
            if not parse_template(variable).is_expression or _is_composed(variable, other_variables):
                return True
    return False
