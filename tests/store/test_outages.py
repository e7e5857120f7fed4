"""The SQLite store while it is locked, full or failing."""

import asyncio
import resource
import sqlite3
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest
from sqlalchemy import text
from sqlalchemy.exc import OperationalError

from perdure_store import outages, writer
from perdure_store.database import StoreUnavailable
from support.commands import Command
from support.model_server import ScriptedResponse
from support.stores import run_with_store


@pytest.fixture(autouse=True)
def _log_outages_immediately(monkeypatch):
    monkeypatch.setattr(outages, "FIRST_LOG_SECONDS", 0)


@contextmanager
def lock_store(home):
    with closing(sqlite3.connect(home / "store.db", timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


async def limit_growth(store, page_count):
    """Make the writer's connection fail with SQLITE_FULL once the file has grown by `page_count` pages."""

    def set_limit(connection):
        limit = connection.exec_driver_sql("PRAGMA page_count").scalar() + page_count
        connection.exec_driver_sql(f"PRAGMA max_page_count = {limit}").all()

    await store.database.transact(set_limit)


async def wait_for_log(caplog, message):
    while message not in caplog.text:
        await asyncio.sleep(0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="prlimit is specific to Linux")
def test_result_survives_io_errors_without_second_call(model, write_flow):
    flow = write_flow("nodes: {ask: {type: llm, model: lab, prompt: hi}}\noutputs: {text: '{{ ask.text }}'}")
    resume_event = threading.Event()
    model.script(ScriptedResponse("paid", resume_event=resume_event))
    with Command("run", flow, "--json") as command:
        model.wait(1)
        original_limits = resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, (4096, original_limits[1]))
        resume_event.set()
        command.expect("cannot write to the store (disk I/O error)")
        resource.prlimit(command.process.pid, resource.RLIMIT_FSIZE, original_limits)
        record = command.wait().json
        assert "can write to the store again" in command.stderr
    assert (record["outputs"], record["usage"]["total_tokens"], len(model.requests)) == ({"text": "paid"}, 15, 1)


def test_outage_past_activity_timeout_makes_no_second_call(client, model, write_flow, shared_home):
    flow = write_flow("nodes: {ask: {type: llm, model: lab, prompt: hi, timeout: 3, retry_interval: 0.1}}")
    resume_event = threading.Event()
    model.respond = lambda request: ScriptedResponse("paid", resume_event=resume_event)
    run_id = client.start(flow)
    model.wait(1)
    with lock_store(shared_home):
        resume_event.set()
        time.sleep(9)  # Temporal starts another attempt 5 s after the step's timeout.
    assert client.wait(run_id).nodes["ask"].output["text"] == "paid"
    assert len(model.requests) == 1


def test_locked_store_preserves_write_order(tmp_path, caplog):
    async def test(store):
        def build_node_write(status):
            return store.journal.build_node_write("run", "a", "set", status, rank=1)

        with lock_store(tmp_path):
            store.events.emit("run", "progress", text="first")
            store.database.schedule_write([build_node_write("running")])
            await wait_for_log(caplog, "cannot write to the store (database is locked)")
            store.events.emit("run", "progress", text="second")
            commit = asyncio.create_task(store.database.write([build_node_write("completed")]))
            assert await store.database.fetch_one(text("SELECT status FROM nodes")) is None
        await commit
        assert await store.database.fetch_all(text("SELECT status FROM nodes")) == [("completed",)]
        assert [event["text"] for event in await anext(store.events.watch("run"))] == ["first", "second"]

    run_with_store(tmp_path, test)


def test_urgent_transaction_retried_while_store_is_locked(tmp_path, caplog):
    async def test(store):
        def insert_stop(connection):
            writer.execute_all(connection, [store.journal.build_stop_write("run", "urgent")])
            return "inserted"

        with lock_store(tmp_path):
            commit = asyncio.create_task(store.database.transact_urgently(insert_stop))
            await wait_for_log(caplog, "database is locked")
        results = await asyncio.gather(
            commit, store.database.transact_urgently(lambda _: 1 / 0), return_exceptions=True
        )
        assert (results[0], type(results[1])) == ("inserted", ZeroDivisionError)

    run_with_store(tmp_path, test)


def test_only_survives_outage_writes_outlast_timeout_or_cancellation(tmp_path, monkeypatch, caplog):
    async def test(store):
        def start_write(key, **options):
            return asyncio.create_task(store.database.write([store.journal.build_stop_write("run", key)], **options))

        with lock_store(tmp_path):
            surviving_write = start_write("surviving", survives_outage=True)
            cancelled_writes = [start_write("surviving and cancelled", survives_outage=True), start_write("cancelled")]
            await wait_for_log(caplog, "database is locked")
            for task in cancelled_writes:
                task.cancel()
            monkeypatch.setattr(outages, "OUTAGE_SECONDS", 0)
            with pytest.raises(StoreUnavailable, match="database is locked"):
                await start_write("timed out")
        await surviving_write
        assert sorted(key for _, key in await store.journal.list_stops()) == ["surviving", "surviving and cancelled"]

    run_with_store(tmp_path, test)


def test_large_write_on_full_disk_does_not_block_others(tmp_path, caplog):
    async def test(store):
        await limit_growth(store, 50)
        packer = store.blobs.create_packer()
        content = b"x" * 2_000_000
        digest = packer.add_bytes(content)
        commit = asyncio.create_task(packer.commit())
        await wait_for_log(caplog, "database or disk is full")
        await store.database.write([store.journal.build_stop_write("run", "small")])
        assert not commit.done()
        await limit_growth(store, 10_000)
        await commit
        assert await store.blobs.read_bytes(digest) == content

    run_with_store(tmp_path, test)


def test_failed_read_retried_until_outage_timeout(tmp_path, monkeypatch, caplog):
    async def test(store):
        await store.database.write([store.journal.build_stop_write("run", "key")])
        # Each read then opens a new connection, which fails while the directory is missing.
        store.database.engine.dispose()
        (tmp_path / "home").rename(tmp_path / "unmounted")
        read = asyncio.create_task(store.journal.list_stops())
        await wait_for_log(caplog, "cannot read the store (unable to open database file)")
        monkeypatch.setattr(outages, "OUTAGE_SECONDS", 0)
        with pytest.raises(StoreUnavailable, match="unable to open"):
            await store.journal.list_stops()
        (tmp_path / "unmounted").rename(tmp_path / "home")
        assert await read == [("run", "key")]

    run_with_store(tmp_path / "home", test)


def test_missing_table_fails_without_retries(tmp_path, caplog):
    async def test(store):
        database = store.database
        query = text("SELECT * FROM missing")
        for operation in (
            database.fetch_one(query),
            database.fetch_all(query),
            database.write([(query, {})], survives_outage=True),
        ):
            with pytest.raises(OperationalError, match="no such table"):
                await operation

    run_with_store(tmp_path, test)
    assert "retrying" not in caplog.text


def test_close_during_outage_fails_writes(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "CLOSE_TIMEOUT_SECONDS", 0)

    async def test(store):
        with lock_store(tmp_path):
            surviving_write = asyncio.create_task(
                store.database.write([store.journal.build_stop_write("run", "key")], survives_outage=True)
            )
            await asyncio.sleep(0)
            await store.close()
        with pytest.raises(StoreUnavailable, match="database is locked"):
            await surviving_write
        with pytest.raises(StoreUnavailable, match="closed"):
            await store.database.write([])

    run_with_store(tmp_path, test)
    assert "closing with 1 uncommitted writes" in caplog.text
