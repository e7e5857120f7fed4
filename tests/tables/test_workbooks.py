from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter

from perdure.tables import RowResult, Table, write_results
from perdure_flow.errors import UsageError

WORKBOOK_DIRECTORY = Path(__file__).parent / "workbooks"
TEXT = {"type": "string"}
DISPLAY_CASES = [
    (1234, "00000", "01234"),
    (12.0, "General", "12"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012345, "General", "123456789012345"),
    (1234.505, "#,##0.00", "1,234.51"),
    (0.125, "0.0%", "12.5%"),
    (-5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($5.00)"),
    (-5, "0;[Red]0", "-5"),
    (3.5, "#,##0.00\\ [$€-407]", "3.50 €"),
    (5551234567, "\\(000\\)\\ 000\\-0000", "(555) 123-4567"),
    (1500000, "0.0E+00", "1500000"),
    (True, "General", "TRUE"),
    (date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
    (date(2024, 3, 1), "dd.mm.yyyy", "01.03.2024"),
    (datetime(2024, 3, 1, 15, 4), "d mmm yy h:mm AM/PM", "1 Mar 24 3:04 PM"),
    (time(9, 30), "hh:mm:ss", "09:30:00"),
    (timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
]


def create_workbook(*rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def read_column(workbook, tmp_path, inputs, **options):
    workbook.save(tmp_path / "t.xlsx")
    return [row.error or row.inputs["x"] for row in Table(tmp_path / "t.xlsx", inputs, **options)]


def test_string_input_gets_displayed_text(tmp_path):
    workbook = create_workbook(["Report"], [], ["X"], *([value] for value, _, _ in DISPLAY_CASES))
    for line, (_, number_format, _) in enumerate(DISPLAY_CASES, 4):
        workbook.active.cell(line, 1).number_format = number_format
    assert read_column(workbook, tmp_path, {"x": TEXT}) == [text for _, _, text in DISPLAY_CASES]


def test_typed_input_gets_stored_value(tmp_path):
    workbook = create_workbook(["x"], [1.234], [date(2024, 3, 1)])
    workbook.active["A2"].number_format = "0"
    workbook.active["A3"].number_format = "mmm-yy"
    number, error = read_column(workbook, tmp_path, {"x": {"type": "number"}})
    assert number == 1.234
    assert "'Mar-24' is not a number" in error
    assert read_column(workbook, tmp_path, {"x": {"type": "string", "format": "date"}})[1] == "2024-03-01"


def test_error_cell_or_uncalculated_formula_fails_row(tmp_path):
    workbook = create_workbook(["id", "x"], [1, "#N/A"], [2, "=1+1"], [3], ["#REF!", "fine"])
    workbook.active["B4"].number_format = "0"
    error, formula_error, *other_values = read_column(workbook, tmp_path, {"x": TEXT | {"default": "none"}})
    assert "'#N/A'" in error
    assert "no stored result" in formula_error
    assert other_values == ["none", "fine"]


def test_merged_cell_copied_to_each_row(tmp_path):
    workbook = create_workbook(["id", "x"], [1, "north"], [2], [3])
    workbook.active.merge_cells("B2:B3")
    assert read_column(workbook, tmp_path, {"x": TEXT | {"default": "none"}}) == ["north", "north", "none"]


def test_sheet_selected_by_columns_unless_ambiguous(tmp_path):
    workbook = create_workbook(["Read me first"])
    for title in ("May", "June"):
        workbook.create_sheet(title).append(["x"])
        workbook[title].append([title])
    with pytest.raises(UsageError, match="'May' or 'June'; choose with --sheet"):
        read_column(workbook, tmp_path, {"x": TEXT})
    assert read_column(workbook, tmp_path, {"x": TEXT}, sheet="May") == ["May"]
    workbook["May"].sheet_state = "hidden"
    assert read_column(workbook, tmp_path, {"x": TEXT}) == ["June"]


def test_shared_strings_keep_rich_text_and_escapes(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column(0, 0, ["x", "a\rb", "_x000D_", "a\rb"])
        sheet.write_rich_string(4, 0, "very ", workbook.add_format({"bold": True}), "bold")
    cells = [row.cells["x"] for row in Table(tmp_path / "t.xlsx", {"x": TEXT})]
    assert cells == ["a\rb", "_x000D_", "a\rb", "very bold"]


def test_damaged_workbook_rejected(tmp_path):
    (tmp_path / "t.xlsx").write_text("x\n1\n")
    with pytest.raises(UsageError, match="not a readable xlsx workbook"):
        Table(tmp_path / "t.xlsx", {"x": TEXT})


def test_east_asian_date_cells_round_trip(tmp_path):
    path = WORKBOOK_DIRECTORY / "east-asian-dates.xlsx"
    assert [row.inputs["day"] for row in Table(path, {"day": TEXT})] == ["2024/01/15", *["2024-01-15"] * 3]
    table = Table(path, {"day": TEXT | {"format": "date"}})
    assert [row.inputs["day"] for row in table] == ["2024-01-15"] * 4
    write_results(tmp_path / "out.xlsx", table.layout, [], (RowResult(row, "completed", {}) for row in table))
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["B"][1:]
    assert [cell.value for cell in cells] == [datetime(2024, 1, 15)] * 4


@pytest.mark.parametrize("date_1904", [False, True])
def test_regional_formats_rendered_as_iso_dates(tmp_path, date_1904):
    day = 43844 if date_1904 else 45306
    cases = [
        (day, 27, "2024-01-15"),
        (day + 0.75, 58, "2024-01-15 18:00:00"),
        (0.75, 32, "18:00:00"),
        (day, 71, "2024-01-15"),
        (day, '[$-411]ggge"年"', "2024-01-15"),
        (day, "[$-404]e/m/d", "2024-01-15"),
        (day, "[$-1070000]d/m/yyyy", "2024-01-15"),
        (day, "d/m/bbbb", "2024-01-15"),
        (day, 'yyyy"年"m"月"d"日"(aaa)', "2024-01-15"),
        (0.75, '上午/下午h"时"mm"分"', "18:00:00"),
        (day, 'yyyy"년" m"월" d"일"', "2024년 1월 15일"),
        (5, '0 "kg"', "5 kg"),
    ]
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"date_1904": date_1904}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write(0, 0, "x")
        for index, (value, number_format, _) in enumerate(cases, 1):
            sheet.write_number(index, 0, value, workbook.add_format({"num_format": number_format}))
    assert [row.inputs["x"] for row in Table(tmp_path / "t.xlsx", {"x": TEXT})] == [text for _, _, text in cases]


def test_east_asian_date_text_parsed(tmp_path):
    texts = [
        "2024年1月15日",
        "2024년 1월 15일",
        "2024. 1. 15.",
        "２０２４／０１／１５",
        "令和6年1月15日",
        "R6.1.15",
        "民國113年1月15日",
    ]
    workbook = create_workbook(["x"], *([text] for text in texts))
    assert read_column(workbook, tmp_path, {"x": TEXT | {"format": "date"}}) == ["2024-01-15"] * len(texts)


def test_date_cell_rejected_when_utc_offset_required(tmp_path):
    workbook = create_workbook(["x"], [datetime(2024, 3, 1, 15, 4)], ["2024-03-01 15:04:00+01:00"])
    error, text = read_column(workbook, tmp_path, {"x": TEXT | {"format": "date-time"}})
    assert "format: date-time-local" in error
    assert text == "2024-03-01T15:04:00+01:00"
    assert read_column(workbook, tmp_path, {"x": TEXT | {"format": "date-time-local"}})[0] == "2024-03-01T15:04:00"


def test_strict_workbook_supported():
    assert [row.inputs for row in Table(WORKBOOK_DIRECTORY / "strict.xlsx", {"day": TEXT})] == [{"day": "Monday"}]


def test_lone_surrogate_replaced(tmp_path):
    workbook = create_workbook(["x"], ["_xD83D_ _xD83D__xDE00_"])
    assert read_column(workbook, tmp_path, {"x": TEXT}) == ["\ufffd 😀"]
    (tmp_path / "t.jsonl").write_text(r'{"x": "\ud83d"}')
    assert [row.inputs for row in Table(tmp_path / "t.jsonl", {"x": TEXT})] == [{"x": "\ufffd"}]
