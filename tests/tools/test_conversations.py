"""Reading and writing conversations as table files."""

import csv

import pytest

from perdure.threads.conversation_files import read_conversation, write_conversation
from perdure_flow.errors import UsageError

COLUMNS = {"role": "Who", "message": "Text", "tool_name": "Tool", "tool_call_id": "Call", "arguments": "Input"}
CALL = {"tool_name": "add", "tool_call_id": "007"}
CONTEXT = [
    {"role": "system", "content": "  Be brief; or\tnot.\n"},
    {"role": "user", "content": '=1+1, "Zoë"\nsecond line'},
    {"role": "assistant", "content": "", **CALL, "arguments": {"a": [1]}, "provider_data": {"native": "x"}},
    {"role": "tool", "content": "-2", **CALL},
    {"role": "assistant", "content": "'- a list"},
    {"role": "user", "content": "'tis 1.50"},
]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "xlsx"])
def test_conversation_round_trip(tmp_path, suffix):
    write_conversation(tmp_path / f"chat.{suffix}", CONTEXT, **COLUMNS)
    assert read_conversation(tmp_path / f"chat.{suffix}", **COLUMNS) == CONTEXT


def test_table_uses_custom_columns_and_escapes_formulas(tmp_path):
    write_conversation(tmp_path / "chat.csv", CONTEXT[1:2], **COLUMNS)
    with open(tmp_path / "chat.csv", encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [list(COLUMNS.values()), ["human", "'" + CONTEXT[1]["content"], "", "", ""]]


def test_table_without_tool_columns_accepted(tmp_path):
    (tmp_path / "chat.csv").write_text("Time;Role;Message\n9:00;Human;Hello, you\n9:01;AI;42\n")
    assert read_conversation(tmp_path / "chat.csv") == [
        {"role": "user", "content": "Hello, you"},
        {"role": "assistant", "content": "42"},
    ]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("role,messages\nhuman,hi\n", "no column 'message'; did you mean 'messages'"),
        ("role,message\nhuman,hi\nrobot,hello\n", "message 2 .* 'robot'"),
        ("role,message,tool_name,tool_call_id,args\nai,,add,1,{}\n", "no column 'arguments'"),
    ],
)
def test_invalid_table_rejected(tmp_path, text, expected_message):
    (tmp_path / "chat.csv").write_text(text)
    with pytest.raises(UsageError, match=expected_message):
        read_conversation(tmp_path / "chat.csv")


def test_unsupported_content_preserves_existing_file(tmp_path):
    path = tmp_path / "chat.xlsx"
    write_conversation(path, CONTEXT)
    for content in ("x" * 40_000, [{"type": "url", "url": "https://a.test/x.png"}]):
        with pytest.raises(UsageError, match="jsonl"):
            write_conversation(path, [{"role": "user", "content": content}])
    assert read_conversation(path) == CONTEXT
