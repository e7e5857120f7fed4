"""Calling a step's function on the code of its run, and explaining a failure of Python code after an edit."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn

from perdure_activities.runtime.failures import MAX_MESSAGE_LENGTH
from perdure_activities.runtime.step import Step
from perdure_activities.tools.functions.change_detection import FunctionError, find_newest_change
from perdure_activities.tools.functions.change_errors import (
    add_advice,
    format_resume_command,
    is_change_during_run,
    quote_id,
)
from perdure_activities.tools.functions.pool import get_function_pool
from perdure_activities.tools.functions.script_changes import find_script_change
from perdure_flow.contracts.node_paths import is_in_tool_call
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.source_files import read_source
from perdure_flow.truncation import truncate_for_message

_MAX_CAUSE_LENGTH = MAX_MESSAGE_LENGTH // 2
"""Leaves room for the advice, since a recorded message is truncated at its end."""


@asynccontextmanager
async def use_run_code(step: Step, target: str) -> AsyncIterator[CodeBundle | None]:
    """Yield the code of the step's run, and make a failure of `target` in the block pause if unpinned code changed.

    A run that an earlier release started has no code in its snapshot, and imports the present files.
    """
    code = step.site.program.code.get(str(step.folder))
    if code is None:
        yield None
        return
    async with _handle_failure(step, target, partial(_explain_failure, step, code, target)):
        yield code


@asynccontextmanager
async def pause_if_script_changed(step: Step, scripts: list[str]) -> AsyncIterator[None]:
    """Make a failure in the block pause if one of `scripts`, or a file that it imports, has changed."""

    async def explain_failure(error: StepError) -> None:
        code = step.site.program.code.get(str(step.folder))
        if code is None:
            return
        change = await find_script_change(code, scripts, step.store, step.run.id, step.started_at)
        if change is not None and await is_change_during_run(change, code, step.store, step.run):
            _raise_with_advice(step, error, _build_unpinned_advice(step, "", change.description), pauses=True)

    async with _handle_failure(step, "the command", explain_failure):
        yield


@asynccontextmanager
async def _handle_failure(
    step: Step, subject: str, explain_failure: Callable[[StepError], Awaitable[None]]
) -> AsyncIterator[None]:
    """Pass a failure or a timeout of the block to `explain_failure`, which may raise another error."""
    try:
        yield
    except StepError as error:
        if error.type != "cancelled":
            await explain_failure(error)
        raise
    except asyncio.CancelledError:
        if not step.is_stopped and step.timeout is not None and step.timeout.expired():
            message = f"{subject} did not finish within {step.site.planned_node.timeout:g} s"
            await explain_failure(StepError("timeout", message, retryable=True, uncertain=True))
        raise


async def _explain_failure(step: Step, code: CodeBundle, target: str, error: StepError) -> None:
    """Raise a copy of `error` with advice if any code has changed since the run started."""
    pauses = error.pauses
    if change_description := await _describe_unpinned_change(step, code, target, error):
        # They hold the changed modules, and must not run the step again after the files are restored.
        get_function_pool().discard_idle_processes(code)
        pauses = True
        advice = _build_unpinned_advice(step, target, change_description)
    elif _is_load_error_after_edit(step, code, error):
        pauses = True
        advice = f"Fix the code or the flow, and run `{format_resume_command(step.site.program, step.run)}`"
    elif not is_in_tool_call(step.path) and (file := await asyncio.to_thread(_find_changed_pinned_file, code)):
        # A tool's error goes to the model, which cannot act on this advice.
        advice = _build_pinned_advice(step, file)
    else:
        return
    _raise_with_advice(step, error, advice, pauses=pauses)


def _is_load_error_after_edit(step: Step, code: CodeBundle, error: StepError) -> bool:
    """Return whether the code that `resume --flow` accepted cannot be called. A model corrects its own arguments."""
    is_load_error = isinstance(error, FunctionError) and error.is_load_error
    return is_load_error and code.accepted_at is not None and not (is_in_tool_call(step.path) or step.is_compensation)


def _raise_with_advice(step: Step, error: StepError, advice: str, *, pauses: bool) -> NoReturn:
    cause = truncate_for_message(step.redact(error.message), _MAX_CAUSE_LENGTH)
    raise add_advice(error, cause, advice, pauses=pauses) from error


async def _describe_unpinned_change(step: Step, code: CodeBundle, target: str, error: StepError) -> str | None:
    if isinstance(error, FunctionError):
        change = error.newest_change
    else:  # The function's process crashed or was killed, and reported nothing.
        change = await asyncio.to_thread(find_newest_change, code, target, error)
    if change is None or not await is_change_during_run(change, code, step.store, step.run):
        return None
    return change.description


def _find_changed_pinned_file(code: CodeBundle) -> str | None:
    for path, source in code.sources.items():
        if read_source(os.path.join(code.directory, path)) != source:
            return path
    return None


def _build_pinned_advice(step: Step, file: str) -> str:
    advice = f"{file} has changed since the run started, and the run used the earlier version"
    if step.is_compensation:
        return advice
    retry_command = "perdure resume {} --retry-failed" if step.run.batch else "perdure rerun {}"
    return (
        f"{advice}. To use the present code, run `{format_resume_command(step.site.program, step.run)}` if the run is"
        f" paused, or `{retry_command.format(quote_id(step.run))}` if it has failed"
    )


def _build_unpinned_advice(step: Step, target: str, change_description: str) -> str:
    advice = f"The run has no copy of this code: {change_description}"
    if step.is_compensation:
        return advice
    if target.startswith("__main__:"):
        return (
            f"{advice}. Call `client.resume` in the program that started the run: with the original code, or with"
            " `flow=` to use the present code"
        )
    return (
        f"{advice}. Restore the code and run `perdure resume {quote_id(step.run)}`, or run"
        f" `{format_resume_command(step.site.program, step.run)}` to use the present code"
    )
