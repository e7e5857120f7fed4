import perdure
from simulation.faults import FAULT_KINDS
from simulation.flow_files import FlowFiles
from simulation.generator import generate_scenario
from simulation.injection import plan_faults


def test_seed_determines_scenario():
    assert generate_scenario(7, 1, 2) == generate_scenario(7, 1, 2)
    assert generate_scenario(7, 1, 2).files != generate_scenario(8, 1, 2).files
    assert plan_faults(7) == plan_faults(7) != plan_faults(8)


def test_plans_cover_all_fault_kinds():
    assert {fault.kind for seed in range(30) for fault in plan_faults(seed)} == set(FAULT_KINDS)


def test_generated_flows_are_valid(tmp_path):
    for seed in range(20):
        files = FlowFiles(tmp_path / f"seed-{seed}", generate_scenario(seed, 1, 2))
        assert perdure.check(files.directory / "main.json") == [], f"seed {seed}"
