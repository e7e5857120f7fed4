"""Parsing of command-line inputs, and formatting of output for logs and terminals."""

import io
import json
import time
from contextlib import redirect_stderr

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.cli.inputs import CliInputs
from perdure.cli.output import escape_controls, format_json
from perdure.cli.views.plain import PlainView
from perdure.records import Event
from perdure_flow.errors import UsageError


def build_event(type, node, **fields):
    return Event(id=0, type=type, node=node, time=time.time(), **fields)


@pytest.mark.parametrize(
    ("schema", "texts", "value"),
    [
        ({"type": "string"}, ["007"], "007"),
        ({"type": "string"}, ['a=b "c" {{ d }}'], 'a=b "c" {{ d }}'),
        ({"type": "string"}, [""], ""),
        ({}, ["true"], "true"),
        ({"type": "integer"}, ["7"], 7),
        ({"type": "number"}, ["1.5"], 1.5),
        ({"type": "number"}, ["1,5"], "1,5"),
        ({"type": "number"}, ["NaN"], "NaN"),
        ({"type": "boolean"}, ["False"], False),
        ({"type": ["integer", "null"]}, ["null"], None),
        ({"enum": [1, "2"]}, ["1"], 1),
        ({"enum": [1, "2"]}, ["2"], "2"),
        ({"type": "object"}, ['{"a": [1]}'], {"a": [1]}),
        ({"type": "array"}, ['["a", 1]'], ["a", 1]),
        ({"type": "array", "items": {"type": "integer"}}, ["1", "2"], [1, 2]),
        ({"type": "array", "items": {"type": "file"}}, ["1"], ["1"]),
    ],
)
def test_input_parsed_as_schema_type(schema, texts, value):
    assert repr(CliInputs({"x": schema}, [f"x={text}" for text in texts]).values) == repr({"x": value})


def test_inputs_file_paths_are_relative_to_file(tmp_path):
    (tmp_path / "in.yaml").write_text("picture: cat.png\ncount: 1\nstory: old")
    (tmp_path / "story.txt").write_bytes(b"\xef\xbb\xbfonce\r\nupon")
    schemas = {"picture": {"type": "file"}, "count": {"type": "integer"}, "story": {"type": "string"}}
    values = CliInputs(schemas, ["count=2"], tmp_path / "in.yaml", [f"story={tmp_path / 'story.txt'}"]).values
    assert values == {"picture": str(tmp_path / "cat.png"), "count": 2, "story": "once\nupon"}


@pytest.mark.parametrize(("pairs", "message"), [(["x"], "NAME=VALUE"), (["x=1", "x=2"], "set 2 times")])
def test_malformed_input_rejected(pairs, message):
    with pytest.raises(UsageError, match=message):
        CliInputs({"x": {}}, pairs)


@settings(derandomize=True)
@given(st.text(st.characters(max_codepoint=0x2100)))
def test_output_escapes_controls_and_preserves_json(text):
    assert not any(char < " " or "\x7f" <= char <= "\x9f" for char in escape_controls(text) if char not in "\n\t")
    assert json.loads(format_json([text])) == [text]


@settings(derandomize=True)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("xy \n", min_size=1, max_size=4))))
def test_plain_view_separates_parallel_streams(chunks):
    view = PlainView()
    with redirect_stderr(io.StringIO()) as log:
        for node, text in chunks:
            view.show_event(build_event("text", node, text=text if node == "a" else text.upper()))
        view.close()
    lines = log.getvalue().splitlines()
    assert all(line[:4] in ("a | ", "b | ") for line in lines)
    for name in "ab":
        sent_text = "".join(text if node == "a" else text.upper() for node, text in chunks if node == name)
        assert "".join(line[4:] for line in lines if line[0] == name) == sent_text.replace("\n", "")


def test_terminal_view_discards_text_on_restart():
    from perdure.cli.views.terminal import TerminalView

    view = TerminalView()
    view.show_event(build_event("text", "a", text="first try"))
    view.show_event(build_event("restart", "a"))
    view.show_event(build_event("text", "a", text="second"))
    assert view.active_nodes["a"].chunks == [("text", "second")]
