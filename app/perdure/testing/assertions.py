"""Evaluation of a case's `expect` section against the records of its run."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from perdure.records import NodeRecord, RunRecord
from perdure.testing.cases import Expectation
from perdure.testing.failure_history import is_skipped_failure
from perdure.testing.matchers import compare_subset, compare_values
from perdure.testing.node_paths import get_sort_key, matches_path
from perdure.testing.script import CaseState
from perdure_flow.contracts.node_paths import get_top_level_node
from perdure_flow.errors import StepError

type _ValuesByPath = Sequence[tuple[str, Any]]


def has_executed(step: NodeRecord) -> bool:
    return step.status in ("completed", "failed") or is_skipped_failure(step)


def find_differences(state: CaseState, record: RunRecord, steps: Mapping[str, NodeRecord]) -> Iterator[str]:
    """Yield a message for each assertion of the case that fails."""
    expect = state.case.expect
    executed_paths = sorted((path for path in steps if has_executed(steps[path])), key=get_sort_key)
    outputs = [(path, steps[path].output or {}) for path in executed_paths]
    try:
        yield from _check_result(expect, record)
        yield from _check_pauses(expect, state.pauses)
        yield from _check_paths(expect, record, executed_paths)
        yield from _check_executions("nodes", expect.nodes, outputs)
        yield from _check_executions("sent", expect.sent, state.sent_requests)
    except StepError as error:
        # A search that exceeds its time limit has no result, so it must fail the case even inside `$not`.
        yield f"$matches: {error.message}"


def _check_result(expect: Expectation, record: RunRecord) -> Iterator[str]:
    expected_status = expect.expected_status
    error = record.error.model_dump() if record.error else {}
    if record.status == expected_status:
        yield from compare_subset("error", expect.error or {}, error)
        yield from compare_subset("outputs", expect.outputs, record.outputs)
        if expect.failed_steps is not None:
            expected_paths = sorted(expect.failed_steps, key=get_sort_key)
            yield from compare_values("failed_steps", expected_paths, sorted(record.failed_steps, key=get_sort_key))
    elif record.status == "waiting":
        paths = ", ".join(sorted((request.node for request in record.requests), key=get_sort_key))
        yield f"status: expected {expected_status}, but the run is waiting for a decision on {paths}"
    else:
        cause = f" at {error['node'] or 'its outputs'} ({error['type']}): {error['message']}" if error else ""
        yield f"status: expected {expected_status}, but the run {record.status}{cause}"


def _check_pauses(expect: Expectation, pauses: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if expect.pauses is None:
        return
    if len(expect.pauses) != len(pauses):
        causes = ", ".join(f"{pause['node'] or 'its outputs'} ({pause['type']})" for pause in pauses)
        yield f"pauses: expected {len(expect.pauses)}, got {len(pauses)}{causes and f': at {causes}'}"
        return
    for index, (expected, actual) in enumerate(zip(expect.pauses, pauses, strict=True)):
        yield from compare_subset(f"pauses[{index}]", expected, actual)


def _check_paths(expect: Expectation, record: RunRecord, executed_paths: Sequence[str]) -> Iterator[str]:
    def was_executed(key: str) -> bool:
        return any(matches_path(key, path) for path in executed_paths)

    if expect.path is not None:
        expected_names = {get_top_level_node(key) for key in expect.path}
        executed_names = [name for name, node in record.nodes.items() if has_executed(node)]
        if unexpected_names := [name for name in executed_names if name not in expected_names]:
            yield f"path: {', '.join(unexpected_names)} ran, but should not have"
        if missing_keys := [key for key in expect.path if not was_executed(key)]:
            yield f"path: {', '.join(missing_keys)} should have run, but did not"
    for key in expect.skipped:
        if was_executed(key):
            yield f"skipped: {key} ran, but should not have"


def _check_executions(section: str, expected_by_key: Mapping[str, Any], values: _ValuesByPath) -> Iterator[str]:
    """Compare a mapping with a node's last execution, and a list with all its executions in order."""
    sorted_values = sorted(values, key=lambda pair: get_sort_key(pair[0]))
    for key, expected in expected_by_key.items():
        location = f"{section}.{key}"
        is_item = key.endswith("]")  # A map's key would otherwise match its items too.
        actual = [value for path, value in sorted_values if matches_path(key, path) and path.endswith("]") == is_item]
        if not isinstance(expected, list):
            if actual:
                yield from compare_subset(location, expected, actual[-1])
            else:
                yield f"{location}: the node did not run"
        elif len(expected) != len(actual):
            yield f"{location}: expected {len(expected)} time(s), got {len(actual)}"
        else:
            for index, (expected_item, actual_item) in enumerate(zip(expected, actual, strict=True)):
                yield from compare_subset(f"{location}[{index}]", expected_item, actual_item)
