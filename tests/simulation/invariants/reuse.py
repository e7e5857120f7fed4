"""The invariants of reruns and of retried batch rows."""

import re

from simulation.invariants.registry import register_invariant
from simulation.ledger import UNDO, get_lineage, get_operation, is_tool_call


@register_invariant
def check_rerun_reuses_results(evidence):
    """A rerun reuses each top-level node that completed, was not undone, and depends only on reused nodes."""
    runs = {run["id"]: run for run in evidence.runs}
    for rerun in (run for run in evidence.runs if run["origin"]):
        origin = runs[rerun["origin"]]
        paths = [*origin["undos"], *_list_from_paths(evidence, [rerun])]
        paths += [path for path, step in origin["steps"].items() if path.endswith("]") and step["status"] == "failed"]
        repeated = {_get_top_level_name(entry.operation) for entry in evidence.get_entries(rerun)}
        for name in sorted(repeated & origin["nodes"].keys() - set(map(_get_top_level_name, paths))):
            has_same_inputs = all(rerun["nodes"][other]["reused"] for other in evidence.scenario.dependencies[name])
            if origin["nodes"][name]["status"] == "completed" and has_same_inputs:
                yield f"{rerun['id']} ran {name} again, which {origin['id']} had completed"


@register_invariant
def check_finished_step_not_repeated(evidence):
    """At any depth, a later run does not repeat a recorded call or effect with an unchanged request.

    The exceptions are those of docs/rerun.md: `--from`, an undone effect, and an effect after a replaced one.
    """
    latest_entries = {}
    for entry in evidence.ledger.entries:
        key = (get_lineage(entry.run), entry.operation, entry.turn)
        earlier = latest_entries.get(key)
        latest_entries[key] = entry
        if entry.kind == "undo" or earlier is None or earlier.request_digest != entry.request_digest:
            continue
        is_new_run = evidence.get_run(earlier) is not evidence.get_run(entry)
        if is_new_run and evidence.is_recorded(earlier) and not _may_repeat(evidence, earlier, entry):
            yield f"{entry} repeats {earlier}, which is recorded and has the same request"


def _may_repeat(evidence, earlier, entry):
    lineage = get_lineage(entry.run)
    first_run = evidence.get_run(earlier)
    last_run = evidence.get_run(entry)
    runs = [run for run in evidence.runs if first_run["created"] <= run["created"] <= last_run["created"]]
    runs = [run for run in runs if get_lineage(run["id"]) == lineage]
    from_paths = _list_from_paths(evidence, [run for run in runs if run is not first_run])
    if any(_depends_on(evidence.scenario, entry.operation, path) for path in from_paths):
        return True
    if _is_in_repeated_body(last_run, entry.operation):
        return True
    if entry.kind == "call":
        return False
    if any(evidence.get_statuses(run, entry.operation + UNDO) for run in runs):
        return True
    preceding = [other for other in evidence.ledger.entries[: entry.receipt] if get_lineage(other.run) == lineage]
    for other in preceding:
        if other.receipt <= earlier.receipt or evidence.get_run(other) is first_run:
            continue
        if is_tool_call(entry.operation) and other.operation == entry.operation.rpartition(".")[0]:
            return True  # A new response of the model has requested the tool.
        is_dependency = other.kind == "effect" and _depends_on(evidence.scenario, entry.operation, other.operation)
        if is_dependency and any(_is_replaced_by(evidence, previous, other) for previous in preceding):
            return True
    return False


def _is_replaced_by(evidence, entry, later):
    is_changed = entry.operation == later.operation and entry.request_digest != later.request_digest
    return is_changed and entry.receipt < later.receipt and evidence.is_recorded(entry)


def _is_in_repeated_body(run, operation):
    """Return whether `operation` belongs to a second attempt at a body, which executes all its steps again."""
    return any(re.search(r"~\d", path) and get_operation(path) == operation for path in run["steps"])


def _depends_on(scenario, operation, path):
    """Return whether `operation` is at or inside `path`, or follows it through dependencies or a loop's passes."""
    for segment, path_segment in zip(operation.split("."), path.split("."), strict=False):
        if segment == path_segment:
            continue
        name, _, index = segment.partition("[")
        path_name, _, path_index = path_segment.partition("[")
        if name == path_name:
            return not path_index or (name not in scenario.maps and index > path_index)
        return is_tool_call(name) or path_name in _list_ancestors(scenario, name)
    return True


def _list_ancestors(scenario, name):
    parents = scenario.dependencies[name]
    return [*parents, *(ancestor for parent in parents for ancestor in _list_ancestors(scenario, parent))]


def _list_from_paths(evidence, runs):
    """Return the `--from` paths of the commands that started `runs`."""
    run_ids = {run["id"] for run in runs}
    commands = [command.arguments for command in evidence.ledger.commands if "--from" in command.arguments]
    return [arguments[-1] for arguments in commands if arguments[arguments.index("--id") + 1] in run_ids]


def _get_top_level_name(path):
    return re.split(r"[.\[~]", path)[0]
