"""The data of each earlier release must open in this one. `record.py` creates each version's immutable fixtures."""

import asyncio
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

import perdure
from compatibility.record import read_all_records
from perdure_store.engine import open_engine, run_migrations
from perdure_store.schema import metadata
from perdure_worker.settings import Settings
from perdure_worker.temporal.data_converter import create_data_converter
from perdure_worker.worker_factory import WORKFLOWS
from perdure_workflows.schedule_workflow import ScheduleWorkflow
from support.sandbox import create_sandboxed_runner

VERSION_DIRECTORIES = sorted(Path(__file__).parent.glob("v[0-9]*"))
for_each_version = pytest.mark.parametrize("version", VERSION_DIRECTORIES, ids=lambda directory: directory.name)


@pytest.fixture
def home(version, tmp_path):
    with closing(sqlite3.connect(tmp_path / "store.db")) as database:
        database.executescript((version / "store.sql").read_text())
    return tmp_path


def drop_new_fields(expected, actual):
    """Return `actual` without the fields that were added after `expected` was recorded."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: drop_new_fields(value, actual[key]) for key, value in expected.items() if key in actual}
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        return list(map(drop_new_fields, expected, actual, strict=True))
    return actual


@for_each_version
def test_old_store_returns_recorded_data(version, home):
    expected = json.loads((version / "readings.json").read_text())
    with perdure.Client(home=home) as client:
        assert drop_new_fields(expected, read_all_records(client)) == expected


@for_each_version
def test_histories_replay(version, home):
    histories = json.loads((version / "histories.json").read_text())

    async def replay_histories():
        store = await Settings(home=home).open_store()
        replayer = Replayer(
            workflows=[*WORKFLOWS, ScheduleWorkflow],
            workflow_runner=create_sandboxed_runner(),
            data_converter=create_data_converter(store.blobs),
        )

        async def generate_histories():
            for workflow_id, history in histories.items():
                yield WorkflowHistory.from_json(workflow_id, history)

        try:
            return await replayer.replay_workflows(generate_histories(), raise_on_replay_failure=False)
        finally:
            await store.close()

    assert len(histories) > 10
    assert asyncio.run(replay_histories()).replay_failures == {}


def test_migrations_match_metadata():
    engine = create_engine("sqlite://")
    with engine.connect() as connection:
        run_migrations(connection)
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
    engine.dispose()


def test_new_store_matches_migrated_store(tmp_path):
    def describe_schema(connection):
        rows = connection.exec_driver_sql("SELECT name, sql FROM sqlite_master WHERE tbl_name != 'alembic_version'")
        tokens_by_object = {name: sorted(re.split(r"[\s,]+", (sql or "").replace('"', ""))) for name, sql in rows}
        return tokens_by_object, MigrationContext.configure(connection).get_current_revision()

    new_engine = open_engine(tmp_path)
    migrated_engine = create_engine("sqlite://")
    with new_engine.connect() as new_connection, migrated_engine.connect() as migrated_connection:
        run_migrations(migrated_connection)
        assert describe_schema(new_connection) == describe_schema(migrated_connection)
    new_engine.dispose()
    migrated_engine.dispose()
