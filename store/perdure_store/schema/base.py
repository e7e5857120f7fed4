"""The metadata that all tables share, and the builder of upsert statements."""

from functools import cache

from sqlalchemy import BigInteger, Integer, MetaData, Table, TextClause, text

metadata = MetaData()
Serial = BigInteger().with_variant(Integer, "sqlite")
"""The type of a key that increments automatically."""


@cache
def build_upsert(table: Table, *updated_columns: str, where: str = "") -> TextClause:
    """Return a statement that inserts a complete row, or on conflict sets `updated_columns` if `where` is true.

    It is plain text, which SQLite and PostgreSQL both accept and which `execute_all` runs fastest.
    """
    columns = ", ".join(f'"{column.name}"' for column in table.columns)
    values = ", ".join(f":{column.name}" for column in table.columns)
    key = ", ".join(f'"{column.name}"' for column in table.primary_key)
    assignments = ", ".join(f'"{name}" = excluded."{name}"' for name in updated_columns)
    action = f"UPDATE SET {assignments}" if updated_columns else "NOTHING"
    condition = f" WHERE {where}" if where else ""
    return text(f"INSERT INTO {table.name} ({columns}) VALUES ({values}) ON CONFLICT ({key}) DO {action}{condition}")
