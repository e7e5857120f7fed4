"""Streaming readers and writers of tables: CSV, TSV, JSONL and xlsx.

table = Table("tickets.csv", {"ticket": {"type": "string"}})
validate_output_path("replies.xlsx", table.layout)
results = (RowResult(row, "completed", create_reply(row.inputs)) for row in table)
write_results("replies.xlsx", table.layout, ["reply"], results)
"""

from perdure.tables.results import RowResult, validate_output_path, write_results
from perdure.tables.table import Table, TableLayout, TableRow, read_records

__all__ = ["RowResult", "Table", "TableLayout", "TableRow", "read_records", "validate_output_path", "write_results"]
