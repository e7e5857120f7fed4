"""The errors of a run whose Python code has changed: whether they pause it, and the commands that continue it."""

import asyncio
import os
import shlex

from perdure_flow.compiler.program import Program
from perdure_flow.contracts.payloads import RunInfo
from perdure_flow.errors import StepError
from perdure_flow.python_code.bundle import CodeBundle
from perdure_store.database import Write
from perdure_store.repositories.journal import CallState
from perdure_store.store import Store
lazy from perdure_activities.tools.functions.change_detection import CodeChange, find_newest_change
lazy from perdure_activities.tools.functions.protocol import get_error_arguments
lazy from perdure_activities.tools.functions.script_changes import find_script_change

_VALUE_ERROR_TYPES = ("template", "invalid_input")
_CHANGE_CALL_KEY = "#code-change"


async def pause_if_code_changed(error: StepError, store: Store, program: Program, run: RunInfo) -> StepError:
    """Return `error`, or a copy that pauses if it rejects a value that changed, unpinned code may have returned."""
    if error.pauses or error.type not in _VALUE_ERROR_TYPES:
        return error
    for code in program.code.values():
        changes = [await find_script_change(code, code.script_fingerprints, store, run.id)]
        if code.sources or code.module_fingerprints:
            changes += [await asyncio.to_thread(find_newest_change, code, "", error), await _load_change(store, run)]
        change = max(filter(None, changes), default=None)
        if change is not None and await is_change_during_run(change, code, store, run):
            advice = (
                f"Python code may have returned another value than the flow expects: {change.description}. Edit"
                f" the flow, and run `{format_resume_command(program, run)}`"
            )
            return add_advice(error, error.message, advice, pauses=True)
    return error


def build_change_write(change: CodeChange, store: Store, run: RunInfo, rank: int) -> Write:
    """Return the write that records a change which only a function's process can detect, as a call of no node."""
    call = CallState(run.id, _CHANGE_CALL_KEY, "", rank)
    call.result = change._asdict()
    return store.journal.build_call_write(call)


async def _load_change(store: Store, run: RunInfo) -> CodeChange | None:
    call = CallState(run.id, _CHANGE_CALL_KEY, "", 0)
    await store.journal.load_call_state(call)
    return None if call.result is None else CodeChange(**call.result)


async def is_change_during_run(change: CodeChange, code: CodeBundle, store: Store, run: RunInfo) -> bool:
    stored_run = await store.runs.get(run.id)
    return stored_run is not None and change.changed_at > max(stored_run.created, code.accepted_at or 0)


def add_advice(error: StepError, cause: str, advice: str, *, pauses: bool) -> StepError:
    """Return a copy of `error` whose message is `cause` and then `advice`."""
    arguments = get_error_arguments(error)
    arguments.update(message=f"{cause.rstrip('.')}. {advice}", pauses=pauses)
    return StepError(**arguments)


def format_resume_command(program: Program, run: RunInfo) -> str:
    """Return the command that continues `run` with the present code."""
    file = program.flow.document.file
    path = shlex.quote(str(program.flow.directory / os.path.basename(file))) if file else "FILE"
    return f"perdure resume {quote_id(run)} --flow {path}"


def quote_id(run: RunInfo) -> str:
    return shlex.quote(run.batch or run.id)
