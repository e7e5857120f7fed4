"""Detection of dependency cycles, and of nodes whose dependencies are mutually exclusive."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from perdure_flow.contracts.plan import FieldCondition, PlannedBody
from perdure_flow.definition.node import Body, Node, ValidationErrors
from perdure_flow.nodes.branch import Branch

_RAN_FIELD = "(ran)"
"""A pseudo-field that is true if the node succeeded, and false if it failed."""
_MAX_LISTED_CYCLE_LENGTH = 11
_CYCLE_EXCERPT_LENGTH = 5


class _Condition(NamedTuple):
    """A truth value that a field of a node must have."""

    field: str
    expected: bool


_Conditions = dict[str, dict[_Condition, str]]
"""The conditions for a node to run, by the name of the node that they test, each with a description of its origin."""


def validate_dependencies(body: Body, planned_body: PlannedBody) -> ValidationErrors:
    """Yield an error for each dependency cycle in `body`, and for each node that can never run."""
    graph = {name: list(node.waits) for name, node in planned_body.nodes.items()}
    while True:
        try:
            sorted_names = list(TopologicalSorter(graph).static_order())
            break
        except CycleError as error:
            cycle = error.args[1][::-1]
            # Break the cycle, so that the next sort finds any other one.
            graph[cycle[0]].remove(cycle[1])
            yield (cycle[0],), _describe_cycle(cycle)
    conditions_by_node: dict[str, _Conditions] = {}
    for name in sorted_names:
        conditions, conflict = _collect_conditions(name, body, planned_body, conditions_by_node)
        conditions_by_node[name] = conditions
        if conflict:
            yield (name,), f"can never run: it needs {conflict}, which are mutually exclusive; use `join: any`"


def _describe_cycle(cycle: list[str]) -> str:
    """Describe `cycle`, a list of node names whose first and last are the same."""
    if len(cycle) == 2:
        return "waits for itself"
    if len(cycle) > _MAX_LISTED_CYCLE_LENGTH:
        cycle = [*cycle[:_CYCLE_EXCERPT_LENGTH], "...", *cycle[-_CYCLE_EXCERPT_LENGTH:]]
    return f"nodes wait for each other: {' -> '.join(cycle)}"


def _collect_conditions(
    name: str, body: Body, planned_body: PlannedBody, conditions_by_node: dict[str, _Conditions]
) -> tuple[_Conditions, str | None]:
    """Return the conditions for the node `name` to run, or no conditions and a description of two that conflict."""
    conditions: _Conditions = {}
    for tested_name, condition, origin in _iter_requirements(name, planned_body, conditions_by_node):
        origins = conditions.setdefault(tested_name, {})
        for other_condition, other_origin in origins.items():
            if _are_conflicting(condition, other_condition, body.nodes.get(tested_name)):
                return {}, f"both {other_origin} and {origin}"
        origins.setdefault(condition, origin)
    return conditions, None


def _are_conflicting(first: _Condition, second: _Condition, tested_node: Node | None) -> bool:
    if first.field == second.field:
        return first.expected != second.expected
    if first.expected and second.expected and isinstance(tested_node, Branch):
        return tested_node.are_mutually_exclusive(first.field, second.field)
    return False


def _iter_requirements(
    name: str, planned_body: PlannedBody, conditions_by_node: dict[str, _Conditions]
) -> Iterator[tuple[str, _Condition, str]]:
    """Yield the tested node's name, the condition and its origin, for each condition that the node `name` requires."""
    node = planned_body.nodes[name]
    if isinstance(node.when, FieldCondition):
        yield node.when.name, _Condition(node.when.field, node.when.expected), "its `when`"
    if len(node.senders) == 1:
        yield node.senders[0], _Condition(_RAN_FIELD, False), f"the failure of '{node.senders[0]}'"
    if node.join != "all":
        return
    for dependency in node.needs:
        origin = f"'{dependency}'"
        if dependency in planned_body.nodes and planned_body.nodes[dependency].on_error == "run":
            yield dependency, _Condition(_RAN_FIELD, True), origin
        for tested_name, conditions in conditions_by_node.get(dependency, {}).items():
            for condition in conditions:
                yield tested_name, condition, origin
