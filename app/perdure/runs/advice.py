"""The text that tells a person what a paused or failed run has kept, and which commands continue it."""

import shlex

from perdure.records import RunRecord
from perdure_store.repositories.runs import WorkCounts

_ACCOUNT_REMEDIES = {"auth": "correct the API key", "quota": "add credit or raise the quota"}
_OUTAGE_ERROR_TYPES = ("rate_limit", "unavailable")


def build_advice(record: RunRecord, counts: WorkCounts, flow_file: str | None) -> str:
    """Return the advice for a paused or failed run. `flow_file` is None for a flow that was built in Python.

    The first line describes the work, and each of the others gives a command.
    """
    kept_work = _describe_work(counts)
    undo_count = sum(undo.status == "completed" for undo in record.undos.values())
    sentences = [f"Finished work is kept ({kept_work})."] if kept_work else []
    if undo_count:
        sentences.append("1 step was undone." if undo_count == 1 else f"{undo_count:,} steps were undone.")
    elif not kept_work:
        sentences.append("No step had finished.")
    elif record.status == "paused":
        sentences.append("Nothing was undone.")
    if record.status == "paused":
        commands = _list_resume_commands(record, flow_file)
    else:
        commands = _list_rerun_commands(record, flow_file)
        if undo_count:
            commands.append("To pause at a failure instead of undoing, add: --on-error pause")
    return "\n".join([" ".join(sentences), *commands])


def _describe_work(counts: WorkCounts) -> str:
    """Return a phrase such as "2 model calls and 1 other step", or an empty string if there is no work."""
    step_noun = "other step" if counts.model_calls else "step"
    amounts = ((counts.model_calls, "model call"), (counts.other_steps, step_noun))
    return " and ".join(f"{count:,} {noun}{'' if count == 1 else 's'}" for count, noun in amounts if count)


def _list_resume_commands(record: RunRecord, flow_file: str | None) -> list[str]:
    error = record.error
    if error is None:
        return [f"To continue: {_format_command('resume', record.batch or record.id)}"]
    remedy = "To try again"
    if error.type in _ACCOUNT_REMEDIES:
        remedy = f"To continue, {_ACCOUNT_REMEDIES[error.type]}, then"
    elif error.type in _OUTAGE_ERROR_TYPES:
        remedy = "To continue once the service is available"
    lines = [f"{remedy}: {_format_command('resume', record.id)}"]
    if flow_file is not None:
        command = _format_command("resume", record.batch or record.id, "--flow", flow_file)
        lines.append(f"To continue with a corrected flow or code: {command}")
    if record.failed_steps:
        command = _format_command("skip", record.id, record.failed_steps[0])
        lines.append(f"To continue without the step: {command} --output JSON")
    lines.append(f"To end the run and undo its work: {_format_command('cancel', record.id)}")
    return lines


def _list_rerun_commands(record: RunRecord, flow_file: str | None) -> list[str]:
    if record.batch is not None:
        return [f"To run the batch's failed rows again: {_format_command('resume', record.batch, '--retry-failed')}"]
    lines = [f"To continue from the failure: {_format_command('rerun', record.id)}"]
    if flow_file is not None:
        lines.append(f"To continue with a corrected flow: {_format_command('rerun', record.id, '--flow', flow_file)}")
    return lines


def _format_command(*arguments: str) -> str:
    return shlex.join(("perdure", *arguments))
