"""`run.started_at`, `run.scheduled_at`, `run.url` and `run.previous`."""

import asyncio
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

import perdure
from perdure.executions.inputs import validate_inputs
from perdure.triggers.keys import TriggerKey
from perdure_flow.compiler.compiler import compile_flow

FLOW = """
    inputs: {fails: {type: boolean, default: false}}
    nodes:
      count: {type: set, value: "{{ run.previous.count | default(0) + 1 }}"}
      check: {type: fail, when: inputs.fails, message: failed, after: count}
    outputs:
      count: "{{ count.value }}"
      padding: "{{ 'x' * 5000 }}"
      previous_length: "{{ run.previous.padding | default('') | length }}"
      scheduled_at: "{{ run.scheduled_at }}"
      started_at: "{{ run.started_at }}"
"""


async def run_trigger(client, flow, day, name="nightly", **inputs):
    components = await client.get_components()
    compiled_flow = compile_flow(flow)
    key = TriggerKey(str(flow.parent), "flow", name)
    time = datetime(2030, 1, day, 0, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    run_id = key.derive_run_id(time.isoformat())
    validated_inputs = await validate_inputs(compiled_flow.program.flow, inputs, None)
    await components.trigger_launcher.start_run(key, run_id, compiled_flow, validated_inputs, time, is_scheduled=True)
    return await client.wait(run_id)


def test_previous_is_last_completed_earlier_run_of_same_trigger(shared_home, write_flow):
    flow = write_flow(FLOW, "nightly-count.yaml")  # It is pruned by name.

    async def run_nights():
        async with perdure.AsyncClient(home=shared_home) as client:
            first = await run_trigger(client, flow, 2)
            assert (first.trigger, first.outputs["scheduled_at"]) == ("nightly", "2030-01-02T00:30:00+01:00")
            failed = await run_trigger(client, flow, 3, fails=True)
            assert (await run_trigger(client, flow, 4)).outputs["count"] == 2
            assert (await run_trigger(client, flow, 1)).outputs["count"] == 1
            assert (await run_trigger(client, flow, 5, name="other")).outputs["count"] == 1
            rerun = await client.rerun(failed.id, inputs={"fails": False})
            assert (rerun.trigger, rerun.outputs["count"]) == ("nightly", 2)
            assert rerun.outputs["scheduled_at"] == "2030-01-03T00:30:00+01:00"
            assert datetime.fromisoformat(rerun.outputs["started_at"]) == failed.created.replace(microsecond=0)

            await client.prune(older_than=timedelta(0), flow=first.flow)
            with pytest.raises(perdure.NotFound):
                await client.show(first.id)
            outputs = (await run_trigger(client, flow, 6)).outputs
            assert (outputs["count"], outputs["previous_length"]) == (3, 5000)

    asyncio.run(run_nights())


def test_untriggered_run_has_null_trigger_variables(client, write_flow, monkeypatch):
    flow = write_flow(
        "nodes: {read: {type: set, value: ['{{ run.previous }}', '{{ run.scheduled_at }}', '{{ run.url }}']}}"
    )
    assert client.run(flow).nodes["read"].output["value"] == [None, None, None]
    monkeypatch.setenv("PERDURE_PUBLIC_URL", "https://flows.example/prefix/")
    record = client.run(flow, id=f"a+b@{flow.parent.name}")
    assert record.nodes["read"].output["value"][2] == f"https://flows.example/prefix/#/runs/a%2Bb%40{flow.parent.name}"


@pytest.mark.parametrize(
    "value", ["flows.example", "https://user:password@flows.example", "https://flows.example/?a=1"]
)
def test_invalid_public_url_is_rejected_before_run_starts(client, write_flow, monkeypatch, value):
    monkeypatch.setenv("PERDURE_PUBLIC_URL", value)
    with pytest.raises(perdure.UsageError, match="PERDURE_PUBLIC_URL must be an http"):
        client.start(write_flow("nodes: {read: {type: set, value: '{{ run.url }}'}}"))


def test_batch_rows_share_started_at(client, write_flow):
    flow = write_flow("inputs: {a: {}}\nnodes: {}\noutputs: {time: '{{ run.started_at }}'}")
    batch = client.batch(flow, [{"a": 1}, {"a": 2}])
    times = {datetime.fromisoformat(row.outputs["time"]) for row in client.batch_rows(batch.id)}
    assert times == {batch.created.replace(microsecond=0)}
