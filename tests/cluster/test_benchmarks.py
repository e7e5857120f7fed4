"""Short runs of the benchmarks that check correctness."""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
CHAOS_VIOLATIONS = ("rows_doubled", "rows_mixed_up", "recorded_calls_repeated", "effects_doubled", "workers_that_died")


@pytest.fixture
def run_benchmark(monkeypatch, capsys):
    """Return a function that runs a script and returns its report. In this process, the script's workers are forked."""
    monkeypatch.syspath_prepend(BENCHMARKS)

    def run_script(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        with mock.patch.dict(os.environ):
            runpy.run_path(str(BENCHMARKS / name), run_name="__main__")
        return json.loads(capsys.readouterr().out)

    return run_script


def test_workers_stay_within_provider_rate_limit(run_benchmark):
    report = run_benchmark("limits.py", "--rows=100", "--limit=requests_per_minute")
    assert report["completed"] == report["accepted"] == 100
    assert report["refused"] < 10  # Without a limit in the flow there are hundreds.


def test_batch_survives_worker_faults_and_server_restarts(run_benchmark):
    report = run_benchmark("chaos.py", "--rows=120", "--faults=4")
    assert (report["completed"], report["calls_recorded"], report["effects"]) == (120, 360, 120)
    assert report["provider_errors"] > 10
    assert {name: report[name] for name in CHAOS_VIOLATIONS} == dict.fromkeys(CHAOS_VIOLATIONS, 0)
