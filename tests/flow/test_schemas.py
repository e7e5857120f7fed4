"""Validation of values according to the JSON Schema specification."""

import datetime
import ipaddress
import json
import uuid
from decimal import Decimal
from pathlib import Path

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft4Validator, Draft202012Validator

import perdure
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.definition.tool_definitions import build_tool_definition, validate_tool_parameters
from perdure_flow.schemas.validation import format_validation_errors, validate_schema, validate_value
from support.web_server import run_web_server

NESTED_ID = {
    "$id": "https://example.com/root",
    "properties": {"a": {"$id": "inner", "$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}},
}


def is_valid(schema, value):
    assert validate_schema(schema) == []
    return not list(validate_value(schema, value))


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"format": "date"}, "2024-02-29", "31/02/2024"),
        ({"format": "date"}, 5, "2023-02-29"),
        ({"format": "date-time"}, "2024-01-31T09:30:00+02:00", "2024-01-31T09:30:00"),
        ({"format": "email"}, "a@example.com", "next Friday"),
        ({"format": "unheard-of", "type": "string"}, "anything", 1),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 2}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"b": 2}, {"a": 1}),
        (NESTED_ID, {"a": 1}, {"a": "1"}),
        ({"properties": {"a": False, "b": True}}, {"b": 1}, {"a": 1}),
        ({"const": {"$ref": "#/absent"}}, {"$ref": "#/absent"}, {}),
        ({"patternProperties": {r"^\d$": {"minimum": 1}, "^[0-9]$": {"maximum": 2}}}, {"1": 2}, {"1": 0}),
        ({"items": {"$ref": "#"}, "type": "array"}, [[], [[]]], [[1]]),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"$schema": "https://example.com/own-dialect", "type": "string"}, "\ud83d", 1),
    ],
)
def test_keywords_accept_and_reject_values(schema, valid, invalid):
    assert (is_valid(schema, valid), is_valid(schema, invalid)) == (True, False)


@pytest.mark.parametrize(
    ("pattern", "match", "mismatch"),
    [
        (r"^\p{L}+$", "Zoë", "Zo3"),
        (r"^\p{L}{1,255}$", "é", ""),
        (r"^\d+$", "42", "٤٢"),
        (r"^(?=.)\w+$", "ab", "é"),
        (r"^a$", "a", "a\n"),
        (r"^.$", "😀", "\r"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[^\W\d][\s\S]$", "a\n", "1a"),
        (r"^[^\ud800-\udfff]+$", "a😀", "\ud83d"),
        (r"^[^]$", "\n", "ab"),
        (r"^[[a&&b]+$", "[&a", "c"),
        (r"^(?<quote>['`]).*\k<quote>$", "'a'", "'a`"),
        (r"^\ud83d\ude00\cJ\0$", "😀\n\0", "😀"),
        (r"\bcat\b", "écat", "scat"),
        (r"^{name}\<$", "{name}<", "name"),
        (r"(?i)\A(?P<word>a{,2})\Z", "AA", "aaa"),
    ],
)
def test_patterns_follow_ecma_262(pattern, match, mismatch):
    assert (is_valid({"pattern": pattern}, match), is_valid({"pattern": pattern}, mismatch)) == (True, False)


@settings(derandomize=True, max_examples=200, database=None, deadline=None)
@given(st.integers(-(10**9), 10**9), st.sampled_from(["0.01", "0.1", "0.05", "0.0001"]))
def test_multiple_of_is_decimal(count, step):
    schema = {"multipleOf": float(step)}
    assert is_valid(schema, float(count * Decimal(step)))
    assert not is_valid(schema, float((count + Decimal("0.5")) * Decimal(step)))


@pytest.mark.parametrize(
    "value",
    [
        datetime.date(2024, 1, 31),
        datetime.datetime(2024, 1, 31, 9, 30, 0, 5, tzinfo=datetime.UTC),
        datetime.time(9, 30, tzinfo=datetime.UTC),
        datetime.timedelta(days=1, hours=2),
        uuid.UUID(int=5),
        ipaddress.IPv4Address("10.0.0.1"),
        ipaddress.IPv6Address("::1"),
        pydantic.AnyUrl("https://example.com/a?b=c"),
    ],
    ids=repr,
)
def test_python_value_satisfies_pydantic_schema(value):
    declarations = {"v": pydantic.TypeAdapter(type(value)).json_schema()}
    assert ValidatedInputs.validate(declarations, {"v": value}, flow_directory=Path(), base_directory=None).errors == []
    assert ValidatedInputs.validate(
        declarations, {"v": "next Friday"}, flow_directory=Path(), base_directory=None
    ).errors


@pytest.mark.parametrize(
    ("schema", "value", "message"),
    [
        ({"enum": list("abcdef")}, "z", "'z' is not one of ['a', 'b', 'c', 'd', 'e', 'f']"),
        ({"pattern": r"^\d$"}, "z", r"'z' does not match the pattern ^\d$"),
        ({"items": {"format": "date"}}, ["z"], "0: 'z' is not a valid date, such as 2024-01-31"),
        ({"anyOf": [{"type": "object", "required": ["a"]}, {"type": "null"}]}, {}, "'a' is a required property"),
        ({"propertyNames": {"enum": ["a"]}}, {"z": 1}, "the key 'z' is not one of ['a']"),
    ],
)
def test_validation_error_messages(schema, value, message):
    assert format_validation_errors(validate_value(schema, value)) == message


def test_schema_errors_have_key_paths():
    schema = {"properties": {"a": {"type": "strng"}, "b": {"minimum": "1"}, "c": {"pattern": "("}}}
    errors = dict(validate_schema(schema))
    assert "did you mean 'string'" in errors.pop(("properties", "a", "type"))
    assert set(errors) == {("properties", "b", "minimum"), ("properties", "c", "pattern")}
    for reference in ("#/$defs/absent", "#absent", "other.json"):
        assert [key_path for key_path, _ in validate_schema({"items": {"$ref": reference}})] == [("items", "$ref")]


def test_external_reference_not_fetched(tmp_path):
    (tmp_path / "s.json").write_text("{}")
    assert validate_schema({"$ref": (tmp_path / "s.json").as_uri()})
    requests = []

    def record_request(request):
        requests.append(request)
        return 200, {}, b"{}"

    with run_web_server(record_request) as server:
        assert validate_schema({"$ref": f"{server.url}/s.json"})
        assert validate_schema({"$schema": f"{server.url}/s.json"}) == []
    assert requests == []


def test_boolean_schema_declares_input(tmp_path):
    flow = {"name": "t", "inputs": {"any": True, "none": False}, "nodes": {"n": {"type": "set", "value": 1}}}
    (tmp_path / "flow.json").write_text(json.dumps(flow))
    declarations = perdure.load(tmp_path / "flow.json").inputs
    inputs = ValidatedInputs.validate(declarations, {"any": 1, "none": 1}, flow_directory=tmp_path, base_directory=None)
    assert inputs.errors == [(("none",), "1 is not allowed here")]


DRAFT_4 = {
    "id": "https://example.com/tool",
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 2, "exclusiveMaximum": False},
        "pair": {"type": "array", "items": [{"type": "string"}, {"$ref": "#/definitions/n"}], "additionalItems": False},
        "first": {"$ref": "#/properties/pair/items/0"},
    },
    "definitions": {"n": {"type": "integer"}},
}
SCALARS = st.integers(-1, 3) | st.just("a")


@pytest.mark.parametrize("declaration", [{}, {"$schema": "http://json-schema.org/draft-04/schema#"}])
@settings(derandomize=True, max_examples=60, database=None, deadline=None)
@given(st.dictionaries(st.sampled_from(list(DRAFT_4["properties"])), SCALARS | st.lists(SCALARS, max_size=3)))
def test_draft_4_tool_upgrade_preserves_results(declaration, arguments):
    assert list(validate_tool_parameters(DRAFT_4 | declaration)) == []
    parameters = build_tool_definition("tool", None, DRAFT_4 | declaration)["parameters"]
    Draft202012Validator.check_schema(parameters)
    assert is_valid(parameters, arguments) == Draft4Validator(DRAFT_4).is_valid(arguments)


def test_draft_3_tool_upgraded_and_validated():
    schema = {"properties": {"a": {"type": "any", "required": True}, "b": {"required": False}}}
    expected = {"type": "object", "properties": {"a": {}, "b": {}}, "required": ["a"]}
    assert build_tool_definition("tool", None, schema)["parameters"] == expected
    assert list(validate_tool_parameters({"properties": {"a": {"type": "text"}}}))
