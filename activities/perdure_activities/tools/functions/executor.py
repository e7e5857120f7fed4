"""The entry points that call a user's Python function and build its tool definition.

Both run in a child process, so that a function can be killed, and can neither block nor crash the worker. The
exception is a function whose module exists only in this process: that runs in a thread.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from perdure_activities.tools.functions.change_detection import CodeChange
from perdure_activities.tools.functions.in_process_modules import exists_only_in_process
from perdure_activities.tools.functions.pool import get_function_pool
from perdure_activities.tools.functions.protocol import FunctionRequest
from perdure_flow.python_code.bundle import CodeBundle
lazy from perdure_activities.tools.functions.thread_executor import execute_in_thread


async def call_function(
    target: str,
    arguments: Mapping[str, Any],
    *,
    flow_directory: Path,
    code: CodeBundle | None = None,
    idempotency_key: str | None = None,
    suspend_timeout: Callable[[], AbstractContextManager[None]] = nullcontext,
    changes: list[CodeChange] | None = None,
) -> Any:
    """Call `module:function` and return its result as JSON data. Cancelling the task stops the function.

    The sources in `code` replace those in `flow_directory`. A parameter named `idempotency_key` receives
    that key unless `arguments` has one. The wait for a free process happens inside the context manager
    `suspend_timeout()`. If the function has imported files that `code` does not know, the newest change to them is
    appended to `changes`.
    """
    request = FunctionRequest(target, dict(arguments), idempotency_key)
    value, change = await _execute(request, code or CodeBundle(str(flow_directory)), suspend_timeout)
    if change is not None and changes is not None:
        changes.append(CodeChange(*change))
    return value


async def describe_function(target: str, *, flow_directory: Path, code: CodeBundle | None = None) -> dict[str, Any]:
    """Return the tool definition `{name, description, parameters}` from a function's annotations and docstring."""
    definition, _ = await _execute(FunctionRequest(target), code or CodeBundle(str(flow_directory)), nullcontext)
    return dict(definition)


async def _execute(
    request: FunctionRequest, code: CodeBundle, suspend_timeout: Callable[[], AbstractContextManager[None]]
) -> Any:
    if exists_only_in_process(request.module_name, code):
        return json.loads(await execute_in_thread(request, code)), None
    return json.loads(await get_function_pool().execute(request, code, suspend_timeout))
