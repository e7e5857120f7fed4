"""Requesting JSON output, and extracting it from a response."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_activities.models import extract_json
from perdure_flow.errors import StepError
from perdure_flow.schemas.validation import validate_schema
from support.model_calls import STOCK_TOOL, capture_request_body, parametrize_protocols, run_model_call
from support.model_server import ScriptedResponse

TOPIC_SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["a", "b"]}}, "required": ["topic"]}
NUMBERS_SCHEMA = {"type": "array", "items": {"type": "integer"}}
TREE_SCHEMA = {"type": "array", "items": {"$ref": "#"}}
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\{}[]`\n é'),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text('a"{', max_size=2), children, max_size=3),
    max_leaves=8,
)


def extract_from_text(text, schema=None, finish_reason="stop"):
    return extract_json(SimpleNamespace(text=text, finish_reason=finish_reason), schema)


@pytest.mark.parametrize(
    ("text", "schema", "expected_value"),
    [
        ('Sure [1], with {braces}:\n{"topic": "a"}\nAnything else?', TOPIC_SCHEMA, {"topic": "a"}),
        ('Like {"topic": "x"}:\r\n```JSON\r\n{"topic": "a"}\r\n```\r\nDone.', TOPIC_SCHEMA, {"topic": "a"}),
        ('```json {"topic": "a"}```', TOPIC_SCHEMA, {"topic": "a"}),
        ("Here: [1, 2]", NUMBERS_SCHEMA, [1, 2]),
        ('{"value": [1, 2]}', NUMBERS_SCHEMA, [1, 2]),
        ('{"value": 1}', {"type": "object"}, {"value": 1}),
        ("```\n42\n```", {"type": "integer"}, 42),
        ("false", {"type": "boolean"}, False),
        ("null", {"type": ["null", "string"]}, None),
        ("billing", {"enum": ["billing"]}, "billing"),
        ('"billing"', {"enum": ["billing"]}, "billing"),
        ("1999", {"type": "string"}, "1999"),
        ('Use {"value": "a"} or [1] there.', {"type": "string"}, 'Use {"value": "a"} or [1] there.'),
        ('{"id": 12345678901234567890123}', None, {"id": 12345678901234567890123}),
    ],
)
def test_json_is_extracted(text, schema, expected_value):
    assert extract_from_text(text, schema) == expected_value


@pytest.mark.parametrize(
    ("text", "schema", "expected_message"),
    [
        ('{"topic": "c"}', TOPIC_SCHEMA, "topic: 'c' is not one of"),
        ("", TOPIC_SCHEMA, "no JSON"),
        ('{"all": [{"topic": "a"}, {"topic":', TOPIC_SCHEMA, "incomplete"),
        ('{"all": {"topic": "a"},, }', TOPIC_SCHEMA, "not valid JSON"),
        ('{"topic": "a"} or {"topic": "b"}', TOPIC_SCHEMA, "several"),
        ("7", {"properties": {"a": {}}}, "not of type 'object'"),
        ('{"value": 3}', {"type": "string"}, "not of type 'string'"),
        ('{"value": "cut', {"type": "string"}, "incomplete"),
        ('{"n": NaN}', None, "not valid JSON"),
        ('{"n": 1e999}', None, "not valid JSON"),
        pytest.param("[" * 50_000 + "]" * 50_000, None, "not valid JSON", id="deep"),
        pytest.param("```\n" + " " * 300_000 + "x", None, "no JSON", id="wide"),
    ],
)
def test_invalid_output_has_specific_message(text, schema, expected_message):
    with pytest.raises(StepError, match=expected_message) as caught:
        extract_from_text(text, schema)
    assert caught.value.type == "invalid_output"


def test_number_at_token_limit_is_rejected():
    with pytest.raises(StepError, match="cut off"):
        extract_from_text("12", {"type": "integer"}, finish_reason="length")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(JSON_VALUES, st.sampled_from(["{}", "Here it is: {} Bye", "```json\n{}\n```"]), st.sampled_from([None, 1]))
def test_only_complete_json_is_accepted(value, template, indent):
    text = json.dumps({"all": value}, indent=indent)
    assert extract_from_text(template.format(text)) == {"all": value}
    for end in range(len(text)):
        with pytest.raises(StepError):
            extract_from_text(template.partition("{}")[0] + text[:end])


@parametrize_protocols
def test_json_is_extracted_from_unknown_tool_call(server, protocol):
    server.respond = lambda request: ScriptedResponse(tool_calls=[("answer", {"topic": "a"})])
    for tools in ([], [STOCK_TOOL]):
        response = run_model_call(server, protocol, schema=TOPIC_SCHEMA, tools=tools)
        assert (extract_json(response, TOPIC_SCHEMA), response.tool_calls, response.finish_reason) == (
            {"topic": "a"},
            [],
            "stop",
        )
    assert run_model_call(server, protocol, schema=TOPIC_SCHEMA, tools=[{"name": "answer"}]).tool_calls


def test_schema_is_sent_in_native_mode(server):
    closed_schema = {
        **TOPIC_SCHEMA,
        "properties": {"topic": {"enum": ["a", "b"], "type": "string"}},
        "additionalProperties": False,
    }
    strict_format = {"name": "answer", "schema": closed_schema, "strict": True}
    assert (
        capture_request_body(server, profile="openai", schema=TOPIC_SCHEMA)["response_format"]["json_schema"]
        == strict_format
    )
    assert capture_request_body(server, "openai-responses", schema=TOPIC_SCHEMA)["text"]["format"] == {
        "type": "json_schema",
        **strict_format,
    }
    assert (
        capture_request_body(server, "anthropic", schema=TOPIC_SCHEMA)["output_config"]["format"]["schema"]
        == closed_schema
    )
    assert (
        capture_request_body(server, "gemini", schema=TOPIC_SCHEMA)["generationConfig"]["responseJsonSchema"]
        == TOPIC_SCHEMA
    )
    assert [request.system for request in server.requests] == [""] * 4


@pytest.mark.parametrize(
    ("options", "response_format"),
    [
        ({}, "json_schema"),
        ({"tools": [STOCK_TOOL]}, None),
        ({"profile": "deepseek"}, "json_object"),
        ({"profile": "zhipu"}, "json_object"),
        ({"profile": "conservative"}, None),
        ({"profile": "conservative", "json_mode": True}, "json_object"),
    ],
)
def test_non_strict_profile_gets_schema_in_prompt(server, options, response_format):
    assert (
        capture_request_body(server, schema=TOPIC_SCHEMA, **options).get("response_format", {}).get("type")
        == response_format
    )
    assert json.dumps(TOPIC_SCHEMA) in server.requests[0].system


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (NUMBERS_SCHEMA, True),
        ({"type": "array", "items": {"type": "string", "format": "uri"}, "uniqueItems": True}, True),
        ({"oneOf": [{"const": 1}, {"$ref": "#/$defs/topic"}], "$defs": {"topic": TOPIC_SCHEMA}}, True),
        (TREE_SCHEMA, False),
        ({**TOPIC_SCHEMA, "required": []}, False),
        ({"type": "object"}, False),
        ({"type": "array"}, False),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, False),
        ({"allOf": [TOPIC_SCHEMA]}, False),
    ],
)
def test_strict_mode_is_used_only_if_no_valid_value_is_excluded(server, schema, is_strict):
    response_format = capture_request_body(server, profile="openai", schema=schema)["response_format"]["json_schema"]
    assert (
        response_format["strict"],
        response_format["schema"]["type"],
        validate_schema(response_format["schema"]),
    ) == (is_strict, "object", [])
    assert not is_strict or not any(
        keyword in json.dumps(response_format) for keyword in ("uniqueItems", "oneOf", "uri", "const")
    )


def test_unsupported_constraint_is_added_to_prompt(server):
    body = capture_request_body(server, "anthropic", schema={"type": "integer", "minimum": 3})
    assert ("minimum" in json.dumps(body["output_config"]), "minimum" in body["system"]) == (False, True)
    assert "output_config" not in capture_request_body(server, "anthropic", schema=TREE_SCHEMA)


def test_references_are_inlined_if_profile_requires(server):
    parameters = {"properties": {"a": {"$ref": "#/$defs/topic"}}, "$defs": {"topic": TOPIC_SCHEMA}}
    [tool] = capture_request_body(server, profile="minimax", tools=[{"name": "f", "parameters": parameters}])["tools"]
    assert tool["function"]["parameters"] == {"type": "object", "properties": {"a": TOPIC_SCHEMA}}


@pytest.mark.parametrize(
    ("text", "schema", "expected_message"),
    [
        ("null", {"type": "string"}, "not of type 'string'"),
        ("true", {"type": "string"}, "not of type 'string'"),
        ('["a"]', {"type": "string"}, "not of type 'string'"),
        ("next Friday", {"type": "string", "format": "date"}, "not a valid date"),
        ('{"due": "next Friday"}', {"properties": {"due": {"format": "date"}}}, "due: 'next Friday' is not a valid"),
    ],
)
def test_wrong_type_or_format_is_invalid(text, schema, expected_message):
    with pytest.raises(StepError, match=expected_message):
        extract_from_text(text, schema)


def test_valid_json_takes_precedence_over_unquoted_text():
    assert extract_from_text("null", {"enum": ["null", None]}) is None
    assert extract_from_text("true", {"enum": ["true", "false"]}) == "true"
    assert extract_from_text('{"next": false}', {"properties": {"next": {"$ref": "#"}}}) == {"next": False}


@pytest.mark.parametrize(
    ("constraint", "is_sent"),
    [
        ({"format": "date"}, True),
        ({"pattern": r"^[A-Z]{3}-(?:\d+|x)$"}, True),
        ({"format": "uri-template"}, False),
        ({"pattern": "^(?!x)"}, False),
        ({"pattern": r"^\p{L}+$"}, False),
        ({"pattern": "^a{5000}$"}, False),
    ],
)
def test_only_supported_formats_and_patterns_are_sent(server, constraint, is_sent):
    schema = {"type": "object", "properties": {"a": {"type": "string", **constraint}}, "required": ["a"]}
    expected = {"a": {"type": "string", **(constraint if is_sent else {})}}
    openai = capture_request_body(server, profile="openai", schema=schema)["response_format"]["json_schema"]
    assert (openai["strict"], openai["schema"]["properties"]) == (True, expected)
    assert (
        capture_request_body(server, "anthropic", schema=schema)["output_config"]["format"]["schema"]["properties"]
        == expected
    )
    assert [json.dumps(schema) in request.system for request in server.requests] == [not is_sent] * 2


def test_references_under_nested_id_stay_valid(server):
    item = {"$id": "https://example.com/item", "$ref": "#/$defs/n", "$defs": {"n": {"type": "integer"}}}
    response_format = capture_request_body(server, profile="openai", schema={"type": "array", "items": item})[
        "response_format"
    ]["json_schema"]
    assert (response_format["strict"], validate_schema(response_format["schema"])) == (False, [])
