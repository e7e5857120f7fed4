"""Two servers on one cluster, with kills and a restart of Temporal."""

from support.schedule_chaos import FAULTS, run_schedule_chaos

SHORT_TIMEOUTS = {
    "perdure.schedules.dispatcher.CLAIM_TIMEOUT_SECONDS": 1,
    "perdure.schedules.runner.OVERDUE_SECONDS": 1,
    "perdure.schedules.runner._RETRY_DELAY_SECONDS": 0.2,
}


def test_two_servers_with_kills_run_each_time_once_in_order(tmp_path):
    counts = run_schedule_chaos(tmp_path, len(FAULTS), overlaps=["queue"], constants=SHORT_TIMEOUTS)["queue"]
    assert counts.pop("times") > len(FAULTS)
    assert counts == {"lost": 0, "repeated": 0, "incomplete": 0, "overlapping": 0}
