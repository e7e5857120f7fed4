"""Reading a batch's rows from a table or a list, validating them, and copying them to the store."""

import asyncio
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from perdure.executions.inputs import pack_inputs
from perdure.tables import Table, TableLayout, TableRow
from perdure_activities.secrets.secret_inputs import SecretVault
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.definition.secret_inputs import (
    format_placeholder,
    list_secret_names,
    split_secrets,
    validate_secret_values,
)
from perdure_flow.errors import UsageError
from perdure_flow.schemas.validation import format_validation_errors
from perdure_store.database import Write
from perdure_store.rows import StoredBatch
from perdure_store.store import Store

BatchTable = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
"""The path of a table file, or the inputs of each row."""
_MAX_PAGE_ROWS = 1000
_MAX_PAGE_BYTES = 16_000_000


@dataclass
class RowSource:
    layout: TableLayout
    digest: str
    rows: Iterable[TableRow]
    base_directory: Path | None
    """The directory that paths in cells are relative to, or None if paths are rejected."""


def open_row_source(
    table: BatchTable, flow: Flow, *, sheet: str | None, decimal: str | None, base_directory: Path | None
) -> RowSource:
    if isinstance(table, str | os.PathLike):
        file_table = Table(table, flow.inputs, sheet=sheet, decimal=decimal, read_paths=base_directory is not None)
        return RowSource(file_table.layout, file_table.digest, file_table, base_directory)
    try:
        serialized_rows = to_json([dict(row) for row in table])
    except (PydanticSerializationError, TypeError, ValueError) as error:
        raise UsageError(f"each row must be a mapping of JSON data: {error}") from None
    rows = [TableRow(number, number, cells, cells) for number, cells in enumerate(from_json(serialized_rows), 1)]
    columns = list(dict.fromkeys(column for row in rows for column in row.cells))
    layout = TableLayout(None, len(rows), columns, {})
    return RowSource(layout, hashlib.sha256(serialized_rows).hexdigest(), rows, base_directory)


async def store_rows(store: Store, vault: SecretVault, batch: StoredBatch, flow: Flow, source: RowSource) -> None:
    """Store the batch's requested rows that are not stored yet. An invalid row is stored as failed.

    Each page of rows is committed separately, so that a crash loses at most one page.
    """
    rows = islice(source.rows, batch.loaded, batch.wanted)
    while page := await asyncio.to_thread(_read_page, rows, flow, source.base_directory):
        packer = store.blobs.create_packer()
        writes: list[Write] = []
        for row, inputs in page:
            error_message = _get_row_error(row, inputs, flow)
            packed_inputs = None
            secrets = None
            if inputs is not None and error_message is None:
                packed_inputs, secrets = pack_inputs(packer, vault, flow, inputs)
            writes.append(
                store.batch_rows.build_insert_write(
                    batch.id,
                    row.number,
                    status="pending" if error_message is None else "failed",
                    cells={**vars(_mask_secrets(row, flow, source.layout)), "error": error_message},
                    inputs=packed_inputs,
                    secrets=secrets,
                )
            )
        last_row, _ = page[-1]
        writes.append(store.batches.build_loaded_write(batch.id, last_row.number))
        await packer.commit(writes)


def _read_page(
    rows: Iterator[TableRow], flow: Flow, base_directory: Path | None
) -> list[tuple[TableRow, ValidatedInputs | None]]:
    """Return the next rows, each with its validated inputs, or with None if the row could not be parsed."""
    page: list[tuple[TableRow, ValidatedInputs | None]] = []
    page_bytes = 0
    for row in rows:
        inputs = None
        if row.inputs is not None:
            inputs = ValidatedInputs.validate(
                flow.inputs, row.inputs, flow_directory=flow.directory, base_directory=base_directory
            )
            inputs.errors += validate_secret_values(flow.inputs, inputs.values)
            page_bytes += sum(map(len, inputs.files.values()))
        page_bytes += sum(len(cell) for cell in row.cells.values() if isinstance(cell, str))
        page.append((row, inputs))
        if len(page) >= _MAX_PAGE_ROWS or page_bytes >= _MAX_PAGE_BYTES:
            break
    return page


def _get_row_error(row: TableRow, inputs: ValidatedInputs | None, flow: Flow) -> str | None:
    """Return the row's parse error or validation errors, or None if it is valid."""
    if row.error:
        # The error of a row without cells quotes the raw line, in which a secret cannot be located and masked.
        if not row.cells and list_secret_names(flow.inputs):
            return f"line {row.line}: the row cannot be parsed, and is not quoted because it may contain a secret input"
        return row.error
    if inputs is None:
        return None
    return format_validation_errors(iter(inputs.errors)) or None


def _mask_secrets(row: TableRow, flow: Flow, layout: TableLayout) -> TableRow:
    """Return `row` with placeholders for its secret inputs, and for the cells that they were read from."""
    secret_names = list_secret_names(flow.inputs)
    if not secret_names:
        return row
    placeholders = {
        column: format_placeholder(name)
        for name in secret_names
        for column in layout.sources.get(name, [name])
        if row.cells.get(column)
    }
    masked_inputs = row.inputs
    if masked_inputs:
        masked_inputs, _ = split_secrets(flow.inputs, masked_inputs)
    return replace(
        row,
        cells=row.cells | placeholders,
        inputs=masked_inputs,
        typed={column: typed_cell for column, typed_cell in row.typed.items() if column not in placeholders},
    )
