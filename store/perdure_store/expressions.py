"""SQL expressions that several repositories use."""

from sqlalchemy import ColumnElement, FromClause, exists, func, or_

from perdure_flow.contracts.node_paths import get_child_path_prefixes
from perdure_store.schema import UNFINISHED_ROW_STATUSES, batch_rows, batches, calls

USAGE_COLUMNS = ("prompt_tokens", "completion_tokens", "cost", "unpriced")
USAGE_SUMS = [func.coalesce(func.sum(calls.c[name]), 0) for name in USAGE_COLUMNS]
INHERITED_CLAIMANT = "inherited"
"""The claimant of a call that has not started, and waits for approval because it would repeat an uncertain one."""
LAST_PATH_CHARACTER = "\x7f"
"""Sorts after every character of a path."""
HAS_UNFINISHED_ROWS = exists().where(
    batch_rows.c.batch == batches.c.id, batch_rows.c.status.in_(UNFINISHED_ROW_STATUSES)
)
"""A condition on a row of `batches`."""


def has_direct_claim(call_table: FromClause) -> ColumnElement[bool]:
    """Return the condition that a row of `call_table` has a claim which it did not inherit."""
    return (call_table.c.claims > 0) & call_table.c.claimant.is_distinct_from(INHERITED_CLAIMANT)


def is_inside(column: ColumnElement[str], path: str) -> ColumnElement[bool]:
    """Return the condition that the path in `column` is nested in the node at `path`."""
    return or_(*(has_prefix(column, prefix) for prefix in get_child_path_prefixes(path)))


def has_prefix(column: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    """Return the condition that the path in `column` starts with `prefix`.

    It is a range, which unlike LIKE can use the primary key's index. Paths are ASCII and are compared as bytes.
    """
    return (column >= prefix) & (column <= prefix + LAST_PATH_CHARACTER)  # PostgreSQL's BETWEEN takes no collation.
