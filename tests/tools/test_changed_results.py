"""A template that fails on the result of changed, unpinned code pauses the run."""

import pytest

from support.python_files import write_files

FLOW = """
    nodes:
      gate: {type: approval, message: Continue}
      total: {type: python, after: [gate], call: "billing:total"}
      label: {type: set, value: "{{ total.value.net }}"}
    outputs: {amounts: ["{{ label.value }}", "{{ total.value.gross }}"]}
"""


@pytest.mark.parametrize("key", ["net", "gross"], ids=["step", "outputs"])
def test_renamed_result_key_pauses_run_until_flow_is_edited(client, write_flow, tmp_path, monkeypatch, key):
    source = "def total(): return {'net': 1, 'gross': 2}"
    write_files(tmp_path, {"src/billing.py": source})
    monkeypatch.syspath_prepend(tmp_path / "src")
    run_id = client.run(write_flow(FLOW)).id
    write_files(tmp_path, {"src/billing.py": source.replace(key, "renamed")})
    record = client.approve(run_id)
    assert record.status == "paused"
    assert "src/billing.py has changed since the run started" in record.error.message
    assert client.resume(run_id, flow=write_flow(FLOW.replace(key, "renamed"))).outputs == {"amounts": [1, 2]}


def test_renamed_result_key_of_module_on_added_path_pauses_run(client, write_flow, tmp_path):
    billing = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\nfrom amounts import total"
    source = "def total(): return {'net': 1, 'gross': 2}"
    write_files(tmp_path, {"billing.py": billing, "lib/amounts.py": source})
    run_id = client.run(write_flow(FLOW)).id
    write_files(tmp_path, {"lib/amounts.py": source.replace("gross", "renamed")})
    record = client.approve(run_id)
    assert (record.status, "lib/amounts.py has changed" in record.error.message) == ("paused", True)
    assert client.resume(run_id, flow=write_flow(FLOW.replace("gross", "renamed"))).outputs == {"amounts": [1, 2]}
    assert client.rerun(run_id).outputs == {"amounts": [1, 2]}
