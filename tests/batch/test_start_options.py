"""The keyword arguments that every method that starts a run or a batch accepts."""

import pytest

import perdure

ECHO_FLOW = """
    inputs: {amount: {type: number, default: 1}}
    nodes: {say: {type: llm, model: lab, prompt: "{{ inputs.amount }}"}}
    outputs: {amount: "{{ inputs.amount }}"}
"""


@pytest.mark.parametrize(
    ("method_name", "arguments", "keyword"),
    [
        ("run", ["flow.yaml"], "max_costs"),
        ("start", ["flow.yaml"], "concurrency"),
        ("chat", ["flow.yaml", "message"], "limit"),
        ("rerun", ["origin"], "thread"),
        ("batch", ["flow.yaml", []], "thread"),
    ],
)
def test_unknown_option_raises_type_error(client, method_name, arguments, keyword):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'"):
        getattr(client, method_name)(*arguments, **{keyword: 1})


def test_run_function_accepts_budget(write_flow):
    with pytest.raises(perdure.UsageError, match="price"):
        perdure.run(write_flow(ECHO_FLOW), max_cost=1)


def test_batch_accepts_decimal_separator(client, write_flow, tmp_path):
    table = tmp_path / "amounts.tsv"
    table.write_text("amount\n1,234\n")
    record = client.batch(write_flow(ECHO_FLOW), table, decimal=",")
    assert [row.outputs for row in client.batch_rows(record.id)] == [{"amount": 1.234}]
