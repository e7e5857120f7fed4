"""Detecting changes to the Python scripts of a run's commands, which always run the present files."""

import asyncio
import math
import os
from collections.abc import Iterable
from contextlib import suppress

from perdure_activities.tools.functions.change_detection import CodeChange, get_removal_time
from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.python_code.fingerprints import compute_file_fingerprint
from perdure_store.repositories.journal import CallState
from perdure_store.store import Store
lazy from perdure_activities.runtime.step import Step


def record_script_writes(step: Step) -> None:
    """Record the script files that were written during the attempt, so that generated code is not taken for an edit."""
    for code in step.site.program.code.values():
        for file in _get_fingerprints(code, code.script_fingerprints):
            with suppress(OSError):
                if os.stat(file).st_mtime >= step.started_at:
                    record = _create_write_record(step.run.id, file, step.call.rank)
                    record.result = {"fingerprint": compute_file_fingerprint(file)}
                    step.accounting_writes.append(step.store.journal.build_call_write(record))


async def find_script_change(
    code: CodeBundle, scripts: Iterable[str], store: Store, run_id: str, step_started_at: float = math.inf
) -> CodeChange | None:
    """Return the newest change to the files of `scripts`, except for those that the run's own steps have written.

    `step_started_at` is the start of the command that is in progress.
    """
    changes = []
    for file, original_fingerprint in _get_fingerprints(code, scripts).items():
        try:
            file_stat = os.stat(file)
        except OSError:
            changes.append(CodeChange(get_removal_time(file), f"{file} has been deleted since the run started"))
            continue
        fingerprint = await asyncio.to_thread(compute_file_fingerprint, file)
        if fingerprint != original_fingerprint and file_stat.st_mtime < step_started_at:
            record = _create_write_record(run_id, file)
            await store.journal.load_call_state(record)
            if record.result != {"fingerprint": fingerprint}:
                changes.append(CodeChange.from_edit(file_stat.st_ctime, file))
    return max(changes, default=None)


def _get_fingerprints(code: CodeBundle, scripts: Iterable[str]) -> dict[str, str]:
    """Return the stored fingerprints of the files of `scripts`, by absolute path."""
    return {
        os.path.join(code.directory, path): fingerprint
        for script in scripts
        for path, fingerprint in code.script_fingerprints.get(script, {}).items()
    }


def _create_write_record(run_id: str, file: str, rank: int = 0) -> CallState:
    """Return the record of `file`, which is stored as a call of no node."""
    return CallState(run_id, f"#written:{file}", "", rank)
