"""Reading and writing conversations as CSV, TSV, JSONL or xlsx files with one message per row.

    columns = {"role": "Speaker", "message": "Text"}
    history = read_conversation("chat.csv", **columns)      # a context, for a flow's input
    write_conversation("chat.csv", history + [{"role": "user", "content": "Thanks"}], **columns)

The columns are `role`, `message`, `tool_name`, `tool_call_id` and `arguments`. A keyword argument renames a column.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perdure.tables import read_records
from perdure.tables.records import unescape_records, write_records
from perdure.tables.source import get_table_format
from perdure_flow.conversation.messages import Message
from perdure_flow.conversation.tables import PROVIDER_DATA, from_table, resolve_column_names, to_table
from perdure_flow.errors import StepError, UsageError


def read_conversation(path: str | os.PathLike[str], *, sheet: str | None = None, **columns: str) -> list[Message]:
    """Return the messages in the table at `path`, as a context.

    The roles may be `human` or `user`, `ai` or `assistant`, `tool` and `system`.
    """
    with _translate_step_errors(path):
        expected_columns = [*resolve_column_names(columns).values(), PROVIDER_DATA]
        records = read_records(path, expected_columns, sheet=sheet)
        return from_table(unescape_records(path, records), **columns)


def write_conversation(path: str | os.PathLike[str], context: Any, **columns: str) -> None:
    """Replace the file at `path` with a table of the messages in `context`. `read_conversation` returns them intact."""
    with _translate_step_errors(path):
        column_names = resolve_column_names(columns)
        rows = to_table(context, **columns)
    content_column = column_names["content"]
    if get_table_format(Path(path)) != "jsonl" and any(isinstance(row[content_column], list) for row in rows):
        raise UsageError(f"{path}: the conversation has attachments or parts, which only .jsonl can store")
    header = list(rows[0] if rows else column_names.values())
    write_records(path, header, rows)


@contextmanager
def _translate_step_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Raise a StepError as a UsageError that names the file."""
    try:
        yield
    except StepError as error:
        raise UsageError(f"{path}: {error.message}") from error
