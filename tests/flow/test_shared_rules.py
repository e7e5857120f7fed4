"""The rules that several packages share: JSON values, truncation, atomic files, token estimates and snapshots."""

import os

import pytest

from perdure import Flow, Set
from perdure_flow.atomic_files import replace_atomically
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.compiler.snapshot import parse_snapshot
from perdure_flow.json_values import get_json_type, is_json_equal
from perdure_flow.token_estimates import estimate_tokens, estimate_tokens_conservatively
from perdure_flow.truncation import truncate_for_message


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (1, 1.0, True),
        (1, True, False),
        (0, False, False),
        ("1", 1, False),
        ([1], [True], False),
        ({"a": [{"b": 0}]}, {"a": [{"b": False}]}, False),
        ({"a": 1, "b": [True]}, {"b": [True], "a": 1.0}, True),
        ([1], [1, 1], False),
    ],
)
def test_json_equality_distinguishes_booleans(first, second, expected):
    assert is_json_equal(first, second) is expected
    assert is_json_equal(second, first) is expected


def test_json_type_names():
    values = [None, True, 1, 1.5, "a", [], {}]
    expected = ["null", "boolean", "integer", "number", "string", "array", "object"]
    assert [get_json_type(value) for value in values] == expected
    assert [get_json_type(value, integer_as_number=True) for value in (1, True)] == ["number", "boolean"]


def test_truncation_marks_only_long_values():
    assert truncate_for_message("x" * 100) == "x" * 100
    assert truncate_for_message("x" * 101) == "x" * 97 + "..."
    assert truncate_for_message(1234567, 6) == "123..."


def test_token_estimates_round_up():
    assert estimate_tokens(13, file_count=1) == 4 + 1000
    assert estimate_tokens_conservatively(13, file_count=1) == 5 + 1500


@pytest.mark.parametrize(("mode", "expected_mode"), [(None, 0o750), (0o600, 0o600)])
def test_atomic_replacement_syncs_before_rename(tmp_path, monkeypatch, mode, expected_mode):
    path = tmp_path / "file"
    path.write_text("old")
    path.chmod(0o750)
    content_at_sync = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: content_at_sync.append(path.read_text()))
    with replace_atomically(path, mode=mode) as temporary_path:
        temporary_path.write_text("new")
    assert content_at_sync == ["old"]
    assert path.read_text() == "new"
    assert path.stat().st_mode & 0o777 == expected_mode
    assert list(tmp_path.iterdir()) == [path]


def test_atomic_replacement_failure_keeps_old_file(tmp_path):
    def raise_conflict():
        raise RuntimeError("conflict")

    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(RuntimeError), replace_atomically(path, before_replace=raise_conflict) as temporary_path:
        temporary_path.write_text("new")
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_snapshot_format_is_stable(monkeypatch):
    monkeypatch.chdir("/")
    program = compile_flow(Flow(name="f", nodes={"a": Set(value=1)}, outputs={"b": 2}), model="openai/x").program
    assert program.snapshot == (
        b'{"units":{"":{"flow":{"nodes":{"a":{"type":"set","value":1}},"outputs":{"b":2},"name":"f"},'
        b'"folder":"/","file":null}},"model":"openai/x","on_error":null,"version":4}'
    )
    root = parse_snapshot(program.snapshot).root
    assert (root.flow_name, root.node_types, root.output_names) == ("f", {"a": "set"}, ["b"])
    assert (root.directory, root.file_name) == ("/", None)
