"""Recording of a finished run as a test case."""

import re
import tempfile
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from perdure.client.facade import AsyncClient
from perdure.records import RunRecord
from perdure.testing.assertions import has_executed
from perdure.testing.case_writer import append_case
from perdure.testing.cases import MAX_CASE_NAME_LENGTH, MAX_RESPONSE_REPETITIONS, FlowCase, get_cases_path, read_cases
from perdure.testing.failure_history import is_skipped_failure
from perdure.testing.matchers import is_match
from perdure.testing.node_paths import get_sort_key
from perdure.testing.runner import CaseRunner
from perdure.testing.script import CaseState, ScriptSection
from perdure.testing.suite import CaseSuite
from perdure.testing.transcript import TranscriptReader, omit_empty_values
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.conversation.messages import File, is_file
from perdure_flow.errors import UsageError
from perdure_flow.loader.document import Document

_MAX_FILE_NAME_LENGTH = 60
_DIGEST_PREFIX_LENGTH = 8


@dataclass
class RecordedCase:
    name: str
    file: Path
    nondeterministic_outputs: list[str]
    """The outputs that are omitted because a replay returns other values, such as a run's id or its token counts."""


async def record_case(
    client: AsyncClient, runner: CaseRunner, flow_path: Path, run_id: str, name: str | None = None
) -> RecordedCase:
    """Append a case that reproduces the run `run_id` to the case file of `flow_path`.

    The case is first replayed against the version of the flow that the run used. Raise `UsageError` if the run cannot
    be recorded, or if the replay has a different outcome.
    """
    record = await client.show(run_id)
    cases_path = get_cases_path(flow_path)
    name = name or f"as run {run_id}"[:MAX_CASE_NAME_LENGTH]
    _check_recordable(record, flow_path)
    _check_case_name(name, cases_path)
    components = await client.get_components()
    compiled_flow = await components.runs.get_compiled_flow(run_id)
    with tempfile.TemporaryDirectory() as temporary_directory:
        inputs = await _export_files(client, record.inputs, Path(temporary_directory), Path())
        # A case in which the flow's own policies cause the pauses tests more, so that is tried first.
        for forces_outcomes in (False, True):
            reader = TranscriptReader(client, record, compiled_flow, forces_outcomes=forces_outcomes)
            sections = await reader.read_sections()
            replay_record, state = await _replay_case(runner, compiled_flow, {"inputs": inputs, **sections})
            difference = await _find_replay_difference(client, record, replay_record, state)
            if difference is None:
                break
        else:
            raise UsageError(f"cannot record {record.id}, because its replay has a different outcome: {difference}")
    stable_outputs = {
        key: value for key, value in record.outputs.items() if is_match(value, replay_record.outputs[key])
    }
    expect = {
        "error": _summarize_error(record),
        "pauses": [{"type": pause["type"], "node": pause["node"]} for pause in state.pauses],
        # The original run's steps next to a failure depended on timing, so the paths come from the replay.
        "path": _list_executed_paths(replay_record),
        "outputs": stable_outputs,
    }
    case = {
        "name": name,
        "inputs": await _export_files(client, record.inputs, Path(cases_path.stem), flow_path.parent),
        **sections,
        "script": _merge_repeated_failures(_select_used_entries(sections["script"], state.answers)),
        "approvals": _select_used_entries(sections["approvals"], state.decisions),
        "events": _select_used_entries(sections["events"], state.events),
        "on_pause": _select_used_entries(sections["on_pause"], state.pause_decisions),
        "expect": omit_empty_values(expect),
    }
    # An empty `history` is significant: it gives the run a thread.
    append_case(cases_path, {key: value for key, value in case.items() if value or (key == "history" and value == [])})
    return RecordedCase(name, cases_path, [key for key in record.outputs if key not in stable_outputs])


def _check_recordable(record: RunRecord, flow_path: Path) -> None:
    flow_name = compile_flow(flow_path).program.flow.name
    if record.flow != flow_name:
        raise UsageError(f"{record.id} is a run of {record.flow}, not of {flow_name}")
    if record.status not in ("completed", "failed"):
        raise UsageError(f"{record.id} is {record.status}; only a completed or failed run can be recorded")


def _check_case_name(name: str, cases_path: Path) -> None:
    if not name.strip() or len(name) > MAX_CASE_NAME_LENGTH:
        raise UsageError(f"a case name must have 1 to {MAX_CASE_NAME_LENGTH} characters")
    if cases_path.exists():
        cases, _ = read_cases(cases_path)
        if any(case.name == name for case in cases):
            raise UsageError(f"{cases_path} already has a case named {name!r}; choose another --name")


async def _find_replay_difference(
    client: AsyncClient, record: RunRecord, replay_record: RunRecord, state: CaseState
) -> str | None:
    """Return how the outcome of the replay differs from that of the run, or None if it is the same."""
    if state.errors:
        return state.errors[0]
    if (replay_record.status, _summarize_error(replay_record)) != (record.status, _summarize_error(record)):
        return replay_record.error.message if replay_record.error else "the replay completed"
    for path, step in (await client.steps(record.id)).items():
        if is_skipped_failure(step) and path in state.case.on_pause and state.pause_decisions.peek_entry(path):
            return f"{path} was skipped in the run, but did not pause the replay"
    return None


async def _replay_case(
    runner: CaseRunner, compiled_flow: CompiledFlow, fields: dict[str, Any]
) -> tuple[RunRecord, CaseState]:
    case = FlowCase.model_validate(fields)
    suite = CaseSuite(compiled_flow.program, [case], Document())
    state = CaseState(case, suite.get_flow(case))
    result = await runner.run_case(suite, 0, state)
    return result.record, state


def _summarize_error(record: RunRecord) -> dict[str, Any] | None:
    return None if record.error is None else {"type": record.error.type, "node": record.error.node}


def _list_executed_paths(record: RunRecord) -> list[str]:
    node_paths = [path for path, node in record.nodes.items() if has_executed(node)]
    undo_paths = [path + UNDO_SUFFIX for path, undo in record.undos.items() if has_executed(undo)]
    return node_paths + sorted(undo_paths, key=get_sort_key)


def _select_used_entries(entries_by_key: dict[str, list[Any]], section: ScriptSection[Any]) -> dict[str, Any]:
    """Return the entries that the replay consumed. A list of one entry is replaced by that entry."""
    used_entries = {}
    for key, entries in entries_by_key.items():
        use_count = section.use_counts[key]
        if use_count:
            used_entries[key] = entries[0] if use_count == 1 else entries[:use_count]
    return used_entries


def _merge_repeated_failures(script: dict[str, Any]) -> dict[str, Any]:
    """Replace consecutive equal failures in each list of `script` with one entry that has `times`."""
    merged_script = dict(script)
    for key, entries in script.items():
        if not isinstance(entries, list):
            continue
        merged_script[key] = []
        for entry, group in groupby(entries):
            equal_entries = list(group)
            is_attempt = isinstance(entry, dict) and "fail" in entry and "duration" not in entry
            if is_attempt and 1 < len(equal_entries) <= MAX_RESPONSE_REPETITIONS:
                equal_entries = [{**entry, "times": len(equal_entries)}]
            merged_script[key] += equal_entries
    return merged_script


async def _export_files(client: AsyncClient, value: Any, output_directory: Path, base_directory: Path) -> Any:
    """Write the files in `value` to `output_directory`, and return `value` with a path in place of each file.

    `output_directory` and the returned paths are relative to `base_directory`.
    """
    if is_file(value):
        return await _export_file(client, value, output_directory, base_directory)
    if isinstance(value, dict):
        return {key: await _export_files(client, item, output_directory, base_directory) for key, item in value.items()}
    if isinstance(value, list):
        return [await _export_files(client, item, output_directory, base_directory) for item in value]
    return value


async def _export_file(client: AsyncClient, file: File, output_directory: Path, base_directory: Path) -> str:
    name = re.sub(r"[^\w. -]", "_", file["name"][-_MAX_FILE_NAME_LENGTH:]).strip(". ") or "file"
    relative_path = output_directory / file["sha256"][:_DIGEST_PREFIX_LENGTH] / name
    path = base_directory / relative_path
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(await client.read_file(file))
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    return relative_path.as_posix()
