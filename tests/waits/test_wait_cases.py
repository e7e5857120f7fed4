"""Scripting waits and the values of `run` in flow tests."""

import pytest

from perdure.testing.suite import CaseSuite
from perdure_flow.errors import FlowError
from support.commands import run_cli

FLOW = """
    nodes:
      link: {type: set, value: "{{ run.callback_urls.done }}"}
      done:
        {type: wait, timeout: "{{ 21 * 86400 }}", on_timeout: continue, reminder_interval: 1, schema: {type: integer}}
    outputs:
      data: "{{ done.data }}"
      timed_out: "{{ done.timed_out }}"
      run: "{{ [run.previous.count, run.scheduled_at, run.started_at] }}"
"""
CASES = """
- name: event
  run: {previous: {count: 3}, scheduled_at: "2030-01-01T02:00:00+01:00", started_at: "2030-01-01T01:00:05Z"}
  events: {done: {data: 7}}
  expect:
    outputs: {data: 7, timed_out: false, run: [3, "2030-01-01T02:00:00+01:00", "2030-01-01T01:00:05Z"]}
    nodes: {link: {value: {$matches: "^https://perdure.example/callbacks/"}}}
- {name: timeout, events: {done: timeout}, expect: {outputs: {data: null, timed_out: true}}}
- {name: open, events: {done: wait}, expect: {status: waiting}}
- {name: cancel, events: {done: cancel}, expect: {status: cancelled}}
- {name: invalid, events: {done: {data: text}}}
- {name: missing}
"""


def test_cases_script_events_timeouts_and_run_values(write_flow, tmp_path):
    (tmp_path / "flow.cases.yaml").write_text(CASES)
    output = run_cli("test", write_flow(FLOW))
    text = output.stdout + output.stderr
    assert "4 passed, 2 failed" in text
    assert "'text' is not of type 'integer'" in text
    assert "`events` has no entry for done" in text


def test_recorded_case_has_events_and_run_values(client, write_flow, tmp_path):
    (tmp_path / ".env").write_text("PERDURE_PUBLIC_URL=https://flows.example.com\n")
    flow = write_flow(FLOW)
    record = client.signal(client.start(flow), "done", 7)
    result = run_cli("test", flow, "--record", record.id)
    assert result.status == 0, result.stderr
    (case,) = CaseSuite.load(flow).cases.values()
    assert (case.events["done"].data, case.run.started_at) == (7, record.outputs["run"][2])
    assert case.expect.outputs == record.outputs


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ("approvals: {done: approve}", "belongs under `events`"),
        ("script: {done: text}", "belongs under `events`"),
        ("events: {link: timeout}", "only a wait node takes an event"),
        ("events: {done: {action: timeout, data: 1}}", "applies only to the action `send`"),
        ("run: {started_at: '2030-01-01T00:00:00'}", "has no time zone"),
    ],
)
def test_invalid_case_is_rejected(write_flow, tmp_path, fields, expected_message):
    (tmp_path / "flow.cases.yaml").write_text(f"- {{name: case, {fields}}}")
    with pytest.raises(FlowError, match=expected_message):
        CaseSuite.load(write_flow(FLOW))
