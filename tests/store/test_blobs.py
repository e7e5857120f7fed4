"""Storing values that UTF-8 or JSON cannot represent."""

import asyncio
import logging
import random
from dataclasses import dataclass

import pytest

from perdure_flow.background_tasks import start_background_task
from perdure_flow.errors import StepError
from support.stores import run_with_store


def make_nested_list(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def make_cyclic_list():
    value = ["\ud83d"]
    value.append(value)
    return value


def test_lone_surrogate_in_progress_does_not_block_runs(client, write_flow):
    flow = write_flow("""
        inputs: {payload: {type: string}}
        nodes:
          a: {type: set, value: "{{ inputs.payload | fromjson }}", progress: "{{ (inputs.payload | fromjson).name }}"}
        outputs: {name: "{{ a.value.name }}"}
        """)
    record = client.run(flow, {"payload": r'{"name": "\ud83d"}'})
    assert record.outputs == {"name": "\ufffd"}
    assert [event.text for event in client.events(record.id) if event.type == "progress"] == ["\ufffd"]
    assert client.run(flow, {"payload": '{"name": "Ada"}'}).outputs == {"name": "Ada"}


def test_surrogates_replaced_in_values_of_any_size(tmp_path):
    generator = random.Random(1)
    replacements = {"a": "a", "é": "é", "\ud83d ": "\ufffd ", " \udc00": " \ufffd", "\ud83d\ude00": "😀"}

    def make_text():
        fragments = generator.choices(list(replacements), k=generator.choice([1, 5, 2000]))
        return "".join(fragments), "".join(replacements[fragment] for fragment in fragments)

    def make_value(depth):
        value_type = generator.choice([str, list, dict] if depth else [str])
        if value_type is str:
            return make_text()
        items = [make_value(depth - 1) for _ in range(generator.randrange(4))]
        if value_type is list:
            return [item for item, _ in items], [expected for _, expected in items]
        key, expected_key = make_text()
        return {key: [item for item, _ in items]}, {expected_key: [expected for _, expected in items]}

    async def test(store):
        for _ in range(50):
            value, expected = make_value(3)
            packer = store.blobs.create_packer()
            packed = packer.pack({"name\ud83d": value})
            await packer.commit(durable=False)
            store.blobs.cache.clear()
            assert await store.blobs.unpack(packed) == {"name\ufffd": expected}
            assert store.database.decode_json(store.database.encode_json(value)) == expected

    run_with_store(tmp_path, test)


def test_surrogates_replaced_in_dataclass(tmp_path):
    @dataclass
    class Layout:
        title: str

    async def test(store):
        assert store.database.decode_json(store.database.encode_json(Layout("\ud83d"))) == {"title": "\ufffd"}

    run_with_store(tmp_path, test)


@pytest.mark.parametrize(
    "value",
    [object(), b"\xff", make_nested_list(220), make_nested_list(5000), make_cyclic_list(), 10**5000],
    ids=["object", "bytes", "too deep to parse", "too deep to serialize", "cycle", "long integer"],
)
def test_invalid_value_drops_only_its_event_field(tmp_path, caplog, value):
    async def test(store):
        with pytest.raises(StepError):
            store.blobs.create_packer().pack({"field": value})
        store.events.emit("run", "progress", text="first", data=value)
        store.events.emit("run", "progress", text="second", data=2)
        await store.database.write([store.journal.build_stop_write("run", "key")])
        events = await anext(store.events.watch("run"))
        assert [(event["text"], event.get("data")) for event in events] == [("first", None), ("second", 2)]

    run_with_store(tmp_path, test)
    assert "field 'data' of a progress event is not JSON data" in caplog.text


def test_writer_continues_after_error_outside_transaction(tmp_path, caplog, monkeypatch):
    async def test(store):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(store.events, "drain_writes", lambda: 1 / 0)
            await store.database.write([store.journal.build_stop_write("run", "first")])
        await store.database.write([store.journal.build_stop_write("run", "second")])
        assert await store.journal.list_stops() == [("run", "second")]

    run_with_store(tmp_path, test)
    assert "the store's writer failed" in caplog.text


def test_background_task_logs_failure_but_not_cancellation(caplog):
    async def fail():
        raise LookupError("missing key")

    async def start_tasks():
        tasks = [start_background_task(fail(), "failing"), start_background_task(asyncio.sleep(60), "cancelled")]
        await asyncio.sleep(0)
        tasks[1].cancel()
        await asyncio.wait(tasks)

    asyncio.run(start_tasks())
    assert caplog.record_tuples == [("perdure", logging.ERROR, "background task 'failing' failed: missing key")]
