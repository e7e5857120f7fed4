import json

import pytest

from perdure.tables import Table, read_records
from perdure_flow.errors import UsageError

TEXT = {"type": "string"}
NUMBER = {"type": "number"}
INTEGER = {"type": "integer"}
INPUTS = {"zip_code": TEXT, "amount": NUMBER, "tone": {"enum": ["calm", "firm"], "default": "calm"}}
EXPECTED_INPUTS = [
    {"zip_code": "01234", "amount": 1234.5, "tone": "firm"},
    {"zip_code": "Zoë", "amount": -7, "tone": "calm"},
]


@pytest.fixture
def open_table(tmp_path):
    def write_and_open(content, inputs=INPUTS, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Table(tmp_path / name, inputs, **options)

    return write_and_open


def read_inputs(table):
    return [row.error or row.inputs for row in table]


@pytest.mark.parametrize(
    "content",
    [
        "zip_code,amount,tone\n01234,1234.5,firm\nZoë,-7,\n",
        "\ufeffzip_code,amount,tone\r\n01234,1234.5,firm\r\nZoë,-7",
        "zip_code,amount,tone\r01234,1234.5,firm\rZoë,-7,\r",
        "zip_code;amount;tone\n01234;1.234,5;firm\nZoë;-7;\n",
        "```csv\nzip_code,amount,tone\n01234,１２３４．５,firm\nZoë,-7,\n```\n",
        "sep=|\nzip_code|amount|tone\n01234|1 234,50|firm\nZoë|−7|\n",
        "zip_code\tamount\ttone\n01234\t$1,234.50\tFirm \nZoë\t(7)\t \n",
        "Amount,,\nExported,today,\n,,\n Zip Code ,AMOUNT,Tone\n\n01234,1234.5,firm\n,,\nZoë,-7,\n\n",
        'zip_code, amount, tone\n01234, "1,234.5", firm\nZoë, -7,\n',
        ",tone,amount,zip-code,,\n0,firm,1.2345E+03,01234,,\n1,,-7,Zoë,,\n",
        "zip_code,amount,tone\n01234,1234.5,firm\n\ufeffzip_code,amount,tone\nZoë,-7,\n",
    ],
)
def test_csv_dialects_yield_same_inputs(open_table, content):
    assert read_inputs(open_table(content)) == EXPECTED_INPUTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("zip_code,ammount\n1,2\n", r"t.csv:1: no column for the input 'amount'; is it 'ammount'"),
        ("zip_code,amount,tones\n1,2,firm\n", "input 'tone'; is it 'tones'"),
        ("zip_code,kind\n1,x\nzip_code,amount\n3,4\n", "t.csv:1: no column for the input 'amount'"),
        ("zip_code,amount,x,x\n", "t.csv:1: columns 3 and 4 are both named 'x'"),
        ("zip_code,amount,Amount\n", "'amount' and 'Amount' both name the input"),
        ("zip_code,amount\na,1\nZoë,2\n".encode("cp1252"), r"t.csv:3: the encoding is not UTF-8 \(near 'Zo\\xeb"),
        ("zip_code,amount\n".encode("utf-16"), "t.csv:1: the encoding is not UTF-8"),
        ("zip_code;amount\na;2\nb;1.234\n", "t.csv:3: '1.234' in 'amount' could be 1.234 or 1234; .* --decimal"),
        ('zip_code,amount\na,"1,234"\n', "could be 1.234 or 1234"),
        ('zip_code,amount\na,1.5\nb,"2,5"\nc,1.234\n', "t.csv:4: '1.234'"),
        ("zip_code,amount\na,$1\nb,€2\n", "t.csv:3: '€2' is in another currency"),
        ('zip_code,amount\n"a,1\nb,2\n', "t.csv:2: a quoted cell in this row is not closed"),
        ("\n,,\n", "the table is empty"),
    ],
)
def test_invalid_table_error_has_line_and_cause(open_table, content, message):
    with pytest.raises(UsageError, match=message):
        open_table(content)


def test_decimal_separator_inferred_or_specified(open_table):
    inputs = {"a": NUMBER, "b": NUMBER}
    assert read_inputs(open_table("a;b\n1.234;2,5\n", inputs)) == [{"a": 1234, "b": 2.5}]
    assert read_inputs(open_table("a;b\n1.234;2.5\n", inputs)) == [{"a": 1.234, "b": 2.5}]
    assert read_inputs(open_table("a,b\n1.234,2\n", inputs)) == [{"a": 1.234, "b": 2}]
    assert read_inputs(open_table("a;b\n1.234;2\n", inputs, decimal=",")) == [{"a": 1234, "b": 2}]
    assert "not a number with the decimal separator" in read_inputs(open_table("a;b\n1.5;2\n", inputs, decimal=","))[0]


@pytest.mark.parametrize(
    ("schema", "cell", "value"),
    [
        (TEXT, " 007 ", " 007 "),
        ({}, "007", "007"),
        (INTEGER, "1,200", 1200),
        (INTEGER, "3.0", 3),
        (INTEGER, "123456789012345678901234567890123", 123456789012345678901234567890123),
        (NUMBER, "12.5%", 0.125),
        (NUMBER, "12,34,567.5", 1234567.5),
        ({"type": "boolean"}, "No", False),
        ({"type": ["integer", "null"]}, "", None),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "4", 4),
        ({"$ref": "#/$defs/n", "$defs": {"n": INTEGER}}, "4", 4),
        ({"enum": [1, 2]}, "2.0", 2),
        ({"enum": ["A", "A-", "in_progress"]}, "a-", "A-"),
        ({"enum": ["A", "in_progress"]}, "In progress", "in_progress"),
        ({"type": "array"}, '["a", 1]', ["a", 1]),
        ({"type": "object"}, '{"a": null}', {"a": None}),
        pytest.param(TEXT, "x\n" * 500_000, "x\n" * 500_000, id="large"),
    ],
)
def test_cell_converted_to_schema_type(open_table, schema, cell, value):
    quoted = cell.replace('"', '""')
    [row] = open_table(f'id,x\n1,"{quoted}"\n', {"x": schema})
    assert (row.inputs, type(row.inputs["x"]), row.cells) == ({"x": value}, type(value), {"id": "1", "x": cell})


@pytest.mark.parametrize(
    ("schema", "cell", "message"),
    [
        (TEXT, "", "the cell is empty"),
        (TEXT, "a,b", "more cells than the header's 2 (next is 'b')"),
        (TEXT, '"a" b', "text follows a closing quote"),
        (NUMBER, "nan", "'nan' is not a number"),
        (NUMBER, "1e999", "too large"),
        (INTEGER, "1.234", "not an integer"),
        (INTEGER, "1.23457E+15", "lost its last digits"),
        ({"type": "boolean"}, "maybe", "neither true nor false"),
        ({"enum": ["calm"]}, "clam", "did you mean 'calm'"),
        ({"enum": ["A", "B"]}, "A-", "not one of the choices"),
        ({"type": "array"}, "a", "not a JSON array"),
        pytest.param({"type": "array"}, "[" * 100_000, "nesting depth of 100", id="deep"),
        ({"type": "file"}, "missing.txt", "there is no file 'missing.txt'"),
    ],
)
def test_invalid_cell_sets_row_error(open_table, schema, cell, message):
    [row] = open_table(f"id,x\n\n1,{cell}\n", {"x": schema})
    assert (row.number, row.inputs) == (1, None)
    assert row.error.startswith("line 3: ")
    assert message in row.error


def test_date_order_inferred_per_column(open_table):
    def read_dates(*cells):
        table = open_table("\n".join(["x", *cells]), {"x": TEXT | {"format": "date"}})
        return [row.error or row.inputs["x"] for row in table]

    assert read_dates("01/02/2024", "31/01/2024") == ["2024-02-01", "2024-01-31"]
    assert read_dates("1/2/2024", "1/31/2024") == ["2024-01-02", "2024-01-31"]
    assert read_dates("01.02.2024", "2024/02/01", "Feb 1, 2024") == ["2024-02-01"] * 3
    assert "'45323' is not a date" in read_dates("45323")[0]
    with pytest.raises(UsageError, match=r"t.csv:2: '01/02/2024' in 'x' could be 2024-02-01 or 2024-01-02"):
        read_dates("01/02/2024")


def test_unquoted_punctuation_preserved_when_unambiguous(open_table):
    assert read_inputs(open_table('x\nHi, you; there\n"a,\nb"\n', {"x": TEXT})) == [
        {"x": "Hi, you; there"},
        {"x": "a,\nb"},
    ]
    assert read_inputs(open_table('id\tx\n1\t"Hi" she said\n', {"x": TEXT}, "t.tsv")) == [{"x": '"Hi" she said'}]


def test_file_paths_relative_to_table(open_table, tmp_path):
    (tmp_path / "in").mkdir()
    file = tmp_path / "in" / "a.txt"
    file.touch()
    inputs = {"single": {"type": "file", "default": "b.txt"}, "many": {"type": "array", "items": {"type": "file"}}}
    rows = read_inputs(open_table('single,many\nin\\a.txt,[]\n,"[""in/a.txt""]"\n', inputs))
    assert rows == [{"single": str(file), "many": []}, {"many": [str(file)]}]


def test_invalid_jsonl_line_fails_only_its_row(open_table):
    lines = [
        '{"Zip Code": "01234", "amount": "1234.5", "tone": "firm"}',
        "{oops",
        '{"amount": 1, "amount": 2}',
        '{"amount": NaN}',
        "[1]",
        "",
        '{"zip_code": "Zoë", "amount": -7, "tone": null}',
        '{"zip_code": "", "amount": 0}',
    ]
    rows = list(open_table("\n".join(lines), name="t.jsonl"))
    assert [row.inputs for row in rows] == [
        EXPECTED_INPUTS[0],
        *[None] * 4,
        EXPECTED_INPUTS[1],
        {"zip_code": "", "amount": 0, "tone": "calm"},
    ]
    with pytest.raises(UsageError, match=r"t.jsonl:1: .* one complete JSON object"):
        open_table(json.dumps(EXPECTED_INPUTS, indent=2), name="t.jsonl")


def test_digest_depends_on_cells_not_dialect(open_table):
    digest = open_table("zip_code,amount\na,1\nb,2\n").digest
    assert open_table("\ufeffzip_code;amount\r\na;1\r\n\r\nb;2").digest == digest
    assert open_table("zip_code,amount\nb,2\na,1\n").digest != digest
    ambiguous_content = "zip_code;amount\na;1.234\n"
    assert open_table(ambiguous_content, decimal=".").digest != open_table(ambiguous_content, decimal=",").digest


def test_table_modified_after_opening_rejected(open_table):
    table = open_table("zip_code,amount\na,1\n")
    table.path.write_text("zip_code,amount\nanother,1\n")
    with pytest.raises(UsageError, match="changed while it was in use"):
        next(iter(table))


def test_read_records_without_schema(tmp_path):
    path = tmp_path / "chat.csv"
    path.write_text("My chat;;\n\nRole;Content;n\nuser;Hi, you;01\n")
    assert list(read_records(path)) == [{"Role": "user", "Content": "Hi, you", "n": "01"}]
    assert list(read_records(path, ["role", "content"])) == [{"role": "user", "content": "Hi, you", "n": "01"}]
    with pytest.raises(UsageError, match="No such file"):
        list(read_records(tmp_path / "missing.csv"))
