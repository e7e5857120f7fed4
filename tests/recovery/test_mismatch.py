"""When Temporal and the store differ, an operation either fails without changes, or the workflow catches up."""

import shutil

import pytest

import perdure
from perdure.runs import waiter
from perdure_worker.embedded import temporal_server
from support import commands


@pytest.fixture
def flow(write_flow, shop):
    return write_flow(f"""
        nodes:
          book: {{type: http, method: POST, url: "{shop.url}/book", undo: {{type: http, url: "{shop.url}/unbook"}}}}
          first: {{type: approval, after: book, message: First?}}
          pay: {{type: http, after: first, method: POST, url: "{shop.url}/pay"}}
          second: {{type: approval, after: pay, message: Second?}}
    """)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(waiter, "RECONCILE_INTERVAL_SECONDS", 0.5)
    yield tmp_path / "home"
    temporal_server.stop_server(tmp_path / "home", force=True)


def call_client(home, method, *arguments, **options):
    with perdure.Client(home=home) as client:
        return getattr(client, method)(*arguments, **options)


def copy_stopped_home(home, destination):
    temporal_server.stop_server(home, force=True)
    shutil.copytree(home, destination)


def test_other_cluster_changes_nothing(flow, shop, home):
    run_id = call_client(home, "run", flow).id
    batch_id = call_client(home, "batch", flow, [{}]).id
    other_server = temporal_server.ensure_running(home.parent / "other")
    try:
        other_cluster_env = {"PERDURE_HOME": str(home), "TEMPORAL_ADDRESS": other_server.address}
        assert [summary["status"] for summary in commands.run_cli("runs", "--json", env=other_cluster_env).json] == [
            "waiting"
        ]
        for arguments in (
            ("approve", run_id),
            ("cancel", run_id),
            ("rerun", run_id),
            ("resume", batch_id),
            ("cancel", batch_id),
        ):
            command = commands.run_cli(*arguments, env=other_cluster_env)
            assert command.status == 2
            assert f"but this process uses the Temporal namespace default at {other_server.address}" in command.stderr
    finally:
        temporal_server.stop_server(home.parent / "other", force=True)
    assert shop.list_paths() == ["/book", "/book"]
    for execution_id in (run_id, f"{batch_id}:1"):
        assert [request.node for request in call_client(home, "approve", execution_id).requests] == ["second"]


def test_deleted_temporal_database_is_reported(flow, shop, home):
    with perdure.Client(home=home) as client:
        cancelled_id = client.run(flow).id
        rerun_origin_id = client.run(flow).id
    temporal_server.stop_server(home, force=True)
    shutil.rmtree(home / "temporal")
    with perdure.Client(home=home) as client:
        for operation in (client.approve, client.resume, lambda run_id: client.run(flow, id=run_id)):
            with pytest.raises(perdure.Conflict, match="Temporal no longer has its workflow"):
                operation(cancelled_id)
        assert {run.status for run in client.runs()} == {"waiting"}
        assert client.cancel(cancelled_id).status == "cancelled"
        assert client.rerun(rerun_origin_id).nodes["book"].reused
    assert shop.list_paths() == ["/book", "/book", "/unbook"]


def test_older_temporal_database_catches_up(flow, shop, home, tmp_path):
    run_id = call_client(home, "run", flow).id
    copy_stopped_home(home, tmp_path / "earlier")
    call_client(home, "approve", run_id)
    temporal_server.stop_server(home, force=True)
    shutil.rmtree(home / "temporal")
    shutil.copytree(tmp_path / "earlier" / "temporal", home / "temporal")
    assert call_client(home, "approve", run_id).status == "completed"
    assert shop.list_paths() == ["/book", "/pay"]


def test_older_store_is_reported(flow, shop, home, tmp_path):
    run_id = call_client(home, "run", flow).id
    copy_stopped_home(home, tmp_path / "earlier")
    call_client(home, "approve", run_id)
    call_client(home, "run", flow, id="later")
    for file in home.glob("store.db*"):
        file.unlink()
    for file in (tmp_path / "earlier").glob("store.db*"):
        shutil.copy(file, home)
    with perdure.Client(home=home) as client:
        with pytest.raises(perdure.Conflict, match="the store was restored from an older backup"):
            client.approve(run_id)
        for start in (lambda: client.run(flow, id="later"), lambda: client.batch(flow, [{}], id="later")):
            with pytest.raises(perdure.Conflict, match="running workflow later that is not in the store"):
                start()
        assert client.cancel(run_id).status == "cancelled"
    assert shop.list_paths() == ["/book", "/pay", "/book", "/unbook"]
