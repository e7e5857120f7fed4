"""Resetting or terminating a workflow in Temporal leaves an accurate record, and repeats nothing."""

import pytest

import perdure
from support import commands
from support.flows import wait_until
from support.temporal_calls import (
    call_temporal,
    describe_workflow,
    fetch_last_event,
    reset_workflow,
    terminate_workflow,
)


@pytest.fixture
def flow(write_flow, shop):
    return write_flow(f"""
        nodes:
          draft: {{type: llm, model: lab, prompt: write}}
          each:
            type: map
            after: draft
            over: [a, b]
            concurrency: 1
            nodes:
              pay:
                type: http
                method: POST
                url: "{shop.url}/pay/{{{{ item }}}}"
                undo: {{type: http, method: POST, url: "{shop.url}/refund/{{{{ item }}}}/{{{{ pay.data.id }}}}"}}
          review: {{type: approval, after: each, message: Keep it?}}
    """)


PAYMENTS = ["/pay/a", "/pay/b"]
REFUNDS = ["/refund/b/p1", "/refund/a/p1"]


def query_waiting_runs(workflow_id):
    return call_temporal(lambda temporal: temporal.get_workflow_handle(workflow_id).query("waiting"))


def get_first_chunk_id(client, batch_id):
    url = client.temporal_link(f"{batch_id}:1")
    return url.partition("?")[0].rpartition("/")[2].replace("%2F", "/")


@pytest.mark.parametrize("task_index", [0, 1, -1])
def test_reset_of_waiting_run_reuses_results(client, flow, model, shop, task_index):
    original_record = client.run(flow)
    reset_workflow(original_record.id, task_index)
    assert client.resume(original_record.id).requests == original_record.requests
    record = client.approve(original_record.id)
    assert (record.status, record.usage) == ("completed", original_record.usage)
    assert {step.status for step in client.steps(record.id).values()} == {"completed"}
    assert (len(model.requests), shop.list_paths()) == (1, PAYMENTS)


def test_reset_during_effect_waits_for_its_result(client, write_flow, shop):
    run_id = client.start(write_flow(f"nodes: {{pay: {{type: http, method: POST, url: '{shop.url}/hold'}}}}"))
    wait_until(shop.list_paths)
    reset_workflow(run_id)
    wait_until(lambda: describe_workflow(run_id).raw_description.pending_activities)
    shop.release.set()
    assert (client.wait(run_id).status, shop.list_paths()) == ("completed", ["/hold"])


def test_reset_of_failed_run_ends_with_reason(client, flow, model, shop):
    failed = client.reject(client.run(flow).id)
    wait_until(lambda: describe_workflow(failed.id).close_time)
    reset_workflow(failed.id)
    wait_until(lambda: describe_workflow(failed.id).close_time)
    message = fetch_last_event(failed.id).workflow_execution_failed_event_attributes.failure.message
    assert "has already finished as failed" in message
    assert client.show(failed.id) == failed
    assert (len(model.requests), shop.list_paths()) == (1, PAYMENTS + REFUNDS)


def test_resume_ends_reset_workflow_that_has_no_worker(client, write_flow):
    with perdure.Client() as other_client:
        failed = other_client.run(write_flow("nodes: {fail: {type: shell, script: exit 1}}"))
    reset_workflow(failed.id)
    assert client.resume(failed.id) == failed
    assert "rerun" in fetch_last_event(failed.id).workflow_execution_terminated_event_attributes.reason


@pytest.mark.parametrize("status", ["cancelled", "failed"])
def test_reset_during_undo_keeps_outcome(client, write_flow, shop, status):
    flow = write_flow(f"""
        nodes:
          pay:
            type: http
            method: POST
            url: "{shop.url}/pay"
            undo: {{type: http, method: POST, url: "{shop.url}/refund", approve: true}}
          review: {{type: approval, after: pay, message: Keep it?}}
    """)
    run_id = client.run(flow).id
    if status == "cancelled":
        client.request_cancel(run_id)
    else:
        client.answer(run_id, approved=False)
    wait_until(lambda: [request.node for request in client.show(run_id).requests] == ["pay~undo"])
    reset_workflow(run_id)
    wait_until(lambda: client.resume(run_id).requests and query_waiting_runs(run_id) == [run_id])
    record = client.approve(run_id)
    assert (record.status, record.error.type) == (status, "rejected" if status == "failed" else "cancelled")
    assert shop.list_paths() == ["/pay", "/refund"]


def test_terminate_leaves_pending_undos_that_cancel_runs(client, flow, shop):
    run_id = client.run(flow).id
    terminate_workflow(run_id)
    output = commands.run_cli("show", run_id).stdout
    assert "terminated in Temporal" in output
    assert f"Not undone: each[1].pay, each[0].pay. To run these undos: perdure cancel {run_id}" in output
    record = client.cancel(run_id)
    assert (record.status, record.pending_undos) == ("cancelled", [])
    assert "terminated" in record.error.message
    assert client.cancel(run_id) == record
    *_, last_undo, last_event = client.events(run_id)
    assert (last_undo.node, last_event.type) == ("each[0].pay~undo", "run_finished")
    assert shop.list_paths() == PAYMENTS + REFUNDS


def test_cancel_rejected_when_rerun_reuses_results(client, flow, shop):
    run_id = client.run(flow).id
    terminate_workflow(run_id)
    rerun = client.rerun(client.cancel(client.rerun(run_id).id).id)
    with pytest.raises(perdure.Conflict, match=rerun.id):
        client.cancel(run_id)
    assert shop.list_paths() == PAYMENTS


def test_rerun_skips_results_undone_in_origin(client, flow, shop):
    run_id = client.run(flow).id
    terminate_workflow(run_id)
    rerun = client.cancel(client.rerun(run_id).id)
    client.cancel(run_id)
    record = client.rerun(rerun.id)
    assert (record.nodes["draft"].reused, record.nodes["each"].reused) == (True, False)
    assert shop.list_paths() == PAYMENTS + REFUNDS + PAYMENTS


def test_prune_keeps_run_with_pending_undos(client, flow):
    flow.write_text(flow.read_text().replace('name: "flow"', "name: unpruned"))
    run_id = client.run(flow).id
    terminate_workflow(run_id)
    assert client.show(run_id).pending_undos
    prune_arguments = ("prune", "--older-than", "0s", "--flow", "unpruned", "--json")
    assert commands.run_cli(*prune_arguments).json["runs"] == 0
    client.cancel(run_id)
    assert commands.run_cli(*prune_arguments).json["runs"] == 1


def test_cancel_of_batch_runs_undos_of_terminated_rows(client, flow, shop):
    batch = client.batch(flow, [{}, {}])
    chunk_id = get_first_chunk_id(client, batch.id)
    terminate_workflow(chunk_id)
    assert client.resume_batch(batch.id).pending_undo_rows == [1, 2]
    record = client.cancel_batch(batch.id)
    assert (record.failed, record.pending_undo_rows) == (2, [])
    assert sorted(shop.list_paths()) == sorted(2 * (PAYMENTS + REFUNDS))


@pytest.mark.parametrize("target", ["batch", "chunk"])
def test_reset_of_batch_repeats_nothing(client, flow, model, shop, target):
    batch = client.batch(flow, [{}, {}, {}])
    client.approve(f"{batch.id}:1")
    chunk_id = get_first_chunk_id(client, batch.id)
    reset_workflow(batch.id if target == "batch" else chunk_id)
    for row in (2, 3):
        assert client.approve(f"{batch.id}:{row}").status == "completed"
    assert client.wait_batch(batch.id).completed == 3
    assert (len(model.requests), sorted(shop.list_paths())) == (3, sorted(3 * PAYMENTS))
    wait_until(lambda: describe_workflow(batch.id).close_time)


def test_reset_keeps_skip(client, write_flow, shop):
    flow = write_flow(f"""
        nodes:
          send: {{type: http, method: POST, url: "{shop.url}/send", ok_status: [201], on_error: pause}}
          review: {{type: approval, after: send, message: Keep it?}}
    """)
    run_id = client.run(flow).id
    assert client.skip(run_id, "send").status == "waiting"
    reset_workflow(run_id)
    record = client.approve(run_id)
    assert (record.status, record.nodes["send"].status, shop.list_paths()) == ("completed", "skipped", ["/send"])
