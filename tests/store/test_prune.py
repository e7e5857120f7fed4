"""Pruning of old runs, batches and blobs."""

import asyncio
import os
from datetime import timedelta

import pytest
from sqlalchemy import func, select
from temporalio.client import Client

import perdure
from perdure_flow.errors import NotFound
from perdure_store.engine import open_engine
from perdure_store.schema import metadata
from perdure_worker.embedded import temporal_server
from support.commands import run_cli
from support.flows import wait_until

ZERO_AGE = timedelta(0)
ECHO_FLOW = """
    inputs: {text: {type: string}, files: {type: array, default: []}}
    nodes: {say: {type: llm, model: lab, history: use, prompt: "{{ inputs.text }}"}}
    outputs: {lines: "{{ say.text.split() }}"}
    """


@pytest.fixture(params=["sqlite", "postgresql with a key"])
def client_options(request, isolated_home, monkeypatch):
    """Return the client options of an empty store whose new blobs have no grace period."""
    monkeypatch.setattr("perdure.retention.service.GRACE_PERIOD_SECONDS", 0)
    if request.param == "sqlite":
        return {"home": isolated_home, "database_url": None}
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", "k" * 32)
    return {"home": isolated_home, "database_url": request.getfixturevalue("postgres").create_database()}


def make_long_text():
    return " ".join(os.urandom(500).hex() for _ in range(40))


def list_nonempty_tables(client_options):
    engine = open_engine(client_options["home"], client_options["database_url"])
    with engine.connect() as connection:
        counts = {
            name: connection.scalar(select(func.count()).select_from(table)) for name, table in metadata.tables.items()
        }
    engine.dispose()
    return {name for name, count in counts.items() if count} - {"keys"}


def list_workflow_ids(address):
    async def fetch_ids():
        temporal_client = await Client.connect(address)
        return [workflow.id async for workflow in temporal_client.list_workflows()]

    return asyncio.run(fetch_ids())


def test_prune_all_empties_every_table(client_options, write_flow):
    flow = write_flow(ECHO_FLOW)
    with perdure.Client(**client_options) as client:
        large_file = client.add_file(os.urandom(3_000_000), "large_file.bin")
        client.run(flow, {"text": make_long_text(), "files": [large_file]}, id="old", max_tokens=10**6)
        client.batch(flow, [{"text": make_long_text()} for _ in range(3)], id="rows")
        tables_before = list_nonempty_tables(client_options)
        dry_run_result = client.prune(ZERO_AGE, dry_run=True)
        assert list_nonempty_tables(client_options) == tables_before
        assert client.prune(timedelta(hours=1)).model_dump() == dict.fromkeys(dry_run_result.model_dump(), 0)
        assert client.prune(ZERO_AGE) == dry_run_result
        assert (dry_run_result.runs, dry_run_result.batches) == (1, 1)
        assert dry_run_result.value_bytes > 3_000_000
        assert list_nonempty_tables(client_options) == set()
        assert sum(file.stat().st_size for file in client_options["home"].glob("store.db*")) < 1_000_000
    with perdure.Client(**client_options) as client:
        with pytest.raises(NotFound):
            client.show("old")
        assert client.run(flow, {"text": "again"}, id="old").outputs == {"lines": ["again"]}


def test_prune_keeps_referenced_data(client_options, write_flow, model):
    echo_flow = write_flow(ECHO_FLOW)
    texts = [make_long_text() for _ in range(3)]
    waiting_flow = write_flow(
        """
        nodes:
          each:
            type: map
            over: "{{ ['a' * 9000, 'b' * 9000] }}"  # Only the workflow's history refers to this list.
            concurrency: 1
            nodes: {ask: {type: approval, message: ok}}
            outputs: {letter: "{{ item[0] }}"}
        outputs: {letters: "{{ each.results }}"}
        """,
        "waiting.yaml",
    )
    other_flow = write_flow(ECHO_FLOW, "other.yaml")
    with perdure.Client(**client_options) as client:
        assert client.run(waiting_flow, id="waits").status == "waiting"
        client.run(echo_flow, {"text": texts[0]}, thread="talk")
        shared_file = client.add_file(b"shared", "a.txt")
        unshared_file = client.add_file(b"unshared", "b.txt")
        client.run(echo_flow, {"text": texts[1], "files": [shared_file, unshared_file]})
        client.run(other_flow, {"text": texts[2], "files": [texts[1], {"deep": [shared_file]}]}, id="origin")
        assert client.prune(ZERO_AGE, flow="flow").runs == 2
    with perdure.Client(**client_options) as client:
        assert {run.id for run in client.runs()} == {"waits", "origin"}
        assert client.read_file(shared_file) == b"shared"
        with pytest.raises(NotFound):
            client.read_file(unshared_file)
        assert client.rerun("origin").outputs == {"lines": texts[2].split()}
        client.run(echo_flow, {"text": "more"}, thread="talk")
        assert model.requests[-1].messages[0]["content"] == texts[0]
        client.approve("waits", client.show("waits").requests[0].id)
        assert client.approve("waits").outputs == {"letters": [{"letter": "a"}, {"letter": "b"}]}


def test_prune_command_deletes_histories_but_not_new_blobs(isolated_home, write_flow, monkeypatch):
    for queue in ("transfer", "visibility"):  # Temporal deletes only once these have caught up, twice a minute.
        monkeypatch.setitem(temporal_server.DYNAMIC_CONFIG, f"history.{queue}ProcessorUpdateAckInterval", "100ms")

    def run_prune(*arguments):
        return run_cli("prune", "--older-than", *arguments, env={"PERDURE_HOME": str(isolated_home)})

    with perdure.Client(home=isolated_home) as client:
        client.run(write_flow(ECHO_FLOW), {"text": make_long_text()}, id="old")
    wait_until(lambda: list_workflow_ids(temporal_server.ensure_running(isolated_home).address) == ["old"])
    rejected_command = run_prune("3m")
    assert (rejected_command.status, "such as 30d" in rejected_command.stderr) == (2, True)
    assert run_prune("0s").stdout == "Deleted 1 run, 0 batches and 0 large values (0 bytes).\n"
    wait_until(lambda: not list_workflow_ids(temporal_server.ensure_running(isolated_home).address), 120)
