import asyncio

import pytest

from simulation.runner import run_simulation

SEEDS = [31, 32, 33, 38, 39, 40, 42, 2089]


@pytest.mark.timeout(900)
def test_random_faults_violate_no_invariant(tmp_path):
    report = asyncio.run(run_simulation(tmp_path, SEEDS, concurrency=len(SEEDS)))
    assert not report.failures, "\n".join(result.describe_failure() for result in report.failures)
    fault_counts = report.count_faults()
    assert fault_counts.total() >= 40
    assert len(fault_counts) >= 10
    assert set(report.count_requests()) == {"call", "effect", "undo"}
    assert {"pause", "resume", "rerun"} <= set(report.count_commands())
