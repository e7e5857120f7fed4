import csv
import json
import tracemalloc
from dataclasses import asdict
from datetime import datetime

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.tables import RowResult, Table, TableRow, read_records, results, validate_output_path, write_results
from perdure_flow.errors import UsageError

FORMATS = ["csv", "tsv", "jsonl", "xlsx"]
TEXT = {"type": "string"}


def create_numbered_table(directory, row_count):
    (directory / "in.csv").write_text("n\n" + "".join(f"{number}\n" for number in range(row_count)))
    return Table(directory / "in.csv", {"n": {"type": "integer"}})


def write_outputs(directory, table_format, values):
    table = create_numbered_table(directory, len(values))
    path = directory / f"out.{table_format}"
    rows = zip(table, values, strict=True)
    write_results(path, table.layout, ["x"], (RowResult(row, "completed", {"x": value}) for row, value in rows))
    return path


texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff") | st.sampled_from('",;\t\r\n <&'))
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts
COLUMNS = {
    "string": texts.map(lambda text: f"a{text}"),
    "integer": st.integers(),
    "number": st.decimals(-(10**9), 10**9, places=2).map(float),
    "boolean": st.booleans(),
    "array": st.lists(scalars | st.dictionaries(texts, scalars, max_size=2), max_size=3),
}


@pytest.mark.parametrize("table_format", ["csv", "tsv", "xlsx"])
@settings(derandomize=True, max_examples=20, deadline=None)
@given(rows=st.lists(st.fixed_dictionaries(COLUMNS), min_size=1, max_size=5))
def test_outputs_round_trip(tmp_path_factory, table_format, rows):
    directory = tmp_path_factory.mktemp("round_trip")
    table = create_numbered_table(directory, len(rows))
    path = directory / f"out.{table_format}"
    write_results(
        path, table.layout, list(COLUMNS), map(RowResult, table, ["completed"] * len(rows), rows, strict=True)
    )
    assert [row.inputs for row in Table(path, {name: {"type": name} for name in COLUMNS})] == rows


@settings(derandomize=True, max_examples=30, deadline=None)
@given(rows=st.lists(st.fixed_dictionaries(COLUMNS), min_size=1, max_size=3))
def test_jsonl_inputs_round_trip(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("round_trip")
    (directory / "in.jsonl").write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    table = Table(directory / "in.jsonl", {name: {"type": name} for name in ("string", "array")})
    write_results(
        directory / "out.jsonl", table.layout, ["x"], (RowResult(row, "completed", {"x": 1}) for row in table)
    )
    assert list(map(json.loads, (directory / "out.jsonl").read_text().splitlines())) == [
        {"row": number, "status": "completed", "inputs": row, "outputs": {"x": 1}, "error": None}
        for number, row in enumerate(rows, 1)
    ]


def test_csv_results_keep_input_dialect(tmp_path):
    (tmp_path / "in.csv").write_text("\ufeffStatus;score\nnew;1,5\nold;?\n")
    table = Table(tmp_path / "in.csv", {"score": {"type": "number"}})
    valid_row, invalid_row = table
    rows = [
        RowResult(valid_row, "completed", {"score": -2.5}),
        RowResult(invalid_row, "failed", error={"message": invalid_row.error}),
    ]
    write_results(tmp_path / "out.csv", table.layout, ["score"], rows)
    assert (tmp_path / "out.csv").read_text().splitlines() == [
        "\ufeffStatus;score;output_score;run_status;error",
        "new;1,5;-2,5;completed;",
        "old;?;;failed;line 3: score: '?' is not a number",
    ]


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "{=1}", "<r></r></is><f>1</f><is><r></r>"]


@pytest.mark.parametrize(("table_format", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_csv_formulas_escaped(tmp_path, table_format, delimiter):
    path = write_outputs(tmp_path, table_format, [*FORMULAS[:6], -5, "-1.5", "a;=1"])
    with path.open(newline="") as file:
        cells = [row["x"] for row in csv.DictReader(file, delimiter=delimiter)]
    assert cells == [*(f"'{text}" for text in FORMULAS[:6]), "-5", "-1.5", "a;=1"]
    assert '"a;=1"' in path.read_text()


def test_xlsx_formulas_stored_as_text(tmp_path):
    sheet = openpyxl.load_workbook(write_outputs(tmp_path, "xlsx", FORMULAS)).active
    assert [(cell.data_type, cell.value) for cell in sheet["B"][1:]] == [("s", text) for text in FORMULAS]


def test_xlsx_long_values_not_truncated(tmp_path):
    values = ["a" * 32_766 + "😀" * 20_000, "<r>" + "&" * 30_000 + "</r>", "bell\x07\r\n_x0041_", 2**70]
    rows = list(read_records(write_outputs(tmp_path, "xlsx", values)))
    parts = [[row[name] for name in ("x", "x (2)", "x (3)")] for row in rows]
    assert ["".join(cell) for cell in parts] == list(map(str, values))
    assert all(len(part.encode("utf-16-le")) <= 2 * 32_767 for part in parts[0])


def test_xlsx_typed_cells_round_trip_through_json(tmp_path):
    workbook = openpyxl.Workbook()
    cells = [3.14159, datetime(2024, 3, 1, 12), True, "007"]
    workbook.active.append(list("abcd"))
    workbook.active.append(cells)
    workbook.active["A2"].number_format = "0.00"
    workbook.save(tmp_path / "in.xlsx")
    table = Table(tmp_path / "in.xlsx", {"a": TEXT})
    stored_results = [RowResult(TableRow(**json.loads(json.dumps(asdict(row)))), "completed") for row in table]
    write_results(tmp_path / "out.xlsx", table.layout, [], stored_results)
    written_cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [cell.value for cell in written_cells[:4]] == cells
    assert written_cells[0].number_format == "0.00"


@pytest.mark.parametrize("table_format", FORMATS)
def test_interrupted_write_keeps_existing_file(tmp_path, table_format):
    path = write_outputs(tmp_path, table_format, ["old \ud800"])
    original_content = path.read_bytes()
    table = create_numbered_table(tmp_path, 2)

    def generate_interrupted_results():
        yield RowResult(next(iter(table)), "completed", {"x": "new"})
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_results(path, table.layout, ["x"], generate_interrupted_results())
    assert path.read_bytes() == original_content
    assert sorted(tmp_path.iterdir()) == [table.path, path]


def test_invalid_output_path_rejected(tmp_path, monkeypatch):
    table = create_numbered_table(tmp_path, 3)
    (tmp_path / "directory.csv").mkdir()
    monkeypatch.setattr(results, "MAX_SHEET_ROWS", 2)
    expected_messages = {
        "out.pdf": "must end in",
        "missing/out.csv": "No such file",
        "directory.csv": "not a file",
        "in.csv": "replace the input table",
        "out.xlsx": "limited to 2 rows",
    }
    for name, message in expected_messages.items():
        with pytest.raises(UsageError, match=message):
            validate_output_path(tmp_path / name, table.layout)


def test_rows_streamed_in_bounded_memory(tmp_path):
    (tmp_path / "in.csv").write_text("id,x\n" + f"1,{'a' * 20_000}\n" * 1000)
    tracemalloc.start()
    try:
        table = Table(tmp_path / "in.csv", {"x": TEXT})
        write_results(tmp_path / "out.csv", table.layout, [], (RowResult(row, "completed") for row in table))
        assert tracemalloc.get_traced_memory()[1] < 4_000_000 < (tmp_path / "out.csv").stat().st_size
    finally:
        tracemalloc.stop()
