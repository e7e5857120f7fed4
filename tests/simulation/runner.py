"""Runs scenarios concurrently, and collects their results."""

import asyncio
import itertools
import shutil
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from simulation.deployment import open_deployment
from simulation.evidence import Evidence
from simulation.flow_files import FlowFiles, write_json
from simulation.generator import generate_scenario
from simulation.injection import Injector, plan_faults
from simulation.invariants import find_violations
from simulation.ledger import Ledger
from simulation.operator import Operator
from simulation.records import find_recorded_attempts, read_run
from simulation.servers import Servers


@dataclass
class Result:
    seed: int
    directory: Path
    """Kept only if there are violations."""
    ledger: Ledger
    violations: list
    elapsed_seconds: float

    def describe_failure(self):
        lines = [f"Seed {self.seed} failed. Its files are in {self.directory}"]
        lines += [f"  {violation.invariant}: {violation.message}" for violation in self.violations]
        lines.append(f"  To replay it: python benchmarks/fault_simulation.py --replay {self.seed}")
        return "\n".join(lines)


@dataclass
class Report:
    results: list[Result] = field(default_factory=list)

    @property
    def failures(self):
        return [result for result in self.results if result.violations]

    def count_faults(self):
        return Counter(fault.kind for result in self.results for fault in result.ledger.faults)

    def count_requests(self):
        return Counter(entry.kind for result in self.results for entry in result.ledger.entries)

    def count_commands(self):
        return Counter(
            command.action or command.arguments[0] for result in self.results for command in result.ledger.commands
        )


async def run_simulation(directory, seeds, *, concurrency, fault_count=None, on_result=None):
    """Run a scenario for each of `seeds`, but start no more once `fault_count` faults have been applied."""
    report = Report()
    deployment_indexes = itertools.count()
    remaining_seeds = itertools.takewhile(
        lambda _: fault_count is None or report.count_faults().total() < fault_count, seeds
    )

    async def run_scenarios():
        seed = next(remaining_seeds, None)
        while seed is not None:
            deployment_directory = directory.resolve() / f"deployment-{next(deployment_indexes)}"
            has_failed = False
            async with open_deployment(deployment_directory) as deployment:
                # After a failure the deployment is kept as evidence, and the next scenario gets a new one.
                while seed is not None and not has_failed:
                    result = await run_scenario(deployment, seed)
                    report.results.append(result)
                    if on_result:
                        on_result(result)
                    has_failed = bool(result.violations)
                    seed = next(remaining_seeds, None)
            if not has_failed:
                shutil.rmtree(deployment_directory)

    async with asyncio.TaskGroup() as group:
        for _ in range(concurrency):
            group.create_task(run_scenarios())
    return report


async def run_scenario(deployment, seed):
    started = time.monotonic()
    directory = deployment.directory / f"seed-{seed}"
    ledger = Ledger()
    servers = Servers(ledger)
    faults = plan_faults(seed)
    async with servers.listen() as ports:
        scenario = generate_scenario(seed, *ports)
        files = FlowFiles(directory, scenario)
        write_json(directory / "planned-faults.json", [asdict(fault) for fault in faults])
        operator = Operator(deployment, scenario, files, ledger)
        injector = Injector(operator, ledger, faults)

        async def handle_arrival(entry):
            entry.already_recorded = await find_recorded_attempts(deployment.client, ledger, entry)
            return await injector.handle_request(entry)

        servers.scenario = scenario
        servers.list_runs = operator.list_runs
        servers.on_arrival = handle_arrival
        operator.on_command = injector.handle_command
        try:
            await operator.operate(injector.wait_for_faults)
            runs = [await read_run(deployment.client, row.id) for row in await operator.list_runs()]
        finally:
            await injector.close()
            await operator.kill_commands()
            for orphan in deployment.find_processes(directory):
                with suppress(psutil.NoSuchProcess):
                    orphan.kill()
    violations = find_violations(Evidence(scenario, ledger, runs))
    if violations:
        write_json(directory / "ledger.json", asdict(ledger))
        write_json(directory / "records.json", runs)
    else:
        shutil.rmtree(directory)
    return Result(seed, directory, ledger, violations, time.monotonic() - started)
