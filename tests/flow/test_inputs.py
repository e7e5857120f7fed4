"""Reading a run's inputs from Python, the command line and files."""

from pathlib import Path

import pytest

from perdure.cli.inputs import CliInputs
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.errors import FlowError

DECLARATIONS = {"text": {"type": "string"}, "data": {"type": "object"}}
EXPECTED_VALUES = {"text": "a\ufffd", "data": {"\ufffd": ["😀"]}}


def validate_inputs(values):
    inputs = ValidatedInputs.validate(DECLARATIONS, values, flow_directory=Path(), base_directory=None)
    assert inputs.errors == []
    return inputs.values


def test_lone_surrogate_replaced_in_every_source(tmp_path):
    assert validate_inputs({"text": "a\ud83d", "data": {"\udc00": ["\ud83d\ude00"]}}) == EXPECTED_VALUES
    data = r'{"\udc00": ["\ud83d\ude00"]}'
    assert validate_inputs(CliInputs(DECLARATIONS, ["text=a\udcff", f"data={data}"]).values) == EXPECTED_VALUES
    for name, text in (
        ("i.json", rf'{{"text": "a\ud83d", "data": {data}}}'),
        ("i.yaml", f'text: "a\\ud83d"\ndata: {data}'),
    ):
        (tmp_path / name).write_text(text)
        assert validate_inputs(CliInputs(DECLARATIONS, inputs_file=tmp_path / name).values) == EXPECTED_VALUES


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("i.json", '{\n"text": "a"\n"data": {}\n}', 3),
        ("i.json", '{\n"text": "a",\n}', 2),
        ("i.json", '{\n"text": None}', 2),
        ("i.json", '{"text": "NaN",\n"data": NaN}', 2),
        ("i.JSON", "{'text': 'a'}", 1),
        ("i.json", '{"text": "a', 1),
        ("i.txt", '{\n"text": "a"\n"data": {}\n}', 3),
    ],
)
def test_invalid_json_reported_as_json_error(tmp_path, name, text, line):
    (tmp_path / name).write_text(text)
    with pytest.raises(FlowError, match=r"not valid JSON: .* at column") as exc_info:
        CliInputs(DECLARATIONS, inputs_file=tmp_path / name)
    assert exc_info.value.faults[0].line == line


def test_percent_encoded_data_url_preserves_bytes():
    inputs = ValidatedInputs.validate(
        {"f": {"type": "file"}}, {"f": "data:image/png,%89PNG"}, flow_directory=Path(), base_directory=None
    )
    assert list(inputs.files.values()) == [b"\x89PNG"]
