"""An event reaches its wait once, although processes are killed or Temporal is down."""

import time
from contextlib import ExitStack
from datetime import timedelta

import httpx
import pytest

import perdure
from perdure_worker.embedded import temporal_server
from support.api_server import ApiServer
from support.flows import wait_until, write_flow_file

JOBS = """
    inputs: {names: {type: array}, timeout: {type: number, default: 0}}
    nodes:
      each:
        type: map
        over: "{{ inputs.names }}"
        nodes:
          submit:
            type: http
            method: POST
            url: VENDOR/jobs
            json: {callback: "{{ run.callback_urls.done }}", name: "{{ item }}"}
          done: {type: wait, after: submit, timeout: "{{ inputs.timeout }}"}
          store: {type: http, method: POST, idempotent: true, url: "VENDOR/store/{{ done.data }}"}
        outputs: {data: "{{ done.data }}"}
    outputs: {data: "{{ each.results | map(attribute='data') | list }}"}
"""
NO_DISPATCH = {"perdure.waits.dispatcher._MAX_CONCURRENT_DELIVERIES": 0}
"""Holds a server between storing an event and signalling its workflow."""


@pytest.fixture
def start_server(tmp_path, model, vendor):
    directory = tmp_path / "served"
    write_flow_file(directory / "jobs.yaml", JOBS.replace("VENDOR", vendor.url), model)
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(ApiServer(directory, **options))


def post_event(server, vendor, name):
    """Send `name` to its job's URL, at the present port of the server, and return the response."""
    url = next(body["callback"] for body in reversed(vendor.bodies) if body["name"] == name)
    return httpx.post(server.url + httpx.URL(url).path, json=name, timeout=60)


def wait_for_outputs(server, run_id):
    def find_finished_record():
        record = server.http.get(f"/api/runs/{run_id}").json()
        return record["finished"] and record

    record = wait_until(find_finished_record, 120)
    assert record["status"] == "completed", record["error"]
    return record["outputs"]


def list_stored_names(vendor):
    """Return the name that each execution of `store` sent. A kill may make one execution repeat its request."""
    paths = {request.headers["idempotency-key"]: request.path for request in vendor.requests}
    return sorted(path.rpartition("/")[2] for path in paths.values() if "/store/" in path)


@pytest.mark.parametrize("is_cluster", [False, True], ids=["embedded", "cluster"])
def test_events_before_during_and_after_kill_arrive_once(start_server, vendor, request, is_cluster):
    environment = request.getfixturevalue("cluster").env if is_cluster else {}
    names = ["after", "before", "during"]
    server = start_server(**environment)
    run_id = server.run("jobs", {"names": names})["id"]
    assert post_event(server, vendor, "before").json() == {"status": "accepted"}
    wait_until(lambda: list_stored_names(vendor))
    server.run("jobs", {"names": names}, id=run_id)
    server.kill()

    server = start_server(constants=NO_DISPATCH, **environment)
    assert post_event(server, vendor, "during").json() == {"status": "accepted"}
    server.kill()

    server = start_server(**environment)
    wait_until(lambda: "during" in list_stored_names(vendor), 120)
    assert [post_event(server, vendor, name).json()["status"] for name in names] == ["accepted", *["duplicate"] * 2]
    assert wait_for_outputs(server, run_id) == {"data": names}
    assert list_stored_names(vendor) == names

    # The items move, and one job is new.
    rerun = {"inputs": {"names": ["during", "new", "after"]}}
    rerun_id = server.http.post(f"/api/runs/{run_id}/rerun", params={"wait": True}, json=rerun).json()["id"]
    assert post_event(server, vendor, "new").json() == {"status": "accepted"}
    assert wait_for_outputs(server, rerun_id) == {"data": ["during", "new", "after"]}
    assert len(vendor.urls) == 4


def test_encrypted_event_stored_before_deadline_survives_restore_and_prune(
    isolated_home, start_server, vendor, tmp_path, monkeypatch
):
    """`isolated_home` comes first, so that it stops Temporal after the server that would restart it."""
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", "5e" * 32)
    first_home = tmp_path / "first"
    try:
        server = start_server(constants=NO_DISPATCH, PERDURE_HOME=first_home)
        for timeout_seconds in (2, 10, 60):  # On a slow machine, the event may miss a short deadline.
            record = server.run("jobs", {"names": ["event"], "timeout": timeout_seconds})
            temporal_server.stop_server(first_home, force=True)
            if post_event(server, vendor, "event").status_code == 200:
                break
        deadline = time.time() + timeout_seconds
        server.kill()
    finally:
        temporal_server.stop_server(first_home, force=True)
    with perdure.Client(home=first_home) as client:
        client.backup(tmp_path / "backup.zip")
    with perdure.Client(home=isolated_home) as client:
        client.restore(tmp_path / "backup.zip", repeat_effects=True)
        wait_until(lambda: time.time() > deadline, 120)
        server = start_server(PERDURE_HOME=isolated_home)
        assert wait_for_outputs(server, record["id"]) == {"data": ["event"]}
        assert list_stored_names(vendor) == ["event"]

        monkeypatch.setenv("PERDURE_PUBLIC_URL", server.url)
        rerun_id = client.rerun(record["id"], "each[0].done").id
        client.prune(timedelta(0))
        assert post_event(server, vendor, "event").json() == {"status": "accepted"}
        assert client.wait(rerun_id, through_requests=True).outputs == {"data": ["event"]}
        client.prune(timedelta(0))
        assert post_event(server, vendor, "event").status_code == 404
