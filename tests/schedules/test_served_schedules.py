"""Schedules of one `serve` process."""

import json
import threading
import time
from datetime import date, datetime, timedelta
from itertools import pairwise

import pytest
from temporalio.service import RPCError

import perdure
from perdure_store.repositories.deployments import StoredDeployment
from perdure_store.repositories.schedules import StoredSchedule
from support.api_server import assert_rejected
from support.commands import Command, run_cli
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.receivers import run_receiver
from support.stores import run_with_store

LONG_INTERVAL_SECONDS = 5_000_000
"""No time of this interval passes during a test."""
APPROVAL_NODES = {"ask": {"type": "approval", "message": "Continue?"}}


def find_temporal_schedule(flow):
    try:
        return flow.call_temporal("describe")
    except RPCError:
        return None


def list_gaps(firings):
    """Return the seconds from each firing to the next."""
    return [(later.time - earlier.last_time).total_seconds() for earlier, later in pairwise(firings)]


def test_interval_valid_and_invalid_edits_keep_each_time_firing_once(flow, client, server):
    flow.write({"interval": 1, "overlap": "allow", "max_tokens": 500})
    firing = flow.wait_for_firings(1, run_status="completed")[0]
    run = client.show(firing.run)
    assert (run.trigger, datetime.fromisoformat(run.outputs["time"])) == ("t", firing.time)
    wait_until(lambda: flow.call_temporal("describe").info.num_actions)

    flow.write({"interval": 1, "overlap": "queue"}, version=2)
    wait_until(lambda: flow.get_record().overlap == "queue")
    flow.write({"cron": "61 * * * *"}, version=3)
    wait_until(lambda: flow.get_record().error)
    firings = flow.wait_for_firings(len(flow.list_firings()) + 1, run_status="completed")

    assert client.show(firings[-1].run).outputs["version"] == 2
    assert set(list_gaps(flow.list_firings())) == {1}
    assert f"the triggers of {flow.name} keep running its last valid version" in server.output
    listing = run_cli("schedules", "--flow", flow.name)
    assert "every 1 s" in listing.stdout
    assert "last valid version keeps running" in listing.stderr
    assert "minute field" in listing.stderr


def test_overlap_skip_waiting_run_blocks_visibly_until_it_finishes(flow, client, server):
    flow.write({"interval": 1}, nodes=APPROVAL_NODES)
    run_id = flow.wait_for_firings(1, run_status="waiting")[0].run
    flow.queue_firing(flow.list_firings()[0].time.timestamp() - 1)
    wait_until(lambda: not flow.list_firings(status="queued"))
    wait_until(lambda: any(firing.count > 1 for firing in flow.list_firings(reason="overlap", blocking_run=run_id)))

    record = flow.get_record()
    assert (record.status, record.blocking_run) == ("blocked", run_id)
    assert record.warnings == [f"Its times are skipped until the waiting run {run_id} finishes."]
    assert len(client.runs(flow=flow.name)) == 1
    sample = f'perdure_schedules{{flow="{flow.name}",status="blocked",trigger="t"}} 1'
    wait_until(lambda: sample in server.http.get("/metrics").text)
    assert f"the run {run_id} had not finished" in run_cli("schedules", "history", flow.name).stdout
    wait_until(lambda: f"starts no run until its waiting run {run_id} finishes" in server.output)

    client.answer(run_id, approved=True)
    flow.wait_for_firings(2, status="started")
    assert set(list_gaps(flow.list_firings())) == {1}


def test_overlap_queue_unfinished_run_delays_later_times_in_order(flow, client):
    flow.write({"interval": 1, "overlap": "queue"}, nodes=APPROVAL_NODES)
    run_id = flow.wait_for_firings(1, run_status="waiting")[0].run
    flow.wait_for_firings(2, status="queued")
    assert len(client.runs(flow=flow.name)) == 1

    flow.write({"interval": LONG_INTERVAL_SECONDS, "overlap": "queue"})
    wait_until(lambda: flow.get_record().interval == LONG_INTERVAL_SECONDS)
    client.answer(run_id, approved=True)
    firings = flow.wait_for_firings(len(flow.list_firings()), run_status="completed")

    assert set(list_gaps(firings)) == {1}
    assert all(earlier.finished <= later.created for earlier, later in pairwise(client.show(f.run) for f in firings))


def test_overlap_allow_unfinished_runs_coexist(flow):
    flow.write({"interval": 1, "overlap": "allow"}, nodes=APPROVAL_NODES)
    flow.wait_for_firings(2, run_status="waiting")
    assert flow.get_record().status == "active"


@pytest.mark.parametrize(("catchup", "run_count"), [("none", 0), ("last", 1), ("all", 3)])
def test_catchup_after_outage_runs_selected_times_and_records_others(flow, catchup, run_count):
    flow.write({"interval": LONG_INTERVAL_SECONDS, "catchup": catchup})
    flow.simulate_outage(3 * LONG_INTERVAL_SECONDS)
    flow.wait_for_firings(1)
    wait_until(lambda: len(flow.list_firings(run_status="completed")) == run_count)

    firings = flow.list_firings()
    missed = [("missed", 3 - run_count)] if run_count < 3 else []
    assert [(firing.reason, firing.count) for firing in firings] == missed + [(None, 1)] * run_count
    assert firings[-1].last_time.timestamp() == time.time() // LONG_INTERVAL_SECONDS * LONG_INTERVAL_SECONDS


def test_daily_time_on_both_clock_changes_runs_once(flow, client):
    # The last Sundays of March and October are the days on which Berlin's clocks change.
    flow.write({"cron": "30 2 * 3,10 0L", "timezone": "Europe/Berlin", "catchup": "all"})
    flow.simulate_outage(time.time() - datetime(2026, 1, 1).timestamp())
    flow.wait_for_firings(2, run_status="completed")
    firings = [firing for firing in flow.list_firings() if firing.time.year == 2026]
    times = [client.show(firing.run).outputs["time"] for firing in firings]
    assert times == ["2026-03-29T03:00:00+02:00", "2026-10-25T02:30:00+02:00"]


def test_pause_survives_edit_and_missing_file_and_resume_omits_paused_times(flow, client):
    flow.write({"interval": LONG_INTERVAL_SECONDS, "catchup": "all"})
    assert run_cli("schedules", "pause", f"{flow.name}/t", "--reason", "maintenance").status == 0
    client.pause_schedule(flow.name, reason="maintenance")
    assert [action.kind for action in client.actions(flow=flow.name)] == ["pause_schedule"]
    flow.path.unlink()
    wait_until(lambda: not flow.is_listed() and find_temporal_schedule(flow) is None)
    flow.write({"interval": LONG_INTERVAL_SECONDS + 1, "catchup": "all"})
    assert wait_until(lambda: find_temporal_schedule(flow)).schedule.state.paused
    record = flow.get_record()
    assert (record.status, record.pause_reason, record.next_times) == ("paused", "maintenance", [])

    flow.simulate_outage(3 * LONG_INTERVAL_SECONDS)
    assert client.resume_schedule(flow.name).status == "active"
    wait_until(lambda: not flow.call_temporal("describe").schedule.state.paused)
    assert flow.list_firings() == []


def test_temporal_ui_pause_trigger_resume_and_delete_are_honoured_or_repaired(flow):
    flow.write({"interval": LONG_INTERVAL_SECONDS, "catchup": "all"})
    wait_until(lambda: find_temporal_schedule(flow))
    flow.call_temporal("pause", note="incident")
    wait_until(lambda: flow.get_record().pause_reason == "incident")

    flow.call_temporal("trigger")
    flow.wait_for_firings(1, source="manual", run_status="completed")

    flow.call_temporal("delete")
    assert wait_until(lambda: find_temporal_schedule(flow)).schedule.state.paused

    flow.simulate_outage(3 * LONG_INTERVAL_SECONDS)
    flow.call_temporal("unpause")
    wait_until(lambda: flow.get_record().status == "active")
    assert len(flow.list_firings()) == 1


def test_backfill_runs_only_times_without_run_and_is_bounded(flow, client, server):
    flow.write({"cron": "0 9 1 * *", "timezone": "Asia/Tokyo"})
    arguments = ("schedules", "backfill", flow.name, "--start", "2026-01-01", "--end", "2026-02-01")
    assert run_cli(*arguments, "--dry-run").stdout == "2026-01-01 09:00 JST\n2026-02-01 09:00 JST\n"
    assert flow.list_firings() == []
    assert "Queued 2 runs" in run_cli(*arguments).stderr
    flow.wait_for_firings(2, run_status="completed")

    client.pause_schedule(flow.name)
    assert client.backfill_schedule(flow.name, date(2026, 2, 1), date(2026, 2, 1)).existing == 1
    body = {"start": "2026-01-01T09:00", "end": "2026-03-01"}
    record = server.http.post(f"{flow.url}/backfill", json=body).json()
    assert record == {"times": ["2026-03-01T09:00:00+09:00"], "existing": 2, "dry_run": False}
    assert server.http.post(f"{flow.url}/clear").json()["queued"] == 0
    assert [firing.reason for firing in flow.list_firings()] == [None, None, "cancelled"]

    flow.write({"interval": 60})
    wait_until(lambda: flow.get_record().interval == 60)
    with pytest.raises(perdure.UsageError, match="more than 1,000 times"):
        client.backfill_schedule(flow.name, datetime.now() - timedelta(days=30))
    for start in ("9999-12-31T23:59", "0001-01-01T00:00"):
        assert "before both" in assert_rejected(server.http.post(f"{flow.url}/backfill", json={"start": start}), 400)
    assert "must be like" in assert_rejected(server.http.post(f"{flow.url}/backfill", json={"start": "today"}), 400)


def test_trigger_missing_file_input_recorded_and_notified_and_later_run_starts(flow, server):
    with run_receiver() as receiver:
        flow.write(
            {"interval": LONG_INTERVAL_SECONDS, "inputs": {"report": f"{flow.name}.txt"}},
            inputs={"report": {"type": "file"}},
            notifications=[{"events": ["failed"], "url": receiver.url}],
        )
        server.http.post(f"{flow.url}/trigger").raise_for_status()
        (payload,) = receiver.wait_for_payloads(1)
    (firing,) = flow.wait_for_firings(1, status="failed")
    assert "inputs.report: cannot read" in firing.message
    assert (payload["type"], payload["run"]["error"]["message"]) == ("failed", firing.message)
    assert flow.get_record().warnings == [f"Its last run could not start: {firing.message}"]
    sample = f'perdure_schedule_firings_total{{flow="{flow.name}",outcome="failed",trigger="t"}} 1'
    wait_until(lambda: sample in server.http.get("/metrics").text)

    flow.path.with_suffix(".txt").write_text("content")
    command = run_cli("schedules", "trigger", flow.name)
    assert command.status == 0, command.stderr
    flow.wait_for_firings(1, run_status="completed")


def test_budget_reached_pauses_scheduled_run(flow, client, model):
    nodes = {
        "first": {"type": "llm", "model": "lab/small", "prompt": "One"},
        "second": {"type": "llm", "model": "lab/small", "prompt": "Two", "after": ["first"]},
    }
    flow.write({"interval": LONG_INTERVAL_SECONDS, "max_tokens": 1}, nodes=nodes, providers={"lab": model.provider()})
    client.trigger_schedule(flow.name)
    wait_until(lambda: flow.get_record().status == "blocked")
    assert len(model.requests) == 1


def test_interrupted_rerun_shows_schedule_as_blocked(flow, client, model):
    model.script(ScriptedResponse("first"), ScriptedResponse("never", resume_event=threading.Event()))
    nodes = {"say": {"type": "llm", "model": "lab/small", "prompt": "One"}}
    flow.write({"interval": LONG_INTERVAL_SECONDS}, nodes=nodes, providers={"lab": model.provider()})
    client.trigger_schedule(flow.name)
    (firing,) = flow.wait_for_firings(1, run_status="completed")
    with Command("rerun", firing.run, "--from", "say"):
        model.wait(2)
    record = json.loads(run_cli("schedules", "--json", "show", flow.name).stdout)
    assert record["status"] == "blocked"
    assert f"the interrupted run {record['blocking_run']} finishes" in record["warnings"][0]


def test_delete_only_schedule_whose_file_is_gone(flow, client, server, shared_home, tmp_path):
    flow.write({"interval": LONG_INTERVAL_SECONDS})
    assert "still exists" in assert_rejected(server.http.delete(f"/api/schedules/{flow.name}"), 409)

    async def add_abandoned_schedule(store):
        snapshot = (await store.deployments.get(flow.id.partition("/")[0], flow.name)).snapshot
        await store.deployments.save(StoredDeployment("old", flow.name, str(tmp_path), "gone.yaml", snapshot, 0, None))
        await store.schedules.insert(StoredSchedule(old_id, "old", 1, perdure.ScheduleTrigger(interval=5), 0))

    old_id = f"old/{flow.name}/t"
    run_with_store(shared_home, add_abandoned_schedule)
    assert client.schedule(old_id).status == "overdue"
    assert [item["id"] for item in server.http.get("/api/schedules", params={"flow": flow.name}).json()] == [flow.id]
    with pytest.raises(perdure.UsageError, match=f"matches several schedules.*{old_id}"):
        client.pause_schedule(flow.name)

    assert client.delete_schedules(flow.name) == [old_id]
    assert [schedule.id for schedule in client.schedules(flow=flow.name)] == [flow.id]
