"""Each use of openpyxl's internals, against the installed release. A failure here means that openpyxl has changed."""

import tracemalloc
from datetime import datetime
from pathlib import Path

import pytest
import xlsxwriter

from perdure.tables.openpyxl_internals import (
    find_vertical_merges,
    get_epoch,
    get_number_format_id,
    is_stored_cell,
    open_workbook,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.xlsx"


def test_shared_strings_not_loaded_into_memory(path):
    texts = [f"{index} _x000D_ {'a' * 20_000}" for index in range(500)]
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet().write_column(0, 0, texts)
    tracemalloc.start()
    try:
        with open_workbook(path, with_formulas=False) as workbook:
            assert workbook.active["A500"].value == texts[-1].replace("_x000D_", "_x005F_x000D_")
            _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < sum(map(len, texts)) / 4


def test_reader_uses_replaced_archive():
    with open_workbook(Path(__file__).parent / "workbooks/strict.xlsx", with_formulas=False) as workbook:
        assert "Monday" in [value for row in workbook.active.values for value in row]


def test_merges_read_from_sheet_source(path):
    with xlsxwriter.Workbook(path) as workbook:
        sheet = workbook.add_worksheet()
        sheet.merge_range("B2:B4", "vertical")
        sheet.merge_range("C2:D2", "horizontal")
    with open_workbook(path, with_formulas=False) as workbook:
        assert find_vertical_merges(workbook.active) == {2: [(1, 4)]}


def test_gap_distinguished_from_stored_blank_cell(path):
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet().write_blank("B1", None, workbook.add_format({"bold": True}))
    with open_workbook(path, with_formulas=False) as workbook:
        workbook.active.reset_dimensions()
        [cells] = workbook.active.iter_rows()
        assert list(map(is_stored_cell, cells)) == [False, True]


@pytest.mark.parametrize(("date_1904", "epoch"), [(False, datetime(1899, 12, 30)), (True, datetime(1904, 1, 1))])
def test_cell_exposes_format_id_and_epoch(path, date_1904, epoch):
    with xlsxwriter.Workbook(path, {"date_1904": date_1904}) as workbook:
        workbook.add_worksheet().write_number("A1", 45306, workbook.add_format({"num_format": 27}))
    with open_workbook(path, with_formulas=False) as workbook:
        cell = workbook.active["A1"]
        assert get_number_format_id(cell) == 27
        assert get_epoch(cell) == epoch
