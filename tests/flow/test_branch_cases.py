"""The comparisons of branch cases."""

import asyncio
from types import SimpleNamespace

import pytest

from perdure import Branch, Case
from perdure_activities.runners import branch
from perdure_activities.runtime.scope import TemplateScope


def evaluate_case(field, operator, value):
    node = Branch(source={"at": field}, cases={"hit": Case(field="at", op=operator, value=value)})
    step = SimpleNamespace(field=lambda name: getattr(node, name), scope=TemplateScope({}, ()))
    return asyncio.run(branch.run(node, step))["hit"]


@pytest.mark.parametrize(
    ("field", "operator", "value", "expected"),
    [
        ("2027-03-01T10:00:00+02:00", "greater_than", "2027-03-01T09:00:00Z", False),
        ("2027-03-01T10:00:00+02:00", "less_than", "2027-03-01T09:00:00Z", True),
        ("2027-02-28T23:00:00-05:00", "at_least", "2027-03-01T04:00:00z", True),
        ("2027-03-01T09:00:00.5Z", "greater_than", "2027-03-01T09:00:00Z", True),
        ("2027-03-01 10:00", "greater_than", "2027-03-01T09:00", True),
        ("2027-03-01T00:30:00+02:00", "at_least", "2027-03-01", True),
        ("2027-03-01T11:00:00+02:00", "equals", "2027-03-01T09:00:00Z", True),
        ("2027-03-01T11:00:00+02:00", "not_equals", "2027-03-01T09:00:00Z", False),
        ("2027-03-01T11:00:00+02:00", "in", ["2027-03-01T09:00:00Z"], True),
        ("2027-03-01T09:00:00", "equals", "2027-03-01T09:00:00Z", False),
        ("2027-13-01", "greater_than", "2027-03-01", True),
        ("unknown", "greater_than", "2027-03-01", False),
        ("9007199254740993", "greater_than", "9007199254740992", True),
        pytest.param("1" * 200_000 + "x", "greater_than", 1, False, id="long digits"),
    ],
)
def test_timestamps_compare_as_instants(field, operator, value, expected):
    assert evaluate_case(field, operator, value) is expected


@pytest.mark.parametrize(
    ("field", "operator", "value", "expected"),
    [
        ([1], "equals", [True], False),
        ({"a": 0}, "not_equals", {"a": False}, True),
        ([{"a": 1}], "contains", {"a": True}, False),
        ([1, True], "equals", [1.0, True], True),
    ],
)
def test_nested_boolean_differs_from_number(field, operator, value, expected):
    assert evaluate_case(field, operator, value) is expected


@pytest.mark.parametrize(("value", "expected"), [(1, True), (True, False)])
def test_equals_excludes_not_equals_only_for_same_json_value(value, expected):
    node = Branch(source=1, cases={"a": Case(op="equals", value=1), "b": Case(op="not_equals", value=value)})
    assert node.are_mutually_exclusive("a", "b") is expected
